"""Position encodings."""

import dataclasses
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ShapeError, describe
from fnn.core.fields import Positive, Require, Size
from fnn.core.module import Module
from fnn.layers import inputs, sequences
from fnn.layers.sequences import Cached, KeyQueryValue
from fnn.ops.numerics import as_index, nan_unless
from fnn.ops.rotary import rotate

__all__ = ["Rotary"]


def positions_of(m: Module, x: jax.Array, positions: Any, mask_pad: Any) -> jax.Array:
    """The given `positions`, or a count that skips padding and goes on from chunk to chunk."""
    batch, length = x.shape[:-2], x.shape[-2]
    counted = sequences.own_positions(x, mask_pad)
    if stream := m.stream(lambda _: {"next": jnp.zeros((*batch, 1), jnp.int32)}):
        past, keep = stream
        if past["next"].shape[:-1] != batch:
            wanted = list(past["next"].shape[:-1])
            raise ShapeError(f"got the chunk {describe(x)}, but init_cache saw a batch of {wanted}")
        counted = past["next"] + counted
        keep({"next": counted[..., -1:] + 1 if length else past["next"]})
    if positions is None:
        return jnp.maximum(counted, 0)
    given = as_index(inputs.integers(positions, "positions"))
    given = inputs.fitted(given, "positions", batch, [length])
    return (
        given if mask_pad is None else jnp.where(sequences.valid_positions(x, mask_pad), given, 0)
    )


class Rotary(Config):
    """Rotary position encoding of `[..., time, heads * d_model]`; `d_model` is one head's width.

    Of a `KeyQueryValue` it turns the key and the query. `pairs="Adjacent"` turns elements `2i` and
    `2i + 1` together, as Burn does; `"Halves"` pairs `i` with `i + d_model / 2`, as Llama's weights
    need. The side input `positions [..., time]` replaces the count, which skips `mask_pad`.
    """

    max_sequence_length: Size
    d_model: Annotated[Size, Require(lambda n: n % 2 == 0, "an even width")]
    _: KW_ONLY
    theta: Positive = 10000.0
    pairs: Literal["Adjacent", "Halves"] = "Adjacent"

    def forward(self, m: Module, x: Any, *, positions: Any = None, mask_pad: Any = None) -> Any:
        if isinstance(x, KeyQueryValue):
            key, at = self._turn_all(m, x.key, positions, mask_pad)
            query = sequences.sequence(x.query, "query")
            query = self._turn(m, query, sequences.query_positions(at, query.shape[-2]))
            return KeyQueryValue(key, query, x.value)
        if isinstance(x, tuple | list):
            return tuple(
                self.forward(m, item, positions=positions, mask_pad=mask_pad) for item in x
            )
        return self._turn_all(m, x, positions, mask_pad)[0]

    def _turn_all(self, m: Module, x: Any, positions: Any, mask_pad: Any) -> tuple[Any, jax.Array]:
        if not isinstance(x, Cached):
            at = positions_of(m, sequences.sequence(x), positions, mask_pad)
            return self._turn(m, x, at), at
        if positions is not None:
            raise ShapeError("got positions for cached values: put Rotary before Cache to use them")
        at = jnp.maximum(sequences.cached_positions(x), 0)
        return dataclasses.replace(x, values=self._turn(m, x.values, at)), at

    def _turn(self, m: Module, x: jax.Array, at: jax.Array) -> jax.Array:
        if x.shape[-1] % self.d_model:
            raise ShapeError(f"got {describe(x)}, wanted a last axis that {self.d_model} divides")
        ok = (at >= 0) & (at < self.max_sequence_length)
        limit = f"max_sequence_length={self.max_sequence_length}"
        m.require(ok, f"got the position {{}}, wanted positions from 0 to below {limit}", at)
        at = nan_unless(ok, at.astype(jnp.promote_types(x.dtype, jnp.float32)))
        return rotate(x, at, self.d_model, self.theta, self.pairs == "Halves")
