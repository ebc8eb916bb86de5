"""Affine maps and table lookups."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.naming import operation
from fnn.ops.numerics import as_index, widen
from fnn.ops.tuning import Tuned, is_large, rearranged, sealed

MIN_ELEMENTS = 2**17  # of input and output together; smaller arrays stay in the cache
MIN_WEIGHT = 2**18  # from here on, reading the weight is what a few rows cost
FEW_ROWS = 8
STRIP = 32  # rows of a weight


@functools.partial(jax.jit, static_argnames="turned")
def linear(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, turned: bool = False
) -> jax.Array:
    """`x [..., n] @ weight [n, m] + bias [m]`. A `turned` weight is stored as `[m, n]`."""
    x, weight = (a.astype(jnp.result_type(x, weight)) for a in (x, weight))
    rows = x.size // x.shape[-1]
    large = is_large(rows, 64) and is_large(rows * sum(weight.shape), MIN_ELEMENTS)
    least = 2 * MIN_WEIGHT if rows == 1 else MIN_WEIGHT  # XLA's own does well with a single row
    few = is_large(rows, 1) and is_large(weight.size, least) and (turned or rows <= FEW_ROWS)
    return (_tuned if large or few else plain)(turned, x, weight, bias)


def plain(turned: bool, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    out = _result_sharding(x, x.ndim - 1, weight, int(not turned))
    axes = ((x.ndim - 1,), (int(turned),)), ((), ())
    y = jax.lax.dot_general(x, weight, axes, out_sharding=out)
    if bias is None:
        return y
    if out is not None:
        bias = jax.sharding.reshard(bias, out.update(spec=jax.P(out.spec[-1])))
    return y + jnp.expand_dims(bias, range(y.ndim - 1))


def _result_sharding(x: jax.Array, rank: int, weight: jax.Array, axis: int) -> Any:
    """On explicit axes, the sharding of `rank` axes of `x` followed by one of `weight`.

    A mesh axis that splits both stays with the batch, so that the weight is gathered over it.
    """
    rows, columns = jax.typeof(x).sharding, jax.typeof(weight).sharding
    mesh = columns.mesh if rows.mesh.empty else rows.mesh
    if not mesh.explicit_axes:
        return None
    batch = tuple(rows.spec)[:rank]
    free = [a for a in jax.tree.leaves(columns.spec[axis]) if a not in jax.tree.leaves(batch)]
    return jax.NamedSharding(mesh, jax.P(*batch, tuple(free) or None))


# Wins in the weight's gradient, where stock code transposes the cotangent however large it is.


def _forward(turned: bool, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> Any:
    # As a matrix, like the other tuned ops: the reshapes cancel, and the bias is added in place.
    y = _product(turned, x.reshape(-1, x.shape[-1]), weight)
    return (y if bias is None else y + bias[None]).reshape(*x.shape[:-1], -1), []


def _product(turned: bool, x: jax.Array, weight: jax.Array) -> jax.Array:
    """Wins for few rows. XLA repacks a matmul's right operand, slowly if it is turned or wide."""
    rows, depth = x.shape
    if weight.size >= MIN_WEIGHT and turned and rows <= min(len(weight), depth // 2):
        return jax.lax.optimization_barrier(weight @ x.T).T
    if weight.size >= MIN_WEIGHT and not turned and rows <= FEW_ROWS and depth % STRIP == 0:
        strip = STRIP if rows > 1 else depth // 2  # each thread then reads whole rows, in order
        left = x.reshape(rows, -1, strip).swapaxes(0, 1)
        right = weight.reshape(-1, strip, weight.shape[1])
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return jnp.matmul(left, right, preferred_element_type=wide).sum(0).astype(x.dtype)
    return plain(turned, x, weight, None)


def outer_sum(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a.T @ b` for tall matrices, by a copy of the narrower one: a turned left operand is slow."""
    (rows, n), m = a.shape, b.shape[1]
    if rows * (n - m) > n * m:  # else turning the result back costs more than it saves
        return rearranged("mn->nm", outer_sum(b, a))
    return jax.lax.optimization_barrier(a.T) @ b


@sealed
def _gradients(turned: bool, x: jax.Array, weight: jax.Array, dy: jax.Array) -> Any:
    d_weight = outer_sum(dy, x) if turned else outer_sum(x, dy)
    return _product(not turned, dy, weight), d_weight, widen(dy).sum(0)


def _backward(turned: bool, arrays: Any, y: Any, saved: Any, dy: jax.Array) -> list[jax.Array]:
    x, weight, bias = arrays
    rows, dy = (a.reshape(-1, a.shape[-1]).astype(x.dtype) for a in (x, dy))
    dx, d_weight, d_bias = _gradients(turned, rows, weight, dy)
    return [dx.reshape(x.shape), d_weight] + ([] if bias is None else [d_bias.astype(bias.dtype)])


_tuned = Tuned(plain, _forward, _backward, inexact=3)


@operation
def lookup(_: None, table: jax.Array, ids: jax.Array) -> jax.Array:
    """The rows of `table [n, d]` at `ids [...]`, and NaN for an id outside it."""
    out = _result_sharding(ids, ids.ndim, table, 1)
    return table.at[as_index(ids)].get(
        mode="fill", fill_value=jnp.nan, wrap_negative_indices=False, out_sharding=out
    )
