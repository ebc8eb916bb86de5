"""Resizing."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

import jax

from fnn.core.errors import ConfigError, ShapeError
from fnn.core.fields import Accept, Holds, Positive, Size
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.spatial import Pair, Spatial, Unmasked1d, as_tuple
from fnn.ops.resample import Mode, Resizing, interpolate
from fnn.ops.windows import Ints

__all__ = ["Interpolate1d", "Interpolate2d"]

MAX_LENGTH = 2**28  # of an output axis

Factors = Annotated[
    float | Sequence[float],
    Accept(lambda value: (value, value) if isinstance(value, float) else value),
    Holds(tuple[Positive, Positive]),
]


class _Interpolate(Spatial, abstract=True):
    output_size: Any = None
    _: KW_ONLY
    scale_factor: Any = None
    mode: Mode = "Nearest"
    align_corners: bool = True
    channels_last: bool = False

    def __post_init__(self) -> None:
        # Having neither fails only in a call: that is the default, which `with_...` fills in.
        if self.output_size is not None and self.scale_factor is not None:
            raise ConfigError("got both output_size and scale_factor, wanted one of them")

    def _size(self, space: Ints) -> Ints:
        if self.output_size is None and self.scale_factor is None:
            raise ConfigError("got neither output_size nor scale_factor, wanted one of them")
        sizes = as_tuple(self.output_size)
        if self.scale_factor is not None:
            sizes = tuple(n * f for n, f in zip(space, as_tuple(self.scale_factor), strict=True))
        if not all(1 <= size <= MAX_LENGTH for size in sizes):
            raise ShapeError(
                f"got the spatial size {list(space)}, which would become {list(sizes)}; wanted "
                f"from 1 to {MAX_LENGTH} positions on each axis"
            )
        return tuple(map(math.floor, sizes))

    def _compute(self, m: Module, x: jax.Array) -> jax.Array:
        inputs.refuse_streaming(m, "where it reads depends on the whole length")
        size = self._size(self._space(x))
        return interpolate(Resizing(size, self.mode, self.align_corners, self.channels_last), x)


class Interpolate1d(_Interpolate, Unmasked1d):
    """As `Interpolate2d`, on `[..., channels, length]`.

    >>> fnn.Interpolate1d(5, mode="linear").apply({}, jnp.array([[0.0, 4.0]])).tolist()
    [[0.0, 1.0, 2.0, 3.0, 4.0]]
    """

    output_size: Size | None = None
    _: KW_ONLY
    scale_factor: Positive | None = None


class Interpolate2d(_Interpolate):
    """Resizes `[..., channels, height, width]` to `output_size`, or by `scale_factor` rounded down.

    `mode` is "nearest", "linear", "cubic" or "lanczos"; none smooths when it shrinks.
    `align_corners` is True by default, as in Burn and unlike PyTorch, and "nearest" ignores it.
    """

    output_size: Pair | None = None
    _: KW_ONLY
    scale_factor: Factors | None = None

    _rank = 2
