"""Rotary position encoding."""

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ops.numerics import widen


def rotate(x: jax.Array, positions: jax.Array, width: int, theta: float, halves: bool) -> jax.Array:
    """Turns each `width`-wide head of `x [..., T, n * width]` by its `positions [..., T]`."""
    wide = widen(x)
    frequencies = (theta ** (-np.arange(0, width, 2) / width)).astype(wide.dtype)
    angles = jnp.tensordot(positions.astype(wide.dtype), frequencies, 0, precision="highest")
    angles = jnp.expand_dims(angles, [*range(x.ndim - 1 - positions.ndim), -2])
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    pair_axis, pair_shape = (-2, (2, width // 2)) if halves else (-1, (width // 2, 2))
    u, v = jnp.unstack(
        wide.reshape(*x.shape[:-1], x.shape[-1] // width, *pair_shape), axis=pair_axis
    )
    turned = jnp.stack([u * cos - v * sin, u * sin + v * cos], pair_axis)
    return turned.reshape(x.shape).astype(x.dtype)
