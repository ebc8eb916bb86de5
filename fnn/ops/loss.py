"""Losses, before their reduction."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.folding import folded_max, folded_sum
from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, choose, is_large

MIN_SCORES = 2**14
MIN_TERMS = 2**14


def total(terms: jax.Array, first_axis: int = 0) -> jax.Array:
    """The sum over `first_axis` and the later ones. Its tuned path never writes all the terms."""
    axes = tuple(range(first_axis, terms.ndim))
    if is_large(terms.size, MIN_TERMS):
        return choose(_sum, _sum_by_folding, axes, terms)
    return _sum(axes, terms)


def _sum(axes: tuple[int, ...], terms: jax.Array) -> jax.Array:
    return terms.sum(axes)


def _sum_by_folding(axes: tuple[int, ...], terms: jax.Array) -> jax.Array:
    return folded_sum(terms, axes).squeeze(axes)


def cross_entropy(scores: jax.Array, mass: jax.Array, logits: bool = True) -> jax.Array:
    """`-sum(mass * log p)` over the last axis. A class without mass adds nothing."""
    scores, has_mass = widen(scores), mass != 0
    if logits:
        top = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        # A row without mass may hold anything, and must not spoil the gradient.
        usable = jnp.isfinite(top) | (mass.sum(-1, keepdims=True) != 0)
        shifted = jnp.where(usable, scores - top, 0)
        log_p = shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))
    else:
        log_p = jnp.log(jnp.where(has_mass | (scores > 0), scores, 1))
    return -total(mass * jnp.where(has_mass | jnp.isfinite(log_p), log_p, 0), mass.ndim - 1)


def smoothed(mass: jax.Array, shares: jax.Array, smoothing: float, weights: Any) -> jax.Array:
    """`mass [..., classes]`, with a part of `shares [...]` spread evenly, times class weights."""
    if smoothing:
        mass = (1 - smoothing) * mass + smoothing / mass.shape[-1] * shares[..., None]
    return mass if weights is None else mass * jnp.expand_dims(weights, range(shares.ndim))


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


# Wins by needing one array of the scores' size, where stock code has two or three. The exponentials
# wait for every other reader of the scores, so XLA writes them over the scores, and the gradient
# over them in turn.


def _forward(smoothing: float, scores: jax.Array, labels: jax.Array, weights: Any) -> Any:
    rows, flat = widen(scores).reshape(-1, scores.shape[-1]), labels.ravel()
    rows = jax.lax.optimization_barrier(rows)  # or XLA keeps them with and without a head's bias
    # The loss compares the log-sum-exp with these scores, each of which has a part of the mass.
    chosen = jnp.take_along_axis(rows, flat[:, None], -1, mode="clip")
    own, spread = _shares(smoothing, flat, weights)
    terms = [(own, chosen)] if smoothing < 1 else []
    if smoothing:
        even = rows if weights is None else rows * (weights / weights.mean())[None]
        terms.append((spread, folded_sum(even / rows.shape[1], (1,))))
    top = functools.reduce(jnp.maximum, [score for _, score in terms], folded_max(rows, (1,)))
    powers = jnp.exp(rows - top)
    sums = powers.sum(-1, keepdims=True)
    losses = sum(share * (jnp.log(sums) - (score - top)) for share, score in terms)
    return jnp.where(labels < 0, 0, jnp.reshape(losses, labels.shape)), [powers, sums]


def _shares(smoothing: float, labels: jax.Array, weights: Any) -> tuple[Any, Any]:
    """The mass that is on each row's label alone, and the mass that is spread over all classes."""
    if weights is None:
        return 1 - smoothing, smoothing
    return (1 - smoothing) * weights[labels, None], smoothing * weights.mean()


def _backward(smoothing: float, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    (scores, labels, weights), (powers, sums) = arrays, saved
    flat, dy = labels.ravel(), dy.reshape(-1, 1)
    scale = dy * sum(_shares(smoothing, flat, weights)) / sums
    d_rows = powers * scale - label_mass(smoothing, powers, flat, weights) * dy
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
