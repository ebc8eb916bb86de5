"""Losses for classification, called as `apply(params, output, target, reduction="mean")`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.config import Config
from fnn.core.errors import ShapeError, describe
from fnn.core.fields import Positive, Probability
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.reduction import Reduction, checked, kind_of, matched, pair, reduce
from fnn.ops import loss as ops
from fnn.ops.linear import lookup
from fnn.ops.numerics import as_index, nan_unless, widen

__all__ = ["BinaryCrossEntropy", "CrossEntropy", "KLDiv", "Reduction"]


class Labels(NamedTuple):
    """Checked labels `[...]`."""

    ids: jax.Array  # -1 for padding, and some class for a bad label
    ok: jax.Array
    shares: jax.Array  # each one's part in the denominator of the mean
    class_weights: jax.Array | None


def read_labels(
    m: Module, target: Any, classes: int, pad_tokens: Any, weights: Any, dtype: Any
) -> Labels:
    ids = as_index(inputs.integers(target, "target"))
    counted = jnp.ones_like(ids, bool)
    for token in pad_tokens or ():
        counted &= ids != token
    ok = ~counted | ((ids >= 0) & (ids < classes))
    m.require(
        ok, f"got the label {{}}, wanted 0 to {classes - 1}, or one listed in pad_tokens", ids
    )
    ids, shares = jnp.clip(ids, 0, classes - 1), counted.astype(dtype)
    if weights is not None:
        weights = jnp.array(weights, dtype)
        shares *= lookup(None, weights[:, None], ids)[..., 0]
    return Labels(jnp.where(counted, ids, -1), ok, shares, weights)


class CrossEntropy(Config):
    """Cross-entropy of scores `[..., classes]` with labels `[...]`, or soft targets like scores.

    It matches PyTorch's. Labels in `pad_tokens` add nothing and are left out of the mean; a soft
    target's mass on them is dropped likewise. `weights` has one entry per class. With
    `logits=False` the scores are probabilities.

    >>> loss = fnn.CrossEntropy(pad_tokens=[-100])
    >>> round(float(loss.apply({}, jnp.zeros((2, 2)), jnp.array([1, -100]))), 4)
    0.6931
    """

    pad_tokens: Sequence[int] | None = None
    weights: Sequence[Positive] | None = None
    smoothing: Probability | None = None
    logits: bool = True

    def forward(
        self, m: Module, output: Any, /, target: Any = None, *, reduction: Any = "mean"
    ) -> jax.Array:
        output, target = pair(output, target)
        output, target = inputs.array(output, "output"), inputs.array(target, "target")
        if target.ndim > output.ndim:
            got = f"{describe(output)} as the output and {describe(target)} as the target"
            raise ShapeError(f"got {got}, wanted the scores first: apply({{}}, scores, labels)")
        scores = inputs.floats(output, "classes", name="output")
        soft = jnp.issubdtype(target.dtype, jnp.floating)
        if scores.shape[-1] == 0:
            raise ShapeError(f"got {describe(scores)} as the output, wanted at least one class")
        if target.shape != (scores.shape if soft else scores.shape[:-1]):
            raise ShapeError(
                f"got {describe(target)} as the target of {describe(scores)}, wanted integer "
                f"labels {list(scores.shape[:-1])} or float targets {list(scores.shape)}"
            )
        if self.weights is not None and len(self.weights) != scores.shape[-1]:
            wanted = f"the {len(self.weights)} weighted classes"
            raise ShapeError(f"got {describe(scores)}, wanted {wanted}")
        losses, shares = self._soft(scores, target) if soft else self._hard(m, scores, target)
        if not self.logits:
            bad = (scores < 0) & (shares != 0)[..., None]
            m.require(~bad, "got the probability {}, wanted at least 0; or use logits=True", scores)
            losses = nan_unless(~bad.any(-1), losses)
        return reduce(losses, reduction, shares)

    def _hard(self, m: Module, scores: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        dtype = widen(scores).dtype
        labels = read_labels(m, target, scores.shape[-1], self.pad_tokens, self.weights, dtype)
        given = self.smoothing or 0.0, scores, labels.ids, labels.class_weights
        if self.logits:
            losses = ops.label_cross_entropy(*given)
        else:
            losses = ops.cross_entropy(scores, ops.label_mass(*given), logits=False)
        return nan_unless(labels.ok, losses), labels.shares

    def _soft(self, scores: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        mass = widen(target)
        shares = jnp.ones_like(mass[..., 0])
        if self.pad_tokens:
            padding = inputs.last_axis(np.isin(np.arange(mass.shape[-1]), self.pad_tokens), mass)
            shares -= jnp.where(padding, mass, 0).sum(-1)
            mass = jnp.where(padding, 0, mass)
        weights = None if self.weights is None else jnp.array(self.weights, mass.dtype)
        mass = ops.smoothed(mass, shares, self.smoothing or 0.0, weights)
        return ops.cross_entropy(scores, mass, self.logits), shares


class BinaryCrossEntropy(Config):
    """Cross-entropy of each probability, or logit, with a target from 0 to 1 of the same shape.

    `weights` and `smoothing` count classes as Burn does. An input `[..., classes]` with two axes or
    more is multi-label, with a weight per column. Otherwise the classes are the labels 0 and 1.
    Smoothing makes a target `(1 - smoothing) * target + smoothing / classes`.
    """

    weights: Sequence[Positive] | None = None
    smoothing: Probability | None = None
    logits: bool = False

    def forward(
        self, m: Module, output: Any, /, target: Any = None, *, reduction: Any = "mean"
    ) -> jax.Array:
        x, target = matched(output, target, counts=True)
        classes, goal = x.shape[-1] if x.ndim > 1 else 2, target
        if self.smoothing:
            goal = (1 - self.smoothing) * target + self.smoothing / classes
        if self.logits:
            losses = (1 - goal) * x - jax.nn.log_sigmoid(x)
        else:
            message = "got the probability {}, wanted 0 to 1; or use logits=True"
            losses = checked(m, ops.binary_cross_entropy(x, goal), _is_unit(x), message, x)
        if self.weights is not None:
            if len(self.weights) != classes:
                got = f"{describe(x)}, which has {classes} classes"
                raise ShapeError(f"got {got}, wanted the {len(self.weights)} weighted classes")
            w = jnp.array(self.weights, x.dtype)
            losses *= inputs.last_axis(w, x) if x.ndim > 1 else w[0] + (w[1] - w[0]) * target
        losses = checked(m, losses, _is_unit(target), "got the target {}, wanted 0 to 1", target)
        return reduce(losses, reduction)


def _is_unit(x: jax.Array) -> jax.Array:
    return (x >= 0) & (x <= 1)


class KLDiv(Config):
    """`target * (log(target) - output)`, where the output holds log-probabilities.

    With `log_target` the target holds them too. A class with no target mass adds nothing. The
    divergence of `[batch, classes]` is `reduction="batchmean"`, which `"auto"` also gives; `"mean"`
    is over all elements, as in PyTorch.
    """

    log_target: bool = False

    def forward(
        self, m: Module, output: Any, /, target: Any = None, *, reduction: Any = "mean"
    ) -> jax.Array:
        log_q, target = matched(output, target)
        if self.log_target:
            p, log_p = jnp.exp(target), target
        else:
            p, log_p = target, jnp.log(jnp.where(target == 0, 1, target))
        losses = p * jnp.where(p == 0, 0, log_p - log_q)
        message = "got the target {}, wanted a probability; or use log_target=True"
        return reduce(checked(m, losses, p >= 0, message, target), kind_of(reduction, "BatchMean"))
