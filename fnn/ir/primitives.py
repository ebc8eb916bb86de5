"""How JAX's elementwise, reducing and moving primitives read in Burn's terms.

A rule takes the builder, the equation and its input tensors. It gives the outputs, or raises
`Unnamed` where no Burn operation means the same.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn.ir.nodes import Builder, Tensor, Unnamed


def _out(eqn: Any) -> Tensor:
    return Tensor(eqn.outvars[0].aval.shape, eqn.outvars[0].aval.dtype)


def _elementwise(
    b: Builder, out: Tensor, name: str, function: Callable[..., Any], /, **fields: Any
) -> Tensor:
    """Operands broadcast as in NumPy, so a broadcast that was made only for this is left out."""
    tensors = {key: x for key, x in fields.items() if isinstance(x, Tensor)}
    for key, x in tensors.items():
        small = b.source(x, "Expand")
        flat = b.source(small, "Reshape")
        if (1,) * (len(small.shape) - len(flat.shape)) + flat.shape == small.shape:
            small = flat
        if np.broadcast_shapes(*(t.shape for t in (tensors | {key: small}).values())) == out.shape:
            tensors[key] = small
    shape = np.broadcast_shapes(*(x.shape for x in tensors.values()))

    def run(*arrays: Any) -> Any:
        return function(*(jnp.broadcast_to(x, shape) for x in arrays))

    return b.expand(b.emit(name, run, shape, out.dtype, **fields | tensors), out.shape)


def _unary(name: str, b: Builder, eqn: Any, x: Tensor) -> Tensor:
    function = functools.partial(eqn.primitive.bind, **eqn.params)
    return b.emit(name, function, x.shape, x.dtype, input=x)


def _with_scalar(name: str, scalar: Any, b: Builder, eqn: Any, x: Tensor) -> Tensor:
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        raise Unnamed
    function = functools.partial(eqn.primitive.bind, **eqn.params)
    return b.emit(name, function, x.shape, x.dtype, lhs=x, rhs=eqn.params.get("y", scalar))


def _round(b: Builder, eqn: Any, x: Tensor) -> Tensor:
    if eqn.params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
        raise Unnamed
    return _unary("Round", b, eqn, x)


def _not(b: Builder, x: Tensor) -> Tensor:
    return b.emit("Not", lax.bitwise_not, x.shape, x.dtype, input=x)


# primitive: its function, and its name with two tensors, a scalar second, and a scalar first.
_BINARY: dict[str, tuple[Callable[..., Any], str, str, str | None]] = {
    "add": (lax.add, "Add", "AddScalar", "AddScalar"),
    "add_any": (lax.add, "Add", "AddScalar", "AddScalar"),
    "sub": (lax.sub, "Sub", "SubScalar", None),
    "mul": (lax.mul, "Mul", "MulScalar", "MulScalar"),
    "div": (lax.div, "Div", "DivScalar", None),
    "pow": (lax.pow, "Powf", "PowfScalar", None),
    "eq": (lax.eq, "Equal", "EqualElem", "EqualElem"),
    "gt": (lax.gt, "Greater", "GreaterElem", "LowerElem"),
    "ge": (lax.ge, "GreaterEqual", "GreaterEqualElem", "LowerEqualElem"),
    "lt": (lax.lt, "Lower", "LowerElem", "GreaterElem"),
    "le": (lax.le, "LowerEqual", "LowerEqualElem", "GreaterEqualElem"),
}


def _binary(primitive: str, b: Builder, eqn: Any, lhs: Tensor, rhs: Tensor) -> Tensor:
    (function, plain, second, first), out = _BINARY[primitive], _out(eqn)
    if lhs.dtype != rhs.dtype or out.dtype not in (lhs.dtype, bool):
        raise Unnamed
    left, right = (None if x.fill is None else np.array(x.fill, x.dtype) for x in (lhs, rhs))
    if rhs.fill is not None:
        return _elementwise(b, out, second, lambda x: function(x, right), lhs=lhs, rhs=rhs.fill)
    if lhs.fill is not None and first:
        return _elementwise(b, out, first, lambda x: function(left, x), lhs=rhs, rhs=lhs.fill)
    if lhs.fill == 1 and primitive == "div" and lhs.kind == "Float":
        return _elementwise(b, out, "Recip", lax.reciprocal, input=rhs)
    return _elementwise(b, out, plain, function, lhs=lhs, rhs=rhs)


def _clamp(b: Builder, eqn: Any, x: Tensor, low: Any, high: Any) -> Tensor:
    if low is None or high is None or not low <= high:
        raise Unnamed
    if x.kind == "Int" and not -(2**31) <= low <= high < 2**31:
        raise Unnamed
    if (low, high) == (-math.inf, math.inf):
        return b.expand(x, _out(eqn).shape)

    def clamp(x: Any) -> Any:
        return lax.min(lax.max(x, np.array(low, x.dtype)), np.array(high, x.dtype))

    return _elementwise(b, _out(eqn), "Clamp", clamp, tensor=x, min=low, max=high)


def _bound(b: Builder, eqn: Any, x: Tensor, limit: Tensor) -> Tensor:
    """`max` or `min` with a scalar. Between two tensors, no Burn operation treats NaN alike."""
    x, limit = (limit, x) if limit.fill is None else (x, limit)
    low, high = -math.inf, math.inf
    if x.kind == "Int":
        low, high = jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max
    if eqn.primitive.name == "max":
        return _clamp(b, eqn, x, limit.fill, high)
    return _clamp(b, eqn, x, low, limit.fill)


def _select(b: Builder, eqn: Any, mask: Tensor, *cases: Tensor) -> Tensor:
    if mask.kind != "Bool" or len(cases) != 2:
        raise Unnamed
    x, value = cases
    if x.fill is not None and value.fill is None:
        x, value, mask = value, x, _not(b, b.source(mask, "Expand"))
    name, fill = "MaskWhere" if value.fill is None else "MaskFill", value.fill

    def select(x: Any, mask: Any, value: Any = None) -> Any:
        return lax.select(mask, lax.full_like(x, fill) if value is None else value, x)

    return _elementwise(
        b, _out(eqn), name, select, tensor=x, mask=mask, value=value if fill is None else fill
    )


def _convert(b: Builder, eqn: Any, x: Tensor) -> Tensor:
    out = _out(eqn)
    if x.dtype == out.dtype:
        return x
    if x.fill is not None and (out.kind == "Float" or x.kind == "Int"):
        with np.errstate(over="ignore"):
            return b.full(np.array(x.fill, x.dtype), x.shape, out.dtype)
    if out.kind == "Bool":
        return _not(b, b.emit("EqualElem", lambda x: x == 0, x.shape, out.dtype, lhs=x, rhs=0))
    name = "Cast" if x.kind == out.kind else f"Into{out.kind}"
    return b.emit(name, lambda x: x.astype(out.dtype), x.shape, out.dtype, input=x)


def _kept(x: Tensor, axis: int) -> tuple[int, ...]:
    return (*x.shape[:axis], 1, *x.shape[axis + 1 :])


def _reduce(name: str, function: Callable[..., Any], b: Builder, eqn: Any, x: Tensor) -> Tensor:
    axes = tuple(eqn.params["axes"])
    if x.size == 0:
        raise Unnamed
    if len(axes) == len(x.shape) > 0:
        return b.emit(name, lambda x: function(x, axes), (), x.dtype, input=x)
    for axis in (axis for axis in axes if x.shape[axis] > 1):

        def reduce(x: Any, axis: int = axis) -> Any:
            return lax.expand_dims(function(x, (axis,)), [axis])

        x = b.emit(f"{name}Dim", reduce, _kept(x, axis), x.dtype, lhs=x, rhs=axis)
    return b.reshape(x, _out(eqn).shape)


def _arg(name: str, b: Builder, eqn: Any, x: Tensor) -> Tensor:
    [axis], out = eqn.params["axes"], _out(eqn)

    def find(x: Any) -> Any:
        return lax.expand_dims(eqn.primitive.bind(x, **eqn.params), [axis])

    return b.reshape(b.emit(name, find, _kept(x, axis), out.dtype, lhs=x, rhs=axis), out.shape)


def _reshape(b: Builder, eqn: Any, x: Tensor) -> Tensor:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        x = b.permute(x, eqn.params["dimensions"])
    return b.reshape(x, _out(eqn).shape)


def _broadcast(b: Builder, eqn: Any, x: Tensor) -> Tensor:
    sizes = dict(zip(eqn.params["broadcast_dimensions"], x.shape, strict=True))
    shape = _out(eqn).shape
    if list(sizes) != sorted(sizes):
        raise Unnamed
    axes = range(min(sizes, default=len(shape)), len(shape))
    return b.expand(b.reshape(x, [sizes.get(axis, 1) for axis in axes]), shape)


def _ranges(starts: Sequence[int], ends: Sequence[int]) -> tuple[dict[str, int], ...]:
    return tuple({"start": start, "end": end} for start, end in zip(starts, ends, strict=True))


def _cut(b: Builder, x: Tensor, starts: Sequence[int], ends: Sequence[int]) -> Tensor:
    shape = tuple(int(end - start) for start, end in zip(starts, ends, strict=True))
    if shape == x.shape:
        return x
    function = functools.partial(lax.slice, start_indices=starts, limit_indices=ends)
    return b.emit("Slice", function, shape, x.dtype, tensor=x, ranges=_ranges(starts, ends))


def _slice(b: Builder, eqn: Any, x: Tensor) -> Tensor:
    if set(eqn.params["strides"] or ()) - {1}:
        raise Unnamed
    return _cut(b, x, eqn.params["start_indices"], eqn.params["limit_indices"])


def _split(b: Builder, eqn: Any, x: Tensor) -> list[Tensor]:
    axis, parts = eqn.params["axis"], []
    edges = [0, *itertools.accumulate(eqn.params.get("sizes", [1] * x.shape[axis]))]
    for (start, end), var in zip(itertools.pairwise(edges), eqn.outvars, strict=True):
        starts, ends = [0] * len(x.shape), list(x.shape)
        starts[axis], ends[axis] = int(start), int(end)
        parts.append(b.reshape(_cut(b, x, starts, ends), var.aval.shape))
    return parts


def _pad(b: Builder, eqn: Any, x: Tensor, value: Tensor) -> Tensor:
    edges, shape = eqn.params["padding_config"], _out(eqn).shape
    starts = [max(-before, 0) for before, _, _ in edges]
    ends = [n + min(after, 0) for n, (_, after, _) in zip(x.shape, edges, strict=True)]
    if any(gap for _, _, gap in edges) or any(map(lambda a, z: a >= z, starts, ends)):
        raise Unnamed
    if (x := _cut(b, x, starts, ends)).shape == shape and all(edge[0] <= 0 for edge in edges):
        return x
    starts = [max(before, 0) for before, _, _ in edges]
    ranges = _ranges(starts, np.add(starts, x.shape).tolist())

    def assign(whole: Any, part: Any) -> Any:
        return lax.dynamic_update_slice(whole, part, starts)

    whole = b.expand(value, shape)
    return b.emit("SliceAssign", assign, shape, x.dtype, tensor=whole, ranges=ranges, value=x)


def _cat(b: Builder, eqn: Any, *parts: Tensor) -> Tensor:
    out, dim = _out(eqn), eqn.params.get("dimension", eqn.params.get("axis"))
    tensors = [
        x if len(x.shape) == len(out.shape) else b.reshape(x, _kept(out, dim)) for x in parts
    ]
    return b.emit(
        "Cat", lambda *x: lax.concatenate(x, dim), out.shape, out.dtype, tensors=tensors, dim=dim
    )


def _flip(b: Builder, eqn: Any, x: Tensor) -> Tensor:
    axes = eqn.params["dimensions"]
    if (earlier := b.source(x, "Flip")) is not x and x.maker and x.maker.fields["axes"] == axes:
        return earlier
    return b.emit("Flip", lambda x: lax.rev(x, axes), x.shape, x.dtype, input=x, axes=axes)


def _tile(b: Builder, eqn: Any, x: Tensor) -> Tensor:
    for dim, times in enumerate(eqn.params["reps"]):
        if times != 1:
            reps = [times if axis == dim else 1 for axis in range(len(x.shape))]
            function = functools.partial(jnp.tile, reps=reps)
            shape = tuple(np.multiply(x.shape, reps).tolist())
            x = b.emit("RepeatDim", function, shape, x.dtype, tensor=x, dim=dim, times=times)
    return x


_SAME_NAME = (
    "abs",
    "ceil",
    "cos",
    "erf",
    "exp",
    "floor",
    "log",
    "log1p",
    "not",
    "sin",
    "sqrt",
    "tanh",
)

RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_unary, name.capitalize()) for name in _SAME_NAME},
    **{name: functools.partial(_binary, name) for name in _BINARY},
    "ne": lambda b, eqn, lhs, rhs: _not(b, _binary("eq", b, eqn, lhs, rhs)),
    "neg": functools.partial(_with_scalar, "MulScalar", -1),
    "rsqrt": functools.partial(_with_scalar, "PowfScalar", -0.5),
    "square": functools.partial(_with_scalar, "PowfScalar", 2),
    "integer_pow": functools.partial(_with_scalar, "PowfScalar", None),
    "round": _round,
    "max": _bound,
    "min": _bound,
    "clamp": lambda b, eqn, low, x, high: _clamp(b, eqn, x, low.fill, high.fill),
    "select_n": _select,
    "convert_element_type": _convert,
    "reduce_sum": functools.partial(_reduce, "Sum", lax.reduce_sum),
    "reduce_prod": functools.partial(_reduce, "Prod", lax.reduce_prod),
    "reduce_max": functools.partial(_reduce, "Max", lax.reduce_max),
    "reduce_min": functools.partial(_reduce, "Min", lax.reduce_min),
    "argmax": functools.partial(_arg, "ArgMax"),
    "argmin": functools.partial(_arg, "ArgMin"),
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda b, eqn, x: b.permute(x, eqn.params["permutation"]),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "split": _split,
    "unstack": _split,
    "pad": _pad,
    "concatenate": _cat,
    "stack": _cat,
    "rev": _flip,
    "tile": _tile,
    # These steer differentiation or the compiler, and give their inputs as they are.
    **dict.fromkeys(
        ("stop_gradient", "copy", "name", "optimization_barrier"), lambda b, eqn, *x: list(x)
    ),
}
