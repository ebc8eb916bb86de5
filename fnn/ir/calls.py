"""The tree of layer calls in a model, with their results and FLOPs.

Each call is traced under a `jax.jit` that equal layers share, so a thousand equal blocks cost
little more than one.
"""

import contextvars
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from fnn.core.config import Config
from fnn.core.parts import Path
from fnn.core.scope import Scope, observer
from fnn.ir import costs
from fnn.ir.nodes import Node, Place
from fnn.ir.tracing import Mark, Observer, Reader, hides_code, marks


class Call(NamedTuple):
    """One call of a layer. `path` starts at its caller, and `flops` includes its `children`."""

    path: Path
    config: Config
    output: Any
    flops: int
    is_exact: bool
    children: list[tuple["Call", int]]  # each with its number of runs


def calls(fn: Callable[..., Any], *args: Any) -> Call:
    """The call of a model that `fn(*args)` makes."""
    token = _current.set(({}, None))
    try:
        with observer(_OBSERVER):
            jaxpr = jax.make_jaxpr(fn)(*args)
    finally:
        _current.reset(token)
    [(call, _)] = _measure(jaxpr, {})[2]
    return call


@jax.tree_util.register_pytree_node_class
class _Packed:
    """Carries any tree through `jit`: its arrays are traced, and its other leaves are fixed."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    def tree_flatten(self) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(self.tree)
        fixed = tuple(None if isinstance(x, jax.Array) else _Fixed(x) for x in leaves)
        return [x for x in leaves if isinstance(x, jax.Array)], (structure, fixed)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "_Packed":
        (structure, fixed), given = static, iter(arrays)
        return cls(structure.unflatten(next(given) if x is None else x.value for x in fixed))


class _Fixed:
    """Compares numbers and text by value, and anything else by identity."""

    def __init__(self, value: Any) -> None:
        is_plain = isinstance(value, int | float | str)
        self.value, self._key = value, (type(value), value if is_plain else id(value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class _CallMark(Mark):
    config: Config
    output: Any


# The jitted functions so far, and the scope being called. They are not part of the observer, as a
# new observer would make JAX trace all of its own functions again.
_current: contextvars.ContextVar[tuple[dict[Any, Any], Any]] = contextvars.ContextVar("calls")
_serial = itertools.count()


class _Sharing(Observer):
    def layer(self, scope: Scope, method: str, args: tuple[Any, ...]) -> Any:
        jitted, caller = _current.get()
        setting = dataclasses.replace(scope.setting, path=(), named=0)
        key = scope.config, method, scope.train, setting
        if key not in jitted:
            jitted[key] = _shared(method)
        path = scope.setting.path[len(caller.setting.path) if caller else 0 :]
        mark, token = _CallMark(Place(path, str(next(_serial)))), _current.set((jitted, scope))
        try:
            with jax.named_scope(mark):
                rest = _Packed((args, dict(scope.side)))
                y = jitted[key](scope.params, scope.state, scope.frame.seed, rest).tree
        finally:
            _current.reset(token)
        mark.config, mark.output = scope.config, jax.tree.map(_type, y)
        return y


_OBSERVER = _Sharing()


def _shared(method: str) -> Any:
    def fnn_layer(params: Any, state: Any, seed: Any, rest: _Packed) -> _Packed:
        (args, side), scope = rest.tree, _current.get()[1]
        trace = get_opaque_trace_state()
        frame = dataclasses.replace(scope.frame, seed=seed, trace=trace, counts={}, notes=[])
        scope = scope.replace(params=params, state=state, side=side, frame=frame, route=())
        return _Packed(scope.config._call(scope, method, args))

    return jax.jit(fnn_layer)


def _type(x: Any) -> Any:
    return jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array | np.ndarray) else x


def _is_call(eqn: Any) -> bool:
    return eqn is not None and eqn.primitive.name == "jit" and eqn.params["name"] == "fnn_layer"


class _Shallow(Reader):
    def is_whole(self, eqn: Any) -> bool:
        return _is_call(eqn)


def _measure(jaxpr: Any, done: dict[Any, Any]) -> tuple[int, bool, list[tuple[Call, int]]]:
    """A jaxpr's FLOPs, whether they are exact, and the calls that it makes."""

    def flops(node: Node) -> int:
        return (
            _measure(node.eqn.params["jaxpr"], done)[0] if _is_call(node.eqn) else costs.flops(node)
        )

    if jaxpr not in done:
        runs, children = list(costs.counted(_Shallow(jaxpr).nodes, flops)), []
        for node, count in runs:
            if _is_call(node.eqn):
                mark: Any = marks(node.eqn)[-1]
                inside = _measure(node.eqn.params["jaxpr"], done)
                children.append((Call(mark.place.path, mark.config, mark.output, *inside), count))
        is_exact = all(call.is_exact for call, _ in children)
        is_exact &= not any(hides_code(node) for node, _ in runs)
        done[jaxpr] = sum(count * flops(node) for node, count in runs), is_exact, children
    return done[jaxpr]
