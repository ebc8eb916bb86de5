"""Position encodings made of sines and cosines."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ops.numerics import widen


def _angles(positions: jax.Array, width: int, theta: float, stretch: Any = 1) -> jax.Array:
    """Float `positions [...]` times the frequency of each pair of features: `[..., width / 2]`."""
    frequencies = (theta ** (-np.arange(0, width, 2) / width) / stretch).astype(positions.dtype)
    return positions[..., None] * np.expand_dims(frequencies, tuple(range(positions.ndim)))


def sinusoids(positions: jax.Array, width: int, theta: float) -> jax.Array:
    """The sine and cosine of each angle in turn: `[..., width]`."""
    angles = _angles(positions, width, theta)
    return jax.lax.collapse(jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1), -2)


def rotate(
    x: jax.Array,
    positions: jax.Array,
    width: int,
    theta: float,
    halves: bool,
    stretch: Any = 1,
    gain: float = 1,
) -> jax.Array:
    """Turns each `width`-wide head of `x [..., T, n * width]` by its `positions [..., T]`.

    Each pair of features turns `stretch` times slower, and the result is `gain` times as long.
    """
    wide = widen(x)
    angles = _angles(positions.astype(wide.dtype), width, theta, np.asarray(stretch))[..., None, :]
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    pair_axis, pair_shape = (-2, (2, width // 2)) if halves else (-1, (width // 2, 2))
    u, v = jnp.unstack(
        wide.reshape(*x.shape[:-1], x.shape[-1] // width, *pair_shape), axis=pair_axis
    )
    turned = jnp.stack([u * cos - v * sin, u * sin + v * cos], pair_axis)
    return turned.reshape(x.shape).astype(x.dtype)
