"""Convolution over any number of spatial axes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops import columns, winograd
from fnn.ops.linear import linear, outer_sum
from fnn.ops.naming import operation
from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, is_large, sealed
from fnn.ops.windows import Ints, Window, spread, taps

MIN_POINTWISE = 2**16  # elements of the input
# Columns are the elements that the windows cover, counted with their overlap.
MIN_DEPTHWISE_COLUMNS = 2**10
MIN_DENSE_COLUMNS = 2**17
MIN_DENSE_POSITIONS = 2**9  # with fewer, rearranging the weight's gradient costs too much
MIN_HEAVY_WEIGHT = 2**15
DEPTHWISE_BLOCK = 8  # examples


@operation
def conv(window: Window, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Cross-correlates `x` with `weight [out, in / groups, *kernel]`, and adds `bias [out]`."""
    return window.add_bias(_correlate(window, x, weight), bias)


def _correlate(window: Window, x: jax.Array, weight: jax.Array) -> jax.Array:
    channels, count = window.channels(x.shape), x.shape[0] * columns.per_example(window, x.shape)
    if window.is_pointwise and weight.shape[1] == channels and is_large(x.size, MIN_POINTWISE):
        if window.channels_last:
            return linear(x, weight.reshape(weight.shape[:2]), None, turned=True)
        if math.prod(x.shape[2:]) >= max(weight.shape):  # else the weight's copies cost too much
            return _pointwise(window, x, weight)
    if weight.shape[:2] == (channels, 1):
        if window.is_small and is_large(count, MIN_DEPTHWISE_COLUMNS):
            return _depthwise(window, x, weight)
    elif weight.shape[1] == channels and is_large(count, 1):
        return _dense_path(window, x.shape, weight, count)(window, x, weight)
    return plain(window, x, weight)


def _dense_path(window: Window, shape: Ints, weight: jax.Array, count: int) -> Any:
    positions = count // math.prod(weight.shape[1:])
    if winograd.suits(window, shape, len(weight)):
        return _winograd
    if window.is_small and weight.size >= MIN_HEAVY_WEIGHT and positions <= len(weight):
        return _heavy
    large = count >= MIN_DENSE_COLUMNS and positions >= MIN_DENSE_POSITIONS
    # Along one axis, XLA's own is as quick.
    return _dense if large and window.rank > 1 and columns.suit(window, shape) else plain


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


# Pointwise. Wins as a matmul for each example, where XLA moves the channels to the end and back.


def _mix(matrix: jax.Array, x: jax.Array) -> jax.Array:
    y = jnp.broadcast_to(matrix, (len(x), *matrix.shape)) @ jax.lax.collapse(x, 2)
    return y.reshape(*y.shape[:2], *x.shape[2:])


def _pointwise_forward(window: Window, x: jax.Array, weight: jax.Array) -> Any:
    return _mix(weight.reshape(weight.shape[:2]), x), []


def _pointwise_backward(window: Window, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> Any:
    x, weight = arrays
    products = widen(jax.lax.collapse(dy, 2)) @ widen(jax.lax.collapse(x, 2)).mT
    d_weight = products.sum(0).reshape(weight.shape).astype(weight.dtype)
    return [_mix(weight.reshape(weight.shape[:2]).T, dy), d_weight]


_pointwise = Tuned(plain, _pointwise_forward, _pointwise_backward, inexact=2)


# Dense. Wins by the matmuls of `columns` in the backward pass.


def _dense_backward(window: Window, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> Any:
    (x, weight), axis, last = arrays, window.channel_axis, window.replace(channels_last=True)
    if max(window.stride) > 1:
        dx = columns.input_gradient(window, x.shape, weight, dy)
    else:
        pull = jax.vjp(lambda x: plain(last, x, weight), jnp.moveaxis(x, axis, -1))[1]
        dx = jnp.moveaxis(pull(jnp.moveaxis(dy, axis, -1))[0], -1, axis)
    return [dx, columns.weight_gradient(window, x, dy)]


_dense = Tuned(plain, lambda *args: (plain(*args), []), _dense_backward, inexact=2)
_winograd = Tuned(plain, winograd.forward, winograd.backward, inexact=2)


# Heavy: a weight larger than the unfolded input. Wins by using the weight as it is stored, which
# XLA would rearrange on every call. Here the channels come first and the examples last.


def _examples_last(window: Window, x: jax.Array) -> jax.Array:
    return x.transpose(window.channel_axis, *window.axes, 0)


def _examples_first(window: Window, x: jax.Array) -> jax.Array:
    return x.transpose(window.around(range(1, x.ndim - 1), x.ndim - 1, 0))


@sealed
def _unfolded(window: Window, x: jax.Array) -> jax.Array:
    return jnp.stack(taps(window, x), 1).reshape(len(x) * window.size, -1)


def _heavy_forward(window: Window, x: jax.Array, weight: jax.Array) -> Any:
    last, turned = window.replace(channels_last=True), _examples_last(window, x)
    y = jax.lax.collapse(weight, 1) @ _unfolded(*_padded(last, turned))
    y = y.reshape(-1, *window.output_space(x.shape), len(x))
    return _examples_first(window, y).astype(x.dtype), []


@sealed
def _heavy_backward(window: Window, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> Any:
    last, weight = window.replace(channels_last=True), arrays[1]
    x, dy = (_examples_last(window, widen(a)) for a in (arrays[0], dy))
    rows = jax.lax.collapse(dy, 1)
    d_weight = rows @ _unfolded(*_padded(last, x)).T
    parts = outer_sum(jax.lax.collapse(widen(weight), 1), rows)
    dx = _gathered(last, x.shape, parts.reshape(len(x), window.size, *dy.shape[1:]))
    gradients = _examples_first(window, dx), d_weight.reshape(weight.shape)
    return [gradient.astype(weight.dtype) for gradient in gradients]


@sealed
def _gathered(window: Window, shape: Any, parts: jax.Array) -> jax.Array:
    return spread(window, shape, lambda index, shift: shift(parts[:, index]))


_heavy = Tuned(plain, _heavy_forward, _heavy_backward, inexact=2)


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

    d_weight = columns.sum_over_blocks(block, DEPTHWISE_BLOCK, x, dy).reshape(weight.shape)
    dx = spread(window, x.shape, lambda index, shift: shift(dy) * weights[index])
    return [dx.astype(x.dtype), d_weight.astype(weight.dtype)]


_depthwise = Tuned(plain, _depthwise_forward, _depthwise_backward, inexact=2)
