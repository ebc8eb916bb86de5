"""Average pooling."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ops.naming import operation
from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, is_large, sealed
from fnn.ops.windows import Ints, Window, spread, taps

MIN_ELEMENTS = 2**12


@dataclasses.dataclass(frozen=True)
class Averaging:
    """`overhang` is the part of each trailing padding that `ceil_mode` added. It never counts."""

    window: Window
    count_include_pad: bool
    overhang: Ints


@operation
def avg_pool(options: Averaging, x: jax.Array) -> jax.Array:
    """The mean of each window."""
    window = options.window
    tuned = window.is_small and is_large(x.size, MIN_ELEMENTS)
    total = (_tuned if tuned else plain_sum)(window, widen(x))
    return (total / _divisor(options, x.shape).astype(total.dtype)).astype(x.dtype)


def _divisor(options: Averaging, shape: Ints) -> jax.Array:
    """How many positions count in each window: the product of a count for each axis."""
    window, counts = options.window, []
    for axis, (n, outputs) in enumerate(
        zip(window.space(shape), window.output_space(shape), strict=True)
    ):
        (before, after), kernel = window.padding[axis], window.kernel[axis]
        low, high = (
            (-before, n + after - options.overhang[axis]) if options.count_include_pad else (0, n)
        )
        starts = np.arange(outputs) * window.stride[axis] - before
        count = np.minimum(starts + kernel, high) - np.maximum(starts, low)
        count = count[:1] if np.ptp(count) == 0 else count
        counts.append(
            jnp.expand_dims(count, [a for a in range(len(shape)) if a != window.axes[axis]])
        )
    return functools.reduce(jnp.multiply, counts)


def plain_sum(window: Window, x: jax.Array) -> jax.Array:
    return window.reduce(x, 0.0, jax.lax.add)


# Wins by a backward pass without interior padding.


@sealed
def _forward(window: Window, x: jax.Array) -> tuple[jax.Array, Any]:
    return functools.reduce(jnp.add, taps(window, x)), []


@sealed
def _backward(window: Window, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    return [spread(window, arrays[0].shape, lambda _, shift: shift(dy))]


_tuned = Tuned(plain_sum, _forward, _backward)
