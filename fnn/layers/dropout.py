"""Dropout and noise."""

from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ShapeError, describe
from fnn.core.fields import NonNegative, Probability
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.ops.dropout import dropout
from fnn.ops.numerics import nan_unless, widen

__all__ = ["Dropout", "GaussianNoise"]


def active_prob(m: Module, own: float, scheduled: Any) -> jax.Array | None:
    """The probability in force, or None if nothing is dropped. NaN stands for a bad one."""
    if not m.train or (scheduled is None and own == 0):
        return None
    if scheduled is None:
        return jnp.asarray(own, float)
    prob = inputs.array(scheduled, "dropout_prob")
    if prob.shape != () or prob.dtype == bool:
        raise ShapeError(f"got {describe(prob)} as dropout_prob, wanted one number")
    prob = jax.lax.stop_gradient(prob.astype(float))
    ok = (prob >= 0) & (prob <= 1)
    m.require(ok, "got dropout_prob={}, wanted a number from 0 to 1", prob)
    return nan_unless(ok, prob)


class Dropout(Config):
    """In training, zeroes each element with probability `prob` and scales the rest to match.

    The side input `dropout_prob` replaces `prob` without a new compilation.
    """

    prob: Probability

    @each
    def forward(self, m: Module, x: jax.Array, *, dropout_prob: Any = None) -> jax.Array:
        x, prob = inputs.floats(x), active_prob(m, self.prob, dropout_prob)
        return x if prob is None else dropout(x, m.rng(), prob)


class GaussianNoise(Config):
    """In training, adds normal noise with mean 0 and standard deviation `std` to each element."""

    std: NonNegative

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.floats(x)
        if not m.train or self.std == 0:
            return x
        noise = jax.random.normal(m.rng(), x.shape, jnp.float32)
        return (widen(x) + self.std * noise).astype(x.dtype)
