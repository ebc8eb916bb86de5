"""`m`: a layer bound to its arrays for one call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from fnn.core import keys
from fnn.core.apply import Apply
from fnn.core.errors import ConfigError, ShapeError, describe, suggest
from fnn.core.parts import Items, Param, State, Tree, Variable, flatten, nest
from fnn.core.scope import STREAM, Note, Scope, merge_into

if TYPE_CHECKING:
    from fnn.core.config import Config


class Module:
    """The first argument of `forward`. Its attributes are the parts that the layer declared.

    `m.up(x)` calls a child, `m.head.logits(h)` another method of it, and `m.gain` reads an array.
    `m["0"]` reaches any name. A list of children comes as a list, and a dict as a dict.
    """

    def __init__(self, scope: Scope) -> None:
        vars(self).update(_scope=scope, _parts=scope.config._parts)

    def __setattr__(self, name: str, value: Any) -> None:
        raise ConfigError(f"cannot assign to m.{name}: update a State with m.set({name!r}, value)")

    @functools.cached_property
    def _inside(self) -> Scope:
        with self._scope.blamed():
            scope = self._scope.config._enter(self._scope)
            scope.check_names(self._parts)
        return scope

    def __call__(self, /, *args: Any, **side: Any) -> Any:
        return self._run("forward", *args, **side)

    def _run(self, method: str, /, *args: Any, **side: Any) -> Any:
        with self._scope.blamed():
            return self._scope.overridden(side).call(method, args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._parts and name in self._scope.config._methods:
            return functools.partial(self._run, name)
        return self[name]

    def __getitem__(self, name: str) -> Any:
        if name not in self._parts:
            hint = suggest(name, {*self._parts, "train", "rng"})
            raise _NoSuchPart(f"has no part {name!r}. {hint} Fields are read from self.")
        with self._scope.blamed():
            return _bind(self._inside, name, self._parts[name])

    def sharded(self, name: str) -> jax.Array:
        """A parameter as it lies on a mesh's explicit axes. Read as `m.name`, it is gathered."""
        return _read(self._inside, name, self._parts[name])

    @property
    def train(self) -> bool:
        """Whether this is a training call."""
        return self._scope.train

    def rng(self) -> jax.Array:
        """A fresh key. It depends on the call's key, this layer's path and the draws before it."""
        scope = self._scope
        if scope.frame.seed is None:
            raise ConfigError("needs a key: pass key=jax.random.key(...) to apply")
        count = scope.count("m.rng()")
        return keys.derive(scope.frame.seed, keys.digest((*scope.route, "/rng", str(count))))

    def set(self, name: str, value: Any) -> None:
        """Updates a `State`, or all the state of a child that ran through `unbind`."""
        self._scope.count("m.set()")
        part, state = self._parts.get(name), self._inside.state
        if isinstance(part, State):
            _check_same(name, value, self[name])
        elif part is None or isinstance(part, Param):
            raise ConfigError(f"cannot set {name!r}: it is neither a State nor a child")
        elif not self._scope.setting.max_length:
            _check_same(name, value, (state or {}).get(name, {}))
        if state is not None and (isinstance(part, State) or value):
            merge_into(state, {name: value})

    def emit(self, name: str, value: Any) -> None:
        """Offers a side output, such as an auxiliary loss, to `fnn.capture`. Unread, it is free.

        A `value` that is costly to trace may be a function, which is called only under a capture.
        """
        if self._scope.setting.watch:
            self._scope.show(value() if callable(value) else value, name)

    def unbind(self, name: str) -> tuple[Apply, Tree, Tree]:
        """A child as `(apply, params, state)`, for use inside `lax.scan` or an ODE solver.

        The `apply` keeps this call's mode, side inputs and precision. Give it `key=` and `state=`
        as usual, and hand the last state back with `m.set(name, state)`.
        """
        child = functools.reduce(_select, name.split("/"), self)
        if not isinstance(child, Module):
            raise ConfigError(f"cannot unbind {name!r}: it is not a layer")
        scope = child._scope
        side = {k: v for k, v in scope.side.items() if k in scope.config._side_names}
        scope.show(None, lost=True)
        setting = dataclasses.replace(scope.setting, watch=None)
        apply = Apply(scope.config, {**side, "train": scope.train}, setting)
        return apply, dict(scope.params), nest(flatten(scope.state or {}))

    def require(self, ok: Any, message: str, value: Any = 0) -> None:
        """Makes a plain `apply` raise `message` unless all of `ok` is true.

        `{}` in the message stands for an offending element of `value`. Under a transform nothing
        can raise, so the layer must also turn its output to NaN where `ok` is false.
        """
        value = jnp.asarray(value)
        value = value.astype("float32" if jnp.issubdtype(value.dtype, jnp.floating) else "int32")
        bits, least = jax.lax.bitcast_convert_type(value, jnp.int32), jnp.iinfo(jnp.int32).min
        offender = jnp.max(jnp.where(ok, least, bits), initial=least)
        if (frame := self._scope.frame).is_current:  # or the verdict could not leave its transform
            verdict = ~jnp.all(ok), offender
            frame.notes.append(Note(verdict, value.dtype.name, self._scope.title, message))

    def stream(self, allocate: Callable[[int], Tree]) -> tuple[Tree, Callable[[Tree], None]] | None:
        """This layer's cache and a function that replaces it, or None in a full pass.

        `init_cache` calls `allocate(max_length)` for the first cache, a dict of arrays. A layer
        that looks ahead raises there. Each call of the layer has a cache of its own.
        """
        scope, max_length = self._scope, self._scope.setting.max_length
        if not scope.setting.streaming:
            return None
        slot = str(scope.count("m.stream()"))
        if max_length and scope.state is not None:
            merge_into(scope.state, {STREAM: {slot: allocate(max_length)}})
        if (cache := (scope.state or {}).get(STREAM, {}).get(slot)) is None:
            allocate(1)  # lets a layer that cannot stream say so
            raise ConfigError("has no cache: pass state= as this model's init_cache made it")

        def keep(new: Tree) -> None:
            _check_same("the cache", new, cache)
            if not max_length:
                merge_into(cache, new)

        return nest(flatten(cache)), keep


