"""Position encodings made of sines and cosines."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ops.linear import lookup
from fnn.ops.numerics import widen
from fnn.ops.tuning import choose, is_large, sealed

MIN_ANGLES = 2**9  # fewer are quicker to compute again for each head than to store


class Positions(NamedTuple):
    """Integers `at [..., time]`, and what is known of them while tracing."""

    at: jax.Array
    below: int | None = None  # all lie from 0 to below this
    in_order: bool = False  # they are exactly 0, 1, ..., `below` - 1


def frequencies(width: int, theta: float) -> np.ndarray:
    """The angle per position of each pair of features."""
    return theta ** (-np.arange(0, width, 2) / width)


def waves(positions: Positions, rates: np.ndarray, limit: int, dtype: Any) -> jax.Array:
    """The sine and cosine of each position times each rate: `[..., time, rates, 2]`.

    A position that is not from 0 to below `limit` gives NaN.
    """
    at, rates = positions.at, rates.astype(jnp.promote_types(dtype, jnp.float32))
    if positions.below is not None and positions.below <= limit:
        # A constant table: a sine costs many times more than what is done with it.
        table = _sin_and_cos(np, np.arange(positions.below, dtype=rates.dtype)[:, None] * rates)
        if positions.in_order:
            return jnp.expand_dims(table, range(at.ndim - 1))
        rows = lookup(None, jnp.asarray(table.reshape(len(table), -1)), at)
        return rows.reshape(*at.shape, *table.shape[1:])
    at = jnp.where((at >= 0) & (at < limit), at.astype(rates.dtype), jnp.nan)
    angles = at[..., None] * np.expand_dims(rates, tuple(range(at.ndim)))
    if is_large(angles.size, MIN_ANGLES):
        return choose(_sin_and_cos, _computed_once, jnp, angles)
    return _sin_and_cos(jnp, angles)


def _sin_and_cos(library: Any, angles: Any) -> Any:
    return library.stack([library.sin(angles), library.cos(angles)], -1)


_computed_once = sealed(_sin_and_cos)  # wins because XLA would repeat each sine in every head


def rotate(x: jax.Array, turns: jax.Array, halves: bool) -> jax.Array:
    """Turns the pairs of features in each head of `x [..., T, n * width]` by `turns`.

    Those are `waves` of shape `[..., T, width / 2, 2]`.
    """
    sin, cos = jnp.unstack(turns[..., None, :, :], axis=-1)
    pairs = turns.shape[-2]
    pair_axis, pair_shape = (-2, (2, pairs)) if halves else (-1, (pairs, 2))
    heads = widen(x).reshape(*x.shape[:-1], x.shape[-1] // (2 * pairs), *pair_shape)
    u, v = jnp.unstack(heads, axis=pair_axis)
    turned = jnp.stack([u * cos - v * sin, u * sin + v * cos], pair_axis)
    return turned.reshape(x.shape).astype(x.dtype)
