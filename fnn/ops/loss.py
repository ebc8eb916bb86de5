"""Losses, before their reduction."""

import jax
import jax.numpy as jnp

from fnn.ops.numerics import widen


def cross_entropy(scores: jax.Array, mass: jax.Array, logits: bool = True) -> jax.Array:
    """`-sum(mass * log p)` over the last axis. A class without mass adds nothing."""
    scores, has_mass = widen(scores), mass != 0
    if logits:
        log_p = jax.nn.log_softmax(jnp.where(has_mass.any(-1, keepdims=True), scores, 0))
    else:
        log_p = jnp.log(jnp.where(has_mass | (scores > 0), scores, 1))
    return -(mass * jnp.where(has_mass | jnp.isfinite(log_p), log_p, 0)).sum(-1)


def label_cross_entropy(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """`-log softmax(scores)[label]`, and 0 for a label of -1 whatever its row holds."""
    return plain(None, scores, labels)


def one_hot(labels: jax.Array, classes: int) -> jax.Array:
    shape = (*labels.shape, classes)
    return labels[..., None] == jax.lax.broadcasted_iota(labels.dtype, shape, labels.ndim)


def plain(_: None, scores: jax.Array, labels: jax.Array) -> jax.Array:
    log_p = jax.nn.log_softmax(jnp.where(labels[..., None] < 0, 0, widen(scores)))
    return -jnp.where(one_hot(labels, scores.shape[-1]), log_p, 0).sum(-1)
