"""What a layer declares in `parts()`, and the arrays that follow from it."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core import keys
from fnn.core.errors import ConfigError, describe
from fnn.core.fields import Count, Dtype, Size
from fnn.core.initializers import Initializer, Orthogonal, Zeros
from fnn.core.value import Value

Path = tuple[str, ...]
Tree = dict[str, Any]


class Variable(Value):
    """An array that a layer declares: a `Param` or a `State`."""

    shape: tuple[Count, ...]
    initializer: Initializer | Callable[..., Any] = Zeros()
    _: KW_ONLY
    fan_in: Size | None = None
    fan_out: Size | None = None
    transposed: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.initializer, type):
            raise ConfigError(f"got a class, wanted an instance: {self.initializer.__name__}(...)")
        if isinstance(self.initializer, Orthogonal) and len(self.shape) < 2:
            raise ConfigError(f"got shape {self.shape}, but Orthogonal needs two axes or more")
        self._is_random()  # raises if the initializer lacks a fan

    def _is_random(self) -> bool:
        rule, fans = self.initializer, (self.fan_in, self.fan_out)
        return not isinstance(rule, Initializer) or rule._recipe(fans)[0] is not None

    def _draw(self, key: jax.Array | None, dtype: Any) -> jax.Array:
        shape = self.shape[::-1] if self.transposed else self.shape
        if isinstance(self.initializer, Initializer):
            value = self.initializer(key, shape, dtype, fan_in=self.fan_in, fan_out=self.fan_out)
        else:
            value = jnp.asarray(self.initializer(key, shape, jnp.float32)).astype(dtype)
        return value.T if self.transposed else value


class Param(Variable):
    """A trained array.

    `initializer` is one of `fnn.initializers`, or any function of `(key, shape, dtype)`. Kaiming
    and Xavier need `fan_in` or `fan_out`. `transposed=True` draws the transpose and stores it
    turned. `cast=False` keeps the array's own dtype under `Precision`.
    """

    _: KW_ONLY
    cast: bool = True


class State(Variable):
    """An array that is not trained, such as a running mean. Its dtype defaults to the model's."""

    _: KW_ONLY
    dtype: Dtype | None = None


class Items(dict[str, Any]):
    """A list of parts, keyed "0", "1", ... like the tree that holds its arrays."""


class Leaf(NamedTuple):
    """A variable's place. Each of `stacks` is a leading axis: (depth in the path, size)."""

    path: Path
    variable: Variable
    stacks: tuple[tuple[int, int], ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.stacks) + self.variable.shape


def flatten(tree: Mapping[str, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The entries of a nested dict, with their paths."""
    for name, node in tree.items():
        if isinstance(node, Mapping):
            yield from flatten(node, (*path, name))
        else:
            yield (*path, name), node


def nest(entries: Iterable[tuple[Path, Any]]) -> Tree:
    """The inverse of `flatten`."""
    tree: Tree = {}
    for (*parents, name), value in entries:
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[name] = value
    return tree


def placements(leaves: Iterable[Leaf], shardings: Any) -> Iterator[tuple[Leaf, Any]]:
    """Each leaf with its sharding, from a tree in which one may stand for a whole subtree."""
    for leaf in leaves:
        sharding, name = shardings, "/".join(leaf.path)
        for segment in leaf.path:
            sharding = sharding.get(segment, {}) if isinstance(sharding, Mapping) else sharding
        if isinstance(sharding, jax.sharding.Sharding):
            try:
                sharding.shard_shape(leaf.shape)
            except (ValueError, IndexError, AssertionError) as error:
                problem = f"{getattr(sharding, 'spec', sharding)} does not divide {name}"
                raise ConfigError(f"{problem}, of shape {list(leaf.shape)}") from error
        elif sharding is not None:
            raise ConfigError(f"got {describe(sharding)} for {name}, wanted a jax Sharding")
        yield leaf, sharding


def allocate(leaves: Iterable[Leaf], key: Any, dtype: Any, shardings: Any = None) -> Tree:
    """Draws each leaf with the key of its path."""
    dtype = jnp.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating) or jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ConfigError(f"got dtype={dtype}, wanted a float; float64 needs JAX's x64")
    seed = None if key is None else keys.seed(key)
    arrays = []
    for leaf, sharding in list(placements(leaves, shardings)):
        if seed is None and leaf.variable._is_random():
            raise ConfigError(f"{'/'.join(leaf.path)} is drawn at random: pass jax.random.key(0)")
        draw = _draw if sharding is None else _draw_in_shards(sharding)
        own = jnp.dtype(getattr(leaf.variable, "dtype", None) or dtype)
        arrays.append((leaf.path, draw(leaf.variable, leaf.shape, own, seed, _digests(leaf))))
    return nest(arrays)


def _digests(leaf: Leaf) -> np.ndarray:
    """The digest of the leaf's path or, if it is stacked, of each copy's."""
    digests = []
    for indices in itertools.product(*(range(size) for _, size in leaf.stacks)):
        route = list(leaf.path)
        for (depth, _), index in reversed(list(zip(leaf.stacks, indices, strict=True))):
            route.insert(depth, str(index))
        digests.append(keys.digest(route))
    return np.stack(digests) if leaf.stacks else digests[0]


def _draw(variable: Variable, shape: Any, dtype: Any, seed: Any, digests: Any) -> jax.Array:
    if not variable._is_random():
        return jnp.broadcast_to(variable._draw(None, dtype), shape)

    def one(digest: Any) -> jax.Array:
        return variable._draw(keys.derive(seed, digest), dtype)

    return one(digests) if digests.ndim == 1 else jax.vmap(one)(digests).reshape(shape)


@functools.lru_cache(maxsize=256)
def _draw_in_shards(sharding: Any) -> Callable[..., jax.Array]:
    """`_draw`, compiled so that each device draws only its own part."""

    def init(variable: Variable, shape: Any, dtype: Any, *arrays: Any) -> jax.Array:
        draw = functools.partial(_draw, variable, shape, dtype)
        if axes := jax.sharding.get_abstract_mesh().explicit_axes:  # these would replicate a draw
            out = jax.typeof(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)).sharding
            draw = jax.sharding.auto_axes(draw, axes=axes, out_sharding=out)
        return draw(*arrays)

    return jax.jit(init, static_argnums=(0, 1, 2), out_shardings=sharding)
