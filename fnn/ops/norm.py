"""Normalisation."""

from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, is_large, sealed

MIN_ELEMENTS = 2**16


def moments(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Mean and biased variance, with the axes kept. One pass would lose a large mean's digits."""
    x = widen(x)
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def standardise(x: jax.Array, mean: jax.Array, variance: jax.Array, epsilon: float) -> jax.Array:
    return (widen(x) - mean) * jax.lax.rsqrt(widen(variance) + epsilon)


def layer_norm(
    epsilon: float, x: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """Normalises the last axis."""
    return (_tuned if is_large(x.size, MIN_ELEMENTS) else plain)(epsilon, x, weight, bias)


def plain(epsilon: float, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    y = standardise(x, *moments(x, (-1,)), epsilon) * jnp.broadcast_to(weight, x.shape)
    return (y if bias is None else y + jnp.broadcast_to(bias, x.shape)).astype(x.dtype)


# Wins by the closed form of the gradient, and by saving nothing of the input's size.


@sealed
def _forward(epsilon: float, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> Any:
    rows = x.reshape(-1, x.shape[-1])
    return plain(epsilon, rows, weight, bias).reshape(x.shape), moments(rows, (-1,))


@sealed
def _backward(epsilon: float, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    (x, weight, bias), (mean, variance) = arrays, saved
    rows, dy = (widen(a).reshape(-1, x.shape[-1]) for a in (x, dy))
    unit = standardise(rows, mean, variance, epsilon)
    both, share = dy * unit, weight.astype(dy.dtype)[:, None] / x.shape[-1]
    dx = (dy * weight[None] - dy @ share - unit * (both @ share)) * jax.lax.rsqrt(
        variance + epsilon
    )
    gradients = [dx.reshape(x.shape).astype(x.dtype), both.sum(0).astype(weight.dtype)]
    return gradients + ([] if bias is None else [dy.sum(0).astype(bias.dtype)])


_tuned = Tuned(plain, _forward, _backward, inexact=3)
