"""`Cache`: the latest positions of a stream."""

from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.fields import Size
from fnn.core.module import Module
from fnn.layers import inputs, segments, sequences
from fnn.layers.sequences import Cached, KeyQueryValue
from fnn.ops.numerics import nan_unless

__all__ = ["Cache"]


class Cache(Config):
    """Appends each chunk `[..., time, features]` to a buffer, and gives the last `limit` positions.

    The result is a `Cached` of fixed shape, so a decoding step compiles once. Of a `KeyQueryValue`
    it caches the key and value. The buffer comes from `init_cache`; in a full pass there is none,
    and the `Cached` holds the whole input. `Window(n)` on chunks of `c` needs `limit >= n + c`.

    Each chunk shifts the whole buffer. `Attention` streams without a `Cache` too, and faster.
    """

    limit: Size

    def forward(self, m: Module, x: Any, *, mask_pad: Any = None, segment_ids: Any = None) -> Any:
        def cached(item: Any) -> Any:
            return self.forward(m, item, mask_pad=mask_pad, segment_ids=segment_ids)

        if isinstance(x, KeyQueryValue):
            return KeyQueryValue(cached(x.key), x.query, cached(x.value))
        if isinstance(x, tuple | list):
            return tuple(map(cached, x))
        *batch, length, _ = (x := sequences.sequence(x)).shape
        counts = segments.counts(m, batch, length, mask_pad, segment_ids)
        everywhere = jnp.ones_like(x.sum(-1), bool)  # sharded as the input is
        valid = everywhere if counts.valid is None else everywhere & counts.valid
        positions = jnp.where(everywhere, counts.positions, 0)
        stream = m.stream(lambda max_length: self._empty(x, max_length))
        if stream is None:
            return Cached(x, valid, positions)
        past, keep = stream
        fits = sequences.require_room(m, past["length"], length, past["max_length"])
        values = sequences.for_buffer(x, past["values"])
        values = nan_unless(inputs.last_axis(fits[:, None], x), values)
        chunk = {"values": values, "valid": valid, "positions": positions}
        past |= {name: sequences.sharded_like(past[name], new) for name, new in chunk.items()}
        # Padding moves to the front, so that it is dropped before any live entry is.
        kept = jnp.argsort(past["valid"], -1, stable=True)[..., length:]

        def shifted(old: jax.Array, new: jax.Array) -> jax.Array:
            axis, at = len(batch), jnp.expand_dims(kept, range(kept.ndim, old.ndim))
            new = jax.lax.slice_in_dim(new, max(length - self.limit, 0), None, axis=axis)
            return jnp.concatenate([jnp.take_along_axis(old, at, axis), new], axis)

        new = {name: shifted(past[name], entries) for name, entries in chunk.items()}
        keep(past | new | {"length": past["length"] + length})
        return Cached(new["values"].astype(x.dtype), new["valid"], new["positions"])

    def _empty(self, x: jax.Array, max_length: int) -> dict[str, jax.Array]:
        shape = (*x.shape[:-2], self.limit)
        return {
            "values": sequences.buffer_like(x, self.limit),
            "valid": jnp.zeros(shape, bool),
            "positions": jnp.full(shape, -1, jnp.int32),
            "length": jnp.int32(0),
            "max_length": jnp.int32(max_length),
        }
