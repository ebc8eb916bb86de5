"""The values that sequence layers pass each other, and how they count positions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.core.errors import ShapeError, describe
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.segments import Counts, count_valid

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

    A slot that is empty or holds padding is not valid. `positions [..., slots]` rises by one with
    each valid slot, and is 0 where a document begins; without it, one begins at the first.
    """

    values: jax.Array
    valid: jax.Array
    positions: jax.Array | None = None


def sequence(x: Any, name: str = "input", features: int | str = "features") -> jax.Array:
    return inputs.floats(x, "time", features, name=name)


def without_bad_padding(x: jax.Array, mask_pad: Any, name: str = "mask_pad") -> jax.Array:
    """`x [..., T, features]`, finite at padded positions, where a NaN would spoil the gradients."""
    if mask_pad is None:
        return x
    padded = inputs.mask(mask_pad, name, x.shape[:-2], x.shape[-2:-1])
    return jnp.where(~padded[..., None] | jnp.isfinite(x), x, 0)


def cached_counts(cached: Cached) -> Counts:
    """The counts of the slots. A document whose beginning was dropped has `first` below 0."""
    *batch, slots, _ = sequence(cached.values, "cached values").shape
    valid = inputs.mask(cached.valid, "Cached.valid", batch, [slots])
    order = count_valid(valid)
    if cached.positions is None:
        return Counts(valid, order, None)
    at = inputs.integers(cached.positions, "Cached.positions").astype(jnp.int32)
    return Counts(valid, order, order - inputs.fitted(at, "Cached.positions", batch, [slots]))


def query_positions(key_positions: jax.Array, queries: int, step: int = 1) -> jax.Array:
    """Queries line up with the last keys. If they outnumber the keys, they go on by `step`."""
    keys = key_positions.shape[-1]
    if queries <= keys:
        return key_positions[..., keys - queries :]
    beyond = step * jnp.arange(1, queries - keys + 1, dtype=jnp.int32)
    end = key_positions[..., -1:].sum(-1, keepdims=True, dtype=jnp.int32) - (keys == 0)
    return jnp.concatenate([key_positions, end + inputs.last_axis(beyond, end)], -1)


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def buffer_like(x: jax.Array, slots: int) -> jax.Array:
    return jnp.zeros_like(x, shape=(*x.shape[:-2], slots, x.shape[-1]))


def for_buffer(x: jax.Array, buffer: jax.Array) -> jax.Array:
    """The chunk `x` in the dtype of the cache that will hold it."""
    if x.shape[:-2] + x.shape[-1:] != buffer.shape[:-2] + buffer.shape[-1:]:
        raise ShapeError(f"got the chunk {describe(x)}, but init_cache made {describe(buffer)}")
    if jnp.promote_types(x.dtype, buffer.dtype) != buffer.dtype:
        raise ShapeError(f"got {x.dtype} for a {buffer.dtype} cache: pass dtype= to init_cache")
    return x.astype(buffer.dtype)


def sharded_like(buffer: jax.Array, x: jax.Array) -> jax.Array:
    """A cache on the explicit mesh axes of the chunk `x`, of which `init_cache` knows nothing."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(buffer, sharding) if sharding.mesh.explicit_axes else buffer


def require_room(m: Module, start: jax.Array, chunk: int, max_length: Any) -> jax.Array:
    """Which of a chunk's positions lie within `max_length`: `[chunk]`."""
    fits = start + jnp.arange(chunk) < max_length
    m.require(fits, "the stream has outgrown the max_length={} of its init_cache", max_length)
    return fits
