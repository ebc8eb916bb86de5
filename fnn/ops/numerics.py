"""Small helpers that several ops share."""

from typing import Any

import jax
import jax.numpy as jnp


def widen(x: jax.Array) -> jax.Array:
    """`x` in at least float32, for sums and statistics."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def nan_unless(ok: Any, x: jax.Array) -> jax.Array:
    """`x`, with NaN where `ok` is false. As a product, it spoils the gradient too."""
    return x * jnp.where(ok, 1, jnp.nan).astype(x.dtype)


def as_index(ids: jax.Array) -> jax.Array:
    """Integers in a signed type that can hold any axis's size."""
    return ids.astype(jnp.int64 if ids.dtype.itemsize == 8 else jnp.int32)
