"""How convolutions and pools pad their input."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from fnn.core.errors import ConfigError, describe, suggest
from fnn.core.fields import Count, Holds, Mismatch, normalise, spelling
from fnn.core.storable import Storable, variant

__all__ = ["PaddingConfig1d", "PaddingConfig2d", "PaddingConfig3d"]


class Padding(Storable, abstract=True):
    """`Same`, `Valid` or `Explicit(...)`. A layer also takes "same", "valid" or the amounts.

    `Explicit` takes one amount for every side, one per axis, or one per side: all the leading
    sides and then all the trailing ones. `Same` gives `ceil(length / stride)` positions.
    """

    kind: str
    sides: tuple[Count, ...] = ()

    rank: ClassVar[int]
    words: ClassVar[tuple[str, ...]] = ("Same", "Valid")
    Same: ClassVar[Any]
    Valid: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for word in cls.words:
            setattr(cls, word, cls(word))

    def __post_init__(self) -> None:
        if self.kind not in (kinds := (*self.words, "Explicit")):
            raise ConfigError(f"got the kind {describe(self.kind)}. {suggest(self.kind, kinds)}")
        if len(self.sides) != (2 * self.rank if self.kind == "Explicit" else 0):
            raise ConfigError(f"got {self.sides}, wanted one amount, one per axis or one per side")

    @classmethod
    def Explicit(cls, *amounts: int | Sequence[int]) -> Self:  # noqa: N802
        """Padding by the given amounts."""
        nested = len(amounts) == 1 and isinstance(amounts[0], list | tuple)
        sides = normalise(amounts[0] if nested else amounts, tuple[Count, ...])
        repeats = {1: 2 * cls.rank, cls.rank: 2}.get(len(sides), 1)
        return cls("Explicit", sides * repeats)

    def amounts(
        self, lengths: Sequence[int], spans: Sequence[int], strides: Sequence[int]
    ) -> tuple[tuple[int, int], ...]:
        """`(before, after)` for each axis, given the lengths and the dilated kernel's spans."""
        if self.kind == "Same":
            axes = zip(lengths, spans, strides, strict=True)
            totals = [max(span - 1 - (length - 1) % stride, 0) for length, span, stride in axes]
            return tuple((total // 2, total - total // 2) for total in totals)
        if self.kind == "Causal":
            return tuple((span - 1, 0) for span in spans)
        sides = self.sides or (0,) * 2 * self.rank
        return tuple(zip(sides[: self.rank], sides[self.rank :], strict=True))

    def _short_sides(self) -> tuple[int, ...]:
        before, after = self.sides[: self.rank], self.sides[self.rank :]
        return before if before == after else self.sides

    @classmethod
    def _coerce(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        if isinstance(value, int | list | tuple):
            return cls.Explicit(value)
        if isinstance(value, str) and value.capitalize() in cls.words:
            return getattr(cls, value.capitalize())
        words = ", ".join(f'"{word.lower()}"' for word in cls.words)
        raise Mismatch(value, f"{words}, the amounts, or a {cls.__name__}")

    def _encode(self, per_side: bool) -> Any:
        sides = self.sides if per_side and self.rank < 3 else self._short_sides()
        return {"Explicit": sides[0] if len(sides) == 1 else list(sides)} if sides else self.kind

    _struct = _encode

    @classmethod
    def _decode(cls, data: Any) -> Self:
        tag, payload = variant(data)
        return (
            cls.Explicit(payload)
            if spelling(tag, ["Explicit"]) == "Explicit"
            else cls._coerce(data)
        )

    def _source(self) -> Any:
        name = f"{type(self).__name__}.{self.kind}"
        return (name, list(self._short_sides()), {}) if self.sides else name


class PaddingConfig1d(Padding):
    """`Same`, `Valid`, `Explicit(n)`, `Explicit(left, right)` or, for `Conv1d`, `Causal`.

    `Causal` pads on the left alone, so that no output depends on a later position.
    """

    rank = 1
    words = ("Same", "Valid", "Causal")
    Causal: ClassVar[Any]


class PaddingConfig2d(Padding):
    """`Same`, `Valid`, `Explicit(n)`, `Explicit(h, w)` or `Explicit(top, left, bottom, right)`."""

    rank = 2


class PaddingConfig3d(Padding):
    """`Same`, `Valid`, `Explicit(n)`, `Explicit(d, h, w)`, or `Explicit` of all six sides."""

    rank = 3


# What a layer's `padding` field takes.
Padding1d = Annotated[PaddingConfig1d | str | int | Sequence[int], Holds(PaddingConfig1d)]
Padding2d = Annotated[PaddingConfig2d | str | int | Sequence[int], Holds(PaddingConfig2d)]
Padding3d = Annotated[PaddingConfig3d | str | int | Sequence[int], Holds(PaddingConfig3d)]
