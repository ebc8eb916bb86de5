"""Attention, alone and with its projections."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import Probability, Size
from fnn.core.initializers import DEFAULT, Initializer, XavierNormal
from fnn.core.module import Module
from fnn.layers import inputs, sequences
from fnn.layers.dropout import active_prob
from fnn.layers.linear import Linear
from fnn.layers.masks import AttentionMask
from fnn.layers.position import Rotary
from fnn.layers.sequences import Cached, KeyQueryValue
from fnn.ops import dropout
from fnn.ops.attention import Context, Pattern
from fnn.ops.blocked_attention import attention
from fnn.ops.numerics import nan_unless

__all__ = ["KQV", "Attention", "MultiHeadAttention"]


class KQV(Config):
    """Biased Linears: `[..., embed]` to a `KeyQueryValue` of widths `kdim`, `kdim`, `vdim`."""

    embed: Size
    kdim: Size
    vdim: Size
    _: KW_ONLY
    initializer: Initializer = XavierNormal()

    def parts(self) -> dict[str, Any]:
        widths = {"key": self.kdim, "query": self.kdim, "value": self.vdim}
        return {n: Linear(self.embed, d, initializer=self.initializer) for n, d in widths.items()}

    def forward(self, m: Module, x: jax.Array) -> KeyQueryValue:
        x = inputs.floats(x, self.embed)
        return KeyQueryValue(m.key(x), m.query(x), m.value(x))


class Attention(Config):
    """Scaled dot-product attention over a `KeyQueryValue`, without projections.

    The query is `[..., Tq, heads * D]`, the key `[..., Tk, heads_kv * D]` and the value
    `[..., Tk, heads_kv * E]`; the result is `[..., Tq, heads * E]`. Key and value may be `Cached`.
    Queries line up with the last keys, and one that sees no key gives zeros.

    Side inputs: `mask_pad [..., Tk]`, and `mask_attn [..., Tq, Tk]` or `[..., heads, Tq, Tk]`.
    Dropout acts on the weights, and defaults to Burn's 0.2.
    """

    heads: Size
    mask: AttentionMask | None = None
    _: KW_ONLY
    dropout: Probability = 0.2
    heads_kv: Size | None = None
    quiet_softmax: bool = False

    def __post_init__(self) -> None:
        if self.heads % (self.heads_kv or 1):
            raise ConfigError(
                f"got {self.heads_kv} key heads, wanted a divisor of {self.heads} heads"
            )

    def _attention_fields(self) -> tuple[str, ...]:
        return ("dropout",)

    def _to_burn(self, struct: dict[str, Any]) -> Any:
        return struct | {"mask": struct["mask"] or "None"}

    def forward(
        self,
        m: Module,
        x: KeyQueryValue,
        *,
        mask_pad: Any = None,
        mask_attn: Any = None,
        dropout_prob: Any = None,
    ) -> jax.Array:
        key, query, value = self._checked(x)
        if self.mask is None:
            inputs.refuse_streaming(m, "without a causal mask, it sees later positions")
        fits, contiguous = None, False
        if isinstance(x[0], Cached):
            context, fits = self._after_cache(m, x[0], query)
        elif stream := m.stream(lambda max_length: _empty_cache(key, value, max_length)):
            key, value, context, fits = _append(m, *stream, key, query, value, mask_pad)
        else:
            at, contiguous = sequences.own_positions(key, mask_pad), mask_pad is None
            hidden = None if contiguous else ~sequences.valid_positions(key, mask_pad)
            context = Context(sequences.query_positions(at, query.shape[-2]), at, hidden)
        if mask_attn is not None:
            context = context._replace(hidden_pairs=self._pairs(mask_attn, query, key))
        if (prob := active_prob(m, self.dropout, dropout_prob)) is not None:
            context = context._replace(seed=dropout.seed(m.rng()), prob=prob)
        window, block = (self.mask.window, self.mask.block) if self.mask else (None, None)
        pattern = Pattern(self.mask is not None, window, block, self.quiet_softmax, contiguous)
        dtype, groups = jnp.result_type(query, key, value), self.heads_kv or self.heads
        query, key, value = (
            a.astype(dtype).reshape(*a.shape[:-1], n, a.shape[-1] // n)
            for a, n in ((query, self.heads), (key, groups), (value, groups))
        )
        y = jax.lax.collapse(attention(pattern, query, key, value, context), -2)
        return y if fits is None else nan_unless(inputs.last_axis(fits[..., None], y), y)

    def _checked(self, x: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        if not isinstance(x, tuple | list) or len(x) != 3:
            raise ShapeError(f"got {describe(x)}, wanted a KeyQueryValue, as KQV gives")
        key, query, value = (
            sequences.sequence(part.values if isinstance(part, Cached) else part, name)
            for part, name in zip(x, KeyQueryValue._fields, strict=True)
        )
        groups, width = self.heads_kv or self.heads, query.shape[-1] // self.heads
        if (
            query.shape[-1] % self.heads
            or value.shape[-1] % groups
            or key.shape != (*query.shape[:-2], value.shape[-2], groups * width)
            or key.shape[:-1] != value.shape[:-1]
        ):
            raise ShapeError(
                f"got key {describe(key)}, query {describe(query)} and value {describe(value)}, "
                f"wanted [..., Tk, {groups} * D], [..., Tq, {self.heads} * D] "
                f"and [..., Tk, {groups} * E]"
            )
        return key, query, value

    def _after_cache(self, m: Module, key: Cached, query: jax.Array) -> tuple[Context, Any]:
        """The context of cached keys, and which queries still find their whole window there."""
        slots, queries = key.values.shape[-2], query.shape[-2]
        valid = inputs.mask(key.valid, "Cached.valid", query.shape[:-2], [slots])
        at = inputs.fitted(sequences.cached_positions(key), "positions", query.shape[:-2], [slots])
        if self.mask and queries > slots:
            raise ShapeError(
                f"got {queries} queries after a Cache of {slots}, wanted at most as many"
            )
        context = Context(sequences.query_positions(at, queries), at, ~valid)
        if self.mask is None or self.mask.kind != "Window":
            return context, None
        dropped = at[..., :1] + 1 - valid[..., :1]
        window = self.mask.window or 0
        whole = (dropped == 0) | (context.query_positions - window >= dropped)
        needed = window + queries
        m.require(
            whole, f"its window needs keys that a Cache of {slots} has dropped; wanted {needed}"
        )
        return context, whole

    def _pairs(self, mask_attn: Any, query: jax.Array, key: jax.Array) -> jax.Array:
        batch, lengths = query.shape[:-2], (query.shape[-2], key.shape[-2])
        if jnp.ndim(mask_attn) > query.ndim:
            return inputs.mask(mask_attn, "mask_attn", (*batch, self.heads), lengths)
        return inputs.mask(mask_attn, "mask_attn", batch, lengths)[..., None, :, :]


def _empty_cache(key: jax.Array, value: jax.Array, max_length: int) -> dict[str, jax.Array]:
    return {
        "key": sequences.buffer_like(key, max_length),
        "value": sequences.buffer_like(value, max_length),
        "valid": jnp.zeros((*key.shape[:-2], max_length), bool),
        "length": jnp.int32(0),
    }


def _append(
    m: Module, past: Any, keep: Any, key: Any, query: Any, value: Any, mask_pad: Any
) -> tuple[jax.Array, jax.Array, Context, jax.Array]:
    """Writes a chunk into the cache. Gives all keys and values, and which queries had room."""
    chunk, max_length = key.shape[-2], past["valid"].shape[-1]
    if query.shape[-2] != chunk:
        raise ShapeError(
            f"got {query.shape[-2]} queries and {chunk} keys, wanted as many in a stream"
        )
    fits = sequences.require_room(m, past["length"], chunk, max_length)
    slots, valid = past["length"] + jnp.arange(chunk), sequences.valid_positions(key, mask_pad)
    promises: Any = {"mode": "drop", "indices_are_sorted": True, "unique_indices": True}
    new = {
        name: past[name].at[..., slots, :].set(sequences.for_buffer(x, past[name]), **promises)
        for name, x in (("key", key), ("value", value))
    }
    new["valid"] = past["valid"].at[..., slots].set(valid, **promises)
    keep(new | {"length": past["length"] + chunk})
    at = past["valid"].sum(-1, keepdims=True, dtype=jnp.int32) + sequences.count_positions(valid)
    context = Context(at, sequences.count_positions(new["valid"]), ~new["valid"])
    return new["key"].astype(key.dtype), new["value"].astype(value.dtype), context, fits


class MultiHeadAttention(Config):
    """Attention between the Linears `query`, `key`, `value` and `output`, on `[..., T, d_model]`.

    One input gives self-attention. Three are `(query, key, value)`, and with two the second is both
    key and value. `n_heads_kv` gives fewer key heads than query heads. `rotary` is a `Rotary` of
    one head's width. The side inputs are those of `Attention` and `Rotary`.

    `min_float` is kept for Burn's files and has no effect: a hidden key's weight is exactly 0.
    """

    d_model: Size
    n_heads: Size
    _: KW_ONLY
    dropout: Probability = 0.1
    min_float: float = -1e4
    quiet_softmax: bool = False
    initializer: Initializer = DEFAULT
    n_heads_kv: Size | None = None
    mask: AttentionMask | None = None
    rotary: Rotary | None = None

    def __post_init__(self) -> None:
        width, rest = divmod(self.d_model, self.n_heads)
        if rest:
            raise ConfigError(
                f"got d_model={self.d_model}, wanted a multiple of n_heads={self.n_heads}"
            )
        if self.rotary and self.rotary.d_model != width:
            raise ConfigError(
                f"got a Rotary of width {self.rotary.d_model}, wanted one head's: {width}"
            )

    def _attention_fields(self) -> tuple[str, ...]:
        return ("dropout",)

    def parts(self) -> dict[str, Any]:
        full = Linear(self.d_model, self.d_model, initializer=self.initializer)
        heads_kv = self.n_heads_kv or self.n_heads
        shared = full.replace(d_output=self.d_model // self.n_heads * heads_kv)
        core = Attention(
            self.n_heads,
            self.mask,
            dropout=self.dropout,
            heads_kv=heads_kv,
            quiet_softmax=self.quiet_softmax,
        )
        linears = {"query": full, "key": shared, "value": shared, "output": full}
        return linears | {"rotary": self.rotary, "attention": core}

    def forward(self, m: Module, query: Any, key: Any = None, value: Any = None, /) -> jax.Array:
        if isinstance(query, KeyQueryValue):
            key, query, value = query
        query = sequences.sequence(query, features=self.d_model)
        key = query if key is None else key
        x = KeyQueryValue(m.key(key), m.query(query), m.value(key if value is None else value))
        return m.output(m.attention(m.rotary(x) if self.rotary else x))
