"""Immutable records of tensors and operations, with Burn's JSON."""

import dataclasses
import json
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn

from fnn.core import files
from fnn.core.errors import ConfigError, describe, suggest
from fnn.core.fields import FrozenDict
from fnn.ir import table
from fnn.ir.table import OneOf

_ANY = "any JSON"
_DTYPE = OneOf(dict.fromkeys(table.DTYPES.values()), QFloat=_ANY, Opaque=_ANY)
_TENSOR = {"id": {"value": table.SIZE}, "shape": [table.SIZE], "status": table.STATUSES}
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # JSON has no number for these, so they are text


class Fields(FrozenDict):
    """A struct within a record. `options["stride"]` is also `options.stride`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._items:
            raise AttributeError(name)
        return self[name]

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return repr(self._items)


@dataclasses.dataclass(frozen=True)
class TensorDescription:
    """A tensor as one operation sees it.

    `status` is "NotInit" for an output, "ReadWrite" for an input's last use, and otherwise
    "ReadOnly". `dtype` is Burn's name, such as "F32", or `{"Opaque": name}` where it has none.
    """

    id: int
    shape: tuple[int, ...]
    status: str
    dtype: Any

    def __post_init__(self) -> None:
        for name, kind in (_TENSOR | {"id": table.SIZE, "dtype": _DTYPE}).items():
            vars(self)[name] = _checked(getattr(self, name), kind, f"TensorDescription.{name}")

    def decompose(self) -> Any:
        """The JSON tree, as Python data."""
        return _encoded(vars(self) | {"id": {"value": self.id}})

    def to_json(self) -> str:
        """Burn's JSON text."""
        return json.dumps(self.decompose(), indent=2)

    @staticmethod
    def compose(data: Any) -> "TensorDescription":
        """The inverse of `decompose`."""
        files.check_depth(data)
        return _checked(data, table.TENSOR, "TensorDescription")

    @staticmethod
    def from_json(text: str | bytes) -> "TensorDescription":
        """The inverse of `to_json`."""
        return TensorDescription.compose(files.parse(text))

    def __str__(self) -> str:
        dtype = self.dtype if isinstance(self.dtype, str) else self.dtype.get("Opaque", "QFloat")
        return f"%{self.id} {dtype}{list(self.shape)}"


