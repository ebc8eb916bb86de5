"""The gradients of a dense convolution on a CPU: a matmul for each block of unfolded examples.

XLA writes them as convolutions with a huge or a mostly empty operand, far below a matmul's speed.
The blocks stay in the cache.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.numerics import widen
from fnn.ops.tuning import in_blocks, rearranged, sealed
from fnn.ops.windows import Ints, Window, spread, taps

BLOCK = 2**20  # elements
MAX_EXAMPLE = 2**24  # a block holds at least one example
MAX_OVERLAP = 4  # columns within this multiple of their example may be of any size


def per_example(window: Window, shape: Ints) -> int:
    """The size of one unfolded example of a convolution's input."""
    return window.channels(shape) * window.size * math.prod(window.output_space(shape))


def suit(window: Window, shape: Ints) -> bool:
    """Whether the functions here compile quickly and need little memory for this input."""
    limit = max(MAX_EXAMPLE, MAX_OVERLAP * math.prod(shape[1:]))
    return window.is_small and per_example(window, shape) <= limit


def sum_over_blocks(function: Callable[..., jax.Array], most: int, *arrays: jax.Array) -> jax.Array:
    """The sum of `function` over blocks of at most `most` examples."""
    blocks = in_blocks(most, arrays)
    zeros = jnp.zeros_like(jax.eval_shape(function, *(x[0] for x in blocks)))
    return jax.lax.scan(lambda total, block: (total + function(*block), None), zeros, blocks)[0]


@sealed
def _folded(window: Window, shape: Ints, columns: jax.Array) -> jax.Array:
    return spread(window, shape, lambda index, shift: shift(columns[..., index, :]))


def input_gradient(window: Window, shape: Ints, weight: jax.Array, dy: jax.Array) -> jax.Array:
    """The gradient of an input of this shape, which is the transposed convolution of `dy`."""
    matrix = widen(jnp.moveaxis(weight, 1, -1)).reshape(len(weight), -1)
    last, example = window.replace(channels_last=True), (*window.space(shape), weight.shape[1])

    def block(dy: jax.Array) -> jax.Array:
        rows = widen(jnp.moveaxis(dy, window.channel_axis, -1))
        columns = rows.reshape(-1, len(weight)) @ matrix
        dx = _folded(last, (len(dy), *example), columns.reshape(*rows.shape[:-1], window.size, -1))
        return jnp.moveaxis(dx, -1, window.channel_axis).astype(dy.dtype)

    return jax.lax.map(block, in_blocks(BLOCK // per_example(window, shape), dy)).reshape(shape)


@sealed
def _factors(windows: tuple[Window, Window], x: jax.Array, dy: jax.Array) -> Any:
    """`[channels, examples, *space]` and `[examples, *space, out]`, each unfolded into a matrix."""
    left, right = jnp.stack(taps(windows[0], x)), jnp.concatenate(taps(windows[1], dy), -1)
    return left.reshape(len(left) * len(x), -1), right.reshape(-1, right.shape[-1])


def _shared_taps(window: Window, channels: int, outputs: int) -> tuple[Window, Window]:
    """The windows that unfold `x` and `dy`. Moving the last axis's taps to `dy` can copy less."""
    ones, none = (1,) * window.rank, ((0, 0),) * window.rank
    first, point = window.replace(channels_last=False), Window(ones, ones, ones, none, True)
    width, reach = window.kernel[-1], window.spans[-1] - 1
    copied = window.size // width * channels + width * outputs
    if window.stride[-1] > 1 or copied >= window.size * channels:
        return first, point
    return (
        first.replace(kernel=(*window.kernel[:-1], 1), padding=(*window.padding[:-1], (0, 0))),
        point.replace(
            kernel=(*ones[1:], width),
            dilation=window.dilation,
            padding=(*none[1:], tuple(reach - side for side in window.padding[-1])),
        ),
    )


def weight_gradient(window: Window, x: jax.Array, dy: jax.Array) -> jax.Array:
    """The gradient `[out, in, *kernel]` of a dense convolution's weight."""
    channels, outputs = window.channels(x.shape), window.channels(dy.shape)
    windows = _shared_taps(window, channels, outputs)

    def block(x: jax.Array, dy: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, window.channel_axis, 0)
        return jnp.matmul(*_factors(windows, widen(x), widen(dy)))

    most = BLOCK // per_example(windows[0], (1, channels, *window.space(x.shape)))
    total = sum_over_blocks(block, most, x, jnp.moveaxis(dy, window.channel_axis, -1))
    # The taps that shift `dy` come in reverse.
    total = total.reshape(windows[0].size, channels, windows[1].size, outputs)[:, :, ::-1]
    return (
        rearranged("hiwo->oihw", total).reshape(outputs, channels, *window.kernel).astype(x.dtype)
    )
