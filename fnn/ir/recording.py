"""`record`: a JAX function that a graph shows as one named operation.

The decompositions into Burn's operations are written in JAX around it, so that JAX itself works out
their shapes and gradients. Its primitives appear only while a graph is being traced.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Any]

_PER_EXAMPLE = frozenset({"x", "offset", "mask"})  # operands whose first axis is the batch


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    name: str
    function: Function
    operands: tuple[str, ...]
    outputs: tuple[str, ...]
    options: dict[str, Any]
    pull: Function | None

    def by_name(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.operands, arrays, strict=True))

    def __call__(self, *arrays: Any) -> list[Any]:
        return jax.tree.leaves(self.function(**self.by_name(arrays)))


def record(
    name: str,
    function: Function,
    /,
    *,
    outputs: Sequence[str] = ("out",),
    pull: Function | None = None,
    **fields: Any,
) -> Any:
    """`function(**arrays)`, where `arrays` are the array fields, given in the table's order.

    `pull(grad, **arrays)` gives their gradients by name. Without it, the backward pass shows as
    whatever JAX makes of `function`.
    """
    arrays = {key: x for key, x in fields.items() if isinstance(x, jax.Array)}
    options = {key: x for key, x in fields.items() if key not in arrays}
    plain = Record(name, function, tuple(arrays), tuple(outputs), options, pull)
    results = record_p.bind(*arrays.values(), plain=plain)
    return results[0] if len(outputs) == 1 else results


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """A function of a record's operands, then the tangents of those that are `moving`."""

    of: Function
    moving: tuple[int, ...]

    def __call__(self, *arrays: Any) -> list[Any]:
        primals, tangents = arrays[: -len(self.moving)], arrays[-len(self.moving) :]

        def function(*moved: Any) -> list[Any]:
            changes = dict(zip(self.moving, moved, strict=True))
            return self.of(*(changes.get(index, x) for index, x in enumerate(primals)))

        return jax.jvp(function, tuple(primals[index] for index in self.moving), tangents)[1]


record_p = Primitive("fnn_record")
derivative_p = Primitive("fnn_derivative")


def _jvp(primitive: Primitive, primals: Any, tangents: Any, *, plain: Any) -> tuple[Any, Any]:
    moving = tuple(i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero)
    derivative, arrays = _Derivative(plain, moving), [*primals, *(tangents[i] for i in moving)]
    outputs = primitive.bind(*primals, plain=plain)
    if getattr(plain, "pull", None):
        return outputs, derivative_p.bind(*arrays, plain=derivative)
    return outputs, [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if dy.dtype == jax.dtypes.float0 else dy
        for y, dy in zip(outputs, derivative(*arrays), strict=True)
    ]


def _transpose(cotangents: Any, *arrays: Any, plain: Any) -> list[Any]:
    [grad], count = cotangents, len(plain.of.operands)
    if type(grad) is ad.Zero:
        return [None] * len(arrays)
    gradients = plain.of.pull(grad, **plain.of.by_name(arrays[:count]))
    return [None] * count + [
        gradients[plain.of.operands[index]] if ad.is_undefined_primal(x) else None
        for index, x in zip(plain.moving, arrays[count:], strict=True)
    ]


def _batch(arrays: Any, axes: Any, *, plain: Any) -> tuple[Any, Any]:
    mapped = [axis is not None for axis in axes]
    is_forward = isinstance(plain, Record) and not plain.name.endswith("Backward")
    if is_forward and mapped == [name in _PER_EXAMPLE for name in plain.operands]:
        # The mapped axis joins the batch, so that the operation keeps its name.
        pairs = list(zip(arrays, axes, strict=True))
        joined = [
            x if at is None else jax.lax.collapse(jnp.moveaxis(x, at, 0), 0, 2) for x, at in pairs
        ]
        size, outputs = arrays[0].shape[axes[0]], record_p.bind(*joined, plain=plain)
        return [y.reshape(size, len(y) // size, *y.shape[1:]) for y in outputs], [0] * len(outputs)
    outputs = jax.vmap(plain, tuple(axes))(*arrays)
    return outputs, [0] * len(outputs)


def _run(*arrays: Any, plain: Function) -> list[Any]:
    return plain(*arrays)


def _types(*types: Any, plain: Function) -> list[Any]:
    return jax.make_jaxpr(functools.partial(_run, plain=plain))(*types).out_avals


for _primitive in record_p, derivative_p:
    _primitive.multiple_results = True
    _primitive.def_impl(_run)
    _primitive.def_abstract_eval(_types)
    mlir.register_lowering(_primitive, mlir.lower_fun(_run))
    ad.primitive_jvps[_primitive] = functools.partial(_jvp, _primitive)
    batching.primitive_batchers[_primitive] = _batch
ad.primitive_transposes[derivative_p] = _transpose
