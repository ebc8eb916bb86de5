"""Pooling."""

import dataclasses
from dataclasses import KW_ONLY
from typing import Any, Self

import jax

from fnn.core import files
from fnn.core.errors import ConfigError
from fnn.core.module import Module
from fnn.layers.inputs import each
from fnn.layers.padding import Padding2d, PaddingConfig2d
from fnn.layers.spatial import Pair, Sliding, as_tuple
from fnn.ops.pool import max_pool
from fnn.ops.windows import Window

__all__ = ["MaxPool2d"]


class MaxPool2d(Sliding):
    """The maximum of each window of `[..., channels, height, width]`. Padding never wins.

    `stride` defaults to `kernel_size`. `ceil_mode=True` keeps a last, partial window.
    """

    kernel_size: Pair
    stride: Pair | None = None
    _: KW_ONLY
    padding: Padding2d = PaddingConfig2d.Valid
    dilation: Pair = (1, 1)
    ceil_mode: bool = False
    channels_last: bool = False

    def __post_init__(self) -> None:
        vars(self)["stride"] = self.stride or self.kernel_size
        spans = Window(as_tuple(self.kernel_size), (), as_tuple(self.dilation), ()).spans
        if any(
            amount >= span for amount, span in zip(self._padding().sides, spans * 2, strict=False)
        ):
            raise ConfigError(f"got {self.padding}, wanted less than the window's span {spans}")

    def _window(self, lengths: tuple[int, ...]) -> Window:
        window = super()._window(lengths)
        if not self.ceil_mode:
            return window
        padding = []
        for n, (before, after), span, stride in zip(
            lengths, window.padding, window.spans, window.stride, strict=True
        ):
            # As in PyTorch, the last window must start inside the input or its leading padding.
            last = min(-((span - n - before - after) // stride), (n + before - 1) // stride)
            padding.append(
                (before, max(last * stride + span - n - before, 0) if last >= 0 else after)
            )
        return dataclasses.replace(window, padding=tuple(padding))

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return self._slide(m, x, max_pool, None)

    def with_strides(self, strides: Any) -> Self:
        """Burn's name for `with_stride`."""
        return self.replace(stride=strides)

    @classmethod
    def _burn_keys(cls) -> tuple[str, ...]:
        return ("strides",)

    def _to_burn(self, struct: dict[str, Any]) -> Any:
        return {"strides" if key == "stride" else key: value for key, value in struct.items()}

    @classmethod
    def _from_burn(cls, struct: dict[str, Any]) -> dict[str, Any]:
        return files.unique([("stride" if k == "strides" else k, v) for k, v in struct.items()])
