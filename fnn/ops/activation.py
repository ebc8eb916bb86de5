"""Activation functions."""

import jax

from fnn.ops.numerics import widen


def gelu(x: jax.Array, approximate: bool = False) -> jax.Array:
    return jax.nn.gelu(widen(x), approximate).astype(x.dtype)
