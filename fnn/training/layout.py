"""Where a run's arrays lie: on one device, or on a mesh."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe, suggest
from fnn.core.parts import Tree
from fnn.tools.sharding import Rule, Specs, shardings
from fnn.tools.trees import by_path, declared


class OneDevice:
    """The layout without a mesh, which leaves every array to JAX."""

    params: Tree | None = None
    replicated: NamedSharding | None = None
    rows: NamedSharding | None = None
    parts = 1  # how many ways this process's rows are split

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def jit(self, function: Callable[..., Any], results: Any, **options: Any) -> Any:
        """`function`, compiled to give results with these shardings."""
        return jax.jit(function, **options)

    def constrain(self, arrays: Any, like: Any) -> Any:
        return arrays

    def feed(self, batch: Any) -> Any:
        return batch


class OnMesh(OneDevice):
    """Parameters lie as the rules say, a batch's rows across `batch_axes`, the rest everywhere."""

    def __init__(
        self, model: Config, mesh: Mesh, rules: Any, batch_axes: str | Sequence[str] | None
    ) -> None:
        self._mesh = mesh
        self.params = shardings(model, mesh, *(rules if isinstance(rules, Sequence) else [rules]))
        batch_axes = mesh.axis_names[0] if batch_axes is None else batch_axes
        axes = (batch_axes,) if isinstance(batch_axes, str) else tuple(batch_axes)
        for axis in set(axes) - set(mesh.axis_names):
            raise ConfigError(f"the mesh has no axis {axis!r}. {suggest(axis, mesh.axis_names)}")
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.rows = NamedSharding(mesh, PartitionSpec(axes or None))
        total = math.prod(mesh.shape[axis] for axis in axes)
        if isinstance(mesh, Mesh):
            places: Any = self.rows.devices_indices_map((total,)).items()
            held = {(device.process_index, index.start) for device, (index,) in places}
            if len(held) != total:  # they would have to feed equal rows, and nothing could check it
                raise ConfigError(
                    f"the batch axes {axes} of the mesh {dict(mesh.shape)} give the same rows to "
                    "several processes, wanted axes along which the processes lie"
                )
        self.parts = total // jax.process_count()

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        return jax.set_mesh(self._mesh)

    def jit(self, function: Callable[..., Any], results: Any, **options: Any) -> Any:
        return jax.jit(function, out_shardings=results, **options)

    def constrain(self, arrays: Any, like: Any) -> Any:
        if not self._mesh.explicit_axes:
            return jax.lax.with_sharding_constraint(arrays, like)
        return arrays if self._mesh.auto_axes else jax.sharding.reshard(arrays, like)

    def feed(self, batch: Any) -> Any:
        def place(x: Any) -> jax.Array:
            sharding: Any = self.rows if np.ndim(x) else self.replicated
            if isinstance(x, jax.Array) and (
                jax.process_count() == 1 or not x.is_fully_addressable
            ):
                return jax.device_put(x, sharding)
            return jax.make_array_from_process_local_data(sharding, np.asarray(x))

        return jax.tree.map(place, batch)


def choose(model: Config, mesh: Mesh | None, rules: Any, batch_axes: Any) -> OneDevice:
    if mesh is None and not jax.sharding.get_abstract_mesh().empty:
        mesh = jax.sharding.get_mesh()
    if mesh is None and (rules or batch_axes or jax.process_count() > 1):
        raise ConfigError("rules=, batch_axes= and several processes each need mesh=")
    return OneDevice() if mesh is None else OnMesh(model, mesh, rules or (), batch_axes)


def put(x: Any, sharding: Any) -> jax.Array:
    """`jax.device_put`, also of a typed key, or of a device's array, onto several processes."""
    if sharding is None or sharding.is_fully_addressable or not isinstance(x, jax.Array):
        return jax.device_put(x, sharding)
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        words = put(jax.random.key_data(x), sharding)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
    return jax.device_put(np.asarray(x) if x.is_fully_addressable else x, sharding)


def check_rows(batch: Any, accumulate: int, parts: int) -> None:
    """Refuses a batch that cannot be split evenly."""
    if accumulate * parts == 1:
        return
    sizes = {np.shape(x)[0] for x in jax.tree.leaves(batch) if np.ndim(x)}
    if len(sizes) > 1 or max(sizes, default=1) % (accumulate * parts):
        raise ShapeError(
            f"got the batch {jax.tree.map(describe, batch)}, wanted one size on the first axes, "
            f"a multiple of {accumulate * parts}: accumulate={accumulate}, on {parts} shard(s). "
            "Drop a short last batch, or pad it and give a 'weight' metric"
        )


def of_arrays(params: Tree) -> tuple[Mesh | None, Rule | None]:
    """The mesh that these arrays already lie on, if any, and a rule that keeps them as they lie."""
    placed = {
        path: x.sharding
        for path, x in by_path(params).items()
        if isinstance(getattr(x, "sharding", None), NamedSharding)
    }

    def rule(model: Config, mesh: Any, specs: Specs) -> Specs:
        stacked = {path: len(leaf.stacks) for path, leaf in declared(model).items()}
        return {p: PartitionSpec(*s.spec[stacked[p] :]) for p, s in placed.items() if p in stacked}

    mesh: Any = next((sharding.mesh for sharding in placed.values()), None)
    return mesh, rule if placed else None
