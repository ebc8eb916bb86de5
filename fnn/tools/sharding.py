"""Rules that say how a model's parameters lie on a mesh. JAX's partitioner does the rest."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from fnn.core.config import Config, children
from fnn.core.errors import ConfigError, describe, suggest
from fnn.core.parts import Tree
from fnn.layers.activation import SwiGlu
from fnn.layers.attention import MultiHeadAttention
from fnn.layers.containers import Sequential
from fnn.layers.cross_attention import CrossAttention
from fnn.layers.linear import Linear
from fnn.layers.lora import Lora
from fnn.layers.transformer import PositionWiseFeedForward
from fnn.tools import paths
from fnn.tools.surgery import layers
from fnn.tools.trees import by_path, declared, from_paths

__all__ = ["fully_sharded", "shardings", "shardings_like", "tensor_parallel"]

Axes = str | tuple[str, ...]
Specs = Mapping[str, PartitionSpec]
Rule = Callable[[Config, Any, Specs], Specs]  # from (model, mesh, specs so far) to the changes


def shardings(model: Config, mesh: Any, *rules: Specs | Rule) -> Tree:
    """A `NamedSharding` for each parameter, in a tree like `params`. Without rules, all replicate.

    A rule is `fully_sharded(axis)`, `tensor_parallel(axis)`, or a dict from path globs to
    `PartitionSpec`s. Later entries win. A spec describes one layer's parameter: the axes that
    `Repeat` and `Vmap` stack are never split.

    >>> mesh = jax.make_mesh((1,), ("data",))
    >>> fnn.shardings(fnn.Linear(4, 8), mesh, {"weight": jax.P("data")})["weight"].spec[0]
    'data'
    """
    leaves = declared(model)
    if not isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh):
        raise ConfigError(f"got {describe(mesh)} as the mesh, wanted one from jax.make_mesh")
    specs = {path: jax.P(*[None] * len(leaf.variable.shape)) for path, leaf in leaves.items()}
    for rule in rules:
        changes = rule(model, mesh, specs) if callable(rule) else _by_globs(rule, specs)
        for path, spec in changes.items():
            specs[path] = _fitted(path, leaves[path].variable.shape, spec, mesh)
    return from_paths(
        {
            path: NamedSharding(mesh, jax.P(*[None] * len(leaves[path].stacks), *spec))
            for path, spec in specs.items()
        }
    )


def fully_sharded(axis: Axes) -> Rule:
    """A rule for any model: splits each parameter over the mesh axis that splits the batch.

    It takes the first of a parameter's axes that divides and that no earlier rule has split. A
    parameter without one stays as it is.
    """

    def rule(model: Config, mesh: Any, specs: Specs) -> Specs:
        size, changes = _size(mesh, axis, "fully_sharded"), {}
        for path, leaf in declared(model).items():
            spec = list(specs[path])
            free = [i for i, n in enumerate(leaf.variable.shape) if not spec[i] and n % size == 0]
            if free and set(jax.tree.leaves(axis)).isdisjoint(jax.tree.leaves(spec)):
                spec[free[0]] = axis
                changes[path] = jax.P(*spec)
        return changes

    return rule


def tensor_parallel(axis: Axes) -> Rule:
    """A rule that splits attention by heads, and feed-forward blocks by hidden units.

    It finds each `MultiHeadAttention`, `CrossAttention` and `PositionWiseFeedForward`, and each
    `SwiGlu` that a `Linear` follows in a `Sequential`.
    """

    def rule(model: Config, mesh: Any, specs: Specs) -> Specs:
        size, found, changes = _size(mesh, axis, "tensor_parallel"), layers(model), {}
        for path, layer in found.items():
            if isinstance(layer, MultiHeadAttention | CrossAttention):
                heads = layer.n_heads_kv or layer.n_heads
                if heads % size:
                    raise ConfigError(
                        f"{paths.join(path, 'key/weight')} has {heads} heads, which the {size} "
                        f"devices of {axis!r} do not divide"
                    )
            for name, widens in _projections(layer):
                linear = found.get(name := paths.join(path, name))
                linear = linear.linear if isinstance(linear, Lora) else linear
                if isinstance(linear, Linear):
                    by_columns = widens == (linear.layout == "Row")
                    changes[f"{name}/weight"] = jax.P(None, axis) if by_columns else jax.P(axis)
                    changes[f"{name}/bias"] = jax.P(axis if widens else None)
        if not changes:
            raise ConfigError(
                "tensor_parallel found no attention or feed-forward layer. Name the parameters "
                f"in a dict, such as {{'**/up/weight': P(None, {axis!r})}}"
            )
        return {path: spec for path, spec in changes.items() if path in specs}

    return rule


def _projections(layer: Config) -> Iterator[tuple[str, bool]]:
    """The Linears that lead into (True) and out of (False) a layer's independent features."""
    if isinstance(layer, MultiHeadAttention | CrossAttention):
        yield from {"query": True, "key": True, "value": True, "output": False}.items()
    elif isinstance(layer, PositionWiseFeedForward):
        yield from {"linear_inner": True, "linear_outer": False}.items()
    elif isinstance(layer, Sequential):
        for (gate, first), (down, second) in itertools.pairwise(children(layer).items()):
            if isinstance(layers(first)[""], SwiGlu) and isinstance(second, Linear | Lora):
                yield from ((f"{gate}/{name}", True) for name in children(first))
                yield down, False


