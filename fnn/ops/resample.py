"""Interpolation and adaptive pooling: axis by axis, an output is a weighted sum of near inputs."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ops.naming import operation
from fnn.ops.numerics import widen
from fnn.ops.windows import Ints, Layout

Mode = Literal["Nearest", "Linear", "Cubic", "Lanczos"]


@dataclasses.dataclass(frozen=True)
class Resizing(Layout):
    """The size of the output. Mode "Area" is adaptive average pooling."""

    output_size: Ints
    mode: Mode | Literal["Area"]
    align_corners: bool = False
    channels_last: bool = False

    @property
    def rank(self) -> int:
        return len(self.output_size)


@operation
def interpolate(options: Resizing, x: jax.Array) -> jax.Array:
    """Resizes the spatial axes, with no smoothing when they shrink."""
    return plain(options, x)


@operation
def adaptive_avg_pool(options: Resizing, x: jax.Array) -> jax.Array:
    """Output `i` of `m` is the mean of inputs `floor(i * n / m)` up to `ceil((i + 1) * n / m)`."""
    if set(options.output_size) == {1}:
        return widen(x).mean(tuple(options.axes), keepdims=True).astype(x.dtype)
    return plain(options, x)


def plain(options: Resizing, x: jax.Array) -> jax.Array:
    y = widen(x)
    for axis, size in zip(options.axes, options.output_size, strict=True):
        y = _gather(_band(options, x.shape[axis], size), y, axis)
    return y.astype(x.dtype)


class _Band(NamedTuple):
    """Two arrays `[outputs, taps]`: the inputs that each output reads, and their weights."""

    source: np.ndarray
    weight: np.ndarray


def _gather(band: _Band, x: jax.Array, axis: int) -> jax.Array:
    # A tap without weight reads nothing, so that it cannot spread a NaN.
    index = np.where(band.weight == 0, x.shape[axis], band.source)
    picked = jnp.take(x, index, axis, mode="fill", fill_value=0)
    weight = band.weight.reshape((1,) * axis + index.shape + (1,) * (x.ndim - axis - 1))
    return (picked * weight.astype(x.dtype)).sum(axis + 1)


def _band(options: Resizing, length: int, size: int) -> _Band:
    at = np.arange(size)[:, None]
    if options.mode == "Nearest":
        return _Band(at * length // size, np.ones((size, 1)))
    if options.mode == "Area":
        start, stop = at * length // size, -(-(at + 1) * length // size)
        index = start + np.arange((stop - start).max())
        return _Band(np.minimum(index, length - 1), (index < stop) / (stop - start))
    if options.align_corners:
        centre = at * (length - 1) / max(size - 1, 1)
    else:
        centre = (at + 0.5) * length / size - 0.5
    radius, kernel = _KERNELS[options.mode]
    index = np.floor(centre).astype(int) + np.arange(1 - radius, radius + 1)
    distance = np.abs(index - centre)
    weight = np.where(distance % 1 == 0, distance == 0, kernel(distance))
    inside = np.clip(index, 0, length - 1)
    if options.mode == "Lanczos":  # it drops the taps outside, where the others repeat the edge
        weight = weight * (index == inside)
    return _Band(inside, weight / weight.sum(1, keepdims=True))


def _cubic(d: np.ndarray, a: float = -0.75) -> np.ndarray:
    """Keys' kernel, with the slope that PyTorch and Burn use."""
    return np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2)


# Each mode's radius, and its weight as a function of the distance.
_KERNELS = {
    "Linear": (1, lambda d: 1 - d),
    "Cubic": (2, _cubic),
    "Lanczos": (3, lambda d: np.sinc(d) * np.sinc(d / 3)),
}
