"""What convolutions, pools and unfold share: the window, the layout and the batch axes."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Self

import jax

from fnn.core.config import Config
from fnn.core.errors import ShapeError, describe
from fnn.core.fields import Holds, Size
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.padding import Padding
from fnn.ops.windows import Window

Pair = Annotated[int | Sequence[int], Holds(tuple[Size, Size])]


def as_tuple(value: Any) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,)


class Sliding(Config, abstract=True):
    """A layer with `kernel_size`, `stride`, `dilation`, `padding` and `channels_last`."""

    def _padding(self) -> Padding:
        return self._values()["padding"]

    def _window(self, lengths: tuple[int, ...]) -> Window:
        fields = self._values()
        kernel, stride, dilation = (
            as_tuple(fields[n]) for n in ("kernel_size", "stride", "dilation")
        )
        spans = Window(kernel, stride, dilation, ()).spans
        padding = self._padding().amounts(lengths, spans, stride)
        return Window(kernel, stride, dilation, padding, fields["channels_last"])

    def _slide(
        self, m: Module, x: Any, op: Callable[[Window, jax.Array], jax.Array], channels: int | None
    ) -> jax.Array:
        """Runs `op` on `x` with one batch axis. `channels=None` stands for any number."""
        x, rank, last = inputs.floats(x), self._padding().rank, self._values()["channels_last"]
        if x.ndim == rank and channels in (None, 1):  # a lone plane is one channel
            y = self._slide(m, x[..., None] if last else x[None], op, channels)
            return y if channels else y.squeeze(-1 if last else 0)
        here, there = (-1, -rank - 1) if last else (-rank - 1, -1)
        if x.ndim <= rank or channels not in (None, x.shape[here]):
            space = ["depth", "height", "width"][-rank:] if rank > 1 else ["length"]
            axes = [*space, channels or "channels"] if last else [channels or "channels", *space]
            swapped = x.ndim > rank and x.shape[there] == channels
            hint = f"; or use channels_last={not last}" * swapped
            raise ShapeError(f"got {describe(x)}, wanted [..., {', '.join(map(str, axes))}]{hint}")
        batch = x.shape[: -rank - 1]
        flat = x.reshape(math.prod(batch), *x.shape[-rank - 1 :])
        window = self._window(flat.shape[1:-1] if last else flat.shape[2:])
        if any(isinstance(n, int) and n < 1 for n in window.output_space(flat.shape)):
            raise ShapeError(f"got {describe(x)}, wanted room for a window of {list(window.spans)}")
        if max(window.kernel + window.stride) > 1 or any(map(any, window.padding)):
            inputs.refuse_streaming(m, "its window spans positions")
        y = op(window, flat)
        return y.reshape(*batch, *y.shape[1:])

    @classmethod
    def _from_struct(cls, struct: Any) -> Self:
        layer = super()._from_struct(struct)
        # fnn always writes channels_last, and Burn never does.
        strided = max(as_tuple(layer._values()["stride"])) > 1
        if strided and layer._padding().kind == "Same" and "channels_last" not in struct:
            warnings.warn(
                f"{cls.__name__} has Same padding and a stride above 1. fnn and Burn 0.21 give "
                "ceil(length / stride) positions; Burn 0.20 and earlier kept the full length",
                stacklevel=2,
            )
        return layer
