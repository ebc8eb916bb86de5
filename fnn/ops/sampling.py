"""Picks the next token from logits."""

from typing import Any

import jax
import jax.numpy as jnp


def sample(
    logits: jax.Array, key: jax.Array, temperature: Any, top_k: int | None, top_p: Any
) -> jax.Array:
    """Draws from `logits [batch, classes]`: first the temperature, then top-k, then top-p.

    Tokens that tie with the last one kept are kept too.
    """
    logits = logits.astype(jnp.float32)
    logits = (logits - logits.max(-1, keepdims=True)) / temperature
    if top_k is not None and top_k < logits.shape[-1]:
        logits = jnp.where(logits >= jax.lax.top_k(logits, top_k)[0][:, -1:], logits, -jnp.inf)
    weights = jnp.exp(logits)
    if top_p is not None:
        weights = jnp.where(weights >= _least_kept(weights, top_p), weights, 0)
    return jax.random.categorical(key, jnp.log(weights))


def _least_kept(weights: jax.Array, share: Any) -> jax.Array:
    """The largest weight that holds `share` of the total together with those above it.

    Positive floats order as their bits do, so this finds it bit by bit: far cheaper than a sort.
    """
    wanted = share * weights.sum(-1, keepdims=True)
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def refine(index: jax.Array, least: jax.Array) -> jax.Array:
        higher = least | (jnp.int32(1 << 29) >> index.astype(jnp.int32))  # weights are at most 1
        held = jnp.where(bits >= higher, weights, 0).sum(-1, keepdims=True)
        return jnp.where(held >= wanted, higher, least)

    least = jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[:, :1]))
    return jax.lax.bitcast_convert_type(least, jnp.float32)
