"""Windows of an image as columns, and back."""

import math
from dataclasses import KW_ONLY

import jax

from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.layers.spatial import CountPair, Pair, Sliding, as_tuple, over_batch
from fnn.ops.unfold import fold, unfold

__all__ = ["Fold4d", "Unfold4d"]


class Unfold4d(Sliding):
    """Each window of `[..., C, H, W]` as a column of `[..., C * kh * kw, windows]`, as in PyTorch.

    With `channels_last=True`, `[..., H, W, C]` gives `[..., windows, C * kh * kw]`.

    >>> fnn.Unfold4d(2).apply({}, jnp.arange(6.0).reshape(1, 2, 3)).T.tolist()
    [[0.0, 1.0, 3.0, 4.0], [1.0, 2.0, 4.0, 5.0]]
    """

    kernel_size: Pair
    _: KW_ONLY
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: CountPair = (0, 0)
    channels_last: bool = False

    _rank = 2

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        axes = ("height", "width", "channels") if self._last else ("channels", "height", "width")
        return super().forward(m, inputs.floats(x, *axes))

    def _compute(self, m: Module, x: jax.Array) -> jax.Array:
        inputs.refuse_streaming(m, "it merges the spatial axes")
        return unfold(self._fitted(self._space(x)), x)


class Fold4d(Sliding):
    """Adds the columns of `[..., C * kh * kw, windows]` into an image `[..., C, *output_size]`.

    It undoes `Unfold4d` of the same fields, in either layout, except that overlaps are summed.
    """

    output_size: Pair
    kernel_size: Pair
    _: KW_ONLY
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: CountPair = (0, 0)
    channels_last: bool = False

    _rank = 2

    def __post_init__(self) -> None:
        try:
            self._fitted(as_tuple(self.output_size))
        except ShapeError as error:
            raise ConfigError(f"output_size: {error}") from None

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        inputs.refuse_streaming(m, "it needs every window at once")
        space = as_tuple(self.output_size)
        window = self._window(space)
        count = math.prod(window.output_space(window.around(space, 1, 1)))
        rows = f"channels * {window.size}"
        x = inputs.floats(x, *((count, rows) if self.channels_last else (rows, count)))
        size = x.shape[-1 if self.channels_last else -2]
        if size == 0 or size % window.size:
            raise ShapeError(f"got {describe(x)}, wanted columns of {rows} values")
        return over_batch(lambda x: fold(window, space, x), 2, x)