class _NoSuchPart(ConfigError, AttributeError):
    """Also an `AttributeError`, so that `hasattr(m, name)` works."""


def _select(parts: Any, name: str) -> Any:
    return parts[int(name) if isinstance(parts, list) else name]


def _bind(scope: Scope, name: str, part: "Config | Variable | dict[str, Any]") -> Any:
    if isinstance(part, Variable):
        value = _read(scope, name, part)
        sharding = jax.typeof(value).sharding
        if isinstance(part, Param) and any(sharding.spec):  # so that any layer can be fully sharded
            return jax.sharding.reshard(value, sharding.update(spec=jax.P()))
        return value
    scope = scope.child(name)
    if not isinstance(part, dict):
        return Module(scope.replace(config=part))
    scope.check_names(part)
    bound = {name: _bind(scope, name, item) for name, item in part.items()}
    return list(bound.values()) if isinstance(part, Items) else bound


def _read(scope: Scope, name: str, variable: Variable) -> jax.Array:
    if isinstance(variable, State):
        if (value := (scope.state or {}).get(name)) is None:
            raise ConfigError(f"needs its state {name!r}: pass state=model.init_state() to apply")
    elif (value := scope.params.get(name)) is None:
        raise ShapeError(f"params has no {name!r}, wanted the params of this model's init")
    if getattr(value, "shape", None) != variable.shape:
        raise ShapeError(f"got {describe(value)} as {name!r}, wanted shape {list(variable.shape)}")
    if isinstance(variable, Param) and variable.cast and scope.setting.dtype is not None:
        return value.astype(scope.setting.dtype)
    return value


def _check_same(name: str, new: Any, old: Any) -> None:
    got, wanted = (jax.tree.map(lambda x: describe(jnp.asarray(x)), tree) for tree in (new, old))
    if got != wanted:
        raise ShapeError(f"got {got} for {name}, wanted the same shape and dtype: {wanted}")
