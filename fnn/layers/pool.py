"""Pooling."""

from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp

from fnn.core import files
from fnn.core.config import Config
from fnn.core.errors import ConfigError
from fnn.core.fields import Size
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.layers.padding import Padding1d, Padding2d, PaddingConfig1d, PaddingConfig2d
from fnn.layers.spatial import Pair, Sliding, Spatial, Unmasked1d, as_tuple, refuse_masks
from fnn.ops.average import Averaging, avg_pool
from fnn.ops.numerics import widen
from fnn.ops.pool import max_pool
from fnn.ops.resample import Resizing, adaptive_avg_pool
from fnn.ops.windows import Ints, Window

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "MaxPool1d",
    "MaxPool2d",
]


class _Pool(Sliding, abstract=True):
    kernel_size: Any
    stride: Any = None
    _: KW_ONLY
    padding: Any = "valid"

    def __post_init__(self) -> None:
        vars(self)["stride"] = self.stride or self.kernel_size
        if self.padding.kind == "Causal":
            raise ConfigError('got padding="causal", which only Conv1d takes')
        spans = super()._window((1,) * self._rank).spans
        if any(amount >= span for amount, span in zip(self.padding.sides, spans * 2, strict=False)):
            raise ConfigError(f"got {self.padding}, wanted less than the window's span {spans}")

    def _overhang(self, lengths: Ints) -> Ints:
        """How far past each axis's padding `ceil_mode` puts the last window."""
        window, amounts = super()._window(lengths), []
        axes = zip(lengths, window.padding, window.spans, window.stride, strict=True)
        for n, (before, after), span, stride in axes:
            extra = (span - n - before - after) % stride
            # As in PyTorch, the last window must start inside the input or its leading padding.
            amounts.append(extra if self._values()["ceil_mode"] and after + extra < span else 0)
        return tuple(amounts)

    def _window(self, lengths: Ints) -> Window:
        window = super()._window(lengths)
        sides = zip(window.padding, self._overhang(lengths), strict=True)
        return window.replace(padding=tuple((a, b + extra) for (a, b), extra in sides))


class _Strides(Config, abstract=True):
    """Burn's 2d pools call the field `strides`."""

    def with_strides(self, strides: Any) -> Self:
        """Burn's name for `with_stride`."""
        return self.replace(stride=strides)

    @classmethod
    def _burn_keys(cls) -> tuple[str, ...]:
        return ("strides",)

    def _to_burn(self, struct: dict[str, Any]) -> Any:
        return {"strides" if key == "stride" else key: value for key, value in struct.items()}

    @classmethod
    def _from_burn(cls, struct: dict[str, Any]) -> dict[str, Any]:
        return files.unique([("stride" if k == "strides" else k, v) for k, v in struct.items()])


class _MaxPool(_Pool, abstract=True):
    _: KW_ONLY
    dilation: Any = 1
    ceil_mode: bool = False
    channels_last: bool = False

    def _compute(self, m: Module, x: jax.Array) -> jax.Array:
        return max_pool(self._slide(m, self._space(x)), x)


class MaxPool1d(_MaxPool, Unmasked1d):
    """As `MaxPool2d`, on `[..., channels, length]`."""

    kernel_size: Size
    stride: Size | None = None
    _: KW_ONLY
    padding: Padding1d = PaddingConfig1d.Valid
    dilation: Size = 1


class MaxPool2d(_MaxPool, _Strides):
    """The maximum of each window of `[..., channels, height, width]`. Padding never wins.

    `stride` defaults to `kernel_size`. `ceil_mode=True` keeps a last, partial window.
    """

    kernel_size: Pair
    stride: Pair | None = None
    _: KW_ONLY
    padding: Padding2d = PaddingConfig2d.Valid
    dilation: Pair = (1, 1)

    _rank = 2


class _AvgPool(_Pool, abstract=True):
    _: KW_ONLY
    count_include_pad: bool = True
    ceil_mode: bool = False
    channels_last: bool = False

    def _compute(self, m: Module, x: jax.Array) -> jax.Array:
        space = self._space(x)
        options = Averaging(self._slide(m, space), self.count_include_pad, self._overhang(space))
        return avg_pool(options, x)


class AvgPool1d(_AvgPool, Unmasked1d):
    """As `AvgPool2d`, on `[..., channels, length]`."""

    kernel_size: Size
    stride: Size | None = None
    _: KW_ONLY
    padding: Padding1d = PaddingConfig1d.Valid


class AvgPool2d(_AvgPool, _Strides):
    """The mean of each window of `[..., channels, height, width]`.

    `stride` defaults to `kernel_size`. Padding counts as zeros unless `count_include_pad=False`.
    `ceil_mode=True` keeps a last, partial window, whose part beyond the padding never counts.
    """

    kernel_size: Pair
    stride: Pair | None = None
    _: KW_ONLY
    padding: Padding2d = PaddingConfig2d.Valid

    _rank = 2


class _AdaptiveAvgPool(Spatial, abstract=True):
    output_size: Any
    _: KW_ONLY
    channels_last: bool = False

    def _compute(self, m: Module, x: jax.Array) -> jax.Array:
        inputs.refuse_streaming(m, "its bins depend on the whole length")
        options = Resizing(as_tuple(self.output_size), "Area", channels_last=self.channels_last)
        return adaptive_avg_pool(options, x)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """As `AdaptiveAvgPool2d`, on `[..., channels, length]`.

    With `output_size=1` it takes `mask_pad [..., length]`, and gives the mean of the unpadded
    positions, or zero if there are none.
    """

    output_size: Size

    _rank = 1

    @each
    def forward(
        self, m: Module, x: jax.Array, *, mask_pad: Any = None, segment_ids: Any = None
    ) -> jax.Array:
        refuse_masks("this layer mixes positions", segment_ids=segment_ids)
        if self.output_size > 1:
            refuse_masks("this layer has several bins", mask_pad=mask_pad)
        if mask_pad is None:
            return super().forward(m, x)
        x = inputs.floats(x, *(("length", "channels") if self._last else ("channels", "length")))
        hidden = inputs.mask(mask_pad, "mask_pad", x.shape[:-2], self._space(x))
        channel, time = (-1, -2) if self.channels_last else (-2, -1)
        valid = jnp.expand_dims(~hidden, channel)
        mean = super().forward(m, jnp.where(valid, widen(x), 0))
        share = jnp.maximum(valid.sum(time, keepdims=True), 1).astype(mean.dtype) / x.shape[time]
        return (mean / share).astype(x.dtype)


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Means over bins: `[..., channels, height, width]` to `[..., channels, *output_size]`.

    Bin `i` of `m` holds the positions from `floor(i * n / m)` up to `ceil((i + 1) * n / m)`.
    """

    output_size: Pair

    _rank = 2
