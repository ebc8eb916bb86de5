"""Sliding windows as strided slices, which pooling, unfold and convolution build on."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Ints = tuple[int, ...]

MAX_TAPS = 64  # each tap is a slice of its own, so larger windows take too long to compile


class Layout(abc.ABC):
    """The axes of `[batch, channels, *space]`, or of `[batch, *space, channels]`."""

    channels_last: bool

    @property
    @abc.abstractmethod
    def rank(self) -> int:
        """The number of spatial axes."""

    @property
    def axes(self) -> range:
        """The spatial axes."""
        first = 1 if self.channels_last else 2
        return range(first, first + self.rank)

    @property
    def channel_axis(self) -> int:
        return self.rank + 1 if self.channels_last else 1

    def channels(self, shape: Sequence[int]) -> int:
        return shape[self.channel_axis]

    def space(self, shape: Sequence[int]) -> Ints:
        return tuple(shape[axis] for axis in self.axes)

    def around(self, spatial: Sequence[Any], batch: Any, channel: Any) -> tuple[Any, ...]:
        """One entry per axis of the array, in its layout."""
        return (batch, *spatial, channel) if self.channels_last else (batch, channel, *spatial)

    def add_bias(self, y: jax.Array, bias: jax.Array | None) -> jax.Array:
        return y if bias is None else y + bias.reshape(self.around([1] * self.rank, 1, -1))


@dataclasses.dataclass(frozen=True)
class Window(Layout):
    """A window over the spatial axes. `padding` holds `(before, after)` for each."""

    kernel: Ints
    stride: Ints
    dilation: Ints
    padding: tuple[tuple[int, int], ...]
    channels_last: bool = False

    replace = dataclasses.replace

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def size(self) -> int:
        return math.prod(self.kernel)

    @property
    def spans(self) -> Ints:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def is_small(self) -> bool:
        """Whether `taps` and `spread` compile quickly."""
        return max(self.size, math.prod(self.stride)) <= MAX_TAPS

    @property
    def is_pointwise(self) -> bool:
        """Whether each output depends on the input at its own position alone."""
        return max(self.kernel + self.stride) == 1 and not any(map(any, self.padding))

    def output_space(self, shape: Sequence[int]) -> Ints:
        axes = zip(self.space(shape), self.padding, self.spans, self.stride, strict=True)
        return tuple((n + sum(pads) - span) // stride + 1 for n, pads, span, stride in axes)

    def offsets(self) -> Iterator[Ints]:
        """Where each tap lies within the window, in row-major order."""
        axes = zip(self.spans, self.dilation, strict=True)
        return itertools.product(*(range(0, span, dilation) for span, dilation in axes))

    def pad(self, x: jax.Array, amounts: Sequence[tuple[int, int]], fill: Any = 0) -> jax.Array:
        """Pads the spatial axes; a negative amount crops."""
        edges = self.around([(*pair, 0) for pair in amounts], (0, 0, 0), (0, 0, 0))
        return jax.lax.pad(x, jnp.array(fill, x.dtype), edges)

    def reduce(self, x: jax.Array, identity: float, combine: Callable[..., jax.Array]) -> jax.Array:
        """Combines the elements of each window, which is not dilated."""
        kernel, stride = self.around(self.kernel, 1, 1), self.around(self.stride, 1, 1)
        padding = self.around(self.padding, (0, 0), (0, 0))
        return jax.lax.reduce_window(x, identity, combine, kernel, stride, padding)


def taps(window: Window, x: jax.Array, fill: Any = 0) -> list[jax.Array]:
    """What each tap of the window sees at every output position."""
    counts, padded = window.output_space(x.shape), window.pad(x, window.padding, fill)
    slices = []
    for offset in window.offsets():
        axes = zip(offset, counts, window.stride, strict=True)
        ends = [start + (count - 1) * stride + 1 for start, count, stride in axes]
        limits = window.around(ends, x.shape[0], window.channels(x.shape))
        starts, strides = window.around(offset, 0, 0), window.around(window.stride, 1, 1)
        slices.append(jax.lax.slice(padded, starts, limits, strides))
    return slices


def spread(window: Window, shape: Sequence[int], tap: Callable[[int, Any], jax.Array]) -> jax.Array:
    """The transpose of `taps`: adds what each tap holds into an array of `shape`.

    `tap(index, shift)` gives that tap's array after `shift` has moved it into place. Positions that
    are equal modulo the stride get the same taps, so each such phase is a sum of plain shifts. That
    avoids interior padding, which XLA's CPU backend runs element by element.
    """
    space, counts = window.space(shape), window.output_space(shape)
    lengths = [-(-n // stride) for n, stride in zip(space, window.stride, strict=True)]
    phases: dict[Ints, jax.Array] = {}
    for index, offset in enumerate(window.offsets()):
        axes = zip(offset, window.padding, window.stride, strict=True)
        moves, phase = zip(
            *(divmod(at - pads[0], stride) for at, pads, stride in axes), strict=True
        )
        ends = zip(moves, lengths, counts, strict=True)
        amounts = [(move, length - count - move) for move, length, count in ends]
        term = tap(index, lambda x, amounts=amounts: window.pad(x, amounts))
        phases[phase] = phases[phase] + term if phase in phases else term
    empty = jnp.zeros_like(term)
    parts = [phases.get(p, empty) for p in itertools.product(*map(range, window.stride))]
    for axis, stride in zip(reversed(window.axes), reversed(window.stride), strict=True):
        parts = [_interleave(parts[i : i + stride], axis) for i in range(0, len(parts), stride)]
    return jax.lax.slice(parts[0], [0] * len(shape), shape)


def _interleave(arrays: list[jax.Array], axis: int) -> jax.Array:
    return jax.lax.collapse(jnp.stack(arrays, axis + 1), axis, axis + 2)
