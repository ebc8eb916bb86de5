"""Deformable convolution."""

from dataclasses import KW_ONLY
from typing import Any

import jax

from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import Size
from fnn.core.initializers import DEFAULT, Initializer
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.conv import Filtering, PairedChannels
from fnn.layers.padding import Padding2d, PaddingConfig2d
from fnn.layers.spatial import Pair, over_batch
from fnn.ops.deform_conv import deform_conv

__all__ = ["DeformConv2d"]


class DeformConv2d(Filtering, PairedChannels):
    """A `Conv2d` whose taps move: `apply(params, x, offset, mask)`, or one tuple of these.

    `offset` is `[..., offset_groups * taps * 2, h', w']`: how far down and right each tap reads,
    bilinearly. The optional `mask` is floats `[..., offset_groups * taps, h', w']` that scale what
    it reads. Both are in the layout of `x`.
    """

    kernel_size: Pair
    _: KW_ONLY
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    weight_groups: Size = 1
    offset_groups: Size = 1
    padding: Padding2d = PaddingConfig2d.Valid
    bias: bool = True
    initializer: Initializer = DEFAULT
    channels_last: bool = False

    _rank = 2

    def __post_init__(self) -> None:
        self._check_groups("weight_groups")
        if self.channels_in % self.offset_groups:
            wanted = f"a multiple of offset_groups={self.offset_groups}"
            raise ConfigError(f"got {self.channels_in} input channels, wanted {wanted}")

    def parts(self) -> dict[str, Any]:
        groups = self.weight_groups
        return self._filters(
            self.channels_out, self.channels_in // groups, self.channels_out // groups
        )

    def forward(self, m: Module, x: Any, offset: Any = None, mask: Any = None) -> jax.Array:
        if isinstance(x, tuple | list) and len(x) in (2, 3) and offset is None:
            x, offset, mask = (*x, mask)[:3]
        if offset is None:
            raise ShapeError("got no offset, wanted apply(params, x, offset) or (x, offset, mask)")
        inputs.refuse_streaming(m, "its taps can read any position")
        x, weight, bias = self._operands(m, self._checked(x))
        window = self._fitted(self._space(x))
        space = window.output_space((1, *x.shape[-3:]))

        def per_tap(array: Any, name: str, count: int) -> jax.Array:
            channels = self.offset_groups * window.size * count
            shape = x.shape[:-3] + window.around(space, 1, channels)[1:]
            if (array := inputs.floats(array, name=name)).shape != shape:
                raise ShapeError(f"got {describe(array)} as the {name}, wanted shape {list(shape)}")
            return array

        def op(x: jax.Array, offset: jax.Array, mask: jax.Array | None = None) -> jax.Array:
            return deform_conv(window, x, offset, weight, mask, bias)

        masks = [] if mask is None else [per_tap(mask, "mask", 1)]
        return over_batch(op, 3, x, per_tap(offset, "offset", 2), *masks)
