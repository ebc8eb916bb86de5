"""Losses, before their reduction."""

from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.folding import folded_sum
from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, is_large

MIN_SCORES = 2**14


def cross_entropy(scores: jax.Array, mass: jax.Array, logits: bool = True) -> jax.Array:
    """`-sum(mass * log p)` over the last axis. A class without mass adds nothing."""
    scores, has_mass = widen(scores), mass != 0
    if logits:
        log_p = jax.nn.log_softmax(jnp.where(has_mass.any(-1, keepdims=True), scores, 0))
    else:
        log_p = jnp.log(jnp.where(has_mass | (scores > 0), scores, 1))
    return -(mass * jnp.where(has_mass | jnp.isfinite(log_p), log_p, 0)).sum(-1)


def smoothed(mass: jax.Array, total: jax.Array, smoothing: float, weights: Any) -> jax.Array:
    """`mass [..., classes]`, with a share of `total [...]` spread evenly, times class weights."""
    if smoothing:
        mass = (1 - smoothing) * mass + smoothing / mass.shape[-1] * total[..., None]
    return mass if weights is None else mass * jnp.expand_dims(weights, range(total.ndim))


def label_mass(smoothing: float, scores: jax.Array, labels: jax.Array, weights: Any) -> jax.Array:
    """The soft target that stands for `labels`. It is all zeros for a label of -1."""
    hot = labels[..., None] == jax.lax.broadcasted_iota(labels.dtype, scores.shape, labels.ndim)
    dtype = widen(scores).dtype
    return smoothed(hot.astype(dtype), (labels >= 0).astype(dtype), smoothing, weights)


def label_cross_entropy(
    smoothing: float, scores: jax.Array, labels: jax.Array, weights: jax.Array | None
) -> jax.Array:
    """Of logits `[..., classes]` and labels `[...]`. It is 0 for -1, whatever that row holds."""
    op = _tuned if is_large(scores.size, MIN_SCORES) else plain
    return op(smoothing, scores, labels, weights)


def plain(smoothing: float, scores: jax.Array, labels: jax.Array, weights: Any) -> jax.Array:
    mass = label_mass(smoothing, scores, labels, weights)
    log_p = jax.nn.log_softmax(jnp.where(labels[..., None] < 0, 0, widen(scores)))
    return -(mass * jnp.where(mass == 0, 0, log_p)).sum(-1)


# Wins by folded sums, and by holding no second array of the scores' size.


def _forward(smoothing: float, scores: jax.Array, labels: jax.Array, weights: Any) -> Any:
    rows, flat = scores.reshape(-1, scores.shape[-1]), labels.ravel()
    top = widen(rows.max(-1, keepdims=True))
    rest = jnp.log(folded_sum(jnp.exp(rows - top), (1,)))
    if smoothing:
        mass = label_mass(smoothing, rows, flat, weights)
        losses = folded_sum(mass * (rest - (rows - top)), (1,))
    else:
        losses = rest - (jnp.take_along_axis(rows, flat[:, None], -1, mode="clip") - top)
        losses *= 1 if weights is None else weights[flat, None]
    return jnp.where(labels < 0, 0, losses.reshape(labels.shape)), [top, rest]


def _backward(smoothing: float, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    (scores, labels, weights), (top, rest) = arrays, saved
    rows, flat = scores.reshape(-1, scores.shape[-1]), labels.ravel()
    total = 1
    if weights is not None:
        total = (1 - smoothing) * weights[flat, None] + smoothing * weights.mean()
    # Negated, or XLA would share the forward pass's exponentials and keep them in memory.
    p = jnp.exp(-((top - rows) + rest))
    d_rows = (p * total - label_mass(smoothing, rows, flat, weights)) * dy.reshape(-1, 1)
    return [jnp.where(flat[:, None] < 0, 0, d_rows).astype(scores.dtype).reshape(scores.shape)]


_tuned = Tuned(plain, _forward, _backward)


def _floored_logs(p: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`log(p)` and `log(1 - p)`, held above -100 as PyTorch holds them."""
    log_p = jnp.where(p == 0, -100, jnp.log(jnp.where(p == 0, 1, p)))
    return log_p, jnp.where(p == 1, -100, jnp.log1p(-jnp.where(p == 1, 0, p)))


@jax.custom_jvp
def binary_cross_entropy(p: jax.Array, target: jax.Array) -> jax.Array:
    """Of probabilities. A certain and wrong one still has a gradient, which is PyTorch's."""
    log_p, log_q = _floored_logs(p)
    return -target * log_p - (1 - target) * log_q


@binary_cross_entropy.defjvp
def _push_binary(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (p, target), (dp, d_target) = primals, tangents
    log_p, log_q = _floored_logs(p)
    slope = (p - target) / jnp.maximum(p * (1 - p), 1e-12)
    return binary_cross_entropy(p, target), slope * dp + (log_q - log_p) * d_target
