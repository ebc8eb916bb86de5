"""Dropout masks: a hash of the key and of each element's global index.

Threefry costs several times the rest of a dropout layer. This hash is a few integer operations
that fuse into their consumer, and any block of a mask can be made alone, as attention needs.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ops.numerics import widen

_BITS = 24  # a float32 probability holds no more


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which each input bit reaches each output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@jax.jit
def seed(key: jax.Array) -> jax.Array:
    """Two well-mixed words, each of which depends on the whole key."""
    words = jax.random.key_data(key)
    first = _mix(words[0] + _mix(words[-1] + np.uint32(0x9E3779B9)))
    return jnp.stack([first, _mix(words[-1] + first)])


def flat_index(shape: Sequence[Any]) -> jax.Array:
    """Each element's row-major index, built from iotas so that it shards without a reshape."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


def fingerprint(x: jax.Array) -> jax.Array:
    """The same hash, of every element and its place. It is never 0."""
    bits = jax.lax.bitcast_convert_type(widen(jax.lax.stop_gradient(x)), jnp.uint32)
    return _mix(bits ^ _mix(flat_index(bits.shape))).sum(dtype="uint32") | 1


def kept(seed: jax.Array, prob: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Whether the elements at uint32 `rows [...]` and `columns [n]` survive: `[..., n]`."""
    row_bits = _mix(rows + seed[0])[..., None]
    column_bits = jnp.expand_dims(columns * np.uint32(0x9E3779B1) + seed[1], range(rows.ndim))
    threshold = jnp.round(prob.astype(jnp.float32) * 2**_BITS).astype(jnp.uint32)
    return _mix(row_bits ^ column_bits) >> (32 - _BITS) >= threshold


def gain(prob: jax.Array) -> jax.Array:
    """What the survivors are scaled by. It is finite at `prob=1`, where there are none."""
    return 1 / jnp.where(prob == 1, 1, 1 - prob)


@jax.jit
def dropout(x: jax.Array, key: jax.Array, prob: jax.Array) -> jax.Array:
    """Zeroes each element with probability `prob`, and scales the rest by `1 / (1 - prob)`."""
    if x.ndim == 0:
        return dropout(x[None], key, prob)[0]
    mask = kept(seed(key), prob, flat_index(x.shape[:-1]), flat_index(x.shape[-1:]))
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return jnp.where(mask, (x.astype(wide) * gain(prob).astype(wide)).astype(x.dtype), 0)
