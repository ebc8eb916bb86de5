"""Scaled dot-product attention: which keys a query sees, and the plain definition."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.ops import dropout

Cut = Callable[[jax.Array, int], jax.Array]  # takes part of an array along an axis


@dataclasses.dataclass(frozen=True)
class Pattern:
    """The static part of attention."""

    causal: bool = False
    window: int | None = None
    block: int | None = None  # with `window`, makes the Power mask
    quiet: bool = False
    contiguous: bool = True  # positions rise by one per key, and the queries are the last of them
    fills_from_end: bool = False  # in a cache, the empty slots are the first ones, not the last

    @property
    def reach(self) -> int | None:
        """How many keys before its own a query can see, if there is a limit."""
        return self.window if self.block is None else None


class Context(NamedTuple):
    """The arrays that decide which weights count. Batch axes match the query's, or have size 1."""

    query_positions: jax.Array  # [..., Tq]
    key_positions: jax.Array  # [..., Tk]
    hidden_keys: jax.Array | None = None  # [..., Tk]
    hidden_pairs: jax.Array | None = None  # [..., heads or 1, Tq, Tk]
    first: jax.Array | None = None  # [..., Tq]: the position at which a query's document begins
    last: jax.Array | None = None  # [..., Tq]: and ends, which a causal pattern need not know
    seed: jax.Array | None = None  # for dropout
    prob: jax.Array | None = None

    def of_queries(self, cut: Cut) -> "Context":
        """The context of some of the queries."""
        pairs = None if self.hidden_pairs is None else cut(self.hidden_pairs, -2)
        at, first, last = jax.tree.map(
            lambda x: cut(x, -1), (self.query_positions, self.first, self.last)
        )
        return self._replace(query_positions=at, hidden_pairs=pairs, first=first, last=last)

    def of_keys(self, cut: Cut) -> "Context":
        """The context of some of the keys."""
        at, keys, pairs = jax.tree.map(
            lambda x: cut(x, -1), (self.key_positions, self.hidden_keys, self.hidden_pairs)
        )
        return self._replace(key_positions=at, hidden_keys=keys, hidden_pairs=pairs)


def hidden_by(pattern: Pattern, query: jax.Array, key: jax.Array) -> Any:
    """Whether the pattern hides the key at one position from the query at another."""
    if not pattern.causal:
        return False
    if pattern.window is None:
        return key > query
    if pattern.block is None:
        return (key > query) | (key < query - pattern.window)
    gap = query // pattern.block - key // pattern.block
    near = (gap & (gap - 1) == 0) | (key < pattern.block) | (gap < pattern.window // pattern.block)
    return (key > query) | ~near


def hide(pattern: Pattern, context: Context, scores: jax.Array) -> jax.Array:
    """`scores [..., heads, Tq, Tk]` with -inf where a key is hidden."""
    query = context.query_positions[..., None, :, None]
    key = context.key_positions[..., None, None, :]
    hidden: Any = False
    if context.last is not None:
        hidden = key > context.last[..., None, :, None]
    if context.first is not None:
        query, key = (x - context.first[..., None, :, None] for x in (query, key))
        hidden = hidden | (key < 0)
    hidden = hidden | hidden_by(pattern, query, key)
    if context.hidden_keys is not None:
        hidden = hidden | context.hidden_keys[..., None, None, :]
    if context.hidden_pairs is not None:
        hidden = hidden | context.hidden_pairs
    return scores if hidden is False else jnp.where(hidden, -jnp.inf, scores)


def exponentials(pattern: Pattern, scores: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Softmax's numerators, denominator and shift. A row that sees nothing gives 0, 1 and 0."""
    top = jax.lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    top = jnp.maximum(top, 0) if pattern.quiet else jnp.where(top == -jnp.inf, 0, top)
    numerators = jnp.exp(scores - top)
    total = numerators.sum(-1, keepdims=True)
    return (
        numerators,
        total + jnp.exp(-top) if pattern.quiet else jnp.where(total == 0, 1, total),
        top,
    )


def _product(a: jax.Array, b: jax.Array, axis: int, dtype: Any) -> jax.Array:
    """A batched matmul over `b`'s `axis`. `einsum` may swap operands, and so transpose a cache."""
    batch = tuple(range(b.ndim - 2))
    axes = ((a.ndim - 1,), (b.ndim + axis,)), (batch, batch)
    return jax.lax.dot_general(a, b, axes, preferred_element_type=dtype)


def weights(
    pattern: Pattern, query: jax.Array, key: jax.Array, bias: jax.Array | None, context: Context
) -> jax.Array:
    """The share `[..., H, Tq, Tk]` of each value in each output, in at least float32."""
    *batch, length, heads, width = query.shape
    (keys, groups), wide = key.shape[-3:-1], jnp.promote_types(query.dtype, jnp.float32)
    grouped = query.swapaxes(-3, -2).reshape(*batch, groups, heads // groups, length, width)
    scores = _product(grouped, key.swapaxes(-3, -2), -1, wide)
    scores = scores.reshape(*batch, heads, length, keys) * width**-0.5
    scores = scores if bias is None else scores + bias.astype(wide)
    numerators, total, _ = exponentials(pattern, hide(pattern, context, scores))
    shares = numerators / total
    if context.seed is None or context.prob is None:
        return shares
    rows, columns = dropout.flat_index(shares.shape[:-1]), dropout.flat_index([keys])
    kept = dropout.kept(context.seed, context.prob, rows, columns)
    return jnp.where(kept, shares, 0) * dropout.gain(context.prob).astype(wide)


def plain(
    pattern: Pattern,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    context: Context,
) -> jax.Array:
    """`query [..., Tq, H, D]`, `key [..., Tk, G, D]`, `value [..., Tk, G, E]` to `[..., Tq, H, E]`.

    Each of the G key heads serves H / G consecutive query heads. `bias [..., H, Tq, Tk]` is added
    to the scores; any axis but its last may have size 1.
    """
    *batch, length, heads, _ = query.shape
    keys, groups, width = value.shape[-3:]
    shares = weights(pattern, query, key, bias, context).astype(value.dtype)
    shares = shares.reshape(*batch, groups, heads // groups, length, keys)
    y = _product(shares, value.swapaxes(-3, -2), -2, value.dtype)
    return y.reshape(*batch, heads, length, width).swapaxes(-3, -2)
