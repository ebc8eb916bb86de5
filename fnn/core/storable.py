"""Turns values into Burn's JSON and back. Loading imports and evaluates nothing."""

import enum
import json
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from fnn.core import files
from fnn.core.errors import ConfigError, describe, suggest
from fnn.core.fields import Mismatch, annotations, spelling
from fnn.core.files import FilePath
from fnn.core.value import Value, registered_name

CLASSES: dict[str, type["Storable"]] = {}


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("fnn.")


def tag_of(cls: type) -> str:
    return cls.__name__ if is_ours(cls) else f"{cls.__module__}.{cls.__qualname__}"


def variant(data: Any) -> tuple[str | None, Any]:
    """The tag and payload of `"Tag"` or `{"Tag": payload}`. Other data has no tag."""
    if isinstance(data, dict) and len(data) == 1:
        return next(iter(data.items()))
    return (data, {}) if isinstance(data, str) else (None, data)


class Storable(Value):
    """A value with a JSON form. A family's base, declared `abstract=True`, has no tag itself."""

    def __init_subclass__(cls, abstract: bool = False, init: bool = True) -> None:
        """`init=False` tells type checkers that the class inherits a hand-written constructor."""
        super().__init_subclass__()
        if not abstract:
            CLASSES[tag_of(cls)] = cls

    def decompose(self, *, tagged: bool = True, per_side_padding: bool = False) -> Any:
        """The JSON tree, as Python data.

        `tagged=False` gives Burn's bare struct. `per_side_padding=True` writes explicit padding as
        Burn 0.21 reads it, even where it is symmetric.
        """
        data = self._encode(per_side_padding)
        with warnings.catch_warnings(action="ignore"):
            if repr(type(self).compose(data)) != repr(self):
                raise ConfigError(
                    f"{type(self).__name__} would not load back as it is. Annotate each field with "
                    "the type that it holds, such as fnn.Config or tuple[fnn.Config, ...]"
                )
        return data if tagged else self._struct(per_side_padding)

    def to_json(self, *, tagged: bool = True, per_side_padding: bool = False) -> str:
        """The JSON text that `save` writes. The options are those of `decompose`."""
        data = self.decompose(tagged=tagged, per_side_padding=per_side_padding)
        return json.dumps(data, indent=2)

    def save(self, path: FilePath, *, tagged: bool = True, per_side_padding: bool = False) -> None:
        """Writes `to_json()` to a file. If that fails, the old file stays whole."""
        text = self.to_json(tagged=tagged, per_side_padding=per_side_padding)
        files.parse(text)  # never write what is past the limits of `load`
        files.write(path, text.encode())

    @classmethod
    def compose(cls, data: Any) -> Self:
        """The inverse of `decompose`. A concrete class also takes Burn's bare struct."""
        files.check_depth(data)
        return cls._decode(data)

    @classmethod
    def load_binary(cls, data: bytes) -> Self:
        """Reads JSON from bytes."""
        return cls.compose(files.parse(data))

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Reads a JSON file."""
        try:
            return cls.load_binary(files.read(path))
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from error.__cause__

    def _encode(self, per_side: bool) -> Any:
        struct = self._struct(per_side)
        return {tag_of(type(self)): struct} if struct else tag_of(type(self))

    def _struct(self, per_side: bool) -> Any:
        return self._to_burn({name: _encode(v, per_side) for name, v in self._values().items()})

    @classmethod
    def _decode(cls, data: Any) -> Self:
        word, struct = variant(data)
        tag = spelling(word, CLASSES)
        bare = isinstance(data, dict) and (tag not in CLASSES or word in cls._keys())
        if bare and tag_of(cls) in CLASSES:
            return cls._from_struct(data)
        if tag is None:
            raise Mismatch(data, '"Name" or {"Name": {...}}; a bare struct needs its class\'s load')
        if tag not in CLASSES:
            family = [name for name, known in CLASSES.items() if issubclass(known, cls)]
            hint = "Define or import its class first." if "." in str(tag) else suggest(tag, family)
            raise ConfigError(f"unknown {cls.__name__} {describe(tag)}. {hint}")
        found: Any = CLASSES[tag]
        if tag_of(cls) not in map(tag_of, found.__mro__):  # by name: a class may be redefined
            raise Mismatch(tag, f"a {cls.__name__}")
        return found._from_struct(struct)

    @classmethod
    def _from_struct(cls, struct: Any) -> Self:
        if not isinstance(struct, dict):
            raise ConfigError(f"{cls.__name__} got {describe(struct)}, wanted an object of fields")
        keys = cls._keys()
        struct = files.unique([(spelling(key, keys), value) for key, value in struct.items()])
        return cls._build(cls._from_burn(struct), stored=True)

    @classmethod
    def _keys(cls) -> list[str]:
        return [*annotations(cls), *cls._burn_keys()]

    # A class whose JSON differs from its fields overrides these three.

    @classmethod
    def _burn_keys(cls) -> tuple[str, ...]:
        return ()

    def _to_burn(self, struct: dict[str, Any]) -> Any:
        return struct

    @classmethod
    def _from_burn(cls, struct: dict[str, Any]) -> dict[str, Any]:
        return struct


def _encode(value: Any, per_side: bool) -> Any:
    if isinstance(value, Storable):
        return value._encode(per_side)
    if isinstance(value, Mapping):  # as pairs, because tools reorder the keys of a JSON object
        value = tuple(value.items())
    if isinstance(value, tuple):
        return [_encode(item, per_side) for item in value]
    if isinstance(value, np.dtype | enum.Enum):
        return value.name
    if value is None or isinstance(value, int | float | str):
        return value
    if name := registered_name(value):
        return name
    remedy = "name it with fnn.register(fn, 'name')" if callable(value) else "it has no JSON form"
    raise ConfigError(f"cannot save {describe(value)}: {remedy}")
