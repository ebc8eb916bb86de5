"""Runs a model in chunks and in one pass, to find a `forward` that mixes positions unseen."""

import itertools
from typing import Any

import jax
import numpy as np

from fnn.core.config import Config
from fnn.core.errors import LooksAhead
from fnn.core.parts import Tree

# The side inputs that have one entry per position, on their last axis.
PER_POSITION = ("mask_pad", "positions", "segment_ids", "reset")
# Those with an entry per pair of positions describe one whole pass.
PER_PAIR = ("mask_attn", "memory_mask_attn", "attention_bias")


def usual_time_axis(inputs: Any) -> int | None:
    """1 if the first input is floats `[batch, time, features]` or integers `[batch, time]`."""
    first = next(iter(jax.tree.leaves(inputs)), np.zeros(()))
    return 1 if first.ndim == (2 if np.issubdtype(first.dtype, np.integer) else 3) else None


def both_passes(
    model: Config, params: Tree, state: Tree, inputs: Any, side: Tree, axis: int
) -> tuple[Any, Any] | None:
    """The output of a chunked pass and of the full one, or None if there can be no chunks.

    Only the first input is cut. Outputs at padded positions mean nothing, so both hold zeros there.
    """
    length, *others = {x.shape[axis] for x in jax.tree.leaves(inputs[0])}
    if others or length < 2 or any(side.get(name) is not None for name in PER_PAIR):
        return None

    def chunk(start: int, stop: int) -> tuple[Any, Tree]:
        first = jax.tree.map(lambda x: np.take(x, range(start, stop), axis), inputs[0])
        cut = {n: side[n][..., start:stop] for n in PER_POSITION if side.get(n) is not None}
        return (first, *inputs[1:]), side | cut

    # One or two positions alone, and the rest in halves: two sizes, so two compilations.
    half = (length - 1) // 2
    edges = sorted({0, 1, length - 2 * half, length - half, length})
    chunks = [chunk(start, stop) for start, stop in itertools.pairwise(edges)]
    try:
        cache = model.init_cache(*chunks[0][0], max_length=length, state=state, **chunks[0][1])
    except LooksAhead:
        return None
    outputs = []
    for arrays, keywords in chunks:
        y, cache = model.apply(params, *arrays, state=cache, **keywords)
        outputs.append(y)
    chunked = jax.tree.map(lambda *pieces: np.concatenate(pieces, axis), *outputs)
    both = chunked, jax.device_get(model.apply(params, *inputs, state=state, **side)[0])
    if side.get("mask_pad") is None:
        return both

    def unpadded(y: np.ndarray) -> np.ndarray:
        y = np.moveaxis(y, axis, 1).copy()
        y[np.broadcast_to(side["mask_pad"], y.shape[:2])] = 0
        return y

    return jax.tree.map(unpadded, both)
