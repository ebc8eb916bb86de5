"""Losses, before their reduction."""

from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, is_large

MIN_SCORES = 2**18  # also the size of a block of rows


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
    return (_tuned if is_large(scores.size, MIN_SCORES) else plain)(None, scores, labels)


def one_hot(labels: jax.Array, classes: int) -> jax.Array:
    shape = (*labels.shape, classes)
    return labels[..., None] == jax.lax.broadcasted_iota(labels.dtype, shape, labels.ndim)


def plain(_: None, scores: jax.Array, labels: jax.Array) -> jax.Array:
    log_p = jax.nn.log_softmax(jnp.where(labels[..., None] < 0, 0, widen(scores)))
    return -jnp.where(one_hot(labels, scores.shape[-1]), log_p, 0).sum(-1)


# Wins by reading the scores once each way, and by holding no second array of their size.


def _forward(_: None, scores: jax.Array, labels: jax.Array) -> Any:
    rows = scores.reshape(-1, scores.shape[-1])
    size = min(max(1, MIN_SCORES // rows.shape[1]), len(rows))

    def step(index: jax.Array, found: Any) -> Any:
        # The last block overlaps the one before it, as both slice and update clamp their start.
        block = widen(jax.lax.dynamic_slice_in_dim(rows, index * size, size))
        top = block.max(-1, keepdims=True)
        new = top, jnp.log(jnp.exp(block - top).sum(-1, keepdims=True))
        return [
            jax.lax.dynamic_update_slice_in_dim(*p, index * size, 0)
            for p in zip(found, new, strict=True)
        ]

    empty = widen(jnp.zeros((len(rows), 1), rows.dtype))
    top, rest = jax.lax.fori_loop(0, -(-len(rows) // size), step, [empty, empty])
    chosen = widen(jnp.take_along_axis(rows, labels.reshape(-1, 1), -1, mode="clip"))
    return jnp.where(labels < 0, 0, (rest - (chosen - top)).reshape(labels.shape)), [top, rest]


def _backward(_: None, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    (scores, labels), (top, rest) = arrays, saved
    rows, labels = scores.reshape(-1, scores.shape[-1]), labels.ravel()
    p = jnp.exp(widen(rows) - top - rest)
    d_rows = jnp.where(one_hot(labels, rows.shape[-1]), p - 1, p) * dy.reshape(-1, 1)
    return [jnp.where(labels[:, None] < 0, 0, d_rows).astype(scores.dtype).reshape(scores.shape)]


_tuned = Tuned(plain, _forward, _backward)