class OperationDescription:
    """One tensor operation: a `variant`, a `name` and `fields`, which are also attributes.

    Each variant is a subclass, reached as `OperationDescription.Float` and so on. Numeric and Float
    operations also have a `dtype`, by default that of their first tensor. `Opaque` stands for a JAX
    primitive that Burn cannot name, and has only `inputs` and `outputs`.

    >>> x = fnn.ir.TensorDescription(0, (2, 3), "ReadWrite", "F32")
    >>> y = fnn.ir.TensorDescription(1, (2, 3), "NotInit", "F32")
    >>> op = fnn.ir.OperationDescription.NumericFloat("AddScalar", lhs=x, rhs=1, out=y)
    >>> op.rhs, op.nodes() == [x, y], op == fnn.ir.OperationDescription.from_json(op.to_json())
    (1.0, True, True)
    """

    BaseFloat: ClassVar[type["OperationDescription"]]
    BaseInt: ClassVar[type["OperationDescription"]]
    BaseBool: ClassVar[type["OperationDescription"]]
    NumericFloat: ClassVar[type["OperationDescription"]]
    NumericInt: ClassVar[type["OperationDescription"]]
    Bool: ClassVar[type["OperationDescription"]]
    Int: ClassVar[type["OperationDescription"]]
    Float: ClassVar[type["OperationDescription"]]
    Module: ClassVar[type["OperationDescription"]]
    Opaque: ClassVar[type["OperationDescription"]]

    __match_args__ = ("name",)

    variant: ClassVar[str]
    name: str
    fields: Fields
    dtype: Any

    def __init__(self, name: str, /, *, dtype: Any = None, **fields: Any) -> None:
        if type(self) is OperationDescription:
            raise ConfigError("wanted a variant, such as OperationDescription.Float('Exp', ...)")
        where, kinds = f"{self.variant}.{name}", _kinds(self.variant, name)
        checked = _checked(fields, kinds, where, int if self.variant == "NumericInt" else float)
        vars(self).update(name=name, fields=checked)
        if self.variant in table.WITH_DTYPE:
            dtype = _checked(self.nodes()[0].dtype if dtype is None else dtype, _DTYPE, where)
        elif dtype is not None:
            raise ConfigError(f"{where} got dtype={describe(dtype)}, but it takes none")
        vars(self)["dtype"] = dtype

    def nodes(self) -> list[TensorDescription]:
        """The operation's tensors in Burn's order, duplicates included."""
        return self._tensors(table.NODE_ORDER.get(self.name, self.fields))

    @property
    def inputs(self) -> list[TensorDescription]:
        """The tensors that it reads, in the order of the fields."""
        return self._tensors(name for name in self.fields if name not in table.OUTPUTS)

    @property
    def outputs(self) -> list[TensorDescription]:
        """The tensors that it makes."""
        return self._tensors(name for name in self.fields if name in table.OUTPUTS)

    def _tensors(self, names: Iterable[str]) -> list[TensorDescription]:
        return [tensor for name in names for tensor in _tensors_in(self.fields[name])]

    def decompose(self) -> Any:
        """The JSON tree, as Python data."""
        payload = _encoded(self.fields)
        if len(payload) == 1 or self.name == "Full":  # Burn gives these no field names
            values = list(payload.values())
            payload = values if self.name == "Full" else values[0]
        body = {self.name: payload}
        return {self.variant: body if self.dtype is None else [_encoded(self.dtype), body]}

    def to_json(self) -> str:
        """Burn's JSON text."""
        return json.dumps(self.decompose(), indent=2)

    @staticmethod
    def compose(data: Any) -> "OperationDescription":
        """The inverse of `decompose`."""
        files.check_depth(data)
        variant, body = _tagged(data, "OperationDescription")
        if variant not in VARIANTS:
            raise ConfigError(f"unknown variant {describe(variant)}. {suggest(variant, VARIANTS)}")
        dtype = None
        if variant in table.WITH_DTYPE:
            dtype, body = _checked(body, (_DTYPE, _ANY), variant)
        name, payload = _tagged(body, variant)
        kinds = _kinds(variant, name)
        if len(kinds) == 1 or name == "Full":
            values = _checked(payload, (_ANY, _ANY), name) if name == "Full" else [payload]
            payload = dict(zip(kinds, values, strict=True))
        _check_keys(payload, kinds, f"{variant}.{name}")
        return VARIANTS[variant](name, dtype=dtype, **payload)

    @staticmethod
    def from_json(text: str | bytes) -> "OperationDescription":
        """The inverse of `to_json`."""
        return OperationDescription.compose(files.parse(text))

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("fields", ()):
            raise AttributeError(f"the operation has no field {name!r}")
        return self.fields[name]

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise dataclasses.FrozenInstanceError(f"cannot change {name!r} of an operation")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:  # by the JSON, in which NaN equals itself
        return isinstance(other, OperationDescription) and self.decompose() == other.decompose()

    def __hash__(self) -> int:
        return hash((self.variant, self.name, *self.nodes()))

    def __repr__(self) -> str:
        fields = {"dtype": self.dtype, **self.fields} if self.dtype else self.fields
        listed = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        return f"OperationDescription.{self.variant}({self.name!r}, {listed})"


def _variant(name: str) -> type[OperationDescription]:
    members = {"variant": name, "__qualname__": f"OperationDescription.{name}"}
    setattr(OperationDescription, name, type(name, (OperationDescription,), members))
    return getattr(OperationDescription, name)


VARIANTS = {name: _variant(name) for name in (*table.OPERATIONS, "Opaque")}


