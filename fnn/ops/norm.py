"""Normalisation."""

import jax
import jax.numpy as jnp

from fnn.ops.numerics import widen


def moments(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Mean and biased variance, with the axes kept. Two passes, as one loses a large mean's digits."""
    x = widen(x)
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def standardise(x: jax.Array, mean: jax.Array, variance: jax.Array, epsilon: float) -> jax.Array:
    return (widen(x) - mean) * jax.lax.rsqrt(widen(variance) + epsilon)


def layer_norm(epsilon: float, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    y = standardise(x, *moments(x, (-1,)), epsilon) * jnp.broadcast_to(weight, x.shape)
    return (y if bias is None else y + jnp.broadcast_to(bias, x.shape)).astype(x.dtype)
