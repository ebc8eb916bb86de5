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
from fnn.core.storable import CLASSES
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.ops.norm import Norm, layer_norm, moments, standardise
from fnn.ops.numerics import widen

__all__ = ["BatchNorm", "LayerNorm", "RmsNorm"]


def _affine(size: int, bias: bool = True) -> dict[str, Any]:
    shift = Param((size,), cast=False) if bias else None
    return {"weight": Param((size,), Ones(), cast=False), "bias": shift}


def channel_axis(x: jax.Array, channels: int | None, last: bool) -> int:
    """The channel axis of `[batch, channels, ...]`, or the last one. None stands for any number."""
    here, there = (-1, 1) if last else (1, -1)
    if x.ndim < 2 or channels not in (None, x.shape[here]):
        wanted = ("[batch, ..., {}]" if last else "[batch, {}, ...]").format(channels or "channels")
        hint = f"; or use channels_last={not last}" * (x.ndim > 2 and x.shape[there] == channels)
        raise ShapeError(f"got {describe(x)}, wanted {wanted}{hint}")
    return here % x.ndim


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
        return layer_norm(Norm((-1,), self.epsilon), x, m.weight, m.bias if self.bias else None)


class RmsNorm(Config):
    """Divides `[..., d_model]` by the root mean square of its last axis, then applies `weight`."""

    d_model: Size
    epsilon: NonNegative = 1e-5

    def parts(self) -> dict[str, Any]:
        return _affine(self.d_model, bias=False)

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.floats(x, self.d_model)
        return layer_norm(Norm((-1,), self.epsilon, centred=False), x, m.weight, None)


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
        channel = channel_axis(x, self.num_features, self.channels_last)
        others = tuple(axis for axis in range(x.ndim) if axis != channel)
        if m.train:
            mean, variance = moments(Norm(others, self.epsilon), x)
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


# The tags of Burn's NormalizationConfig.
CLASSES.update(Batch=BatchNorm, Layer=LayerNorm, Rms=RmsNorm)
