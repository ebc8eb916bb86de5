"""Max pooling."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.tuning import Tuned
from fnn.ops.windows import Window, spread, taps

MAX_TAPS = 49  # each tap is a slice of its own, so larger windows take long to compile


def max_pool(window: Window, x: jax.Array) -> jax.Array:
    """The maximum of each window. The first of equal values gets the gradient, as in PyTorch."""
    return _tuned(window, x) if window.size <= MAX_TAPS else plain(window, x)


def plain(window: Window, x: jax.Array) -> jax.Array:
    if max(window.dilation) > 1:  # reduce_window has no gradient for these
        return functools.reduce(
            lambda best, tap: jnp.where(_beats(tap, best), tap, best), taps(window, x, -jnp.inf)
        )
    kernel, stride = window.around(window.kernel, 1, 1), window.around(window.stride, 1, 1)
    padding = window.around(window.padding, (0, 0), (0, 0))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, kernel, stride, padding)


def _beats(tap: jax.Array, best: jax.Array) -> jax.Array:
    return (tap > best) | jnp.isnan(tap)


# Wins because the stock backward pass, select-and-scatter, is a scalar loop on a CPU.


def _forward(window: Window, x: jax.Array) -> tuple[jax.Array, Any]:
    slices = taps(window, x, -jnp.inf)
    y = functools.reduce(jnp.maximum, slices)
    winner = jnp.full(y.shape, len(slices) - 1, jnp.uint8)
    for index, tap in reversed(list(enumerate(slices[:-1]))):
        winner = jnp.where((tap == y) | jnp.isnan(tap), jnp.uint8(index), winner)
    return y, [winner]


def _backward(window: Window, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    [x], [winner] = arrays, saved
    return [spread(window, x.shape, lambda i, shift: jnp.where(shift(winner) == i, shift(dy), 0))]


_tuned = Tuned(plain, _forward, _backward)
