"""Gives an op a CPU path with a hand-written backward pass, at no cost to any JAX transform.

`jax.custom_vjp` would break forward mode, and a choice made while tracing would send CPU code to a
GPU. So a tuned op is built from two small primitives:

- `choice` holds two functions of the same arrays. It lowers to the tuned one on a single CPU
  device, and to the plain one everywhere else. Its own derivatives are the plain one's.
- `tangent` is the op's derivative. Forward mode lowers it to the plain definition's; reverse mode
  transposes it into a `choice` between the two backward passes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from fnn.core.scope import observer

Function = Callable[..., Any]

SCOPE = "fnn_cpu_path"  # marks tuned code in a profile


@dataclasses.dataclass(frozen=True)
class Tuned:
    """An op whose functions all take `(options, *arrays)`. Options are hashable; None is no array.

    `plain` is the definition, and gives one array `y`. `forward` gives `(y, saved)`.
    `backward(options, arrays, y, saved, dy)` gives the gradients of the first `inexact` arrays;
    the others are integers or masks, or are not differentiated.
    """

    plain: Function
    forward: Function
    backward: Function
    inexact: int = 1

    def __call__(self, options: Any, *arrays: Any) -> jax.Array:
        leaves, structure = jax.tree.flatten(arrays)
        if not all(map(is_ordinary, leaves)):
            return self.plain(options, *arrays)
        return _differentiable(_Call(self, options, structure), *leaves)


def choose(plain: Function, tuned: Function, options: Any, *arrays: jax.Array) -> jax.Array:
    """`plain(options, *arrays)`, computed by `tuned` on a CPU. Derivatives are those of `plain`."""
    return _choice(arrays, _Bound(plain, options), _Bound(tuned, options))[0]


def sealed(function: Function) -> Function:
    """`function`, with its array arguments and results written to memory and fused with nothing.

    XLA's CPU backend repeats cheap producers inside each consumer, transposes included, where the
    strided reads cost far more than the copy that they save. It drops an optimization barrier too
    early to stop that, but never fuses across a conditional.
    """

    @functools.wraps(function)
    def run(options: Any, *args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(lambda: function(options, *args), return_shape=True)()
        results = jax.lax.cond(
            jax.lax.optimization_barrier(True),
            jaxpr_as_fun(traced),
            lambda: [jnp.zeros(kind.shape, kind.dtype) for kind in traced.out_avals],
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def rearranged(axes: str, x: jax.Array) -> jax.Array:
    """A sealed transpose, such as "ab->ba". Unless it is flattened, XLA leaves it to the reader."""
    flat = sealed(lambda axes, x: jnp.einsum(axes, x).ravel())(axes, x)
    return flat.reshape([x.shape[axes.index(axis)] for axis in axes[-x.ndim :]])


def is_large(size: Any, least: int) -> bool:
    """Whether a size is known, and at least `least`."""
    return isinstance(size, int) and size >= least


def in_blocks(most: int, arrays: Any) -> Any:
    """A tree of arrays, each with its first axis cut into equal blocks of at most `most` rows."""
    rows = len(jax.tree.leaves(arrays)[0])
    size = next((size for size in range(min(rows, most), 1, -1) if rows % size == 0), 1)
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), arrays)


def is_ordinary(x: Any) -> bool:
    """Whether loops and slices suit an array: it lies on no mesh, and its shape is known."""
    if observer.value is not None:  # a graph shows each op's definition, at any size
        return False
    kind = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return kind.sharding.mesh.empty and all(isinstance(n, int) and n > 0 for n in kind.shape)


# The functions that the primitives hold take and give flat arrays. They compare by value, so that
# JAX traces and lowers a model's equal layers once.


@dataclasses.dataclass(frozen=True)
class _Bound:
    function: Function
    options: Any

    def __call__(self, *arrays: Any) -> list[Any]:
        return jax.tree.leaves(self.function(self.options, *arrays))


@dataclasses.dataclass(frozen=True)
class _Mapped:
    function: Function
    axes: tuple[int | None, ...]

    def __call__(self, *arrays: Any) -> list[Any]:
        return jax.vmap(self.function, self.axes)(*arrays)


@dataclasses.dataclass(frozen=True)
class _Call:
    """One use of an op. A residual list is its arrays, then `y`, then what `forward` saved."""

    op: Tuned
    options: Any
    structure: Any

    def plain(self, *leaves: Any) -> Any:
        return self.op.plain(self.options, *self.structure.unflatten(leaves))

    def forward(self, *leaves: Any) -> Any:
        return self.op.forward(self.options, *self.structure.unflatten(leaves))

    def output(self, *leaves: Any) -> Any:
        return self.forward(*leaves)[0]

    def plain_forward(self, *leaves: Any) -> Any:
        # Nothing reads these zeros: where the forward pass is plain, so is the backward pass.
        saved = _types(_Bound(_Call.forward, self), tuple(map(_bare_type, leaves)))[1:]
        return self.plain(*leaves), [jnp.zeros(kind.shape, kind.dtype) for kind in saved]

    @property
    def inexact(self) -> int:
        return sum(child.num_leaves for child in self.structure.children()[: self.op.inexact])

    def _of_inexact(self, values: Sequence[Any]) -> tuple[Function, tuple[Any, ...]]:
        fixed = values[self.inexact : self.structure.num_leaves]
        return lambda *x: self.plain(*x, *fixed), tuple(values[: self.inexact])

    def push(self, *values: Any) -> Any:
        return jax.jvp(*self._of_inexact(values), values[-self.inexact :])[1]

    def plain_pull(self, *values: Any) -> Any:
        function, primals = self._of_inexact(values)
        return jax.vjp(function, *primals)[1](values[-1])

    def pull(self, *values: Any) -> Any:
        count = self.structure.num_leaves
        y, *saved, dy = values[count:]
        return self.op.backward(
            self.options, self.structure.unflatten(values[:count]), y, saved, dy
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(call: _Call, *leaves: Any) -> jax.Array:
    return choose(_Call.plain, _Call.output, call, *leaves)


@_differentiable.defjvp
def _differentiate(call: _Call, leaves: Any, tangents: Any) -> tuple[Any, Any]:
    outputs = _choice(leaves, _Bound(_Call.plain_forward, call), _Bound(_Call.forward, call))
    [dy] = tangent_p.bind(
        *leaves,
        *outputs,
        *tangents[: call.inexact],
        plain=_Bound(_Call.push, call),
        pulls=(_Bound(_Call.plain_pull, call), _Bound(_Call.pull, call)),
        linear=call.inexact,
    )
    return outputs[0], dy


choice_p = Primitive("fnn_choice")
tangent_p = Primitive("fnn_tangent")


def _choice(arrays: Sequence[Any], plain: Function, tuned: Function) -> list[Any]:
    if all(map(is_ordinary, arrays)):
        return choice_p.bind(*arrays, plain=plain, tuned=tuned)
    return plain(*arrays)


def _bare_type(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


@functools.lru_cache(maxsize=1024)
def _cached_types(function: Function, types: tuple[Any, ...], *context: Any) -> list[Any]:
    return jax.make_jaxpr(lambda *arrays: function(*arrays))(*types).out_avals


def _types(function: Function, types: tuple[Any, ...]) -> list[Any]:
    x64 = jax.dtypes.canonicalize_dtype(float)
    return _cached_types(function, types, x64, jax.sharding.get_abstract_mesh())


def _lowering(function: Function) -> Any:
    return mlir.lower_fun(lambda *arrays: function(*arrays), multiple_results=True)


def _lower_on_cpu(context: Any, *values: Any, plain: Function, tuned: Function) -> Any:
    # The partitioner would gather every operand of a loop, and it alone knows of `in_shardings`.
    alone = getattr(context.module_context.axis_context, "num_devices", None) == 1
    if not (alone and all(map(is_ordinary, context.avals_in))):
        return _lowering(plain)(context, *values)
    return _lowering(jax.named_scope(SCOPE)(lambda *arrays: tuned(*arrays)))(context, *values)


def _run_eagerly(primitive: Primitive, *arrays: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(primitive, tuple(params.items()), *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _jitted(primitive: Primitive, params: Any, *arrays: Any) -> Any:
    return primitive.bind(*arrays, **dict(params))


def _plain_tangents(plain: Function, primals: Any, tangents: Any, moving: list[int]) -> list[Any]:
    def function(*moved: Any) -> list[Any]:
        changes = dict(zip(moving, moved, strict=True))
        return plain(*(changes.get(index, x) for index, x in enumerate(primals)))

    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])[1]


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    moving = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    pushed = _plain_tangents(params["plain"], primals, tangents, moving)
    outputs = primitive.bind(*primals, **params)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]
    exact = [dy.dtype == jax.dtypes.float0 for dy in pushed]
    return outputs, [zero if no else dy for zero, no, dy in zip(zeros, exact, pushed, strict=True)]


def _batch_choice(arrays: Any, axes: Any, *, plain: Function, tuned: Function) -> Any:
    outputs = _choice(arrays, _Mapped(plain, tuple(axes)), _Mapped(tuned, tuple(axes)))
    return outputs, [0] * len(outputs)


def _batch_tangent(arrays: Any, axes: Any, *, plain: Function, pulls: Any, linear: int) -> Any:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    # With every tangent mapped, the transpose of the broadcast sums a shared operand's gradient.
    pairs = zip(arrays[-linear:], axes[-linear:], strict=True)
    tangents = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
    fixed = tuple(axes[:-linear])
    plain = _Mapped(plain, fixed + (0,) * linear)
    arrays = [*arrays[:-linear], *tangents]
    if not all(map(is_ordinary, arrays)):
        return plain(*arrays), [0]
    pulls = tuple(_Mapped(pull, (*fixed, 0)) for pull in pulls)
    return tangent_p.bind(*arrays, plain=plain, pulls=pulls, linear=linear), [0]


def _transpose(cotangents: Any, *arrays: Any, plain: Function, pulls: Any, linear: int) -> Any:
    [dy], residuals = cotangents, arrays[:-linear]
    if type(dy) is ad.Zero:
        return [None] * len(arrays)
    pairs = zip(arrays[-linear:], _choice([*residuals, dy], *pulls), strict=True)
    return [None] * len(residuals) + [dx if ad.is_undefined_primal(x) else None for x, dx in pairs]


for _primitive in choice_p, tangent_p:
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(_run_eagerly, _primitive))
    _primitive.def_abstract_eval(lambda *types, plain, **_: _types(plain, types))
    ad.primitive_jvps[_primitive] = functools.partial(_jvp, _primitive)
    mlir.register_lowering(
        _primitive, lambda context, *values, plain, **_: _lowering(plain)(context, *values)
    )
mlir.register_lowering(choice_p, _lower_on_cpu, platform="cpu")
batching.primitive_batchers[choice_p] = _batch_choice
batching.primitive_batchers[tangent_p] = _batch_tangent
ad.primitive_transposes[tangent_p] = _transpose
