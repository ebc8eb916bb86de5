"""The fixed patterns by which attention hides keys."""

from typing import Any, ClassVar, Literal, Self

from fnn.core import files
from fnn.core.errors import ConfigError
from fnn.core.fields import Count, Mismatch, Size, spelling
from fnn.core.storable import Storable, variant

__all__ = ["AttentionMask"]

MAX_SIZE = 2**30  # positions are int32


class AttentionMask(Storable):
    """`Causal`, `Window(n)` or `Power(block, window)`. A layer takes None for no mask.

    All three hide later keys, and go by position in a document, without its padding.
    """

    kind: Literal["Causal", "Window", "Power"]
    window: Count | None = None
    block: Size | None = None

    Causal: ClassVar["AttentionMask"]

    def __post_init__(self) -> None:
        given = self.window is not None, self.block is not None
        if given != (self.kind != "Causal", self.kind == "Power"):
            raise ConfigError("wanted Causal, Window(n) or Power(block, window)")
        if (size := max(self.window or 0, self.block or 0)) > MAX_SIZE:
            raise ConfigError(f"got the size {size}, wanted at most {MAX_SIZE}")

    @classmethod
    def Window(cls, n: int) -> Self:  # noqa: N802
        """A query sees itself and the `n` keys before it: `n + 1` keys in all."""
        return cls("Window", n)

    @classmethod
    def Power(cls, block: int, window: int) -> Self:  # noqa: N802
        """A query sees the first block, the last `window // block`, and those 2**k blocks back."""
        return cls("Power", window, block)

    @classmethod
    def _coerce(cls, value: Any) -> Any:
        return value if isinstance(value, cls) else cls._decode(value)

    def _encode(self, per_side: bool) -> Any:
        if self.kind == "Power":
            return {"Power": {"block": self.block, "window": self.window}}
        return {"Window": self.window} if self.kind == "Window" else "Causal"

    _struct = _encode

    @classmethod
    def _decode(cls, data: Any) -> Any:
        tag, payload = variant(data)
        match spelling(tag, ["None", "Causal", "Window", "Power"]), payload:
            case "None" | "Causal" as kind, {} if not payload:
                return cls.Causal if kind == "Causal" else None
            case "Window", _:
                return cls.Window(payload)
            case "Power", dict():
                pairs = [(spelling(key, ["block", "window"]), n) for key, n in payload.items()]
                return cls._build(files.unique([("kind", "Power"), *pairs]))
        raise Mismatch(data, "AttentionMask.Causal, .Window(n) or .Power(block, window)")

    def _source(self) -> Any:
        sizes = [size for size in (self.block, self.window) if size is not None]
        return (f"AttentionMask.{self.kind}", sizes, {}) if sizes else "AttentionMask.Causal"


AttentionMask.Causal = AttentionMask("Causal")
