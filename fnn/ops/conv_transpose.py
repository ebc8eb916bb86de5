"""Transposed convolution over any number of spatial axes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops import columns, conv
from fnn.ops.naming import operation
from fnn.ops.tuning import Tuned, is_large
from fnn.ops.windows import Ints, Window

MIN_ELEMENTS = 2**11


@dataclasses.dataclass(frozen=True)
class Transposed:
    """`window` is that of the convolution to transpose. `padding_out` lengthens the output."""

    window: Window
    padding_out: Ints
    groups: int

    @property
    def exact(self) -> Window:
        """The window that maps the output's size to the input's with no remainder."""
        sides = zip(self.window.padding, self.padding_out, strict=True)
        return self.window.replace(padding=tuple((a, b - extra) for (a, b), extra in sides))

    def output_space(self, shape: Sequence[int]) -> Ints:
        window = self.exact
        axes = zip(window.space(shape), window.stride, window.spans, window.padding, strict=True)
        return tuple((n - 1) * stride + span - sum(pads) for n, stride, span, pads in axes)


@operation
def conv_transpose(
    options: Transposed, x: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """Adds `weight [in, out / groups, *kernel]` times each input into its window, then `bias`."""
    tuned = (
        options.groups == 1
        and is_large(x.size, MIN_ELEMENTS)
        and columns.suit(options.exact, _output_shape(options, x, weight))
    )
    return options.window.add_bias((_tuned if tuned else plain)(options, x, weight), bias)


def _output_shape(options: Transposed, x: jax.Array, weight: jax.Array) -> Ints:
    return options.window.around(options.output_space(x.shape), x.shape[0], weight.shape[1])


def plain(options: Transposed, x: jax.Array, weight: jax.Array) -> jax.Array:
    window = options.exact
    grouped = weight.reshape(options.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    sides = zip(window.spans, window.padding, strict=True)
    return jax.lax.conv_general_dilated(
        x,
        jnp.flip(jax.lax.collapse(grouped, 0, 2), range(2, weight.ndim)),
        (1,) * window.rank,
        [(span - 1 - before, span - 1 - after) for span, (before, after) in sides],
        lhs_dilation=window.stride,
        rhs_dilation=window.dilation,
        dimension_numbers=conv.dimension_numbers(window),
        feature_group_count=options.groups,
    )


# Wins by never multiplying the zeros that a stride puts between the inputs.


def _forward(options: Transposed, x: jax.Array, weight: jax.Array) -> tuple[jax.Array, Any]:
    if max(options.window.stride) == 1:
        return plain(options, x, weight), []
    return columns.input_gradient(options.exact, _output_shape(options, x, weight), weight, x), []


def _backward(options: Transposed, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> Any:
    (x, weight), window = arrays, options.exact
    return [conv.plain(window, dy, weight), columns.weight_gradient(window, dy, x)]


_tuned = Tuned(plain, _forward, _backward, inexact=2)
