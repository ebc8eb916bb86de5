"""`Config`: the base of every layer."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from fnn.core import signatures
from fnn.core.apply import Apply, init_cache, shared_programs
from fnn.core.errors import ConfigError, describe, suggest
from fnn.core.fields import FrozenDict, NonNegative, Probability, Size, checked
from fnn.core.initializers import Initializer
from fnn.core.module import Module
from fnn.core.parts import Items, Leaf, Param, State, Tree, Variable, allocate, flatten
from fnn.core.scope import Scope
from fnn.core.storable import Storable, is_ours
from fnn.core.value import Value

_RESERVED_PARTS = frozenset(name for name in vars(Module) if not name.startswith("_"))


class Config(Storable, abstract=True):
    """An immutable description of a layer.

    Subclass it, annotate the fields, declare arrays and children in `parts`, and define
    `forward(self, m, x)`, where `m` is the layer bound to its arrays.

    >>> class Gain(fnn.Config):
    ...     dim: int
    ...     def parts(self):
    ...         return {"gain": fnn.Param((self.dim,), fnn.initializers.Constant(2))}
    ...     def forward(self, m, x):
    ...         return m.gain * x
    >>> params, apply = Gain(2).init()
    >>> apply(params, jnp.ones(2)).tolist()
    [2.0, 2.0]
    """

    _wanted = "a layer, such as fnn.Relu() or fnn.Lambda(function)"

    if not TYPE_CHECKING:  # so that type checkers still flag the call

        def __call__(self, /, *args: Any, **keywords: Any) -> Any:
            how = "use apply(params, x), after `params, apply = model.init(key)`"
            inside = "In a forward, declare it in parts() and call m.name(x)"
            raise TypeError(f"{type(self).__name__} is a config, not a function: {how}. {inside}")

    def parts(self) -> Mapping[str, Any]:
        """Children, lists of them, `Param`s and `State`s by name. By default, the config fields."""
        return {name: value for name, value in self._values().items() if _holds_layers(value)}

    def init(
        self, key: Any = None, *, dtype: DTypeLike = jnp.float32, shardings: Any = None
    ) -> tuple[Tree, Apply]:
        """Draws the parameters, and returns them with `apply`.

        With `shardings`, one for all or a tree such as `fnn.shardings` gives, each device draws
        only its own part of the same values.
        """
        return allocate(self._leaves(Param), key, dtype, shardings), self.apply

    def init_state(
        self, key: Any = None, *, dtype: DTypeLike = jnp.float32, shardings: Any = None
    ) -> Tree:
        """The first state, such as running statistics; `{}` if there is none."""
        return allocate(self._leaves(State), key, dtype, shardings)

    def init_cache(
        self,
        *inputs: Any,
        max_length: int,
        state: Tree | None = None,
        dtype: DTypeLike = jnp.float32,
        **side: Any,
    ) -> Tree:
        """A state with which each `apply` goes on where the last one stopped.

        Only the inputs' shapes are read. `max_length` bounds the total length of the chunks,
        `state` holds any trained statistics, and `dtype` is that of the parameters.
        """
        max_length = checked("max_length", max_length, Size)
        return init_cache(self, inputs, max_length, state or {}, dtype, side)

    @functools.cached_property
    def apply(self) -> Apply:
        """The model's pure function, as `init` returns it."""
        return Apply(self)

    def w_scale(self, factor: float) -> "Config":
        """A copy in which every layer's `initializer` is scaled. Norms have none, so they stay."""
        factor = checked("factor", factor, NonNegative)

        def scaled(layer: Config) -> dict[str, Any]:
            fields = layer._values().items()
            return {name: v.w_scale(factor) for name, v in fields if isinstance(v, Initializer)}

        return _edit(self, scaled, {})

    def with_attention_dropout(self, prob: float) -> "Config":
        """A copy in which every attention drops its weights with probability `prob`."""
        prob = checked("prob", prob, Probability)
        return _edit(self, lambda layer: dict.fromkeys(layer._attention_fields(), prob), {})

    def _attention_fields(self) -> tuple[str, ...]:
        """The fields that `with_attention_dropout` sets."""
        return ()

    def _finish(self) -> None:
        signatures.side_names(type(self))
        # Bound once, as jax.jit(model.init) finds its compiled code by the function's identity.
        vars(self).update(init=self.init, _parts=self._parts)

    # How a layer is bound and run. `Wrapper` overrides these.

    @functools.cached_property
    def _parts(self) -> dict[str, Any]:
        return _checked_parts(self.parts())

    @property
    def _methods(self) -> Mapping[str, Callable[..., Any]]:
        return signatures.methods(type(self))

    @functools.cached_property
    def _side_names(self) -> frozenset[str]:
        below = (child._side_names for child in children(self).values())
        return signatures.side_names(type(self)).union(*below)

    @functools.cached_property
    def _programs(self) -> dict[Any, Any]:
        # Users' code may be redefined under an equal config, so it must not share compiled code.
        return shared_programs(self) if is_all_ours(self) else {}

    def _leaves(self, kind: type[Variable]) -> Iterator[Leaf]:
        """Every `Param` or every `State` at any depth."""
        for path, part in flatten(self._parts):
            if isinstance(part, Config):
                for leaf in part._leaves(kind):
                    stacks = tuple((depth + len(path), n) for depth, n in leaf.stacks)
                    yield Leaf(path + leaf.path, leaf.variable, stacks)
            elif isinstance(part, kind):
                yield Leaf(path, part)

    def _enter(self, scope: Scope) -> Scope:
        """The scope in which this layer's parts are bound."""
        return scope

    def _call(self, scope: Scope, method: str, args: tuple[Any, ...]) -> Any:
        if method not in self._methods:
            hint = suggest(method, self._methods) if self._methods else "Define it."
            raise ConfigError(f"has no method {method}(self, m, ...). {hint}")
        scope.check_names(self._parts)
        function = self._methods[method]
        keywords = signatures.keywords_for(function, args, scope.side)
        scope.show(y := function(self, Module(scope), *args, **keywords))
        return y


