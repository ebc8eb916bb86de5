"""Layers that change how one layer runs, and keep its paths and methods."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from fnn.core.config import Wrapper
from fnn.core.errors import ConfigError, ShapeError, describe, suggest
from fnn.core.fields import Dtype, Require, Size
from fnn.core.parts import Leaf, Param, Path, Variable, flatten, nest
from fnn.core.scope import STREAM, Scope

__all__ = ["Precision", "Remat", "Repeat", "Tied", "Vmap"]


class _Stacked(Wrapper, abstract=True):
    n: Size

    def _leaves(self, kind: type[Variable]) -> Iterator[Leaf]:
        for leaf in self.layer._leaves(kind):
            yield leaf._replace(stacks=((0, self.n), *leaf.stacks))

    def _enter(self, scope: Scope) -> Scope:
        raise ConfigError("its parts are stacked: call it, or take its arrays from m.unbind")

    def _stacks(self, scope: Scope) -> tuple[Any, Any, jax.Array]:
        """The parameters, state and index of every copy."""
        for path, x in flatten({"params": scope.params, "state": scope.state or {}}):
            if jnp.shape(x)[:1] != (self.n,):
                wanted = f"wanted {self.n} copies on the first axis"
                raise ShapeError(f"got {describe(x)} as {'/'.join(path)}, {wanted}")
        return scope.params, scope.state, jnp.arange(self.n, dtype=jnp.uint32)


class _DtypeChanged(Exception):
    """Stops a scan whose first step changes the carry's dtype; carries the new dtypes."""


class Repeat(_Stacked):
    """`n` copies of a layer in a row, run by `lax.scan` over parameters stacked on a first axis.

    It compiles the layer once. Copy `i` gets the initial values and dropout masks of child `i` of a
    `Sequential`. The first input is carried from copy to copy; any others go to each.

    A stream runs the copies one by one, each with its own cache: a scan would copy a stacked one.
    """

    def _call(self, scope: Scope, method: str, args: tuple[Any, ...]) -> Any:
        if not args:
            raise ConfigError("got no input, wanted one to carry through the copies")
        run = self._inner(scope).as_function(method)
        if scope.setting.streaming:
            return self._one_by_one(scope, jax.jit(run), *args)

        def step(may_recast: bool, x: Any, copy: Any) -> tuple[Any, Any]:
            y, effects = run(copy[0], copy[1], (x, *args[1:]), copy[2])
            if may_recast and _outline(x, jnp.shape) == _outline(y, jnp.shape):
                if _outline(x, jnp.result_type) != _outline(y, jnp.result_type):
                    raise _DtypeChanged(jax.tree.map(jnp.result_type, y))
            elif _outline(x, describe) != _outline(y, describe):
                got, wanted = jax.tree.map(describe, (y, x))
                raise ShapeError(
                    f"got {got} from the layer, wanted the same as its input: {wanted}"
                )
            return y, effects

        stacks = self._stacks(scope)
        try:
            y, effects = jax.lax.scan(functools.partial(step, True), args[0], stacks)
        except _DtypeChanged as change:
            x = jax.tree.map(jnp.astype, args[0], change.args[0])
            y, effects = jax.lax.scan(functools.partial(step, False), x, stacks)
        scope.absorb(effects)
        return y

    def _one_by_one(self, scope: Scope, run: Any, x: Any, *others: Any) -> Any:
        stacked = dict(scope.state or {})
        caches, effects = dict(stacked.pop(STREAM, {})), []
        stacks = self._stacks(scope.replace(state=stacked))
        for i in range(self.n):
            params, state, index = jax.tree.map(operator.itemgetter(i), stacks)
            state = nest([*flatten(state), *flatten(caches.get(str(i), {}))])
            x, (state, notes) = run(params, state, (x, *others), index)
            caches[str(i)] = nest(entry for entry in flatten(state) if STREAM in entry[0])
            effects.append((nest(e for e in flatten(state) if STREAM not in e[0]), notes))
        stacked, notes = jax.tree.map(lambda *copies: jnp.stack(copies), *effects)
        scope.absorb((nest(flatten(stacked | {STREAM: caches})), notes))
        return x


