"""Dense 3x3 convolution on a CPU, by Winograd's F(4x4, 3x3).

Wins with many channels, as a tile of 16 outputs takes 36 products and not 144. Rounding errors are
about 5e-6 of the largest value in a tile, and an input that is not finite spoils its whole tile.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ops.numerics import widen
from fnn.ops.tuning import in_blocks, rearranged, sealed
from fnn.ops.windows import Ints, Window

MIN_CHANNELS = 48  # with fewer, moving the tiles costs what the products save
MIN_TILES = 96  # they are the rows of the matmuls
BLOCK = 2**20  # elements

_TILE, _SPAN = 4, 6
_POINTS = 0, 1, -1, 0.5, -2  # and infinity; these round best
# The inputs of a tile lie in it, and in its neighbours to the right and below.
_CORNERS = list(itertools.product((0, 1), repeat=2))


def _matrices() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The transforms of flat inputs `[36, 36]`, kernels `[36, 9]` and products `[16, 36]`."""

    def evaluation(terms: int) -> np.ndarray:
        line = np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])
        return np.kron(line, line)

    grid = np.arange(_SPAN**2).reshape(_SPAN, _SPAN)
    order = [grid[_TILE * i :, _TILE * j :][:_TILE, :_TILE].ravel() for i, j in _CORNERS]
    inputs = np.linalg.inv(evaluation(_SPAN)).T.round(12)[:, np.concatenate(order)]
    return inputs, evaluation(3), evaluation(_TILE).T


_INPUTS, _KERNELS, _PRODUCTS = _matrices()


def _tiles(window: Window, shape: Ints) -> Ints:
    return tuple(-(-n // _TILE) for n in window.output_space(shape))


def suits(window: Window, shape: Ints, outputs: int) -> bool:
    """Whether it wins on an input of this shape. The transformed weight is four times as large."""
    if (window.kernel, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        return False
    fewer, more = sorted((window.channels(shape), outputs))
    positions = shape[0] * math.prod(window.output_space(shape))
    return fewer >= MIN_CHANNELS and positions >= _TILE**2 * max(MIN_TILES, more // 2)


def _transform(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    return (matrix.astype(x.dtype) @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


@sealed
def _overlapping(tiles: Ints, x: jax.Array) -> jax.Array:
    """`[4, 4, batch, rows + 1, columns + 1, channels]` to `[36, tiles, channels]`."""
    rows, columns = tiles
    parts = [
        x[: _SPAN - _TILE * i, : _SPAN - _TILE * j, :, i : i + rows, j : j + columns]
        for i, j in _CORNERS
    ]
    return jax.lax.collapse(jnp.concatenate([jax.lax.collapse(p, 0, 2) for p in parts]), 1, 4)


def _axes(window: Window) -> str:
    """Tile `h, w` has the positions `i, j`."""
    return "".join(window.around(["hi", "wj"], "b", "c"))


def _cut(window: Window, x: jax.Array) -> jax.Array:
    """An input, as `[36, tiles, channels]`."""
    tiles = _tiles(window, x.shape)
    axes = zip(window.padding, tiles, window.space(x.shape), strict=True)
    padding = [(low, _TILE * (count + 1) - low - n) for (low, _), count, n in axes]
    split = window.around([tiles[0] + 1, _TILE, tiles[1] + 1, _TILE], len(x), -1)
    padded = window.pad(x, padding).reshape(split)
    return _overlapping(tiles, rearranged(f"{_axes(window)}->ijbhwc", padded))


def _joined(window: Window, shape: Ints, y: jax.Array) -> jax.Array:
    """`[16, tiles, channels]`, as the output for an input of this shape."""
    tiles = _tiles(window, shape)
    y = rearranged(f"ijbhwc->{_axes(window)}", y.reshape(_TILE, _TILE, shape[0], *tiles, -1))
    y = y.reshape(window.around([_TILE * count for count in tiles], shape[0], -1))
    return y[window.around([*map(slice, window.output_space(shape))], slice(None), slice(None))]


def _kernels(weight: jax.Array) -> jax.Array:
    """`[36, out, in]`."""
    return _transform(_KERNELS, rearranged("oik->koi", jax.lax.collapse(widen(weight), 2)))


def _blocks(window: Window, x: jax.Array, *others: jax.Array) -> list[jax.Array]:
    tiles = math.prod(_tiles(window, x.shape))
    rows = max(BLOCK // (_SPAN**2 * window.channels(x.shape)), 2 * MIN_TILES)
    return in_blocks(rows // tiles, [widen(a) for a in (x, *others)])


def forward(window: Window, x: jax.Array, weight: jax.Array) -> Any:
    kernels = _kernels(weight)

    def block(x: jax.Array) -> jax.Array:
        products = _transform(_INPUTS, _cut(window, x)) @ kernels.mT
        return _joined(window, x.shape, _transform(_PRODUCTS, products))

    y = jax.lax.map(block, *_blocks(window, x))
    return jax.lax.collapse(y, 0, 2).astype(x.dtype), []


@sealed
def backward(window: Window, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> Any:
    x, weight = arrays
    kernels = _kernels(weight)

    def block(total: jax.Array, pair: Any) -> Any:
        inputs, pull_cut = jax.vjp(functools.partial(_cut, window), pair[0])
        tiles = jax.ShapeDtypeStruct((_TILE**2, inputs.shape[1], len(weight)), inputs.dtype)
        pull_joined = jax.linear_transpose(functools.partial(_joined, window, pair[0].shape), tiles)
        d_products = _transform(_PRODUCTS.T, *pull_joined(pair[1]))
        total += rearranged("ktc->kct", d_products) @ _transform(_INPUTS, inputs)
        return total, pull_cut(_transform(_INPUTS.T, d_products @ kernels))[0]

    d_kernels, dx = jax.lax.scan(block, jnp.zeros_like(kernels), _blocks(window, x, dy))
    d_weight = rearranged("koi->oik", _transform(_KERNELS.T, d_kernels)).reshape(weight.shape)
    return [dx.reshape(x.shape).astype(x.dtype), d_weight.astype(weight.dtype)]
