"""Position encodings.

Each counts positions from 0: it skips `mask_pad`, restarts with each run of `segment_ids`, and goes
on from chunk to chunk of a stream. The side input `positions [..., time]` replaces that count.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import Positive, Require, Size
from fnn.core.initializers import Initializer, Normal
from fnn.core.module import Module
from fnn.core.parts import Param
from fnn.layers import inputs, segments, sequences
from fnn.layers.sequences import Cached, KeyQueryValue
from fnn.ops.linear import lookup
from fnn.ops.numerics import as_index, widen
from fnn.ops.rotary import Positions, frequencies, rotate, waves
from fnn.ops.tuning import is_large

__all__ = ["PositionEmbedding", "PositionalEncoding", "Rotary"]

Even = Annotated[Size, Require(lambda n: n % 2 == 0, "an even width")]
Length = Annotated[Size, Require(lambda n: n < 2**31, "a length below 2**31")]


def positions_of(
    m: Module, x: jax.Array, positions: Any, mask_pad: Any, segment_ids: Any
) -> jax.Array:
    """The positions of `x [..., time, features]`, given or counted. Batch axes may have size 1."""
    return _positions(m, x, positions, mask_pad, segment_ids).at


def _positions(m: Module, x: jax.Array, given: Any, mask_pad: Any, segment_ids: Any) -> Positions:
    *batch, length, _ = x.shape
    counts = segments.counts(m, batch, length, mask_pad, segment_ids)
    if given is not None:
        given = as_index(inputs.integers(given, "positions"))
        given = inputs.fitted(given, "positions", batch, [length])
        return Positions(given if counts.valid is None else jnp.where(counts.valid, given, 0))
    at = jnp.maximum(counts.positions, 0)
    if counts.first is not None or not is_large(length, 1):  # a stream counts past its chunk
        return Positions(at)
    return Positions(at, length, in_order=mask_pad is None)


def _require_below(m: Module, positions: Positions, field: str, limit: int) -> None:
    at, below, _ = positions
    if below is None or below > limit:
        message = f"got the position {{}}, wanted positions from 0 to below {field}={limit}"
        m.require((at >= 0) & (at < limit), message, at)


class PositionalEncoding(Config):
    """Adds fixed sinusoids to `[..., time, d_model]`. It has no parameters.

    At position `t`, features `2i` and `2i + 1` get the sine and cosine of
    `t / max_timescale ** (2i / d_model)`.
    """

    d_model: Even
    _: KW_ONLY
    max_sequence_size: Length = 5000
    max_timescale: Size = 10000

    def forward(
        self,
        m: Module,
        x: jax.Array,
        *,
        positions: Any = None,
        mask_pad: Any = None,
        segment_ids: Any = None,
    ) -> jax.Array:
        x, limit = sequences.sequence(x, features=self.d_model), self.max_sequence_size
        at = _positions(m, x, positions, mask_pad, segment_ids)
        _require_below(m, at, "max_sequence_size", limit)
        table = waves(at, frequencies(self.d_model, self.max_timescale), limit, x.dtype)
        return (widen(x) + jax.lax.collapse(table, -2)).astype(x.dtype)


class PositionEmbedding(Config):
    """Adds a position's row of `weight [max_sequence_length, d_model]` to `[..., time, d_model]`.

    >>> model = fnn.Sequential(fnn.Embedding(100, 8), fnn.PositionEmbedding(64, 8))
    >>> params, apply = model.init(jax.random.key(0))
    >>> apply(params, jnp.array([[5, 7, 2]])).shape
    (1, 3, 8)
    """

    max_sequence_length: Length
    d_model: Size
    _: KW_ONLY
    initializer: Initializer = Normal()

    def parts(self) -> dict[str, Any]:
        return {"weight": Param((self.max_sequence_length, self.d_model), self.initializer)}

    def forward(
        self,
        m: Module,
        x: jax.Array,
        *,
        positions: Any = None,
        mask_pad: Any = None,
        segment_ids: Any = None,
    ) -> jax.Array:
        x = sequences.sequence(x, features=self.d_model)
        at = _positions(m, x, positions, mask_pad, segment_ids)
        _require_below(m, at, "max_sequence_length", self.max_sequence_length)
        if at.in_order and x.shape[-2] <= self.max_sequence_length:  # spares the gradient a scatter
            return x + inputs.last_axis(m.weight[: x.shape[-2]], x)
        return x + lookup(None, m.weight, at.at)


class Rotary(Config):
    """Rotary position encoding of `[..., time, heads * d_model]`; `d_model` is one head's width.

    Of a `KeyQueryValue` it turns the key and the query. `pairs="Adjacent"` turns elements `2i` and
    `2i + 1` together, as Burn does; `"Halves"` pairs `i` with `i + d_model / 2`, as Llama's weights
    need. For longer contexts, `stretch[i]` divides the frequency of pair `i`, and `gain` multiplies
    the result, as YaRN does.
    """

    max_sequence_length: Length
    d_model: Even
    _: KW_ONLY
    theta: Positive = 10000.0
    pairs: Literal["Adjacent", "Halves"] = "Adjacent"
    stretch: Sequence[Positive] | None = None
    gain: Positive = 1.0

    def __post_init__(self) -> None:
        if self.stretch is not None and len(self.stretch) != self.d_model // 2:
            got, wanted = len(self.stretch), self.d_model // 2
            raise ConfigError(f"got {got} numbers as stretch, wanted one for each pair: {wanted}")

    def forward(
        self,
        m: Module,
        x: Any,
        *,
        positions: Any = None,
        mask_pad: Any = None,
        segment_ids: Any = None,
    ) -> Any:
        def located(x: Any) -> Positions:
            if not isinstance(x, Cached):
                return _positions(m, sequences.sequence(x), positions, mask_pad, segment_ids)
            if positions is not None:
                raise ShapeError("got positions for cached values: put Rotary before Cache")
            return Positions(jnp.maximum(sequences.cached_counts(x).positions, 0))

        if isinstance(x, KeyQueryValue):
            at, query = located(x.key), sequences.sequence(x.query, "query")
            key, (*batch, queries, _) = self._turn(m, x.key, at), query.shape
            own = sequences.query_positions(at.at, queries)
            own = inputs.fitted(own, "the keys' positions", batch, [queries])
            at = at._replace(at=own) if queries == at.at.shape[-1] else Positions(own)
            return KeyQueryValue(key, self._turn(m, query, at), x.value)
        if isinstance(x, tuple | list):
            return tuple(self._turn(m, item, located(item)) for item in x)
        return self._turn(m, x, located(x))

    def _turn(self, m: Module, x: Any, at: Positions) -> Any:
        if isinstance(x, Cached):
            return dataclasses.replace(x, values=self._turn(m, x.values, at))
        if x.shape[-1] % self.d_model:
            raise ShapeError(f"got {describe(x)}, wanted a last axis that {self.d_model} divides")
        _require_below(m, at, "max_sequence_length", self.max_sequence_length)
        rates = frequencies(self.d_model, self.theta) / (self.stretch or 1)
        turns = self.gain * waves(at, rates, self.max_sequence_length, x.dtype)
        return rotate(x, turns, self.pairs == "Halves")
