"""Normalisation: one op for layer, RMS, batch, group and instance norms."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.ops.folding import folded_sum
from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, choose, is_large, sealed

MIN_ELEMENTS = 2**13

Sum = Callable[[jax.Array, tuple[int, ...]], jax.Array]


class Norm(NamedTuple):
    """Statistics span `axes` and `group` neighbouring channels. Axes count from 0.

    A norm that is not `centred` takes the mean to be zero, so it divides by the root mean square.
    """

    channel: int
    axes: tuple[int, ...]
    epsilon: float
    group: int = 1
    centred: bool = True

    def per_channel(self, vector: jax.Array, like: jax.Array) -> jax.Array:
        return jnp.expand_dims(vector, [axis for axis in range(like.ndim) if axis != self.channel])

    def mean(self, sums: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """The mean of an array of this `shape`, from its sums over `axes`."""
        if self.group > 1:
            before, after = sums.shape[: self.channel], sums.shape[self.channel + 1 :]
            groups = sums.reshape(*before, shape[self.channel] // self.group, self.group, *after)
            means = groups.mean(self.channel + 1, keepdims=True)
            sums = jnp.broadcast_to(means, groups.shape).reshape(sums.shape)
        return sums / math.prod(shape[axis] for axis in self.axes)


@functools.partial(jax.jit, static_argnums=0)
def normalise(norm: Norm, x: jax.Array, weight: Any, bias: Any) -> tuple[jax.Array, Any]:
    """The result, and the moments that it used. `weight` and `bias` are `[channels]` or None."""
    if not is_large(x.size, MIN_ELEMENTS):
        mean, variance = moments(norm, x)
        return rescale(norm, x, weight, bias, mean, variance), (mean, variance)
    found = choose(_stacked_moments, _tuned_moments, norm, jax.lax.stop_gradient(x))
    return _tuned(norm, x, weight, bias, found), found


def moments(norm: Norm, x: jax.Array, add: Sum | None = None) -> tuple[jax.Array, jax.Array]:
    """Mean and biased variance, with the axes kept. One pass would lose a large mean's digits."""
    x, add = widen(x), add or functools.partial(jnp.sum, keepdims=True)
    mean = norm.mean(x.sum(norm.axes, keepdims=True), x.shape)
    if not norm.centred:
        mean = jnp.zeros_like(mean)
    return mean, norm.mean(add(jnp.square(x - mean), norm.axes), x.shape)


def pooled_moments(
    norm: Norm, x: jax.Array, valid: jax.Array | None, axis_name: Any
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """The moments of the `valid` elements of all batches on a mapped axis, and their count."""

    def total(terms: jax.Array) -> jax.Array:
        sums = (terms if valid is None else jnp.where(valid, terms, 0)).sum(
            norm.axes, keepdims=True
        )
        return sums if axis_name is None else jax.lax.psum(sums, axis_name)

    x = widen(x)
    count = total(jnp.ones_like(jax.lax.slice_in_dim(x, 0, 1, axis=norm.channel)))
    mean = total(x) / jnp.maximum(count, 1)
    return (mean, total(jnp.square(x - mean)) / jnp.maximum(count, 1)), count.reshape(())


def rescale(
    norm: Norm, x: jax.Array, weight: Any, bias: Any, mean: jax.Array, variance: jax.Array
) -> jax.Array:
    y = (widen(x) - mean) * jax.lax.rsqrt(widen(variance) + norm.epsilon)
    y = y if weight is None else y * norm.per_channel(weight, x)
    return (y if bias is None else y + norm.per_channel(bias, x)).astype(x.dtype)


def local_response(
    x: jax.Array, channel: int, size: int, alpha: float, beta: float, k: float
) -> jax.Array:
    """`x / (k + alpha * mean(x**2))**beta`, over a window of `size` channels padded with zeros."""
    wide, channels = widen(x), x.shape[channel]
    before, after = (min(reach, channels - 1) for reach in (size // 2, (size - 1) // 2))
    widths = [(before, after) if axis == channel else (0, 0) for axis in range(x.ndim)]
    padded = jnp.pad(wide, widths)
    total = sum(
        jnp.square(jax.lax.slice_in_dim(padded, start, start + channels, axis=channel))
        for start in range(before + after + 1)
    )
    return (wide * jnp.exp(-beta * jnp.log(k + alpha / size * total))).astype(x.dtype)


def plain(norm: Norm, x: jax.Array, weight: Any, bias: Any, found: Any) -> jax.Array:
    """Finds the moments again, as its derivatives flow through them. XLA merges the two."""
    return rescale(norm, x, weight, bias, *moments(norm, x))


def _stacked_moments(norm: Norm, x: jax.Array) -> jax.Array:
    return jnp.stack(moments(norm, x))


# Wins by folded sums, a closed-form gradient, and by saving nothing of the input's size.


def _merged(norm: Norm, *arrays: jax.Array) -> tuple[Norm, list[jax.Array]]:
    """The same problem, with neighbouring axes of one role joined. Loops run faster on few axes."""
    roles = [(axis == norm.channel, axis in norm.axes) for axis in range(arrays[0].ndim)]
    runs = [list(run) for _, run in itertools.groupby(range(len(roles)), roles.__getitem__)]
    axes = tuple(index for index, run in enumerate(runs) if run[0] in norm.axes)
    joined = [a.reshape([math.prod(a.shape[axis] for axis in run) for run in runs]) for a in arrays]
    return norm._replace(channel=runs.index([norm.channel]), axes=axes), joined


@sealed
def _tuned_moments(norm: Norm, x: jax.Array) -> jax.Array:
    shape = [1 if axis in norm.axes else size for axis, size in enumerate(x.shape)]
    norm, [x] = _merged(norm, x)
    return jnp.stack(moments(norm, x, folded_sum)).reshape(2, *shape)


@sealed
def _forward(norm: Norm, x: jax.Array, weight: Any, bias: Any, found: jax.Array) -> Any:
    norm, [merged, mean, variance] = _merged(norm, x, *found)
    return rescale(norm, merged, weight, bias, mean, variance).reshape(x.shape), []


@sealed
def _backward(norm: Norm, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    given, weight, bias, found = arrays
    norm, [x, dy, mean, variance] = _merged(norm, widen(given), widen(dy), *found)
    gain = 1 if weight is None else norm.per_channel(weight, x)
    scale = jax.lax.rsqrt(variance + norm.epsilon)
    unit = (x - mean) * scale
    # What the statistics and the parameters both sum over is summed once.
    others = tuple(axis for axis in range(x.ndim) if axis != norm.channel)
    common = tuple(axis for axis in norm.axes if axis in others)
    d_gain, d_shift = folded_sum(dy * unit, common), folded_sum(dy, common)
    dx = dy * gain - unit * norm.mean(folded_sum(d_gain * gain, norm.axes), x.shape)
    if norm.centred:
        dx -= norm.mean(folded_sum(d_shift * gain, norm.axes), x.shape)
    pairs = [(d, param) for d, param in ((d_gain, weight), (d_shift, bias)) if param is not None]
    d_params = [folded_sum(d, others).ravel().astype(param.dtype) for d, param in pairs]
    return [(dx * scale).reshape(given.shape).astype(given.dtype), *d_params]


_tuned = Tuned(plain, _forward, _backward, inexact=3)