def shardings_like(tree: Any, params: Mapping[str, Any]) -> Any:
    """Shardings for an optimizer's state, or for its shapes, from parameters that lie on a mesh.

    A leaf that has a parameter's shape, and whose path ends in that parameter's, lies as it does.
    Any other is replicated.
    """
    known = by_path(params)
    meshes = {getattr(getattr(x, "sharding", None), "mesh", None) for x in known.values()}
    if len(meshes) != 1 or None in meshes:
        raise ConfigError("wanted params that all lie on one mesh, from init(key, shardings=...)")
    whole = NamedSharding(meshes.pop(), jax.P())  # type: ignore[arg-type]

    def of(route: Any, x: Any) -> Any:
        names = [str(key.key) for key in route if isinstance(key, jax.tree_util.DictKey)]
        ends = (known.get("/".join(names[start:])) for start in range(len(names)))
        param = next((param for param in ends if param is not None), None)
        return param.sharding if param is not None and param.shape == jax.numpy.shape(x) else whole

    return jax.tree.map_with_path(of, tree)


def _by_globs(rule: Any, specs: Specs) -> Specs:
    if not isinstance(rule, Mapping):
        raise ConfigError(f"got {describe(rule)} as a rule, wanted a dict of globs and specs")
    return {path: spec for glob, spec in rule.items() for path in paths.choose(specs, glob)}


def _size(mesh: Any, axes: Any, owner: str) -> int:
    """How many ways one entry of a spec splits an axis."""
    for name in jax.tree.leaves(axes):
        if name not in mesh.shape:
            raise ConfigError(
                f"{owner}: the mesh has no axis {name!r}. {suggest(name, mesh.shape)}"
            )
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(axes))


def _fitted(path: str, shape: tuple[int, ...], spec: Any, mesh: Any) -> PartitionSpec:
    """The spec with an entry for each axis, once it is known to suit the parameter."""
    if not isinstance(spec, PartitionSpec):
        raise ConfigError(f"{path}: got {describe(spec)}, wanted a PartitionSpec")
    if len(spec) > len(shape):
        raise ConfigError(f"{path}: {spec} has too many entries for the shape {list(shape)}")
    if len(names := jax.tree.leaves(tuple(spec))) > len(set(names)):
        raise ConfigError(f"{path}: {spec} uses a mesh axis twice")
    for length, axes in zip(shape, spec, strict=False):
        if length % (size := _size(mesh, axes, path)):
            raise ConfigError(
                f"{path}: {spec} does not divide the shape {list(shape)}: "
                f"{length} is no multiple of the {size} devices of {axes!r}"
            )
    return jax.P(*spec, *[None] * (len(shape) - len(spec)))