class Wrapper(Config, abstract=True):
    """Changes how one layer runs, and keeps that layer's paths and methods."""

    layer: Config

    @functools.cached_property
    def _wrapped(self) -> Config:
        return self.layer

    def parts(self) -> Mapping[str, Any]:
        return self._wrapped._parts

    @property
    def _methods(self) -> Mapping[str, Callable[..., Any]]:
        return self._wrapped._methods

    @functools.cached_property
    def _side_names(self) -> frozenset[str]:
        return self._wrapped._side_names

    def _leaves(self, kind: type[Variable]) -> Iterator[Leaf]:
        return self._wrapped._leaves(kind)

    def _inner(self, scope: Scope) -> Scope:
        """The scope of the wrapped layer."""
        return scope.replace(config=self._wrapped)

    def _enter(self, scope: Scope) -> Scope:
        return self._wrapped._enter(self._inner(scope))

    def _call(self, scope: Scope, method: str, args: tuple[Any, ...]) -> Any:
        return self._inner(scope).call(method, args)


class Edited(Wrapper):
    """A layer with some children replaced, where `parts()` builds them from plain fields.

    `fnn.rewrite` and `w_scale` return it for such layers. `children` maps a child's
    name, such as `"up"` or `"blocks/0"`, to its replacement.
    """

    children: Mapping[str, Config]

    def __post_init__(self) -> None:
        if isinstance(self.layer, Wrapper):
            raise ConfigError(f"got a {type(self.layer).__name__}: edit the layer inside it")
        for name in self.children.keys() - (known := children(self.layer).keys()):
            raise ConfigError(f"the layer has no child {name!r}. {suggest(name, known)}")

    @functools.cached_property
    def _wrapped(self) -> Config:
        """A private copy of the layer that holds the new children."""

        def patch(parts: dict[str, Any], prefix: str) -> dict[str, Any]:
            return type(parts)(
                (name, patch(part, f"{prefix}{name}/"))
                if isinstance(part, dict)
                else (name, self.children.get(prefix + name, part))
                for name, part in parts.items()
            )

        copy = self.layer.replace()
        vars(copy)["_parts"] = patch(copy._parts, "")
        return copy


def children(layer: Config) -> dict[str, Config]:
    """The layers directly inside one, under names such as "up" or "blocks/0"."""
    return {"/".join(p): part for p, part in flatten(layer._parts) if isinstance(part, Config)}


def _edit(value: Any, changes: Callable[[Config], Tree], done: dict[Config, Config]) -> Any:
    """`value` with `changes(layer)` made to the fields of every layer in it."""
    if isinstance(value, Mapping):
        return FrozenDict((name, _edit(item, changes, done)) for name, item in value.items())
    if type(value) is tuple:
        return tuple(_edit(item, changes, done) for item in value)
    if not isinstance(value, Config):
        return value
    if value not in done:
        base = value.layer if isinstance(value, Edited) else value
        new = base.replace(**{**_edit(base._values(), changes, done), **changes(base)})
        if not isinstance(base, Wrapper):
            # Children that `parts()` builds from plain fields have not followed the fields.
            goal = {name: _edit(child, changes, done) for name, child in children(value).items()}
            made = children(new)
            if missed := {name: child for name, child in goal.items() if made.get(name) != child}:
                new = Edited(new, missed)
        done[value] = new
    return done[value]


def _holds_layers(value: Any) -> bool:
    if isinstance(items := tuple(value.values()) if isinstance(value, Mapping) else value, tuple):
        return bool(items) and all(map(_holds_layers, items))
    return isinstance(value, Config)


def is_all_ours(value: Any) -> bool:
    """Whether a config holds no class or function of a user's, at any depth."""
    if isinstance(value, Value):
        return is_ours(type(value)) and is_all_ours(value._values())
    items = tuple(value.values()) if isinstance(value, Mapping) else value
    return all(map(is_all_ours, items)) if isinstance(items, tuple) else not callable(value)


def _checked_parts(parts: Any) -> dict[str, Any]:
    if isinstance(parts, list | tuple):
        parts = Items((str(index), part) for index, part in enumerate(parts))
    if not isinstance(parts, Mapping):
        raise ConfigError(f"got {describe(parts)} from parts(), wanted a layer, Param or State")
    checked: dict[str, Any] = Items() if isinstance(parts, Items) else {}
    for name, part in parts.items():
        if not isinstance(name, str) or name[:1] in ("", "_") or "/" in name:
            raise ConfigError(f"got the part name {name!r}, wanted text without '/' or a first '_'")
        if name in _RESERVED_PARTS:
            raise ConfigError(f"the part name {name!r} is reserved for m.{name}")
        if part is not None:
            checked[name] = part if isinstance(part, Config | Variable) else _checked_parts(part)
    return checked
