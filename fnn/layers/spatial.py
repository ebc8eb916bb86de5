"""What the spatial layers share: the layout, the batch axes and the window."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Self

import jax

from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import Count, Holds, Size
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.layers.padding import Padding
from fnn.ops.windows import Ints, Window

Pair = Annotated[int | Sequence[int], Holds(tuple[Size, Size])]
Triple = Annotated[int | Sequence[int], Holds(tuple[Size, Size, Size])]
CountPair = Annotated[int | Sequence[int], Holds(tuple[Count, Count])]
CountTriple = Annotated[int | Sequence[int], Holds(tuple[Count, Count, Count])]


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def over_batch(op: Callable[..., jax.Array], inner: int, *arrays: jax.Array) -> jax.Array:
    """Runs `op` with one batch axis in place of all but the last `inner` axes."""
    batch = arrays[0].shape[:-inner]
    y = op(*(x.reshape(math.prod(batch), *x.shape[-inner:]) for x in arrays))
    return y.reshape(*batch, *y.shape[1:])


class Spatial(Config, abstract=True):
    """A layer of `[..., channels, *space]` with a field `channels_last`."""

    _rank: ClassVar[int]

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        planes = self._checked(x)
        y = over_batch(lambda x: self._compute(m, x), self._rank + 1, planes)
        lone = planes.ndim > inputs.array(x).ndim and self._channels is None
        return y.squeeze(-1 if self._last else 0) if lone else y

    def _compute(self, m: Module, x: jax.Array) -> jax.Array:
        """The output for an input with one batch axis."""
        raise ConfigError("is a base of other layers, and does not run")

    @property
    def _last(self) -> bool:
        return self._values()["channels_last"]

    @property
    def _channels(self) -> int | None:
        """The number of input channels, or None for any."""
        return self._values().get("channels_in")

    def _space(self, x: jax.Array) -> Ints:
        return x.shape[-self._rank - 1 : -1] if self._last else x.shape[-self._rank :]

    def _checked(self, x: Any) -> jax.Array:
        """`x` as floats with a channel axis. A lone plane is one channel."""
        x, rank, last, channels = inputs.floats(x), self._rank, self._last, self._channels
        if x.ndim == rank and channels in (None, 1):
            x = x[..., None] if last else x[None]
        here, there = (-1, -rank - 1) if last else (-rank - 1, -1)
        if x.ndim <= rank or channels not in (None, x.shape[here]):
            space = ["depth", "height", "width"][-rank:] if rank > 1 else ["length"]
            axes = [*space, channels or "channels"] if last else [channels or "channels", *space]
            swapped = x.ndim > rank and x.shape[there] == channels
            lone = f"; add a channel axis, as in x[{'...' if last else ':'}, None]"
            hint = f"; or use channels_last={not last}" if swapped else lone * (channels == 1)
            raise ShapeError(f"got {describe(x)}, wanted [..., {', '.join(map(str, axes))}]{hint}")
        if 0 in self._space(x):
            raise ShapeError(f"got {describe(x)}, wanted at least one position on each axis")
        return x


class Unmasked1d(Spatial, abstract=True):
    """A layer along time that cannot skip padding or keep documents apart, and says so."""

    _rank = 1

    def forward(
        self, m: Module, x: jax.Array, *, mask_pad: Any = None, segment_ids: Any = None
    ) -> jax.Array:
        refuse_masks("this layer mixes positions", mask_pad=mask_pad, segment_ids=segment_ids)
        return Spatial.forward(self, m, x)


def refuse_masks(reason: str, **masks: Any) -> None:
    for name, value in masks.items():
        if value is not None:
            raise ShapeError(
                f"got {name}, but {reason} and cannot follow it. If it describes another "
                f"sequence, call this layer or its parent with {name}=None"
            )


class Sliding(Spatial, abstract=True):
    """A layer with `kernel_size`, `stride`, `padding` and perhaps `dilation`."""

    def _window(self, lengths: Ints) -> Window:
        fields = {"dilation": (1,) * self._rank} | self._values()
        kernel, stride, dilation = (
            as_tuple(fields[name]) for name in ("kernel_size", "stride", "dilation")
        )
        window, padding = Window(kernel, stride, dilation, (), self._last), fields["padding"]
        if isinstance(padding, Padding):
            return window.replace(padding=padding.amounts(lengths, window.spans, stride))
        return window.replace(padding=tuple((amount, amount) for amount in as_tuple(padding)))

    def _fitted(self, space: Ints) -> Window:
        """The window, which must fit into `space` at least once."""
        window = self._window(space)
        if any(
            isinstance(n, int) and n < 1 for n in window.output_space(window.around(space, 1, 1))
        ):
            raise ShapeError(
                f"got the spatial size {list(space)}, wanted room for a window of "
                f"{list(window.spans)}"
            )
        return window

    def _slide(self, m: Module, space: Ints) -> Window:
        """`_fitted`, for a layer that keeps no cache."""
        if not self._window(space).is_pointwise:
            inputs.refuse_streaming(m, "its window spans positions")
        return self._fitted(space)

    @classmethod
    def _from_struct(cls, struct: Any) -> Self:
        layer = super()._from_struct(struct)
        padding, stride = (layer._values()[name] for name in ("padding", "stride"))
        same = isinstance(padding, Padding) and padding.kind == "Same"
        # fnn always writes channels_last, and Burn never does.
        if same and max(as_tuple(stride)) > 1 and "channels_last" not in struct:
            warnings.warn(
                f"{cls.__name__} has Same padding and a stride above 1. fnn and Burn 0.21 give "
                "ceil(length / stride) positions; Burn 0.20 and earlier kept the full length",
                stacklevel=2,
            )
        return layer
