"""Convolution over any number of spatial axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.naming import operation
from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, is_large, largest_divisor, sealed
from fnn.ops.windows import Window, spread, taps

MIN_COLUMNS = 2**15  # elements that the windows cover, counted with their overlap
BLOCK_COLUMNS = 2**20
MAX_EXAMPLE_COLUMNS = 2**24  # a block holds at least one example
DEPTHWISE_BLOCK = 8  # examples


@operation
def conv(window: Window, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Cross-correlates `x` with `weight [out, in / groups, *kernel]`, and adds `bias [out]`."""
    return window.add_bias(_correlate(window, x, weight), bias)


def _correlate(window: Window, x: jax.Array, weight: jax.Array) -> jax.Array:
    channels, columns = window.channels(x.shape), _example_columns(window, x)
    if window.is_small and is_large(x.shape[0] * columns, MIN_COLUMNS):
        if weight.shape[:2] == (channels, 1):
            return _depthwise(window, x, weight)
        if weight.shape[1] == channels and columns <= MAX_EXAMPLE_COLUMNS:
            return _dense(window, x, weight)
    return plain(window, x, weight)


def dimension_numbers(window: Window) -> tuple[str, str, str]:
    space = "DHW"[-window.rank :]
    layout = "".join(window.around(space, "N", "C"))
    return layout, f"OI{space}", layout


def plain(window: Window, x: jax.Array, weight: jax.Array) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x,
        weight,
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=dimension_numbers(window),
        feature_group_count=window.channels(x.shape) // weight.shape[1],
    )


def _example_columns(window: Window, x: jax.Array) -> int:
    return window.channels(x.shape) * window.size * math.prod(window.output_space(x.shape))


def _sum_over_blocks(
    function: Callable[..., jax.Array], most: int, *arrays: jax.Array
) -> jax.Array:
    """The sum of `function` over blocks of at most `most` examples."""
    size = largest_divisor(len(arrays[0]), most)
    blocks = [x.reshape(-1, size, *x.shape[1:]) for x in arrays]
    zeros = jnp.zeros_like(jax.eval_shape(function, *(x[0] for x in blocks)))
    return jax.lax.scan(lambda total, block: (total + function(*block), None), zeros, blocks)[0]


# Dense. Wins in the weight's gradient: one matmul for each cache-sized block of unfolded examples.


@sealed
def _columns(window: Window, x: jax.Array) -> jax.Array:
    """`[channels, examples, *space]` as `[taps * channels, positions]`."""
    return jnp.stack(taps(window, x)).reshape(window.size * len(x), -1)


def _dense_backward(window: Window, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> Any:
    x, weight = arrays
    first, last = (window.replace(channels_last=flag) for flag in (False, True))
    dy = jnp.moveaxis(dy, window.channel_axis, -1)

    def block(x: jax.Array, dy: jax.Array) -> jax.Array:
        columns = _columns(first, widen(jnp.moveaxis(x, window.channel_axis, 0)))
        return columns @ widen(dy).reshape(-1, len(weight))

    total = _sum_over_blocks(block, BLOCK_COLUMNS // _example_columns(window, x), x, dy)
    d_weight = total.T.reshape(len(weight), window.size, -1).mT.reshape(weight.shape)
    pull = jax.vjp(lambda x: plain(last, x, weight), jnp.moveaxis(x, window.channel_axis, -1))[1]
    return [jnp.moveaxis(pull(dy)[0], -1, window.channel_axis), d_weight.astype(weight.dtype)]


_dense = Tuned(plain, lambda *args: (plain(*args), []), _dense_backward, inexact=2)


# Depthwise. Wins as shifted multiply-adds: XLA runs one small convolution for each channel.


def _tap_weights(window: Window, weight: jax.Array) -> jax.Array:
    shape = window.around([1] * window.rank, 1, len(weight))
    return widen(weight).reshape(len(weight), -1).T.reshape(-1, *shape)


def _padded(window: Window, x: jax.Array) -> tuple[Window, jax.Array]:
    """Pads first, so that the taps are plain slices."""
    rest = window.replace(padding=((0, 0),) * window.rank)
    return rest, window.pad(widen(x), window.padding)


@sealed
def _weighted_taps(window: Window, x: jax.Array, weights: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, map(jnp.multiply, taps(window, x), weights))


@sealed
def _tap_products(window: Window, x: jax.Array, dy: jax.Array) -> list[jax.Array]:
    return [functools.reduce(jnp.add, map(jnp.multiply, tap, dy)) for tap in taps(window, x)]


def _depthwise_forward(window: Window, x: jax.Array, weight: jax.Array) -> Any:
    return _weighted_taps(*_padded(window, x), _tap_weights(window, weight)).astype(x.dtype), []


@sealed
def _depthwise_backward(window: Window, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> Any:
    (x, weight), dy = arrays, widen(dy)
    weights = _tap_weights(window, weight)
    space = tuple(axis - 1 for axis in window.axes)

    def block(x: jax.Array, dy: jax.Array) -> jax.Array:
        return jnp.stack([p.sum(space) for p in _tap_products(*_padded(window, x), dy)], -1)

    d_weight = _sum_over_blocks(block, DEPTHWISE_BLOCK, x, dy).reshape(weight.shape)
    dx = spread(window, x.shape, lambda index, shift: shift(dy) * weights[index])
    return [dx.astype(x.dtype), d_weight.astype(weight.dtype)]


_depthwise = Tuned(plain, _depthwise_forward, _depthwise_backward, inexact=2)
