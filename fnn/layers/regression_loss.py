"""Losses between an output and a target of the same shape. None of them broadcasts."""

import abc
import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ShapeError, describe
from fnn.core.fields import Holds, NonNegative, Positive, Require
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.reduction import Reduction, checked, matched, reduce
from fnn.ops.numerics import widen

__all__ = ["CosineEmbedding", "Huber", "Lp", "Mse", "PoissonNll", "SmoothL1"]


class _OfError(Config, abstract=True):
    """A function of each element of `output - target`."""

    @abc.abstractmethod
    def _of(self, error: jax.Array) -> jax.Array: ...

    def forward(
        self, m: Module, output: Any, /, target: Any = None, *, reduction: Any = "mean"
    ) -> jax.Array:
        return reduce(self._of(jnp.subtract(*matched(output, target))), reduction)


def _power(error: jax.Array, p: float) -> jax.Array:
    """`|error|**p`. Its gradient at 0 is 0, where `abs` would give 1 and a root infinity."""
    if p in (1, 2):
        return error * (jnp.sign(error) if p == 1 else error)
    log_size = jnp.log(jnp.abs(jnp.where(error == 0, 1, error)))
    return jnp.where(error == 0, 0, jnp.exp(p * log_size))  # `**` would take two slower powers


def _huber(error: jax.Array, delta: float) -> jax.Array:
    import optax  # on first use, as it takes longer to import than fnn

    return optax.huber_loss(error, delta=delta)


class Mse(_OfError):
    """The squared error."""

    def _of(self, error: jax.Array) -> jax.Array:
        return jnp.square(error)


class Lp(_OfError):
    """`|error|**p`, with no root taken: `Lp(1)` is the absolute error."""

    p: Positive

    def _of(self, error: jax.Array) -> jax.Array:
        return _power(error, self.p)


class Huber(_OfError):
    """`error**2 / 2` up to an error of `delta`, and linear with slope `delta` beyond."""

    delta: Positive

    def _of(self, error: jax.Array) -> jax.Array:
        return _huber(error, self.delta)


class SmoothL1(_OfError):
    """`error**2 / (2 * beta)` up to an error of `beta`, and linear with slope 1 beyond."""

    beta: NonNegative = 1.0

    def _of(self, error: jax.Array) -> jax.Array:
        return _huber(error, self.beta) / self.beta if self.beta else _power(error, 1)


class PoissonNll(Config):
    """`rate - target * log(rate)`, for targets that are counts: integers or floats.

    With `log_input` the output is `log(rate)`. Otherwise it is the rate, and `eps` is added inside
    the logarithm. `full` adds Stirling's approximation of `log(target!)`.
    """

    log_input: bool = True
    full: bool = False
    eps: Positive = 1e-8

    def forward(
        self, m: Module, output: Any, /, target: Any = None, *, reduction: Any = "mean"
    ) -> jax.Array:
        x, counts = matched(output, target, counts=True)
        if self.log_input:
            losses = jnp.exp(x) - counts * x
        else:
            message = "got the rate {}, wanted at least 0; or use log_input=True"
            losses = checked(m, x - counts * jnp.log(x + self.eps), x >= 0, message, x)
        if self.full:
            n = jnp.where(counts > 1, counts, 1)
            losses += jnp.where(counts > 1, (n + 0.5) * jnp.log(n) - n + math.log(math.tau) / 2, 0)
        losses = checked(m, losses, counts >= 0, "got the target {}, wanted at least 0", counts)
        return reduce(losses, reduction)


class CosineEmbedding(Config):
    """Pulls pairs of vectors together or apart: `apply(params, first, second, target)`.

    The vectors are `[..., features]`. Where `target [...]` is 1 the loss is `1 - cos`, and where it
    is -1, `max(0, cos - margin)`. The keyword `reduction` overrides the field.
    """

    margin: Annotated[float, Require(lambda x: -1 <= x <= 1, "a number from -1 to 1")] = 0.0
    reduction: Annotated[Reduction | str, Holds(Reduction)] = Reduction.Mean

    def forward(
        self, m: Module, first: Any, second: Any, /, target: Any, *, reduction: Any = None
    ) -> jax.Array:
        a = inputs.floats(first, "features", name="first input")
        b, target = inputs.floats(second, name="second input"), inputs.array(target, "target")
        if b.shape != a.shape or target.shape != a.shape[:-1]:
            raise ShapeError(
                f"got {describe(a)}, {describe(b)} and the target {describe(target)}, wanted "
                f"shapes {list(a.shape)}, {list(a.shape)} and {list(a.shape[:-1])}"
            )
        a, b, target = widen(a), widen(b), widen(target)
        scale_a, scale_b = (jax.lax.rsqrt(jnp.square(v).sum(-1) + 1e-12) for v in (a, b))
        cos = (a * b).sum(-1) * scale_a * scale_b
        losses = jnp.where(target == 1, 1 - cos, jnp.where(cos < self.margin, 0, cos - self.margin))
        losses = checked(m, losses, abs(target) == 1, "got the target {}, wanted 1 or -1", target)
        return reduce(losses, self.reduction if reduction is None else reduction)
