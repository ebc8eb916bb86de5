"""Picks, splits and moves a model's arrays by their paths."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import CheckpointError, ConfigError, describe
from fnn.core.parts import Leaf, Param, State, Tree, Variable, allocate, flatten, nest
from fnn.tools import paths
from fnn.tools.paths import Where

__all__ = ["merge", "select", "split", "transfer"]


def by_path(tree: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of a nested dict, under paths such as "head/weight"."""
    if not isinstance(tree, Mapping):
        raise ConfigError(f"got {describe(tree)}, wanted a dict of arrays, such as params")
    return {"/".join(path): leaf for path, leaf in flatten(tree)}


def from_paths(leaves: Mapping[str, Any]) -> Tree:
    """The inverse of `by_path`."""
    return nest((tuple(path.split("/")), leaf) for path, leaf in leaves.items())


def require_model(model: Any) -> None:
    if not isinstance(model, Config):
        raise ConfigError(f"got {describe(model)} as the model, wanted an fnn.Config")


def declared(model: Config, kind: type[Variable] = Param) -> dict[str, Leaf]:
    """A model's parameters, or its state, under the paths that `by_path` gives their arrays."""
    require_model(model)
    return {"/".join(leaf.path): leaf for leaf in model._leaves(kind)}


def select(params: Mapping[str, Any], where: Where) -> Tree:
    """A tree like `params` that is True for the arrays that `where` names, or that lie below it.

    >>> params, _ = fnn.Linear(2, 2).init(jax.random.key(0))
    >>> fnn.select(params, "!**/bias")  # a mask for optax.adamw's weight decay
    {'weight': True, 'bias': False}
    """
    chosen = set(paths.choose(by_path(params), where, below=True))

    def mark(node: Mapping[str, Any], prefix: str) -> Tree:
        return {
            name: mark(x, f"{prefix}{name}/") if isinstance(x, Mapping) else prefix + name in chosen
            for name, x in node.items()
        }

    return mark(params, "")


def split(params: Mapping[str, Any], where: Where) -> tuple[Tree, Tree]:
    """The arrays that `select` picks, and the rest. Training only the first freezes the second."""
    rest = by_path(params)
    chosen = {path: rest.pop(path) for path in paths.choose(rest, where, below=True)}
    return from_paths(chosen), from_paths(rest)


def merge(*trees: Mapping[str, Any]) -> Tree:
    """The inverse of `split`. A path that two of the trees hold is an error."""
    merged: Tree = {}

    def add(into: Tree, tree: Mapping[str, Any], prefix: str) -> None:
        for name, node in tree.items():
            if isinstance(node, Mapping) and isinstance(into.setdefault(name, {}), dict):
                add(into[name], node, f"{prefix}{name}/")
            elif name in into:
                raise ConfigError(f"{prefix + name!r} is in more than one of the trees")
            else:
                into[name] = node

    for tree in trees:
        by_path(tree)  # refuses what is no dict
        add(merged, tree, "")
    return merged


def transfer(
    model: Config,
    params: Mapping[str, Any],
    state: Mapping[str, Any] | None = None,
    *,
    key: Any = None,
    rename: Mapping[str, str] | None = None,
    fresh: Where = (),
    drop: Where = (),
) -> tuple[Tree, Tree]:
    """The `(params, state)` of `model`, from another model's arrays.

    `drop` names old arrays to leave out. `rename` maps the start of an old path to a new one, and
    the longest fit wins; `{"": "body"}` moves everything. `fresh` names the new model's arrays that
    start as `model.init(key)` draws them. One `CheckpointError` lists all that still does not fit.
    """
    old = [by_path(params), by_path(state or {})]
    wanted = [declared(model, Param), declared(model, State)]
    dropped = set(paths.choose(old[0] | old[1], drop, below=True))
    drawn = set(paths.choose(wanted[0] | wanted[1], fresh, below=True))
    moves = _moves([path for path in old[0] | old[1] if path not in dropped], rename or {})
    kept = [
        {moves[path]: x for path, x in tree.items() if path in moves and moves[path] not in drawn}
        for tree in old
    ]
    given = [{p: x for p, x in leaves.items() if p not in drawn} for leaves in wanted]
    if faults := misfits(kept[0], given[0], "params") + misfits(kept[1], given[1], "state"):
        hint = "Name new arrays in fresh=, old ones in drop=, and moved ones in rename="
        raise CheckpointError("\n  ".join([f"the arrays do not fit the model. {hint}", *faults]))
    dtypes = {x.dtype for x in kept[0].values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else jnp.float32

    def complete(arrays: Tree, leaves: Mapping[str, Leaf]) -> Tree:
        new = by_path(allocate((x for path, x in leaves.items() if path in drawn), key, dtype))
        return from_paths({path: new[path] if path in drawn else arrays[path] for path in leaves})

    return complete(kept[0], wanted[0]), complete(kept[1], wanted[1])


def misfits(arrays: Mapping[str, Any], leaves: Mapping[str, Leaf], kind: str) -> list[str]:
    """A line for each array that is missing, extra or misshapen."""
    shapes = {path: leaf.shape for path, leaf in leaves.items()}
    faults = [f"missing from {kind}: {p} {list(s)}" for p, s in shapes.items() if p not in arrays]
    for path, x in arrays.items():
        if path not in shapes:
            faults.append(f"extra in {kind}: {path} {describe(x)}")
        elif getattr(x, "shape", None) != shapes[path]:
            faults.append(f"misshapen in {kind}: {path} {describe(x)}, wanted {list(shapes[path])}")
    return faults


def _moves(old: Sequence[str], rename: Mapping[str, str]) -> dict[str, str]:
    """The new path of each old one."""
    starts = {_segments(before): _segments(after) for before, after in rename.items()}
    sources: dict[str, str] = {}
    unused = set(starts)
    for path in old:
        names = _segments(path)
        fits = [names[:n] for n in range(len(names) + 1) if names[:n] in starts]
        unused.difference_update(fits)
        new = "/".join(starts[fits[-1]] + names[len(fits[-1]) :]) if fits else path
        if sources.setdefault(new, path) != path:
            raise CheckpointError(f"rename sends both {sources[new]!r} and {path!r} to {new!r}")
    for start in map("/".join, unused):
        near = ", ".join(map(repr, paths.nearest(start, old)))
        raise ConfigError(f"rename: no path starts with {start!r}. The nearest are {near}.")
    return {path: new for new, path in sources.items()}


def _segments(path: str) -> tuple[str, ...]:
    return tuple(filter(None, path.split("/")))
