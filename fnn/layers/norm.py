"""Normalisation layers. They compute in at least float32 and return their input's dtype."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ShapeError, describe
from fnn.core.fields import NonNegative, Probability, Size
from fnn.core.initializers import Ones
from fnn.core.module import Module
from fnn.core.parts import Param, State
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.ops.norm import layer_norm, moments, standardise
from fnn.ops.numerics import widen

__all__ = ["BatchNorm", "LayerNorm"]


def _affine(size: int, bias: bool = True) -> dict[str, Any]:
    shift = Param((size,), cast=False) if bias else None
    return {"weight": Param((size,), Ones(), cast=False), "bias": shift}


class LayerNorm(Config):
    """Normalises `[..., d_model]` over its last axis, then applies `weight` and `bias`."""

    d_model: Size
    epsilon: NonNegative = 1e-5
    _: KW_ONLY
    bias: bool = True

    def parts(self) -> dict[str, Any]:
        return _affine(self.d_model, self.bias)

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.floats(x, self.d_model)
        return layer_norm(self.epsilon, x, m.weight, m.bias if self.bias else None)


class BatchNorm(Config):
    """Normalises each channel of `[batch, num_features, ...]` over all the other axes.

    Training uses the batch's statistics and moves `running_mean` and `running_var` toward them by
    `momentum`, as PyTorch does. Inference uses the running values. Both need `state=`.
    """

    num_features: Size
    epsilon: NonNegative = 1e-5
    momentum: Probability = 0.1
    _: KW_ONLY
    channels_last: bool = False

    def parts(self) -> dict[str, Any]:
        shape = (self.num_features,)
        statistics = {"running_mean": State(shape), "running_var": State(shape, Ones())}
        return _affine(self.num_features) | statistics

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.floats(x)
        channel = x.ndim - 1 if self.channels_last else 1
        if x.ndim < 2 or x.shape[channel] != self.num_features:
            wanted = "[batch, ..., {}]" if self.channels_last else "[batch, {}, ...]"
            hint = "; or use channels_last=True" * (x.ndim > 2 and x.shape[-1] == self.num_features)
            raise ShapeError(f"got {describe(x)}, wanted {wanted.format(self.num_features)}{hint}")
        others = tuple(axis for axis in range(x.ndim) if axis != channel)
        if m.train:
            mean, variance = moments(x, others)
            self._update(m, x, mean.ravel(), variance.ravel())
        else:
            mean, variance = (jnp.expand_dims(v, others) for v in (m.running_mean, m.running_var))
        weight, bias = (jnp.expand_dims(v, others) for v in (m.weight, m.bias))
        return (standardise(x, mean, variance, self.epsilon) * weight + bias).astype(x.dtype)

    def _update(self, m: Module, x: jax.Array, mean: jax.Array, variance: jax.Array) -> None:
        inputs.refuse_streaming(m, "in training, its statistics span all positions")
        count = x.size // self.num_features
        if isinstance(count, int) and count < 2:
            raise ShapeError(f"got {describe(x)}, wanted at least two values a channel in training")
        unbiased = variance * count / (count - 1)
        for name, batch in ("running_mean", mean), ("running_var", unbiased):
            new = (1 - self.momentum) * widen(m[name]) + self.momentum * batch
            m.set(name, jax.lax.stop_gradient(new).astype(m[name].dtype))
