"""Max pooling."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.naming import operation
from fnn.ops.tuning import Tuned, is_large, sealed
from fnn.ops.windows import Window, spread, taps

MIN_ELEMENTS = 2**12


@operation
def max_pool(window: Window, x: jax.Array) -> jax.Array:
    """The maximum of each window. The first of equal values gets the gradient, as in PyTorch."""
    tuned = window.is_small and is_large(x.size, MIN_ELEMENTS)
    return (_tuned if tuned else plain)(window, x)


def plain(window: Window, x: jax.Array) -> jax.Array:
    if max(window.dilation) > 1:  # reduce_window has no gradient for these
        return functools.reduce(
            lambda best, tap: jnp.where(_beats(tap, best), tap, best), taps(window, x, -jnp.inf)
        )
    return window.reduce(x, -jnp.inf, jax.lax.max)


def _beats(tap: jax.Array, best: jax.Array) -> jax.Array:
    return (tap > best) | jnp.isnan(tap)


# Wins because the stock backward pass, select-and-scatter, is a scalar loop on a CPU. It works with
# channels last, as XLA's convolutions do: there the strides fall between whole vectors.


@sealed
def _winners(window: Window, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    slices = taps(window, x, -jnp.inf)
    y = functools.reduce(jnp.maximum, slices)
    winner = jnp.full(y.shape, len(slices) - 1, jnp.uint8)
    for index, tap in reversed(list(enumerate(slices[:-1]))):
        winner = jnp.where((tap == y) | jnp.isnan(tap), jnp.uint8(index), winner)
    return y, winner


@sealed
def _route(window: Window, shape: Any, winner: jax.Array, dy: jax.Array) -> jax.Array:
    return spread(window, shape, lambda i, shift: jnp.where(shift(winner) == i, shift(dy), 0))


def _forward(window: Window, x: jax.Array) -> tuple[jax.Array, Any]:
    last = window.replace(channels_last=True)
    y, winner = _winners(last, jnp.moveaxis(x, window.channel_axis, -1))
    return jnp.moveaxis(y, -1, window.channel_axis), [winner]


def _backward(window: Window, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    x, dy = (jnp.moveaxis(a, window.channel_axis, -1) for a in (arrays[0], dy))
    dx = _route(window.replace(channels_last=True), x.shape, saved[0], dy)
    return [jnp.moveaxis(dx, -1, window.channel_axis)]


_tuned = Tuned(plain, _forward, _backward)
