"""Layers that reshape, join and sum. They count axes as PyTorch does, batch axes included."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp

from fnn.core import files
from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import Accept, Mismatch, Require, normalise, spelling
from fnn.core.module import Module
from fnn.core.storable import variant
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.ops.numerics import widen

__all__ = ["Cat", "Flatten", "Reshape", "Squeeze", "Stack", "Sum", "Unsqueeze"]


class Flatten(Config):
    """Merges the axes from `start` up to, but not including, `end`; by default through the last."""

    start: int = 1
    end: int | None = None

    def __post_init__(self) -> None:
        vars(self)["end"] = self.end or None  # Burn writes an open end as 0

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.array(x)
        start = inputs.axis(self.start, x)
        end = x.ndim if self.end is None else self.end + x.ndim * (self.end < 0)
        if not start < end <= x.ndim:
            raise ShapeError(
                f"got {describe(x)}, which has no axes from {self.start} to {self.end}"
            )
        return jax.lax.collapse(x, start, end)

    @classmethod
    def _burn_keys(cls) -> tuple[str, ...]:
        return ("args",)

    def _to_burn(self, struct: dict[str, Any]) -> Any:
        return {"args": {"start": struct.pop("start"), "end": struct.pop("end") or 0}, **struct}

    @classmethod
    def _from_burn(cls, struct: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(args := struct.pop("args", {}), dict):
            raise ConfigError(f"Flatten.args: got {describe(args)}, wanted a start and an end")
        pairs = [(spelling(key, ["start", "end"]), value) for key, value in args.items()]
        return files.unique([*pairs, *struct.items()])


_Sizes = Annotated[
    tuple[int, ...],
    Require(
        lambda s: min(s, default=0) >= -1 and s.count(-1) < 2, "sizes, zeros and at most one -1"
    ),
]


class Reshape(Config):
    """Reshapes the whole array. In `shape`, 0 copies the input's size and one -1 is inferred.

    A tuple of shapes gives each item of a tuple its own.
    """

    shape: Sequence[Any]

    def __post_init__(self) -> None:
        vars(self)["shape"] = _checked_shape(self.shape)

    def forward(self, m: Module, x: Any) -> Any:
        return _reshape(self.shape, x)

    @classmethod
    def _burn_keys(cls) -> tuple[str, ...]:
        return ("args",)

    def _to_burn(self, struct: dict[str, Any]) -> Any:
        return {"args": _shape_to_burn(struct.pop("shape")), **struct}

    @classmethod
    def _from_burn(cls, struct: dict[str, Any]) -> dict[str, Any]:
        pairs = struct.items()
        return files.unique(
            [("shape", _shape_from_burn(v)) if k == "args" else (k, v) for k, v in pairs]
        )


def _is_nested(shape: Any) -> bool:
    return bool(shape) and all(isinstance(item, tuple | list) for item in shape)


def _checked_shape(shape: Any) -> Any:
    return tuple(map(_checked_shape, shape)) if _is_nested(shape) else normalise(shape, _Sizes)


def _shape_to_burn(shape: Any) -> Any:
    if _is_nested(shape):
        return {"Recursive": list(map(_shape_to_burn, shape))}
    return {f"R{len(shape)}": shape}


def _shape_from_burn(args: Any) -> Any:
    tag, items = variant(args)
    if isinstance(items, list | tuple) and str(tag).lower() == "recursive":
        return list(map(_shape_from_burn, items))
    if isinstance(items, list | tuple) and re.fullmatch(f"[Rr]{len(items)}", str(tag)):
        return items
    raise ConfigError(f'Reshape.args: got {describe(args)}, wanted the form {{"R2": [0, -1]}}')


def _reshape(shape: Sequence[Any], x: Any) -> Any:
    if _is_nested(shape) or isinstance(x, tuple | list):
        if not isinstance(x, tuple | list) or (_is_nested(shape) and len(x) != len(shape)):
            raise ShapeError(
                f"got {describe(x)}, wanted a tuple of {len(shape)}, one for each shape"
            )
        items = map(_reshape, shape if _is_nested(shape) else [shape] * len(x), x)
        return getattr(x, "_make", type(x))(items)
    x = inputs.array(x)
    if 0 not in shape[x.ndim :]:
        sizes = [size or x.shape[axis] for axis, size in enumerate(shape)]
        known = math.prod(size for size in sizes if size != -1)
        if known == x.size or (-1 in shape and known != 0 and x.size % known == 0):
            return x.reshape(sizes)
    raise ShapeError(f"got {describe(x)}, which does not fit the shape {list(shape)}")


class Squeeze(Config):
    """Removes the axis `dim`, which must have size 1 and must not be the only one."""

    dim: int

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.array(x)
        if x.shape[inputs.axis(self.dim, x)] != 1 or x.ndim < 2:
            raise ShapeError(
                f"got {describe(x)}, wanted size 1 on axis {self.dim}, and another axis"
            )
        return x.squeeze(self.dim)


class Unsqueeze(Config):
    """Inserts an axis of size 1 at `dim`; -1 appends it."""

    dim: int

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.array(x)
        return jnp.expand_dims(x, inputs.axis(self.dim, x, extra=1))


def _join(x: Any, join: Callable[[list[jax.Array]], jax.Array]) -> Any:
    """Joins a tuple of arrays, or each inner tuple of a tuple of tuples."""
    items = x if isinstance(x, tuple | list) else [x]
    if _is_nested(items):
        return tuple(_join(item, join) for item in items)
    if not items:
        raise ShapeError("got nothing to join, wanted at least one array")
    return join([inputs.array(item) for item in items])


def _mismatch(arrays: list[jax.Array], wanted: str) -> ShapeError:
    return ShapeError(f"got {', '.join(map(describe, arrays))}, wanted {wanted}")


class Cat(Config):
    """Joins a tuple of arrays along the axis `dim`. A lone array passes through."""

    dim: int

    def forward(self, m: Module, x: Any) -> Any:
        def join(arrays: list[jax.Array]) -> jax.Array:
            axis = inputs.axis(self.dim, arrays[0])
            if len({(a.ndim, *a.shape[:axis], *a.shape[axis + 1 :]) for a in arrays}) > 1:
                raise _mismatch(arrays, f"shapes that differ only on axis {self.dim}")
            return jnp.concatenate(arrays, axis)

        return _join(x, join)


class Stack(Config):
    """Stacks a tuple of arrays on a new axis `dim`. A lone array gains an axis of size 1."""

    dim: int

    def forward(self, m: Module, x: Any) -> Any:
        def join(arrays: list[jax.Array]) -> jax.Array:
            if len({a.shape for a in arrays}) > 1:
                raise _mismatch(arrays, "equal shapes")
            return jnp.stack(arrays, inputs.axis(self.dim, arrays[0], extra=1))

        return _join(x, join)


def _reduction_mode(mode: Any) -> Any:
    if not isinstance(mode, dict):
        return mode
    tag, axis = variant(mode)
    if spelling(tag, ["Dim"]) != "Dim" or not isinstance(axis, int):
        raise Mismatch(mode, 'a reductionmode of "Component", "Tensor" or {"Dim": axis}')
    return axis


class Sum(Config):
    """Adds up an array, or a tuple of them, in one of three ways.

    - `Sum("Tensor")` adds the arrays elementwise, with broadcasting: the join after `Parallel`.
    - `Sum(axis)` sums each array over that axis first. Burn writes it `{"Dim": axis}`.
    - `Sum("Component")`, the default, gives the total of every element, with shape `[1]`.

    `dim` has no effect. Burn's files hold it, so it is kept.
    """

    reductionmode: Annotated[Literal["Component", "Tensor"] | int, Accept(_reduction_mode)] = (
        "Component"
    )
    _: KW_ONLY
    dim: int = 0

    def forward(self, m: Module, x: Any) -> jax.Array:
        arrays = [inputs.floats(item) for item in jax.tree.leaves(x)]
        if not arrays:
            raise ShapeError("got nothing to sum, wanted at least one array")
        terms = [widen(a) for a in arrays]
        if self.reductionmode == "Component":
            terms = [term.sum()[None] for term in terms]
        elif isinstance(self.reductionmode, int):
            terms = [t.sum(inputs.axis(self.reductionmode, t), keepdims=t.ndim == 1) for t in terms]
        try:
            terms = jnp.broadcast_arrays(*terms)
        except ValueError:
            raise _mismatch(terms, "shapes that broadcast") from None
        return functools.reduce(jnp.add, terms).astype(jnp.result_type(*arrays))

    def _to_burn(self, struct: dict[str, Any]) -> Any:
        mode = struct.pop("reductionmode")
        return {**struct, "reductionmode": {"Dim": mode} if isinstance(mode, int) else mode}

    @classmethod
    def _from_burn(cls, struct: dict[str, Any]) -> dict[str, Any]:
        return {k: _reduction_mode(v) if k == "reductionmode" else v for k, v in struct.items()}
