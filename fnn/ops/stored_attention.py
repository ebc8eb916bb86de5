"""Attention over a cache: keys `[..., G, slots, D]`, of which only `filled` slots are in use.

With heads before slots, a matmul reads the cache where it lies. The number of filled slots is
traced, so the op switches between a few fixed lengths.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.attention import Context, Pattern
from fnn.ops.blocked_attention import MIN_QUERIES, attention
from fnn.ops.tuning import choose, is_large, sealed

MIN_SLOTS = 64  # fewer cost less than a branch's compilation is worth
PREFILL_RATIO = 4  # between one length and the next
STEP_RATIO = 8  # a slice is a copy, which costs a step several times more than reading in place


def stored_attention(
    pattern: Pattern, query: Any, key: Any, value: Any, bias: Any, context: Context, filled: Any
) -> jax.Array:
    """`attention` that skips most empty slots. They must be hidden, and hold finite values."""
    arrays, queries, slots = (query, key, value, bias, context), query.shape[-3], key.shape[-2]
    if pattern.fills_from_end and context.seed is not None:  # dropout counts from the first slot
        return _within(pattern, slots, arrays)
    if is_large(queries, MIN_QUERIES):
        # A prompt goes into an empty cache, so its own length is among the choices.
        lengths = _lengths(slots, PREFILL_RATIO, max(2 * queries, MIN_SLOTS))
        return _switch(pattern, [queries] * (queries < slots) + lengths, arrays, filled)
    leaves, structure = jax.tree.flatten((arrays, filled))
    return choose(_plain_step, _tuned_step, (pattern, slots, structure), *leaves)


def _lengths(slots: int, ratio: int, least: int) -> list[int]:
    return [*_lengths(slots // ratio, ratio, least), slots] if slots >= ratio * least else [slots]


def _within(pattern: Pattern, length: int, arrays: Any) -> jax.Array:
    query, key, value, bias, context = arrays
    start = key.shape[-2] - length if pattern.fills_from_end else 0

    def cut(x: jax.Array, axis: int) -> jax.Array:
        return jax.lax.slice_in_dim(x, start, start + length, axis=axis)

    key, value = (cut(x, -2).swapaxes(-3, -2).astype(query.dtype) for x in (key, value))
    bias = None if bias is None else cut(bias, -1)
    return attention(pattern, query, key, value, bias, context.of_keys(cut))


def _switch(pattern: Pattern, lengths: list[int], arrays: Any, filled: jax.Array) -> jax.Array:
    branches = [functools.partial(_within, pattern, length) for length in lengths]
    return jax.lax.switch((filled > jnp.array(lengths[:-1], jnp.int32)).sum(), branches, arrays)


def _plain_step(options: Any, *leaves: jax.Array) -> jax.Array:
    pattern, slots, structure = options
    return _within(pattern, slots, structure.unflatten(leaves)[0])


def _tuned_step(options: Any, *leaves: jax.Array) -> jax.Array:
    """Wins by reading less, and because a conditional keeps the cache's write in place.

    Without one, XLA fuses a second copy of that write into the reshape of a batch of one.
    """
    pattern, slots, structure = options
    if len(lengths := _lengths(slots, STEP_RATIO, MIN_SLOTS)) == 1:
        return sealed(_plain_step)(options, *leaves)
    return _switch(pattern, lengths, *structure.unflatten(leaves))


def write(cache: jax.Array, targets: jax.Array, entries: jax.Array) -> jax.Array:
    """`cache [..., slots]` or `[..., G, slots, D]`, with `entries` at `targets [..., time]`.

    An entry whose target is past the last slot is dropped.
    """
    if cache.dtype.itemsize == 2 and targets.shape[-1] == 1:
        return choose(_scatter, _write_by_row, None, cache, targets, entries)
    return _scatter(None, cache, targets, entries)


def _scatter(_: None, cache: jax.Array, targets: jax.Array, entries: jax.Array) -> jax.Array:
    def row(cache: jax.Array, targets: jax.Array, entries: jax.Array) -> jax.Array:
        return cache.at[targets].set(entries, mode="drop", wrap_negative_indices=False)

    mapped: Any = row if cache.ndim == targets.ndim else jax.vmap(row, (0, None, 0))
    for _axis in targets.shape[:-1]:
        mapped = jax.vmap(mapped)
    return mapped(cache, targets, entries)


def _write_by_row(_: None, cache: jax.Array, targets: jax.Array, entries: jax.Array) -> jax.Array:
    """Wins because a CPU's scatter converts a whole 16-bit cache to float32 and back."""
    batch, fits = targets.shape[:-1], targets.ravel() < cache.shape[-2]
    rows = jnp.flatnonzero(fits, size=fits.size)

    def write_row(index: jax.Array, cache: jax.Array) -> jax.Array:
        row = jnp.unravel_index(rows[index], batch)
        entry = jnp.expand_dims(entries[row], range(len(batch)))
        corner = jnp.array([*row, 0, targets[*row, 0], 0], jnp.int32)
        return jax.lax.dynamic_update_slice(cache, entry, corner)

    return jax.lax.fori_loop(0, fits.sum(), write_row, cache)