def _outline(tree: Any, aspect: Any) -> Any:
    return jax.tree.structure(tree), [aspect(leaf) for leaf in jax.tree.leaves(tree)]


class Vmap(_Stacked):
    """`n` copies of a layer side by side, with parameters and outputs stacked on a first axis.

    Every copy gets the same inputs, as in an ensemble. With `in_axis`, each gets its own slice of
    the inputs along that axis. Side inputs are always shared.
    """

    _: KW_ONLY
    in_axis: int | None = None

    def _call(self, scope: Scope, method: str, args: tuple[Any, ...]) -> Any:
        for x in jax.tree.leaves(args) if self.in_axis is not None else ():
            with contextlib.suppress(IndexError):
                if jnp.shape(x)[self.in_axis] == self.n:  # type: ignore[index]
                    continue
            raise ShapeError(f"got {describe(x)}, wanted size {self.n} on axis {self.in_axis}")
        params, state, indices = self._stacks(scope)
        run = jax.vmap(self._inner(scope).as_function(method), (0, 0, self.in_axis, 0))
        y, effects = run(params, state, args, indices)
        scope.absorb(effects)
        return y


class Remat(Wrapper):
    """Recomputes the layer during the backward pass, to save memory."""

    def _call(self, scope: Scope, method: str, args: tuple[Any, ...]) -> Any:
        run = self._inner(scope).as_function(method)
        y, effects = jax.checkpoint(lambda: run(scope.params, scope.state, args))()
        scope.absorb(effects)
        return y


class Precision(Wrapper):
    """Mixed precision: casts the first input, and parameters as they are read, to `dtype`.

    Norms read their parameters uncast. Side inputs and state are never cast. The innermost wins.
    """

    dtype: Annotated[Dtype, Require(lambda d: jnp.issubdtype(d, jnp.floating), "a float dtype")]

    def _inner(self, scope: Scope) -> Scope:
        setting = dataclasses.replace(scope.setting, dtype=self.dtype)
        return scope.replace(config=self.layer, setting=setting)

    def _call(self, scope: Scope, method: str, args: tuple[Any, ...]) -> Any:
        def cast(x: Any) -> Any:
            is_float = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
            return x.astype(self.dtype) if is_float else x

        return super()._call(scope, method, (*jax.tree.map(cast, args[:1]), *args[1:]))


class Tied(Wrapper):
    """Lets one parameter serve two paths: `Tied(model, {"head/weight": "embed/weight"})`.

    Each key is left out of `params` and reads the leaf that its value names.
    """

    ties: Mapping[str, str]

    def __post_init__(self) -> None:
        shapes = {"/".join(leaf.path): leaf.shape for leaf in self.layer._leaves(Param)}
        for alias, source in self.ties.items():
            for path in {alias, source} - shapes.keys():
                raise ConfigError(f"the model has no parameter {path!r}. {suggest(path, shapes)}")
            if source in self.ties:
                raise ConfigError(f"{alias!r} is tied to {source!r}, which is itself tied")
            if shapes[alias] != shapes[source]:
                turned = shapes[alias] == shapes[source][::-1]
                raise ConfigError(
                    f"{alias!r} has shape {list(shapes[alias])} and {source!r} has "
                    f"{list(shapes[source])}" + '; give the Linear layout="Col"' * turned
                )

    def _leaves(self, kind: type[Variable]) -> Iterator[Leaf]:
        return (leaf for leaf in self.layer._leaves(kind) if "/".join(leaf.path) not in self.ties)

    def _inner(self, scope: Scope) -> Scope:
        scope.check_names(self._parts)
        params: dict[Path, Any] = dict(flatten(scope.params))
        for alias, source in self.ties.items():
            alias_path, source_path = tuple(alias.split("/")), tuple(source.split("/"))
            if alias_path in params or source_path not in params:
                raise ShapeError(f"wanted params with {source!r} and without {alias!r}, its alias")
            params[alias_path] = params[source_path]
        return scope.replace(config=self.layer, params=nest(params.items()))
