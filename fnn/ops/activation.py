"""Activation functions."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, is_large

MIN_ELEMENTS = 2**16


# These select where jax.nn takes maxima, which would halve or move the gradient at a kink.


def leaky_relu(x: jax.Array, slope: Any) -> jax.Array:
    return jnp.where(x > 0, x, slope * x)


def unit_clip(x: jax.Array, slope: float, offset: float) -> jax.Array:
    """`slope * x + offset`, held between 0 and 1."""
    scaled = slope * x  # compared alone, as a fused multiply-add would round the kinks away
    return jnp.where(scaled <= -offset, 0, jnp.where(scaled >= 1 - offset, 1, scaled + offset))


def shrink(x: jax.Array, threshold: float, amount: float) -> jax.Array:
    return jnp.where(jnp.abs(x) <= threshold, 0, jnp.where(x > 0, x - amount, x + amount))


def gelu(x: jax.Array, approximate: bool = False) -> jax.Array:
    if approximate:
        return jax.nn.gelu(widen(x), approximate=True).astype(x.dtype)
    return (_tuned if is_large(x.size, MIN_ELEMENTS) else plain)(None, x)


def _normal_cdf(x: jax.Array) -> jax.Array:
    # PyTorch's form. The erfc in jax.nn.gelu costs three times as much.
    return 0.5 * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def plain(_: None, x: jax.Array) -> jax.Array:
    return (widen(x) * _normal_cdf(widen(x))).astype(x.dtype)


# Wins by saving only the input: stock code keeps two more arrays of its size.


def _backward(_: None, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    # Through -x, or XLA would share the forward pass's erf and keep it in memory until now.
    x = widen(arrays[0])
    slope = 1 - _normal_cdf(-x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return [(dy * slope).astype(dy.dtype)]


_tuned = Tuned(plain, lambda _, x: (plain(None, x), []), _backward)
