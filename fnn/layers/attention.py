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
from fnn.layers import attending, inputs, key_stream, segments, sequences
from fnn.layers.attending import Attending, Keys
from fnn.layers.dropout import active_prob
from fnn.layers.linear import Linear
from fnn.layers.masks import AttentionMask
from fnn.layers.position import Rotary
from fnn.layers.sequences import Cached, KeyQueryValue
from fnn.ops.attention import Pattern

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

    Side inputs: `mask_pad [..., Tk]`, `segment_ids [..., Tk]`, `mask_attn [..., Tq, Tk]` or
    `[..., heads, Tq, Tk]`, and `attention_bias`, which is added to the scores and broadcasts to
    `[..., heads, Tq, Tk]`. In a stream, the last two have `max_length` columns. Dropout acts on the
    weights, and defaults to Burn's 0.2. `attention_kernel` is "auto", "cudnn" or "plain".

    >>> zeros, values = jnp.zeros((3, 1)), jnp.array([[1.0], [2.0], [6.0]])
    >>> x = fnn.KeyQueryValue(key=zeros, query=zeros, value=values)
    >>> fnn.Attention(1, fnn.AttentionMask.Window(1)).apply({}, x).ravel().tolist()
    [1.0, 1.5, 4.0]
    """

    heads: Size
    mask: AttentionMask | None = None
    _: KW_ONLY
    dropout: Probability = 0.2
    heads_kv: Size | None = None
    quiet_softmax: bool = False

    def __post_init__(self) -> None:
        attending.check_groups(self.heads, self.heads_kv or self.heads)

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
        segment_ids: Any = None,
        attention_bias: Any = None,
        dropout_prob: Any = None,
        attention_kernel: str = "auto",
    ) -> jax.Array:
        side = mask_pad, mask_attn, segment_ids, attention_bias, dropout_prob
        return self._attending(m, x, *side).output(m, attention_kernel)

    def weights(
        self,
        m: Module,
        x: KeyQueryValue,
        *,
        mask_pad: Any = None,
        mask_attn: Any = None,
        segment_ids: Any = None,
        attention_bias: Any = None,
        dropout_prob: Any = None,
    ) -> jax.Array:
        """The weights `[..., heads, Tq, Tk]`, after dropout. `forward` emits them as "weights"."""
        side = mask_pad, mask_attn, segment_ids, attention_bias, dropout_prob
        return self._attending(m, x, *side).weights()

    def _attending(
        self, m: Module, x: Any, mask_pad: Any, mask_attn: Any, ids: Any, bias: Any, prob: Any
    ) -> Attending:
        key, query, value = self._checked(x)
        dtype, groups = jnp.result_type(query, key, value), self.heads_kv or self.heads
        query, key, value = (
            sequences.split_heads(a.astype(dtype), n)
            for a, n in ((query, self.heads), (key, groups), (value, groups))
        )
        if self.mask is None:
            inputs.refuse_streaming(m, "without a causal mask, it sees later positions")
        window, block = (self.mask.window, self.mask.block) if self.mask else (None, None)
        pattern = Pattern(self.mask is not None, window, block, self.quiet_softmax)
        if isinstance(x[0], Cached):
            keys = _after_cache(m, pattern, x[0], query, key, value, ids)
        else:
            keys = _of_chunk(m, pattern, query, key, value, mask_pad, ids)
        prob = active_prob(m, self.dropout, prob)
        return attending.prepare(m, query, keys, prob, mask_attn, bias)

    def _checked(self, x: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        if not isinstance(x, tuple | list) or len(x) != 3:
            raise ShapeError(f"got {describe(x)}, wanted a KeyQueryValue, as KQV gives")
        key, query, value = (
            sequences.sequence(part.values if isinstance(part, Cached) else part, name)
            for part, name in zip(x, KeyQueryValue._fields, strict=True)
        )
        groups, width = self.heads_kv or self.heads, query.shape[-1] // self.heads
        if (
            width == 0
            or query.shape[-1] % self.heads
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


def _of_chunk(
    m: Module, pattern: Pattern, query: Any, key: Any, value: Any, mask_pad: Any, segment_ids: Any
) -> Keys:
    """The keys of a full pass, or those of a chunk with the ones before it."""
    batch, length, queries = key.shape[:-3], key.shape[-3], query.shape[-3]
    if segment_ids is not None and queries != length:
        raise ShapeError(f"got {queries} queries and {length} keys, wanted as many for segment_ids")
    counts = segments.counts(m, batch, length, mask_pad, segment_ids)
    keys = attending.counted_keys(pattern, key, value, counts, queries)
    return key_stream.with_earlier_keys(m, keys)


def _after_cache(
    m: Module, pattern: Pattern, cached: Cached, query: Any, key: Any, value: Any, segment_ids: Any
) -> Keys:
    """The keys that a `Cache` holds. It has taken in `mask_pad` and `segment_ids` already."""
    slots, queries = key.shape[-3], query.shape[-3]
    if pattern.causal and queries > slots:
        raise ShapeError(f"got {queries} queries after a Cache of {slots}, wanted at most as many")
    if segment_ids is not None and cached.positions is None:
        raise ShapeError("got segment_ids, wanted Cached.positions that restart with each document")
    keys = attending.counted_keys(pattern, key, value, sequences.cached_counts(cached), queries)
    at, first = keys.context.query_positions, keys.context.first
    if first is None or pattern.reach is None:
        return keys
    whole = (first >= 0) | (at >= pattern.reach)
    if keys.context.hidden_keys is not None:
        whole = whole | keys.context.hidden_keys[..., slots - queries :]
    needed = pattern.reach + queries
    m.require(whole, f"its window needs keys that a Cache of {slots} has dropped; wanted {needed}")
    return keys._replace(ok=whole)


class MultiHeadAttention(Config):
    """Attention between the Linears `query`, `key`, `value` and `output`, on `[..., T, d_model]`.

    One input gives self-attention. Three are `(query, key, value)`, and with two the second is both
    key and value. `n_heads_kv` gives fewer key heads than query heads. `rotary` is a `Rotary` of
    one head's width, which is `d_head`, or else `d_model / n_heads`. `bias` goes to all four
    Linears. The side inputs are those of `Attention` and `Rotary`.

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
    bias: bool = True
    d_head: Size | None = None

    def _width(self) -> int:
        return self.d_head or attending.head_width(self.d_model, self.n_heads)

    def __post_init__(self) -> None:
        width = self._width()
        if self.rotary and self.rotary.d_model != width:
            raise ConfigError(
                f"got a Rotary of width {self.rotary.d_model}, wanted one head's: {width}"
            )

    def _attention_fields(self) -> tuple[str, ...]:
        return ("dropout",)

    def parts(self) -> dict[str, Any]:
        heads_kv, inner = self.n_heads_kv or self.n_heads, self._width() * self.n_heads
        query = Linear(self.d_model, inner, bias=self.bias, initializer=self.initializer)
        shared = query.replace(d_output=self._width() * heads_kv)
        output = query.replace(d_input=inner, d_output=self.d_model)
        core = Attention(
            self.n_heads,
            self.mask,
            dropout=self.dropout,
            heads_kv=heads_kv,
            quiet_softmax=self.quiet_softmax,
        )
        linears = {"query": query, "key": shared, "value": shared, "output": output}
        return linears | {"rotary": self.rotary, "attention": core}

    def forward(self, m: Module, query: Any, key: Any = None, value: Any = None, /) -> jax.Array:
        return m.output(m.attention(self._projected(m, query, key, value)))

    def weights(self, m: Module, query: Any, key: Any = None, value: Any = None, /) -> jax.Array:
        """The attention weights `[..., n_heads, Tq, Tk]`, after dropout."""
        return m.attention.weights(self._projected(m, query, key, value))

    def _projected(self, m: Module, query: Any, key: Any, value: Any) -> KeyQueryValue:
        if isinstance(query, KeyQueryValue):
            key, query, value = query
        query = sequences.sequence(query, features=self.d_model)
        key = query if key is None else key
        x = KeyQueryValue(m.key(key), m.query(query), m.value(key if value is None else value))
        return m.rotary(x) if self.rotary else x
