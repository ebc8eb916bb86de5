"""Deformable convolution, as torchvision defines it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ops import columns
from fnn.ops.naming import operation
from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, in_blocks, is_large
from fnn.ops.windows import Window, taps

BLOCK_COLUMNS = 2**18

_CORNERS = Window((2, 2), (1, 1), (1, 1), ((1, 1), (1, 1)), channels_last=True)


@operation
def deform_conv(
    window: Window,
    x: jax.Array,
    offset: jax.Array,
    weight: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
) -> jax.Array:
    """A convolution whose taps read `x` bilinearly at moved positions, and zero outside it.

    At each output position, the channels of `offset` are `[offset groups, taps, (down, right)]`,
    and those of `mask`, which scales what is read, are `[offset groups, taps]`. `weight` is
    `[out, in / weight groups, *kernel]`.
    """
    tuned = is_large(x.shape[0] * columns.per_example(window, x.shape), 2 * BLOCK_COLUMNS)
    return window.add_bias((_tuned if tuned else plain)(window, weight, x, offset, mask), bias)


def plain(
    window: Window, weight: jax.Array, x: jax.Array, offset: jax.Array, mask: jax.Array | None
) -> jax.Array:
    channels, groups = window.channels(x.shape), window.channels(offset.shape) // (2 * window.size)

    def per_tap(array: jax.Array, count: int) -> jax.Array:
        """`[batch, height, width, taps, groups, count]`."""
        last = widen(jnp.moveaxis(array, window.channel_axis, -1))
        return last.reshape(*last.shape[:-1], groups, window.size, count).swapaxes(3, 4)

    image = widen(jnp.moveaxis(x, window.channel_axis, -1))
    read = _sample(window, image, per_tap(offset, 2), 1.0 if mask is None else per_tap(mask, 1))
    # Taps before channels, so that each read stays a whole row.
    read = jax.lax.collapse(read, 4).astype(x.dtype)
    read = read.reshape(*read.shape[:-1], channels // weight.shape[1], weight.shape[1])
    kernels = weight.reshape(read.shape[-2], -1, weight.shape[1], window.size)
    y = jax.lax.collapse(jnp.einsum("bhwtgc,goct->bhwgo", read, kernels), 3)
    return jnp.moveaxis(y, -1, window.channel_axis)


def _sample(window: Window, x: jax.Array, moves: jax.Array, scale: jax.Array | float) -> jax.Array:
    """Reads `x [B, H, W, G * C]` at the taps moved by `moves [B, h, w, taps, G, 2]`."""
    (height, width, channels), groups = x.shape[1:], moves.shape[-2]
    places = np.moveaxis(np.indices(moves.shape[1:3]), 0, -1) * window.stride
    homes = places[:, :, None] + np.array([*window.offsets()]) - np.array(window.padding)[:, 0]
    # The whole steps are added as integers, so that a large image does not round the fractions.
    steps = jnp.floor(moves)
    cell = jnp.clip(steps, -(2**30), 2**30).astype(jnp.int32) + np.int32(
        homes[None, ..., None, :] + 1
    )
    row, column, count = cell[..., 0], cell[..., 1], (height + 1) * (width + 1) * groups
    inside = (row >= 0) & (row <= height) & (column >= 0) & (column <= width)
    index = (row * (width + 1) + column) * groups + np.arange(groups, dtype=np.int32).reshape(
        1, 1, 1, 1, -1
    )
    # A cell holds the four pixels around it, so that one lookup reads them all.
    corners = [a.reshape(*a.shape[:-1], groups, channels // groups) for a in taps(_CORNERS, x)]
    cells = jax.lax.collapse(jnp.concatenate(corners, -1), 1, 4)
    index = jax.lax.collapse(jnp.where(inside, index, count), 1)[..., None]
    found = jnp.take_along_axis(cells, index, 1, mode="fill", fill_value=0)
    a, b, c, d = jnp.split(found.reshape(*row.shape, found.shape[-1]), 4, -1)
    down, right = jnp.split(moves - steps, 2, -1)
    return (
        (a * (1 - right) + b * right) * (1 - down) + (c * (1 - right) + d * right) * down
    ) * scale


# Wins by working on a few examples at a time, whose reads stay in the cache and are not saved.


def _blocks(window: Window, x: jax.Array, *others: Any) -> Any:
    return in_blocks(BLOCK_COLUMNS // columns.per_example(window, x.shape), (x, *others))


def _forward(window: Window, weight: jax.Array, *arrays: Any) -> tuple[jax.Array, Any]:
    y = jax.lax.map(lambda block: plain(window, weight, *block), _blocks(window, *arrays))
    return jax.lax.collapse(y, 0, 2), []


def _backward(window: Window, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    weight, *rest = arrays

    def step(total: jax.Array, block: Any) -> tuple[jax.Array, Any]:
        _, pull = jax.vjp(functools.partial(plain, window), weight, *block[:-1])
        d_weight, *others = pull(block[-1])
        return total + d_weight, others

    total, others = jax.lax.scan(step, widen(jnp.zeros_like(weight)), _blocks(window, *rest, dy))
    return [
        total.astype(weight.dtype),
        *(jax.lax.collapse(d, 0, 2) for d in jax.tree.leaves(others)),
    ]


_tuned = Tuned(plain, _forward, _backward, inexact=4)
