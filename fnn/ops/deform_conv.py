"""Deformable convolution, as torchvision defines it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ops.naming import operation
from fnn.ops.numerics import widen
from fnn.ops.windows import Window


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
    batch, space = x.shape[0], window.output_space(x.shape)
    channels, groups = window.channels(x.shape), window.channels(offset.shape) // (2 * window.size)

    def split(array: jax.Array, *sizes: int) -> jax.Array:
        """`[batch, height, width, *sizes]`."""
        last = jnp.moveaxis(array, window.channel_axis, -1)
        return last.reshape(*last.shape[:-1], *sizes)

    moves = widen(split(offset, groups, window.size, 2))
    scale = 1.0 if mask is None else widen(split(mask, groups, window.size))
    read = _sample(window, split(x, groups, channels // groups), moves, scale).astype(x.dtype)
    # Taps before channels, so that each read stays a whole row.
    shape = (*space, window.size, channels // weight.shape[1], weight.shape[1])
    columns = read.swapaxes(3, 4).reshape(batch, *shape)
    kernels = weight.reshape(shape[-2], -1, weight.shape[1], window.size)
    y = jnp.einsum("bhwtgc,goct->bhwgo", columns, kernels).reshape(batch, *space, len(weight))
    return window.add_bias(jnp.moveaxis(y, -1, window.channel_axis), bias)


def _sample(window: Window, x: jax.Array, moves: jax.Array, scale: jax.Array | float) -> jax.Array:
    """Reads `x [B, H, W, G, C]` at the taps moved by `moves [B, h, w, G, taps, 2]`."""
    batch, height, width, groups, channels = x.shape
    places = np.moveaxis(np.indices(moves.shape[1:3]), 0, -1) * window.stride
    homes = (
        places[:, :, None, None] + np.array([*window.offsets()]) - np.array(window.padding)[:, 0]
    )
    # The whole steps are added as integers, so a large image does not round the fractions.
    steps = jnp.floor(moves)
    first = jnp.clip(steps, -(2**30), 2**30).astype(jnp.int32) + homes[None].astype(np.int32)
    shares = [1 - (moves - steps), moves - steps]
    group = np.arange(groups, dtype=np.int32).reshape(1, 1, 1, -1, 1)
    rows, count = x.reshape(batch, height * width * groups, channels), height * width * groups
    corners = []
    for down, right in itertools.product((0, 1), repeat=2):
        row, column = first[..., 0] + down, first[..., 1] + right
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        index = jax.lax.collapse(
            jnp.where(inside, (row * width + column) * groups + group, count), 1
        )
        values = jnp.take_along_axis(rows, index[..., None], 1, mode="fill", fill_value=0)
        share = shares[down][..., 0] * shares[right][..., 1] * scale
        corners.append(values.reshape(*share.shape, channels) * share[..., None])
    return sum(corners[1:], corners[0])
