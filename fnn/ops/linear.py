"""Matrix products and table lookups."""

import jax
import jax.numpy as jnp

from fnn.ops.numerics import as_index


def matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`[..., n]` times `[n, m]`."""
    return x @ weight


def lookup(table: jax.Array, ids: jax.Array) -> jax.Array:
    """The rows of `table [n, d]` at `ids [...]`, and NaN for an id outside it."""
    sharding = jax.typeof(ids).sharding
    mesh = jax.typeof(table).sharding.mesh if sharding.mesh.empty else sharding.mesh
    out = None
    if mesh.explicit_axes:  # JAX cannot infer the result's sharding
        columns = jax.typeof(table).sharding.spec[1]
        used = jax.tree.leaves(tuple(sharding.spec))
        columns = None if any(axis in used for axis in jax.tree.leaves(columns)) else columns
        out = jax.NamedSharding(mesh, jax.P(*sharding.spec, columns))
    return table.at[as_index(ids)].get(
        mode="fill", fill_value=jnp.nan, wrap_negative_indices=False, out_sharding=out
    )
