"""Scaled dot-product attention: which keys a query sees, and the plain definition."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.ops import dropout


@dataclasses.dataclass(frozen=True)
class Pattern:
    """The static part of attention."""

    causal: bool = False
    window: int | None = None
    block: int | None = None  # with `window`, makes the Power mask
    quiet: bool = False
    contiguous: bool = True  # positions rise by one per key, and the queries are the last of them


class Context(NamedTuple):
    """The arrays that decide which weights count. Batch axes match the query's, or have size 1."""

    query_positions: jax.Array  # [..., Tq]
    key_positions: jax.Array  # [..., Tk]
    hidden_keys: jax.Array | None = None  # [..., Tk]
    hidden_pairs: jax.Array | None = None  # [..., heads or 1, Tq, Tk]
    seed: jax.Array | None = None  # for dropout
    prob: jax.Array | None = None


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
    query, key = (
        context.query_positions[..., None, :, None],
        context.key_positions[..., None, None, :],
    )
    hidden = hidden_by(pattern, query, key)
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


def plain(
    pattern: Pattern, query: jax.Array, key: jax.Array, value: jax.Array, context: Context
) -> jax.Array:
    """`query [..., Tq, H, D]`, `key [..., Tk, G, D]`, `value [..., Tk, G, E]` to `[..., Tq, H, E]`.

    Each of the G key heads serves H / G consecutive query heads.
    """
    *batch, length, heads, width = query.shape
    groups, wide = key.shape[-2], jnp.promote_types(query.dtype, jnp.float32)
    grouped = query.reshape(*batch, length, groups, heads // groups, width)
    scores = jnp.einsum("...qgrd,...kgd->...grqk", grouped, key, preferred_element_type=wide)
    split = scores.shape
    scores = scores.reshape(*batch, heads, *split[-2:]) * width**-0.5
    numerators, total, _ = exponentials(pattern, hide(pattern, context, scores))
    weights = numerators / total
    if context.seed is not None and context.prob is not None:
        rows, columns = dropout.flat_index(weights.shape[:-1]), dropout.flat_index(split[-1:])
        kept = dropout.kept(context.seed, context.prob, rows, columns)
        weights = jnp.where(kept, weights * dropout.gain(context.prob).astype(wide), 0)
    y = jnp.einsum("...grqk,...kgd->...qgrd", weights.astype(value.dtype).reshape(split), value)
    return y.reshape(*batch, length, heads, value.shape[-1])
