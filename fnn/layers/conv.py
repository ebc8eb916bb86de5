"""Convolutions."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ConfigError, LooksAhead, ShapeError, describe
from fnn.core.fields import Size
from fnn.core.initializers import DEFAULT, Initializer
from fnn.core.module import Module
from fnn.core.parts import Param
from fnn.layers import inputs, segments
from fnn.layers.inputs import each
from fnn.layers.linear import bias_param
from fnn.layers.padding import (
    Padding1d,
    Padding2d,
    Padding3d,
    PaddingConfig1d,
    PaddingConfig2d,
    PaddingConfig3d,
)
from fnn.layers.spatial import Pair, Sliding, Triple, as_tuple, refuse_masks
from fnn.ops.conv import conv
from fnn.ops.sequence_conv import sequence_conv

__all__ = ["Conv1d", "Conv2d", "Conv3d"]


class Filtering(Sliding, abstract=True):
    """A layer with a kernel of weights, and the fields `bias` and `initializer`."""

    channels_in: Size
    channels_out: Size
    kernel_size: Any

    def _check_groups(self, name: str) -> None:
        groups = self._values()[name]
        if self.channels_in % groups or self.channels_out % groups:
            channels = f"{self.channels_in} and {self.channels_out} channels"
            raise ConfigError(f"got {channels}, wanted multiples of {name}={groups}")

    def _filters(self, rows: int, columns: int, fan_out: int | None) -> dict[str, Any]:
        """A weight `[rows, columns, *kernel]` and a bias. `fan_out` is that of one tap."""
        kernel, fields = as_tuple(self.kernel_size), self._values()
        taps, initializer = math.prod(kernel), fields["initializer"]
        fans: dict[str, Any] = {"fan_in": columns * taps, "fan_out": fan_out and fan_out * taps}
        bias = bias_param(self.channels_out, initializer, **fans) if fields["bias"] else None
        return {"weight": Param((rows, columns, *kernel), initializer, **fans), "bias": bias}

    def _operands(self, m: Module, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """The input and the weight in one dtype, and the bias."""
        dtype = jnp.result_type(x, m.weight)
        return x.astype(dtype), m.weight.astype(dtype), m.bias if self._values()["bias"] else None


class PairedChannels(Config, abstract=True):
    """Burn's JSON holds `channels_in` and `channels_out` as one pair."""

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


class _Conv(Filtering, abstract=True):
    _: KW_ONLY
    stride: Any = 1
    dilation: Any = 1
    groups: Size = 1
    padding: Any = "valid"
    bias: bool = True
    initializer: Initializer = DEFAULT
    channels_last: bool = False

    def __post_init__(self) -> None:
        self._check_groups("groups")

    def parts(self) -> dict[str, Any]:
        fan_out = self.channels_out // self.groups if self._rank > 1 else None  # as in Burn
        return self._filters(self.channels_out, self.channels_in // self.groups, fan_out)

    def _compute(self, m: Module, x: jax.Array) -> jax.Array:
        return conv(self._slide(m, self._space(x)), *self._operands(m, x))


class Conv1d(_Conv):
    """Cross-correlation: `[..., channels_in, length]` to `[..., channels_out, length']`.

    `weight` is `[channels_out, channels_in / groups, kernel_size]` in either layout. With
    `padding="causal"` it streams, in chunks whose lengths are multiples of the stride.

    If it keeps the length, it follows `mask_pad` and `segment_ids`, both `[..., length]`: each
    document gets the output that it would alone and unpadded. Otherwise it refuses them.

    >>> layer = fnn.Conv1d(1, 1, 2, padding="causal", bias=False)
    >>> params, x = {"weight": jnp.ones((1, 1, 2))}, jnp.array([[1.0, 2.0, 3.0, 4.0]])
    >>> layer.apply(params, x, segment_ids=jnp.array([0, 0, 1, 1])).tolist()
    [[1.0, 3.0, 3.0, 7.0]]
    """

    kernel_size: Size
    _: KW_ONLY
    stride: Size = 1
    dilation: Size = 1
    padding: Padding1d = PaddingConfig1d.Valid

    _rank = 1

    @each
    def forward(
        self, m: Module, x: jax.Array, *, mask_pad: Any = None, segment_ids: Any = None
    ) -> jax.Array:
        x = self._checked(x)
        batch, [length] = x.shape[:-2], self._space(x)
        window = self._window((length,))
        if window.is_pointwise:
            return super().forward(m, x)
        [(before, after)], [span] = window.padding, window.spans
        if self.stride > 1 or before + after != span - 1:
            refuse_masks(
                "this layer changes the length", mask_pad=mask_pad, segment_ids=segment_ids
            )
        if (before, after) == (span - 1, 0):
            past, keep = self._history(m, x, before)
        else:
            past, keep = None, None
            inputs.refuse_streaming(m, 'its window spans positions: use padding="causal"')
        if past is None and mask_pad is None and segment_ids is None:
            return super().forward(m, x)
        valid, starts = segments.boundaries(m, batch, length, mask_pad, segment_ids)
        x, weight, bias = self._operands(m, x if self.channels_last else x.mT)
        x, *rest = jax.tree.map(
            lambda a: a.reshape(math.prod(batch), *a.shape[len(batch) :]), (x, valid, starts, past)
        )
        y, latest = sequence_conv(window.replace(channels_last=True), x, weight, bias, *rest)
        if keep and latest is not None:
            keep({"inputs": latest.reshape(past.shape).astype(past.dtype)})
        y = y.reshape(*batch, *y.shape[1:])
        return y if self.channels_last else y.mT

    def _history(self, m: Module, x: jax.Array, count: int) -> tuple[Any, Any]:
        """In a stream, the latest inputs `[..., count, channels_in]` and a way to replace them."""
        shape, dtype = (*x.shape[:-2], count, self.channels_in), jnp.result_type(x, m.weight)
        stream = m.stream(lambda _: {"inputs": jnp.zeros_like(x, dtype, shape)})
        if stream is None:
            return None, None
        past, [length] = stream[0]["inputs"], self._space(x)
        if length % self.stride:
            wanted = f"a multiple of stride={self.stride}"
            raise LooksAhead(f"cannot stream: got a chunk of {length} positions, wanted {wanted}")
        if past.shape != shape or jnp.promote_types(dtype, past.dtype) != past.dtype:
            raise ShapeError(f"got the chunk {describe(x)}, but init_cache made {describe(past)}")
        return past, stream[1]


class Conv2d(_Conv, PairedChannels):
    """Cross-correlation: `[..., channels_in, height, width]` to `[..., channels_out, h', w']`.

    `weight` is `[channels_out, channels_in / groups, *kernel_size]` in either layout.
    """

    kernel_size: Pair
    _: KW_ONLY
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding2d = PaddingConfig2d.Valid

    _rank = 2


class Conv3d(_Conv, PairedChannels):
    """As `Conv2d`, on `[..., channels_in, depth, height, width]`."""

    kernel_size: Triple
    _: KW_ONLY
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    padding: Padding3d = PaddingConfig3d.Valid

    _rank = 3
