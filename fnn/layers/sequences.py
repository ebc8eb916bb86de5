"""The values that sequence layers pass each other, and how they count positions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.core.errors import ShapeError, describe
from fnn.core.module import Module
from fnn.layers import inputs

__all__ = ["Cached", "KeyQueryValue"]


class KeyQueryValue(NamedTuple):
    """What `KQV` gives and `Attention` takes, in Burn's order. Build it by keyword."""

    key: Any
    query: Any
    value: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cached:
    """What `Cache` gives: `values [..., slots, features]`, oldest first, and `valid [..., slots]`.

    A slot that is empty or holds padding is not valid. `positions [..., slots]` says where
    each stood in the stream; without it, they count from the first valid slot.
    """

    values: jax.Array
    valid: jax.Array
    positions: jax.Array | None = None


def sequence(x: Any, name: str = "input", features: int | str = "features") -> jax.Array:
    return inputs.floats(x, "time", features, name=name)


def valid_positions(x: jax.Array, mask_pad: Any) -> jax.Array:
    """Which positions of `x [..., T, features]` are not padding. Batch axes may have size 1."""
    if mask_pad is None:
        return jnp.ones((1,) * (x.ndim - 2) + x.shape[-2:-1], bool)
    return ~inputs.mask(mask_pad, "mask_pad", x.shape[:-2], x.shape[-2:-1])


def count_positions(valid: jax.Array) -> jax.Array:
    """Positions that skip padding. A padded one repeats the position before it, or is -1."""
    return jnp.cumsum(valid, -1, dtype=jnp.int32) - 1


def own_positions(x: jax.Array, mask_pad: Any) -> jax.Array:
    """The positions of `x [..., T, features]` in a full pass."""
    if mask_pad is not None:
        return count_positions(valid_positions(x, mask_pad))
    return jnp.expand_dims(jnp.arange(x.shape[-2], dtype=jnp.int32), range(x.ndim - 2))


def cached_positions(cached: Cached) -> jax.Array:
    return count_positions(cached.valid) if cached.positions is None else cached.positions


def query_positions(key_positions: jax.Array, queries: int) -> jax.Array:
    """Queries line up with the last keys. If they outnumber the keys, they go on counting."""
    keys = key_positions.shape[-1]
    if queries <= keys:
        return key_positions[..., keys - queries :]
    beyond = inputs.last_axis(jnp.arange(1, queries - keys + 1, dtype=jnp.int32), key_positions)
    return jnp.concatenate([key_positions, key_positions[..., -1:] + beyond], -1)


def buffer_like(x: jax.Array, slots: int) -> jax.Array:
    return jnp.zeros_like(x, shape=(*x.shape[:-2], slots, x.shape[-1]))


def for_buffer(x: jax.Array, buffer: jax.Array) -> jax.Array:
    """The chunk `x` in the dtype of the cache that will hold it."""
    if x.shape[:-2] + x.shape[-1:] != buffer.shape[:-2] + buffer.shape[-1:]:
        raise ShapeError(f"got the chunk {describe(x)}, but init_cache made {describe(buffer)}")
    if jnp.promote_types(x.dtype, buffer.dtype) != buffer.dtype:
        raise ShapeError(f"got {x.dtype} for a {buffer.dtype} cache: pass dtype= to init_cache")
    return x.astype(buffer.dtype)


def require_room(m: Module, start: jax.Array, chunk: int, max_length: Any) -> jax.Array:
    """Which of a chunk's positions lie within `max_length`: `[chunk]`."""
    fits = start + jnp.arange(chunk) < max_length
    m.require(fits, "the stream has outgrown the max_length={} of its init_cache", max_length)
    return fits
