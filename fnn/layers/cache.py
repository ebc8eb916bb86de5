"""`Cache`: the latest positions of a stream."""

from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.fields import Size
from fnn.core.module import Module
from fnn.layers import inputs, sequences
from fnn.layers.sequences import Cached, KeyQueryValue
from fnn.ops.numerics import nan_unless

__all__ = ["Cache"]


class Cache(Config):
    """Appends each chunk `[..., time, features]` to a buffer, and gives the last `limit` positions.

    The result is a `Cached` of fixed shape, so a decoding step compiles once. Of a `KeyQueryValue`
    it caches the key and value. The buffer comes from `init_cache`; in a full pass there is none,
    and the `Cached` holds the whole input. `Window(n)` on chunks of `c` needs `limit >= n + c`.
    """

    limit: Size

    def forward(self, m: Module, x: Any, *, mask_pad: Any = None) -> Any:
        if isinstance(x, KeyQueryValue):
            key, value = (self.forward(m, part, mask_pad=mask_pad) for part in (x.key, x.value))
            return KeyQueryValue(key, x.query, value)
        if isinstance(x, tuple | list):
            return tuple(self.forward(m, item, mask_pad=mask_pad) for item in x)
        x = sequences.sequence(x)
        valid = jnp.broadcast_to(sequences.valid_positions(x, mask_pad), x.shape[:-1])
        stream = m.stream(lambda max_length: self._empty(x, max_length))
        if stream is None:
            return Cached(x, valid, sequences.count_positions(valid))
        past, keep = stream
        fits = sequences.require_room(m, past["length"], x.shape[-2], past["max_length"])
        chunk = nan_unless(
            inputs.last_axis(fits[:, None], x), sequences.for_buffer(x, past["values"])
        )
        positions = past["positions"][..., -1:] + 1 + sequences.count_positions(valid)
        slots = past["valid"].shape[-1]
        new = {
            "values": jnp.concatenate([past["values"], chunk], -2)[..., -slots:, :],
            "valid": jnp.concatenate([past["valid"], valid], -1)[..., -slots:],
            "positions": jnp.concatenate([past["positions"], positions], -1)[..., -slots:],
        }
        keep(past | new | {"length": past["length"] + x.shape[-2]})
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
