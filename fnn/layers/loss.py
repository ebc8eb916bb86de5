"""Losses, called as `apply(params, output, target, reduction="mean")`. None of them broadcasts."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import Positive, Probability
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.ops.loss import cross_entropy, label_cross_entropy, one_hot
from fnn.ops.numerics import as_index, nan_unless, widen

__all__ = ["CrossEntropy", "Mse"]


def _pair(output: Any, target: Any) -> tuple[Any, Any]:
    """Also takes both as one `(output, target)`, as they come from `Parallel`."""
    if target is not None:
        return output, target
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise ConfigError("got no target, wanted apply(params, output, target)")
    return output[0], output[1]


def _reduce(losses: jax.Array, reduction: Any, weights: jax.Array | None = None) -> jax.Array:
    """The mean divides by the total of `weights`, and is 0 when that is."""
    mode = reduction.lower() if isinstance(reduction, str) else None
    if mode not in ("mean", "auto", "sum", "none"):
        raise ConfigError(f"got reduction={describe(reduction)}, wanted 'mean', 'sum' or 'none'")
    if mode in ("sum", "none"):
        return losses.sum() if mode == "sum" else losses
    total = jnp.asarray(losses.size, losses.dtype) if weights is None else weights.sum()
    return losses.sum() / jnp.where(total == 0, 1, total)


class Mse(Config):
    """The squared error between an output and a target of the same shape."""

    def forward(
        self, m: Module, output: Any, /, target: Any = None, *, reduction: str = "mean"
    ) -> jax.Array:
        output, target = _pair(output, target)
        output, target = inputs.floats(output, name="output"), inputs.floats(target, name="target")
        if output.shape != target.shape:
            got = f"{describe(output)} as the output and {describe(target)} as the target"
            raise ShapeError(f"got {got}, wanted equal shapes")
        return _reduce(jnp.square(widen(output) - widen(target)), reduction)


class CrossEntropy(Config):
    """Cross-entropy of scores `[..., classes]` with labels `[...]`, or soft targets like scores.

    It matches PyTorch's. Labels in `pad_tokens` add nothing and are left out of the mean; a soft
    target's mass on them is dropped likewise. `weights` has one entry per class. With
    `logits=False` the scores are probabilities.
    """

    pad_tokens: Sequence[int] | None = None
    weights: Sequence[Positive] | None = None
    smoothing: Probability | None = None
    logits: bool = True

    def forward(
        self, m: Module, output: Any, /, target: Any = None, *, reduction: str = "mean"
    ) -> jax.Array:
        output, target = _pair(output, target)
        scores, target = (
            inputs.floats(output, "classes", name="output"),
            inputs.array(target, "target"),
        )
        soft = jnp.issubdtype(target.dtype, jnp.floating)
        if target.shape != (scores.shape if soft else scores.shape[:-1]):
            raise ShapeError(
                f"got {describe(target)} as the target of {describe(scores)}, wanted integer "
                f"labels {list(scores.shape[:-1])} or float targets {list(scores.shape)}"
            )
        if self.weights is not None and len(self.weights) != scores.shape[-1]:
            raise ShapeError(
                f"got {describe(scores)}, wanted the {len(self.weights)} weighted classes"
            )
        losses, weights = self._soft(scores, target) if soft else self._hard(m, scores, target)
        return _reduce(losses, reduction, weights)

    def _hard(self, m: Module, scores: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        labels, classes = as_index(inputs.integers(labels, "target")), scores.shape[-1]
        counted = jnp.ones_like(labels, bool)
        for token in self.pad_tokens or ():
            counted &= labels != token
        ok = ~counted | ((labels >= 0) & (labels < classes))
        message = f"got the label {{}}, wanted 0 to {classes - 1}, or one listed in pad_tokens"
        m.require(ok, message, labels)
        labels, dtype = jnp.where(counted, labels, -1), widen(scores).dtype
        hot, weights = one_hot(labels, classes).astype(dtype), counted.astype(dtype)
        if self.weights is not None:
            weights = self._weighted(hot).sum(-1)
        if self.logits and not self.smoothing:
            losses = label_cross_entropy(scores, labels) * weights
        else:
            losses = self._of_mass(scores, hot, counted.astype(dtype))
        return nan_unless(ok, losses), weights

    def _soft(self, scores: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        target = widen(target)
        padding = inputs.last_axis(
            np.isin(np.arange(target.shape[-1]), self.pad_tokens or ()), target
        )
        counted = 1 - jnp.where(padding, target, 0).sum(-1)
        return self._of_mass(scores, jnp.where(padding, 0, target), counted), counted

    def _of_mass(self, scores: jax.Array, mass: jax.Array, counted: jax.Array) -> jax.Array:
        if self.smoothing:
            mass = (1 - self.smoothing) * mass + self.smoothing / mass.shape[-1] * counted[
                ..., None
            ]
        return cross_entropy(scores, self._weighted(mass), self.logits)

    def _weighted(self, mass: jax.Array) -> jax.Array:
        if self.weights is None:
            return mass
        return mass * inputs.last_axis(jnp.array(self.weights, mass.dtype), mass)
