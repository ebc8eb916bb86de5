"""Transposed convolutions."""

from dataclasses import KW_ONLY
from typing import Any

import jax

from fnn.core.errors import ConfigError, ShapeError
from fnn.core.fields import Count, Size
from fnn.core.initializers import DEFAULT, Initializer
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.conv import Filtering, PairedChannels
from fnn.layers.spatial import CountPair, CountTriple, Pair, Triple, Unmasked1d, as_tuple
from fnn.ops.conv_transpose import Transposed, conv_transpose

__all__ = ["ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _ConvTranspose(Filtering, PairedChannels, abstract=True):
    _: KW_ONLY
    stride: Any = 1
    dilation: Any = 1
    groups: Size = 1
    padding: Any = 0
    padding_out: Any = 0
    bias: bool = True
    initializer: Initializer = DEFAULT
    channels_last: bool = False

    def __post_init__(self) -> None:
        self._check_groups("groups")
        axes = zip(*map(as_tuple, (self.padding_out, self.stride, self.dilation)), strict=True)
        if any(extra >= max(stride, dilation) for extra, stride, dilation in axes):
            raise ConfigError(
                f"got padding_out={self.padding_out}, wanted less than the stride or the dilation"
            )

    def parts(self) -> dict[str, Any]:
        return self._filters(self.channels_in, self.channels_out // self.groups, None)

    def _compute(self, m: Module, x: jax.Array) -> jax.Array:
        space = self._space(x)
        options = Transposed(self._window(space), as_tuple(self.padding_out), self.groups)
        if not options.exact.is_pointwise:
            inputs.refuse_streaming(m, "its window spans positions")
        if any(isinstance(n, int) and n < 1 for n in options.output_space(x.shape)):
            raise ShapeError(
                f"got the spatial size {list(space)}, wanted one that leaves an output after "
                f"padding={self.padding} is cut from each side"
            )
        return conv_transpose(options, *self._operands(m, x))


class ConvTranspose1d(_ConvTranspose, Unmasked1d):
    """As `ConvTranspose2d`, on `[..., channels_in, length]`.

    >>> layer = fnn.ConvTranspose1d(1, 1, 2, stride=2, bias=False)
    >>> layer.apply({"weight": jnp.array([[[1.0, 10.0]]])}, jnp.array([[1.0, 2.0]])).tolist()
    [[1.0, 10.0, 2.0, 20.0]]
    """

    kernel_size: Size
    _: KW_ONLY
    stride: Size = 1
    dilation: Size = 1
    padding: Count = 0
    padding_out: Count = 0


class ConvTranspose2d(_ConvTranspose):
    """The transpose of a `Conv2d`: `[..., channels_in, h, w]` to `[..., channels_out, h', w']`.

    `weight` is `[channels_in, channels_out / groups, *kernel_size]` in either layout. An axis of
    `n` gives `(n - 1) * stride + dilation * (kernel_size - 1) + 1 - 2 * padding + padding_out`.
    """

    kernel_size: Pair
    _: KW_ONLY
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: CountPair = (0, 0)
    padding_out: CountPair = (0, 0)

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """As `ConvTranspose2d`, on `[..., channels_in, depth, height, width]`."""

    kernel_size: Triple
    _: KW_ONLY
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    padding: CountTriple = (0, 0, 0)
    padding_out: CountTriple = (0, 0, 0)

    _rank = 3