def _kinds(variant: str, name: Any) -> table.Struct:
    known = table.OPERATIONS.get(variant, {})
    if not isinstance(name, str) or (known and name not in known):
        raise ConfigError(f"{variant} has no operation {describe(name)}. {suggest(name, known)}")
    return known.get(name, table.OPAQUE)


def _tagged(data: Any, where: str) -> tuple[str, Any]:
    if not isinstance(data, Mapping) or len(data) != 1:
        raise ConfigError(f'{where}: got {describe(data)}, wanted {{"Name": ...}}')
    return next(iter(data.items()))


def _check_keys(value: Any, kinds: table.Struct, where: str) -> None:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{where}: got {describe(value)}, wanted the fields {', '.join(kinds)}")
    for name in value.keys() - kinds.keys():
        raise ConfigError(f"{where} has no field {describe(name)}. {suggest(name, kinds)}")
    for name, kind in kinds.items():
        if name not in value and kind != table.OPTIONAL:
            raise ConfigError(f"{where} needs the field {name!r}")


def _checked(value: Any, kind: Any, where: str, scalar: type = float) -> Any:
    """`value`, given as JSON or as a record holds it, in its immutable form."""
    if isinstance(kind, str):
        return _leaf(value, kind, where, scalar)
    if isinstance(kind, OneOf):
        tag, payload = (value, None) if isinstance(value, str) else _tagged(value, where)
        if tag not in kind:
            raise ConfigError(f"{where}: got {describe(tag)}. {suggest(tag, kind)}")
        if kind[tag] is None and payload is None:
            return tag
        return Fields([(tag, _checked(payload, kind[tag] or "no payload", f"{where}.{tag}"))])
    if isinstance(kind, dict):
        _check_keys(value, kind, where)
        return Fields(
            (name, _checked(value.get(name), inner, f"{where}.{name}", scalar))
            for name, inner in kind.items()
        )
    fixed = isinstance(kind, tuple)
    if not isinstance(value, list | tuple) or (fixed and len(value) != len(kind)):
        wanted = f"a list of {len(kind)}" if fixed else "a list"
        raise ConfigError(f"{where}: got {describe(value)}, wanted {wanted}")
    pairs = zip(value, kind if fixed else kind * len(value), strict=True)
    return tuple([_checked(item, inner, where, scalar) for item, inner in pairs])


def _leaf(value: Any, kind: str, where: str, scalar: type) -> Any:
    is_integer = isinstance(value, int | numbers.Integral) and not isinstance(value, bool)
    if kind == table.SIZE and is_integer and value >= 0:
        return int(value)
    if kind in (table.TENSOR, table.OPTIONAL):
        if isinstance(value, TensorDescription) or (value is None and kind == table.OPTIONAL):
            return value
        fields = _checked(value, _TENSOR | {"dtype": _DTYPE}, where)
        return TensorDescription(fields.id.value, fields.shape, fields.status, fields.dtype)
    if kind == table.SCALAR:
        if is_integer and abs(value) < 2**64:
            return scalar(value)
        if scalar is int:
            kind = "an integer"
        elif isinstance(value, float) or (isinstance(value, str) and value in _NOT_FINITE):
            return float(value)
    if kind == table.FLAG and isinstance(value, bool):
        return value
    if kind == _ANY:
        if isinstance(value, Mapping):
            return Fields((name, _leaf(x, kind, where, scalar)) for name, x in value.items())
        return _checked(value, [kind], where) if isinstance(value, list | tuple) else value
    raise ConfigError(f"{where}: got {describe(value)}, wanted {kind}")


def _encoded(value: Any) -> Any:
    if isinstance(value, TensorDescription):
        return value.decompose()
    if isinstance(value, Mapping):
        return {name: _encoded(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return [_encoded(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _tensors_in(value: Any) -> Iterator[TensorDescription]:
    if isinstance(value, TensorDescription):
        yield value
    elif isinstance(value, Fields | tuple):
        for item in value.values() if isinstance(value, Fields) else value:
            yield from _tensors_in(item)
