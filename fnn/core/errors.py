"""The errors that fnn raises, and the wording they share."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import Any


class Error(ValueError):
    """The base of fnn's errors. `layer` names the layer at fault, once it is known."""

    layer: str | None = None

    def __str__(self) -> str:
        return f"{self.layer}: {super().__str__()}" if self.layer else super().__str__()


class ConfigError(Error):
    """A wrong field, config file or keyword, or a missing key or state."""


class LooksAhead(ConfigError):
    """A layer's refusal to stream."""


class ShapeError(Error):
    """An array of the wrong shape or dtype, or a value out of range."""


class CheckpointError(Error):
    """Stored arrays that cannot be read, or that do not fit the model."""


def suggest(word: object, options: Iterable[str]) -> str:
    """A sentence that offers the nearest option, or else lists the first few."""
    names = sorted(options)
    if nearest := difflib.get_close_matches(str(word)[:100], names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    listed = ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)
    return f"Expected one of {listed}." if names else "It takes none."


def describe(value: Any) -> str:
    """A short account of any value: an array's dtype and shape, or a cut `repr`."""
    if isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "dtype"):
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, type):
        return f"the class {value.__name__} (call it to get an instance)"
    name = getattr(value, "__name__", None) if callable(value) else None
    return f"the function {name}" if name else reprlib.repr(value)
