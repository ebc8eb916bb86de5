"""Convolutions and unfold."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.errors import ConfigError, describe
from fnn.core.fields import Count, Size
from fnn.core.initializers import DEFAULT, Initializer
from fnn.core.module import Module
from fnn.core.parts import Param
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.layers.linear import bias_param
from fnn.layers.padding import Padding, Padding1d, Padding2d, PaddingConfig1d, PaddingConfig2d
from fnn.layers.spatial import Pair, Sliding, as_tuple
from fnn.ops.conv import conv
from fnn.ops.unfold import unfold
from fnn.ops.windows import Window

__all__ = ["Conv1d", "Conv2d", "Unfold4d"]


class _Conv(Sliding, abstract=True):
    channels_in: Size
    channels_out: Size
    kernel_size: Any
    _: KW_ONLY
    stride: Any = 1
    dilation: Any = 1
    groups: Size = 1
    padding: Any = "valid"
    bias: bool = True
    initializer: Initializer = DEFAULT
    channels_last: bool = False

    def __post_init__(self) -> None:
        if self.channels_in % self.groups or self.channels_out % self.groups:
            channels = f"{self.channels_in} and {self.channels_out} channels"
            raise ConfigError(f"got {channels}, wanted multiples of groups={self.groups}")

    def parts(self) -> dict[str, Any]:
        kernel, per_group = as_tuple(self.kernel_size), self.channels_in // self.groups
        fans: dict[str, Any] = {"fan_in": per_group * math.prod(kernel)}
        if len(kernel) > 1:  # Burn's Conv1d has no fan-out
            fans["fan_out"] = self.channels_out // self.groups * math.prod(kernel)
        weight = Param((self.channels_out, per_group, *kernel), self.initializer, **fans)
        bias = bias_param(self.channels_out, self.initializer, **fans) if self.bias else None
        return {"weight": weight, "bias": bias}

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        def op(window: Window, x: jax.Array) -> jax.Array:
            dtype, bias = jnp.result_type(x, m.weight), m.bias if self.bias else None
            return conv(window, x.astype(dtype), m.weight.astype(dtype), bias)

        return self._slide(m, x, op, self.channels_in)


class Conv1d(_Conv):
    """Cross-correlation: `[..., channels_in, length]` to `[..., channels_out, length']`.

    `weight` is `[channels_out, channels_in / groups, kernel_size]` in either layout.
    """

    kernel_size: Size
    _: KW_ONLY
    stride: Size = 1
    dilation: Size = 1
    padding: Padding1d = PaddingConfig1d.Valid


class Conv2d(_Conv):
    """Cross-correlation: `[..., channels_in, height, width]` to `[..., channels_out, h', w']`.

    `weight` is `[channels_out, channels_in / groups, *kernel_size]` in either layout.
    """

    kernel_size: Pair
    _: KW_ONLY
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding2d = PaddingConfig2d.Valid

    @classmethod
    def _burn_keys(cls) -> tuple[str, ...]:
        return ("channels",)

    def _to_burn(self, struct: dict[str, Any]) -> Any:
        return {"channels": [struct.pop("channels_in"), struct.pop("channels_out")], **struct}

    @classmethod
    def _from_burn(cls, struct: dict[str, Any]) -> dict[str, Any]:
        if "channels" not in struct:
            return struct
        channels, names = struct.pop("channels"), ("channels_in", "channels_out")
        if not isinstance(channels, list | tuple) or len(channels) != 2 or struct.keys() & names:
            raise ConfigError(
                f"{cls.__name__}.channels: got {describe(channels)}, wanted one [in, out]"
            )
        return dict(zip(names, channels, strict=True)) | struct


class Unfold4d(Sliding):
    """Each window of `[..., C, H, W]` as a column of `[..., C * kh * kw, windows]`, as in PyTorch.

    With `channels_last=True`, `[..., H, W, C]` gives `[..., windows, C * kh * kw]`.
    """

    kernel_size: Pair
    _: KW_ONLY
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[Count, Count] = (0, 0)
    channels_last: bool = False

    def _padding(self) -> Padding:
        return PaddingConfig2d.Explicit(self.padding)

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        axes = (
            ("height", "width", "channels")
            if self.channels_last
            else ("channels", "height", "width")
        )
        return self._slide(m, inputs.floats(x, *axes), unfold, None)
