"""The immutable record behind layers, initializers, paddings and masks."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self, dataclass_transform

import jax
import numpy as np

from fnn.core.errors import ConfigError, suggest
from fnn.core.fields import FUNCTIONS, Mismatch, annotations, checked, memoised

LINE_WIDTH = 88


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Value:
    """Subclassing gives a frozen dataclass that is checked, hashable and a leafless pytree."""

    def __init_subclass__(cls) -> None:
        # `frozen=True` would compile two methods for each class: a quarter of the import's time.
        dataclasses.dataclass(cls, init=False, repr=False, eq=False)
        cls.__setattr__ = cls.__delattr__ = _refuse_change  # type: ignore[method-assign, assignment]
        jax.tree_util.register_static(cls)
        own_init = cls.__init__ is not Value.__init__
        cls.__signature__ = None if own_init else _signature(cls)  # type: ignore[attr-defined]
        for name in _fields(cls):
            if not hasattr(cls, f"with_{name}"):
                setattr(cls, f"with_{name}", functools.partialmethod(_with_field, name))

    def __init__(self, /, *args: Any, **given: Any) -> None:
        cls = type(self)
        try:
            if args:
                known = {name: given[name] for name in given if name in _fields(cls)}
                given |= _signature(cls).bind_partial(*args, **known).arguments
        except TypeError as error:
            outline = ", ".join(f"{n}=" if f.kw_only else n for n, f in _fields(cls).items())
            raise ConfigError(f"{cls.__name__}({outline}): {error}") from None
        self._fill(given)

    @classmethod
    def _build(cls, given: Mapping[str, Any], stored: bool = False) -> Self:
        """An instance from its fields, whatever arguments the constructor takes."""
        self = object.__new__(cls)
        self._fill(given, stored)
        return self

    def _fill(self, given: Mapping[str, Any], stored: bool = False) -> None:
        title, hints = type(self).__name__, annotations(type(self))
        for name in given.keys() - hints.keys():
            hint = "Annotate it to make it one." if hasattr(self, name) else suggest(name, hints)
            raise ConfigError(f"{title} has no field {name!r}. {hint}")
        for name, field in _fields(type(self)).items():
            if (value := given[name] if name in given else _default(field)) is dataclasses.MISSING:
                raise ConfigError(f"{title} needs the field {name!r}")
            is_stored = stored and name in given
            vars(self)[name] = checked(f"{title}.{name}", value, hints[name], is_stored)
        try:
            self.__post_init__()
            self._finish()
        except ConfigError as error:
            raise ConfigError(f"{title}: {error}") from None

    def __post_init__(self) -> None:
        """Override to check the fields against each other; raise `ConfigError`."""

    def _finish(self) -> None:
        """Like `__post_init__`, but for base classes, so that layers need not call `super`."""

    @classmethod
    def _coerce(cls, value: Any) -> Self:
        """The instance that a field's Python value stands for."""
        if not isinstance(value, cls):
            raise Mismatch(value, vars(cls).get("_wanted", f"an instance of {cls.__name__}"))
        return value

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _fields(type(self))}

    def replace(self, /, **changes: Any) -> Self:
        """A copy with some fields changed. `with_<field>(value)` changes one."""
        return self._build(self._values() | changes)

    if TYPE_CHECKING:  # stands for the generated with_<field> methods

        def __getattr__(self, name: str) -> Callable[[Any], Self]: ...

    @functools.cached_property
    def _identity(self) -> tuple[int, Any]:
        key = typed(tuple(self._values().values()))
        return hash((type(self), key)), key

    def __hash__(self) -> int:
        return self._identity[0]

    def __eq__(self, other: Any) -> bool:
        return self is other or (type(self) is type(other) and self._identity == other._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._build, (self._values(),)

    def _source(self) -> Any:
        """The expression that rebuilds this value: text, or a callee with its arguments.

        The positional ones are a list, or a dict if they may also be given by name.
        """
        args, keywords = {}, {}
        for name, field in _fields(type(self)).items():
            value, default = getattr(self, name), _default(field)
            if default is dataclasses.MISSING and not field.kw_only:
                args[name] = value
            elif typed(value) != typed(default):
                keywords[name] = value
        own_init = type(self).__init__ is not Value.__init__
        return type(self).__name__, list(args.values()) if own_init else args, keywords

    def __repr__(self) -> str:
        return _render(self, 0)


def _refuse_change(self: Value, name: str, value: Any = None) -> NoReturn:
    hint = "replace() gives a changed copy, and a layer declares its children and state in parts()"
    raise dataclasses.FrozenInstanceError(f"cannot set {name!r}: a config is immutable. {hint}")


def _with_field(self: Value, name: str, value: Any) -> Value:
    return self.replace(**{name: value})


@memoised
def _fields(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls)}


def _default(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


@memoised
def _signature(cls: type) -> inspect.Signature:
    new, parameters = inspect.Parameter, []
    for name, field in _fields(cls).items():
        kind = new.KEYWORD_ONLY if field.kw_only else new.POSITIONAL_OR_KEYWORD
        default = new.empty if _default(field) is dataclasses.MISSING else _default(field)
        parameters.append(new(name, kind, default=default))
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def typed(value: Any) -> Any:
    """A key that tells 1, 1.0 and True apart, and in which the order of a mapping counts."""
    if isinstance(value, Mapping):
        return Mapping, typed(tuple(value.items()))
    return tuple(map(typed, value)) if type(value) is tuple else (type(value), value)


def registered_name(fn: Any) -> str | None:
    return next((name for name, known in FUNCTIONS.items() if known is fn), None)


def _render(value: Any, indent: int) -> str:
    source = value._source() if isinstance(value, Value) else None
    names: list[str] = []
    if isinstance(source, str):
        return source
    if source:
        opening, closing = f"{source[0]}(", ")"
        names = list(source[1]) if isinstance(source[1], dict) else []
        args = source[1].values() if names else source[1]
        items = [("", arg) for arg in args] + [(f"{k}=", v) for k, v in source[2].items()]
    elif isinstance(value, Mapping):
        opening, closing, items = "{", "}", [(f"{k!r}: ", v) for k, v in value.items()]
    elif type(value) is tuple:
        opening, closing, items = "(", ")", [("", item) for item in value]
    elif isinstance(value, float) and not np.isfinite(value):
        return f"float('{value}')"
    else:
        return repr(value.name if isinstance(value, np.dtype) else registered_name(value) or value)
    texts = [label + _render(item, indent + 4) for label, item in items]
    line = opening + ", ".join(texts) + "," * (opening == "(" and len(texts) == 1) + closing
    if indent + len(line) <= LINE_WIDTH and "\n" not in line:
        return line
    # A number alone on a line says nothing without its name.
    texts[: len(names)] = [f"{name}={text}" for name, text in zip(names, texts, strict=False)]
    margin = "\n" + " " * indent
    return opening + "".join(f"{margin}    {text}," for text in texts) + margin + closing
