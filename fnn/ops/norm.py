"""Normalisation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, is_large, sealed

MIN_ELEMENTS = 2**16


class Norm(NamedTuple):
    """Normalisation over `axes`. One that is not `centred` divides by the root mean square."""

    axes: tuple[int, ...]
    epsilon: float
    centred: bool = True


def moments(norm: Norm, x: jax.Array) -> tuple[Any, jax.Array]:
    """Mean and biased variance, with the axes kept. One pass would lose a large mean's digits."""
    x = widen(x)
    mean = x.mean(norm.axes, keepdims=True) if norm.centred else 0
    return mean, jnp.square(x - mean).mean(norm.axes, keepdims=True)


def standardise(x: jax.Array, mean: Any, variance: jax.Array, epsilon: float) -> jax.Array:
    return (widen(x) - mean) * jax.lax.rsqrt(widen(variance) + epsilon)


def layer_norm(norm: Norm, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Normalises the last axis."""
    large = is_large(x.size, MIN_ELEMENTS) and norm.centred
    return (_tuned if large else plain)(norm, x, weight, bias)


def plain(norm: Norm, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    y = standardise(x, *moments(norm, x), norm.epsilon) * jnp.broadcast_to(weight, x.shape)
    return (y if bias is None else y + jnp.broadcast_to(bias, x.shape)).astype(x.dtype)


# Wins by the closed form of the gradient, and by saving nothing of the input's size.


@sealed
def _forward(norm: Norm, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> Any:
    rows = x.reshape(-1, x.shape[-1])
    return plain(norm, rows, weight, bias).reshape(x.shape), moments(norm, rows)


@sealed
def _backward(norm: Norm, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    (x, weight, bias), (mean, variance) = arrays, saved
    rows, dy = (widen(a).reshape(-1, x.shape[-1]) for a in (x, dy))
    unit = standardise(rows, mean, variance, norm.epsilon)
    both, share = dy * unit, weight.astype(dy.dtype)[:, None] / x.shape[-1]
    dx = (dy * weight[None] - dy @ share - unit * (both @ share)) * jax.lax.rsqrt(
        variance + norm.epsilon
    )
    gradients = [dx.reshape(x.shape).astype(x.dtype), both.sum(0).astype(weight.dtype)]
    return gradients + ([] if bias is None else [dy.sum(0).astype(bias.dtype)])


_tuned = Tuned(plain, _forward, _backward, inexact=3)
