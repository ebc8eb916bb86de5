"""Unfold, which makes each window of an image a column, and fold, its transpose."""

from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned
from fnn.ops.windows import Ints, Window, spread, taps


def unfold(window: Window, x: jax.Array) -> jax.Array:
    """`[B, C, *space]` to `[B, C * taps, positions]`, or its transpose with channels last."""
    columns = _tuned(window, x) if window.is_small else plain(window, x)
    rank = window.rank
    if window.channels_last:
        return jax.lax.collapse(jax.lax.collapse(columns, rank + 1), 1, rank + 1)
    return jax.lax.collapse(jax.lax.collapse(columns, 3), 1, 3)


def fold(window: Window, space: Ints, columns: jax.Array) -> jax.Array:
    """Adds each column into its window of an image `[B, C, *space]`."""
    channels = columns.shape[2 if window.channels_last else 1] // window.size
    # Only this array's type is read. It is cut from the columns so as to be sharded like them.
    corner = jnp.expand_dims(
        widen(jax.lax.stop_gradient(columns))[:, 0, 0], range(1, window.rank + 2)
    )
    image = jnp.broadcast_to(corner, window.around(space, columns.shape[0], channels))
    [y] = jax.vjp(lambda x: unfold(window, x), image)[1](widen(columns))
    return y.astype(columns.dtype)


def plain(window: Window, x: jax.Array) -> jax.Array:
    """Adds an axis of taps after the channels.

    It slices, because the usual convolution with a one-hot kernel rounds on a GPU and spreads NaN.
    """
    columns, rank = window.pad(x, window.padding)[..., None], window.rank
    for axis, count in enumerate(window.output_space(x.shape)):
        stride, starts = window.stride[axis], range(0, window.spans[axis], window.dilation[axis])
        slices = [
            jax.lax.slice_in_dim(
                columns, at, at + (count - 1) * stride + 1, stride, window.axes[axis]
            )
            for at in starts
        ]
        columns = jax.lax.collapse(jnp.stack(slices, -1), rank + 2)
    return columns if window.channels_last else jnp.moveaxis(columns, -1, 2)


# Wins by copying whole rows once, and by a backward pass without interior padding.


def _forward(window: Window, x: jax.Array) -> tuple[jax.Array, Any]:
    return jnp.stack(taps(window, x), window.channel_axis + 1), []


def _backward(window: Window, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    def tap(index: int, shift: Any) -> jax.Array:
        return shift(jax.lax.index_in_dim(dy, index, window.channel_axis + 1, keepdims=False))

    return [spread(window, arrays[0].shape, tap)]


_tuned = Tuned(plain, _forward, _backward)
