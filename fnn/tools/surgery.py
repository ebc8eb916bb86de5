"""Replaces layers inside a model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from fnn.core.config import Config, Edited, Wrapper, children
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.parts import Tree, flatten, nest
from fnn.core.scope import STREAM
from fnn.core.storable import is_ours
from fnn.layers.containers import Parallel, Sequential, Unrolled
from fnn.layers.wrappers import Repeat, Vmap
from fnn.tools import paths
from fnn.tools.paths import Where
from fnn.tools.trees import merge, require_model

__all__ = ["rewrite", "unroll"]


def _is_wrapper(layer: Config) -> bool:
    return isinstance(layer, Wrapper) and not isinstance(layer, Edited)


def unedited(layer: Any) -> Config:
    return layer.layer if isinstance(layer, Edited) else layer


def layers(model: Config, kinds: tuple[type, ...] = ()) -> dict[str, Config]:
    """Every layer by its path: the one inside any wrappers, unless one of those is of `kinds`."""

    def walk(layer: Any, path: str) -> Iterator[tuple[str, Config]]:
        while _is_wrapper(layer) and not isinstance(layer, kinds):
            layer = layer.layer
        yield path, unedited(layer)
        for name, child in children(layer).items():
            yield from walk(child, paths.join(path, name))

    require_model(model)
    return dict(walk(model, ""))


def rewrite(model: Config, where: Where, fn: Callable[[Any], Config]) -> Config:
    """`model` with each layer that `where` names replaced by `fn(layer)`, the innermost first.

    Wrappers such as `Repeat` and `Precision` stay around the new layer, unless `where` is their
    class. `fnn.transfer` gives the arrays of the result.

    >>> model = fnn.Sequential(body=fnn.Linear(4, 8), head=fnn.Linear(8, 10))
    >>> fnn.rewrite(model, "head", lambda head: head.with_d_output(3))
    Sequential(body=Linear(4, 8), head=Linear(8, 3))
    """
    kinds = tuple(t for t in paths.terms(where) if isinstance(t, type) and issubclass(t, Wrapper))
    chosen = set(paths.choose(layers(model, kinds), where))

    def visit(layer: Any, path: str, pending: bool) -> Config:
        """`pending` is false below a wrapper that is itself the target."""
        is_target = pending and (not _is_wrapper(layer) or isinstance(layer, kinds))
        if _is_wrapper(layer):
            layer = layer.replace(layer=visit(layer.layer, path, pending and not is_target))
        else:
            inside = {name: paths.join(path, name) for name in children(layer)}
            new = {n: visit(c, inside[n], inside[n] in chosen) for n, c in children(layer).items()}
            layer = with_children(layer, new)
        if is_target and not isinstance(layer := fn(layer), Config):
            raise ConfigError(f"{path}: the function gave {describe(layer)}, wanted a layer")
        return layer

    return visit(model, "", "" in chosen)


def with_children(layer: Config, goal: Mapping[str, Config]) -> Config:
    """The layer with these children: through its fields where they hold them, or else `Edited`."""
    if children(layer) == goal:
        return layer
    base = unedited(layer)
    if isinstance(base, Sequential | Parallel):
        fields = {"layers": tuple(goal.values())}
    else:
        fields = {name: _patched(value, name, goal) for name, value in base._values().items()}
    try:
        new = base.replace(**fields)
    except ConfigError:  # a field's type does not admit the new child
        new = base
    base = new if children(new).keys() == goal.keys() else base
    made = children(base)
    missed = {name: child for name, child in goal.items() if made[name] != child}
    return Edited(base, missed) if missed else base


def _patched(value: Any, path: str, goal: Mapping[str, Config]) -> Any:
    if isinstance(value, Mapping):
        return {name: _patched(item, f"{path}/{name}", goal) for name, item in value.items()}
    if type(value) is tuple:
        return tuple(_patched(item, f"{path}/{i}", goal) for i, item in enumerate(value))
    return goal.get(path, value) if isinstance(value, Config) else value


def unroll(model: Config, params: Tree, state: Tree | None = None) -> tuple[Config, Tree, Tree]:
    """The same function with a subtree for each copy, where `Repeat` or `scan=True` stacked them.

    Dropout masks stay as they were, and the copies can then be rewritten or frozen one by one.
    """
    return _unrolled(model), _unstacked(model, params, 0), _unstacked(model, state or {}, 0)


def _unrolled(layer: Any) -> Config:
    if isinstance(layer, Repeat):
        return Unrolled(*[_unrolled(layer.layer)] * layer.n)
    if _is_wrapper(layer):
        return layer.replace(layer=_unrolled(layer.layer))
    goal: dict[str, Any] = {name: _unrolled(child) for name, child in children(layer).items()}
    if is_ours(type(base := unedited(layer))) and base._values().get("scan"):
        copies = children(goal.pop("layers"))
        layer, goal = base.replace(scan=False), goal | {f"layers/{i}": copies[i] for i in copies}
    return with_children(layer, goal)


def _unstacked(layer: Any, tree: Mapping[str, Any], axis: int) -> Tree:
    """`axis` counts the `Vmap`s around the layer, whose axes come first."""
    if isinstance(layer, Repeat):
        tree = dict(tree)
        caches = tree.pop(STREAM, {})  # each copy has its own
        for x in jax.tree.leaves(tree):
            if x.shape[axis : axis + 1] != (layer.n,):
                raise ShapeError(f"got {describe(x)}, wanted {layer.n} copies on axis {axis}")
        picks = [(slice(None),) * axis + (index,) for index in range(layer.n)]
        sliced = [nest((path, x[pick]) for path, x in flatten(tree)) for pick in picks]
        copies = [merge(copy, caches.get(str(i), {})) for i, copy in enumerate(sliced)]
        return {str(i): _unstacked(layer.layer, c, axis) for i, c in enumerate(copies) if c}
    if _is_wrapper(layer):
        return _unstacked(layer.layer, tree, axis + isinstance(layer, Vmap))
    parts = layer._parts if isinstance(layer, Config) else layer
    return {
        name: _unstacked(parts[name], x, axis) if name in parts and isinstance(x, Mapping) else x
        for name, x in tree.items()
    }
