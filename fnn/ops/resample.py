"""Interpolation and adaptive pooling: axis by axis, an output is a weighted sum of near inputs."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ops.naming import operation
from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, sealed
from fnn.ops.windows import Ints, Layout

Mode = Literal["Nearest", "Linear", "Cubic", "Lanczos"]

MAX_UNROLLED = 16  # taps
MIN_MATRIX_ELEMENTS = 2**14  # with fewer, one or two taps are quicker to gather
MAX_MATRIX_SIDE = 128  # the shorter one, which is the cost for each element of the longer
MAX_MATRIX = 2**20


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
    return _tuned(options, x)


@operation
def adaptive_avg_pool(options: Resizing, x: jax.Array) -> jax.Array:
    """Output `i` of `m` is the mean of inputs `floor(i * n / m)` up to `ceil((i + 1) * n / m)`."""
    sizes = list(zip(options.space(x.shape), options.output_size, strict=True))
    if any(length % size for length, size in sizes):
        return _tuned(options, x)
    bins = widen(x)
    # One axis at a time: JAX cannot infer the sharding of a reshape that splits several.
    for axis, (length, size) in reversed(list(zip(options.axes, sizes, strict=True))):
        bins = bins.reshape(*bins.shape[:axis], size, length // size, *bins.shape[axis + 1 :])
    return bins.mean([options.axes[0] + 2 * i + 1 for i in range(options.rank)]).astype(x.dtype)


def plain(options: Resizing, x: jax.Array) -> jax.Array:
    y = widen(x)
    for axis, band in _bands(options, x.shape):
        y = _gather(axis, band, y)
    return y.astype(x.dtype)


class _Band(NamedTuple):
    """Which of `length` inputs each output reads, and their weights: both `[outputs, taps]`."""

    length: int
    source: np.ndarray
    weight: np.ndarray

    def transposed(self) -> "_Band":
        outputs, taps = np.nonzero(self.weight)
        order = np.argsort(self.source[outputs, taps], kind="stable")
        outputs, taps = outputs[order], taps[order]
        rows = self.source[outputs, taps]
        slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
        source, weight = (np.zeros((self.length, slots.max() + 1), kind) for kind in (int, float))
        source[rows, slots], weight[rows, slots] = outputs, self.weight[outputs, taps]
        return _Band(len(self.source), source, weight)


def _gather(axis: int, band: _Band, x: jax.Array) -> jax.Array:
    # A tap without weight reads nothing, so that it cannot spread a NaN.
    index = np.where(band.weight == 0, band.length, band.source).astype(np.int32)
    weight = band.weight.astype(x.dtype)

    def read(taps: int | slice) -> jax.Array:
        picked = jnp.take(x, index[:, taps], axis, mode="fill", fill_value=0)
        shape = (1,) * axis + index[:, taps].shape + (1,) * (x.ndim - axis - 1)
        return picked * weight[:, taps].reshape(shape)

    if index.shape[1] > MAX_UNROLLED:
        return read(slice(None)).sum(axis + 1)
    return functools.reduce(jnp.add, map(read, range(index.shape[1])))


def _bands(options: Resizing, shape: Ints) -> list[tuple[int, _Band]]:
    """Each spatial axis with its band, from the last."""
    sizes = zip(options.axes, options.output_size, strict=True)
    return [(axis, _band(options, shape[axis], size)) for axis, size in sizes][::-1]


def _band(options: Resizing, length: int, size: int) -> _Band:
    at = np.arange(size)[:, None]
    if options.mode == "Nearest":
        return _Band(length, at * length // size, np.ones((size, 1)))
    if options.mode == "Area":
        start, stop = at * length // size, -(-(at + 1) * length // size)
        index = start + np.arange((stop - start).max())
        return _Band(length, np.minimum(index, length - 1), (index < stop) / (stop - start))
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
    return _Band(length, inside, weight / weight.sum(1, keepdims=True))


def _cubic(d: np.ndarray, a: float = -0.75) -> np.ndarray:
    """Keys' kernel, with the slope that PyTorch and Burn use."""
    return np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2)


# Each mode's radius, and its weight as a function of the distance.
_KERNELS = {
    "Linear": (1, lambda d: 1 - d),
    "Cubic": (2, _cubic),
    "Lanczos": (3, lambda d: np.sinc(d) * np.sinc(d / 3)),
}


# Wins by a backward pass that gathers where stock code scatters, and by a matmul on a short axis.


def _multiply(axis: int, band: _Band, x: jax.Array) -> jax.Array:
    matrix = np.zeros((len(band.source), band.length), x.dtype)
    np.add.at(matrix, (np.arange(len(matrix))[:, None], band.source), band.weight)
    if axis == x.ndim - 1:
        y = jnp.matmul(x.reshape(-1, band.length), matrix.T)
    else:
        lines = x.reshape(math.prod(x.shape[:axis]), band.length, -1)
        y = jnp.broadcast_to(matrix, (len(lines), *matrix.shape)) @ lines
    return y.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])


def _gather_rows(axis: int, band: _Band, x: jax.Array) -> jax.Array:
    return jnp.moveaxis(sealed(_gather)(0, band, jnp.moveaxis(x, axis, 0)), 0, axis)


def _resample(bands: list[tuple[int, _Band]], x: jax.Array) -> jax.Array:
    def run(step: Any, x: jax.Array) -> jax.Array:
        return functools.reduce(lambda y, pair: step(*pair, y), bands, widen(x)).astype(x.dtype)

    if x.size < MIN_MATRIX_ELEMENTS and all(band.source.shape[1] <= 2 for _, band in bands):
        return run(_gather, x)
    sides = [(band.length, len(band.source)) for _, band in bands]
    if any(min(pair) > MAX_MATRIX_SIDE or math.prod(pair) > MAX_MATRIX for pair in sides):
        return run(_gather_rows, x)
    # A matrix's zeros carry a NaN or an infinity to every output. So one corner shows whether any
    # input held one, and then the bands must be used after all.
    y = run(_multiply, x)
    corner = y[tuple(0 if axis in dict(bands) else slice(None) for axis in range(y.ndim))]
    return jax.lax.cond(jnp.isfinite(corner).all(), lambda: y, lambda: run(_gather, x))


def _forward(options: Resizing, x: jax.Array) -> tuple[jax.Array, Any]:
    return _resample(_bands(options, x.shape), x), []


def _backward(options: Resizing, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    bands = _bands(options, arrays[0].shape)
    return [_resample([(axis, band.transposed()) for axis, band in reversed(bands)], dy)]


_tuned = Tuned(plain, _forward, _backward)
