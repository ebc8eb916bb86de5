"""Normalisation layers. They compute in at least float32 and return their input's dtype."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import NonNegative, Positive, Probability, Size
from fnn.core.initializers import Ones
from fnn.core.module import Module
from fnn.core.parts import Param, State
from fnn.core.storable import CLASSES
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.ops.norm import Norm, local_response, normalise, pooled_moments, rescale
from fnn.ops.numerics import widen

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "LocalResponseNorm", "RmsNorm"]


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


def _over_features(
    x: Any, weight: jax.Array, bias: Any, epsilon: float, centred: bool
) -> jax.Array:
    x = inputs.floats(x, len(weight))
    return normalise(Norm(x.ndim - 1, (x.ndim - 1,), epsilon, centred=centred), x, weight, bias)[0]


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
        return _over_features(x, m.weight, m.bias if self.bias else None, self.epsilon, True)


class RmsNorm(Config):
    """Divides `[..., d_model]` by the root mean square of its last axis, then applies `weight`."""

    d_model: Size
    epsilon: NonNegative = 1e-5

    def parts(self) -> dict[str, Any]:
        return _affine(self.d_model, bias=False)

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return _over_features(x, m.weight, None, self.epsilon, centred=False)


class BatchNorm(Config):
    """Normalises each channel of `[batch, num_features, ...]` over all the other axes.

    Training uses the batch's statistics and moves `running_mean` and `running_var` toward them by
    `momentum`, as PyTorch does. Inference uses the running values. Both need `state=`.

    The statistics also span `axis_name`, an axis of `jax.vmap` or `jax.shard_map`. They leave out
    the positions of `mask_pad`, which has the input's shape without its channel axis. An input
    `[batch, num_features]` has no positions, and ignores it.
    """

    num_features: Size
    epsilon: NonNegative = 1e-5
    momentum: Probability = 0.1
    _: KW_ONLY
    channels_last: bool = False
    axis_name: str | Sequence[str] | None = None

    def parts(self) -> dict[str, Any]:
        shape = (self.num_features,)
        statistics = {"running_mean": State(shape), "running_var": State(shape, Ones())}
        return _affine(self.num_features) | statistics

    @each
    def forward(self, m: Module, x: jax.Array, *, mask_pad: Any = None) -> jax.Array:
        x = inputs.floats(x)
        channel = channel_axis(x, self.num_features, self.channels_last)
        norm = Norm(channel, tuple(a for a in range(x.ndim) if a != channel), self.epsilon)
        valid = None if mask_pad is None or x.ndim == 2 else _valid(x, channel, mask_pad)
        if not m.train:
            running = (norm.per_channel(v, x) for v in (m.running_mean, m.running_var))
            return rescale(norm, x, m.weight, m.bias, *running)
        inputs.refuse_streaming(m, "in training, its statistics span all positions")
        count: Any = x.size // self.num_features
        if not _is_plural(count * self._mapped_size()):
            raise ShapeError(f"got {describe(x)}, wanted at least two values a channel in training")
        if valid is None and self.axis_name is None:
            y, found = normalise(norm, x, m.weight, m.bias)
        else:
            if valid is not None:  # a zero cotangent times NaN would spoil every gradient
                x = jnp.where(valid | jnp.isfinite(jnp.square(widen(x))), x, 0)
            found, count = pooled_moments(norm, x, valid, self.axis_name)
            y = rescale(norm, x, m.weight, m.bias, *found)
        self._update(m, *jax.lax.stop_gradient((*found, jnp.asarray(count, found[0].dtype))))
        return y

    def _mapped_size(self) -> int:
        try:
            return 1 if self.axis_name is None else jax.lax.axis_size(self.axis_name)
        except NameError:
            wanted = "wanted the name of an enclosing jax.vmap or jax.shard_map axis in training"
            raise ConfigError(f"got axis_name={self.axis_name!r}, {wanted}") from None

    def _update(self, m: Module, mean: jax.Array, variance: jax.Array, count: jax.Array) -> None:
        unbiased = variance * count / jnp.maximum(count - 1, 1)
        for name, batch in ("running_mean", mean), ("running_var", unbiased):
            new = (1 - self.momentum) * widen(m[name]) + self.momentum * batch.ravel()
            # A batch that is all padding but for one position has no variance to learn from.
            m.set(name, jnp.where(count < 2, m[name], new.astype(m[name].dtype)))


def _is_plural(count: Any) -> bool:
    """Whether a count is at least 2, or symbolic."""
    return not isinstance(count, int) or count >= 2


def _valid(x: jax.Array, channel: int, mask_pad: Any) -> jax.Array:
    shape = x.shape[:channel] + x.shape[channel + 1 :]
    if inputs.array(mask_pad, "mask_pad").shape != shape:
        raise ShapeError(
            f"got {describe(mask_pad)} as mask_pad, wanted {list(shape)}: the shape of "
            f"{describe(x)} without its channels. If the mask is meant for other layers, call this "
            "one with mask_pad=None"
        )
    return ~jnp.expand_dims(inputs.mask(mask_pad, "mask_pad", (), shape), channel)


def _over_groups(layer: "GroupNorm | InstanceNorm", m: Module, x: Any, group: int) -> jax.Array:
    x = inputs.floats(x)
    channel = channel_axis(x, layer.num_channels, layer.channels_last)
    space = tuple(axis for axis in range(1, x.ndim) if axis != channel)
    if space:
        inputs.refuse_streaming(m, "its statistics span all positions")
    if not _is_plural(group * math.prod(x.shape[axis] for axis in space)):
        raise ShapeError(f"got {describe(x)}, wanted at least two values to normalise together")
    weight, bias = (m.weight, m.bias) if layer.affine else (None, None)
    return normalise(Norm(channel, space, layer.epsilon, group), x, weight, bias)[0]


class GroupNorm(Config):
    """Normalises each example of `[batch, num_channels, ...]` over groups of adjacent channels.

    With `affine`, each channel then has a `weight` and a `bias`.
    """

    num_groups: Size
    num_channels: Size
    epsilon: NonNegative = 1e-5
    _: KW_ONLY
    affine: bool = True
    channels_last: bool = False

    def __post_init__(self) -> None:
        if self.num_channels % self.num_groups:
            got = f"num_channels={self.num_channels}"
            raise ConfigError(f"got {got}, wanted a multiple of num_groups={self.num_groups}")

    def parts(self) -> dict[str, Any]:
        return _affine(self.num_channels) if self.affine else {}

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return _over_groups(self, m, x, self.num_channels // self.num_groups)


class InstanceNorm(Config):
    """Normalises each channel of each example of `[batch, num_channels, ...]`.

    It is `affine` by default, as in Burn and unlike PyTorch, and keeps no running statistics.
    """

    num_channels: Size
    epsilon: NonNegative = 1e-5
    _: KW_ONLY
    affine: bool = True
    channels_last: bool = False

    def parts(self) -> dict[str, Any]:
        return _affine(self.num_channels) if self.affine else {}

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return _over_groups(self, m, x, 1)


class LocalResponseNorm(Config):
    """`x / (k + alpha * mean(x**2))**beta` for `[batch, channels, ...]`.

    The mean spans `size` adjacent channels, of which `size // 2` come before, with zeros past the
    ends.
    """

    size: Size
    alpha: NonNegative = 1e-4
    beta: NonNegative = 0.75
    k: Positive = 1.0
    _: KW_ONLY
    channels_last: bool = False

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        channel = channel_axis(x := inputs.floats(x), None, self.channels_last)
        return local_response(x, channel, self.size, self.alpha, self.beta, self.k)


# The tags of Burn's NormalizationConfig.
CLASSES.update(
    Batch=BatchNorm, Group=GroupNorm, Instance=InstanceNorm, Layer=LayerNorm, Rms=RmsNorm
)
