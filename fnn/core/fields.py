"""Checks a field against its annotation and brings it to one spelling."""

import dataclasses
import enum
import functools
import math
import numbers
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import jax
import numpy as np

from fnn.core.errors import ConfigError, describe, suggest


class Mismatch(ConfigError):
    """A value of the wrong type, so that a union may go on to its next member."""

    def __init__(self, value: Any, wanted: str) -> None:
        super().__init__(f"got {describe(value)}, wanted {wanted}")
        self.wanted = wanted


@dataclasses.dataclass(frozen=True)
class Require:
    """`Annotated` metadata: a condition on the normalised value."""

    holds: Callable[[Any], bool]
    wanted: str


@dataclasses.dataclass(frozen=True)
class Accept:
    """`Annotated` metadata: turns a shorthand into a value of the annotated type."""

    convert: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Holds:
    """`Annotated` metadata: the type that a field keeps, where it is given as any of several."""

    hint: Any


Size = Annotated[int, Require(lambda n: n >= 1, "an integer of at least 1")]
Count = Annotated[int, Require(lambda n: n >= 0, "an integer of at least 0")]
Finite = Annotated[float, Require(math.isfinite, "a finite number")]
Positive = Annotated[Finite, Require(lambda x: x > 0, "a number above 0")]
NonNegative = Annotated[Finite, Require(lambda x: x >= 0, "a number of at least 0")]
Probability = Annotated[float, Require(lambda p: 0 <= p <= 1, "a number from 0 to 1")]
Dtype = Annotated[np.dtype | str | type, Holds(np.dtype)]

FUNCTIONS: dict[str, Callable[..., Any]] = {}
F = typing.TypeVar("F", bound=Callable[..., Any])


def memoised(fn: F) -> F:
    """A bounded cache that keeps the function's signature for type checkers."""
    return typing.cast(F, functools.lru_cache(maxsize=4096)(fn))


def register(fn: F, name: str | None = None) -> F:
    """Names a function, so that a config that holds it can be saved and loaded.

    The name defaults to the function's own, and its latest registration wins. Works as a decorator.
    """
    name = name or getattr(fn, "__name__", "")
    if not callable(fn) or not isinstance(name, str) or name in ("", "<lambda>"):
        raise ConfigError(f"register got {describe(fn)}, wanted register(function, 'name')")
    FUNCTIONS[name] = fn
    return fn


class FrozenDict(Mapping[str, Any]):
    """The immutable form of a dict field."""

    def __init__(self, items: Iterable[tuple[str, Any]]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


@memoised
def annotations(cls: type) -> dict[str, Any]:
    """Each field's annotation. A quoted one that names a local class counts as `Any`."""
    hints: dict[str, Any] = {}
    for field in dataclasses.fields(cls):
        holder = types.SimpleNamespace(__annotations__={field.name: field.type})
        scope = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        try:
            hints |= typing.get_type_hints(holder, scope, {cls.__name__: cls}, True)
        except NameError:
            hints[field.name] = Any
    return hints


def spelling(word: Any, options: Iterable[str]) -> Any:
    """The one option that equals `word` but for letter case; otherwise `word` itself."""
    if not isinstance(word, str) or word in options:
        return word
    alike = [option for option in options if option.lower() == word.lower()]
    return alike[0] if len(alike) == 1 else word


def normalise(value: Any, hint: Any, stored: bool = False) -> Any:
    """`value` as the type `hint`, or a `ConfigError`. `stored` says that it came from JSON."""
    kind, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, jax.Array | np.ndarray):
        raise ConfigError(f"got {describe(value)}, but a config holds no array: use .tolist()")
    if kind is Annotated:
        return _annotated(value, args[0], args[1:], stored)
    if kind in (typing.Union, types.UnionType):
        return _first_fit(value, args, stored)
    if kind is Literal:
        value = spelling(value, [arg for arg in args if isinstance(arg, str)])
        if not any(type(value) is type(arg) and value == arg for arg in args):
            raise Mismatch(value, " or ".join(map(repr, args)))
        return value
    if kind in (tuple, list, Sequence):
        return _sequence(value, args if kind is tuple and args else (*(args or [Any]), ...), stored)
    if kind in (dict, Mapping):
        pairs = list(value.items()) if isinstance(value, Mapping) else value
        items = _sequence(pairs, (types.GenericAlias(tuple, args or (str, Any)), ...), stored)
        if len(dict(items)) < len(items):
            raise Mismatch(value, "each key once")
        return FrozenDict(items)
    if kind is Callable and isinstance(value, str):
        if value not in FUNCTIONS:
            raise ConfigError(f"no function is registered as {value!r}: call fnn.register first")
        return FUNCTIONS[value]
    if hasattr(kind, "_coerce"):
        return kind._decode(value) if stored else kind._coerce(value)
    if kind in (Any, object) or not isinstance(kind, type):
        return _untyped(value)
    return _scalar(value, kind)


def checked(name: str, value: Any, hint: Any, stored: bool = False) -> Any:
    """`normalise`, with errors that name the field or argument."""
    try:
        return normalise(value, hint, stored)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _annotated(value: Any, hint: Any, rules: Sequence[Any], stored: bool) -> Any:
    for rule in rules:
        if isinstance(rule, Accept) and not stored:
            value = rule.convert(value)
        hint = rule.hint if isinstance(rule, Holds) else hint
    value = normalise(value, hint, stored)
    for rule in rules:
        if isinstance(rule, Require) and not rule.holds(value):
            raise Mismatch(value, rule.wanted)
    return value


def _first_fit(value: Any, hints: Sequence[Any], stored: bool) -> Any:
    wanted = []
    for hint in sorted(hints, key=lambda hint: hint is not type(value)):
        try:
            return normalise(value, hint, stored)
        except Mismatch as mismatch:
            wanted.append(mismatch.wanted)
    raise Mismatch(value, " or ".join(wanted))


def _sequence(value: Any, hints: Sequence[Any], stored: bool) -> tuple[Any, ...]:
    if isinstance(value, int) and hints[-1] is not ... and len(set(hints)) == 1:
        value = [value] * len(hints)
    if not isinstance(value, list | tuple | range):
        raise Mismatch(value, "a sequence")
    if hints[-1] is ...:
        hints = [hints[0]] * len(value)
    if len(value) != len(hints):
        raise Mismatch(value, f"{len(hints)} items")
    return tuple([normalise(item, hint, stored) for item, hint in zip(value, hints, strict=True)])


def _untyped(value: Any) -> Any:
    if isinstance(value, Mapping) or type(value) in (list, tuple):
        return normalise(value, dict[Any, Any] if isinstance(value, Mapping) else tuple)
    try:
        hash(value)
    except TypeError:
        raise Mismatch(value, "an immutable value") from None
    return value


def _scalar(value: Any, kind: type) -> Any:
    if kind is float and isinstance(value, numbers.Real) and not isinstance(value, bool):
        if value != value or (isinstance(value, int) and abs(value) > sys.float_info.max):
            raise Mismatch(value, "a number")
        return float(value)
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if kind is np.dtype and isinstance(value, str | type):
        try:
            return np.dtype(value)
        except (TypeError, SyntaxError):
            raise Mismatch(value, "a dtype") from None
    if issubclass(kind, enum.Enum) and isinstance(value, str):
        if (name := spelling(value, kind.__members__)) not in kind.__members__:
            raise ConfigError(f"got {describe(value)}. {suggest(value, kind.__members__)}")
        return kind[name]
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise Mismatch(value, "None" if kind is types.NoneType else kind.__name__)
    return _untyped(value)
