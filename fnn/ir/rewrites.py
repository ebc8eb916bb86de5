"""JAX's general products, windows and indexing, rewritten in JAX as Burn's narrower operations.

A rewrite takes a primitive's arrays and parameters and gives the same result, or raises `Unnamed`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnn.ir.modules import Axes, along, embedding
from fnn.ir.nodes import Unnamed
from fnn.ir.recording import Function, record
from fnn.ops.average import Averaging, avg_pool
from fnn.ops.conv import conv
from fnn.ops.conv_transpose import Transposed, conv_transpose
from fnn.ops.pool import max_pool
from fnn.ops.windows import Window


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _others(rank: int, *taken: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in taken]


def _grouped(x: jax.Array, *groups: Axes) -> jax.Array:
    """`x` with one axis for each group of its axes."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _ungrouped(x: jax.Array, shape: Sequence[int], order: Axes) -> jax.Array:
    """The array of `shape` whose axes, taken in `order`, hold the elements of `x`."""
    x = x.reshape([shape[axis] for axis in order])
    return x.transpose(sorted(range(len(order)), key=order.__getitem__))


def _each(axes: Axes) -> list[Axes]:
    return [[axis] for axis in axes]


def _widened(lhs: jax.Array, rhs: jax.Array, out: Any) -> list[jax.Array]:
    if not all(map(_is_float, (lhs, rhs, out))):
        raise Unnamed
    return [x.astype(jnp.result_type(lhs, rhs, out.dtype)) for x in (lhs, rhs)]


def _dot(out: Any, lhs: Any, rhs: Any, *, dimension_numbers: Any, precision: Any, **_: Any) -> Any:
    (left, right), (left_batch, right_batch) = dimension_numbers
    lhs, rhs = _widened(lhs, rhs, out)
    rows, columns = _others(lhs.ndim, *left, *left_batch), _others(rhs.ndim, *right, *right_batch)
    lead = _each(rows) if rows and not left_batch else [*_each(left_batch), rows]

    def matmul(lhs: Any, rhs: Any) -> jax.Array:
        batch = tuple(range(rhs.ndim - 2))
        numbers = ((lhs.ndim - 1,), (rhs.ndim - 2,)), (batch, batch)
        return lax.dot_general(lhs, rhs, numbers, precision)

    lhs, rhs = _grouped(lhs, *lead, left), _grouped(rhs, *_each(right_batch), right, columns)
    return record("Matmul", matmul, lhs=lhs, rhs=rhs).reshape(out.shape).astype(out.dtype)


def _conv(out: Any, x: Any, weight: Any, *, dimension_numbers: Any, **p: Any) -> jax.Array:
    x, weight = _widened(x, weight, out)
    x, weight = (
        x.transpose(dimension_numbers.lhs_spec),
        weight.transpose(dimension_numbers.rhs_spec),
    )
    groups, stride, spread = p["feature_group_count"], p["window_strides"], p["lhs_dilation"]
    if not 3 <= x.ndim <= 5 or min(max(stride), max(spread)) > 1:
        raise Unnamed
    if p["batch_group_count"] > 1:  # in the gradient of a grouped weight
        groups = p["batch_group_count"]
        x = lax.collapse(x.reshape(groups, -1, *x.shape[1:]).swapaxes(0, 1), 1, 3)
    window = Window(weight.shape[2:], stride, p["rhs_dilation"], p["padding"])
    if max(spread) == 1:
        y = conv(window, x, weight, None)
    else:
        sides = zip(window.spans, window.padding, strict=True)
        padding = tuple((span - 1 - a, span - 1 - b) for span, (a, b) in sides)
        options = Transposed(
            window.replace(stride=spread, padding=padding), (0,) * window.rank, groups
        )
        weight = jnp.flip(weight, range(2, x.ndim)).reshape(groups, -1, *weight.shape[1:])
        y = conv_transpose(options, x, lax.collapse(weight.swapaxes(1, 2), 0, 2), None)
    return _ungrouped(y, out.shape, dimension_numbers.out_spec).astype(out.dtype)


def _pooled(pool: Function, shape: Any, x: jax.Array, **p: Any) -> jax.Array:
    """Pools the axes on which the window does anything, and takes the others as the batch."""
    ones = (1,) * x.ndim
    kernel, stride, padding = p["window_dimensions"], p["window_strides"], p["padding"]
    window = Window(kernel, stride, p.get("window_dilation", ones), padding)
    axes = [a for a in range(x.ndim) if (kernel[a], stride[a], padding[a]) != (1, 1, (0, 0))]
    if not (axes and _is_float(x)) or p.get("base_dilation", ones) != ones or 0 in shape:
        raise Unnamed
    rest = _others(x.ndim, *axes)
    y = pool(along(window, axes), _grouped(x, rest[:1], rest[1:], *_each(axes)))
    return _ungrouped(y, shape, rest + axes)


def _window_sum(window: Window, x: jax.Array) -> jax.Array:
    if max(window.dilation) > 1:
        raise Unnamed
    return avg_pool(Averaging(window, True, (0,) * window.rank), x) * window.size


def _unpool(out: Any, grad: jax.Array, x: jax.Array, *, select_prim: Any, **p: Any) -> jax.Array:
    if select_prim is not lax.ge_p:
        raise Unnamed
    return jax.vjp(lambda x: _pooled(max_pool, grad.shape, x, **p), x)[1](grad)[0]


def _indexed_axis(x: jax.Array, axes: Axes, dropped: Axes, batch: Axes, sizes: Any) -> list[int]:
    """Checks that one axis is indexed and the rest are whole; gives those that are not batch."""
    rest = _others(x.ndim, *axes, *batch)
    whole = all(sizes[axis] == x.shape[axis] for axis in rest)
    if len(axes) != 1 or tuple(dropped) != tuple(axes) or not whole or x.dtype == bool:
        raise Unnamed
    return rest


def _clamped(ids: jax.Array, size: int) -> jax.Array:
    most = min(size - 1, jnp.iinfo(ids.dtype).max)
    return lax.clamp(jnp.array(0, ids.dtype), ids, jnp.array(most, ids.dtype))


def _gather(out: Any, x: Any, ids: Any, *, dimension_numbers: Any, mode: Any, **p: Any) -> Any:
    n = dimension_numbers
    axes, batch, own = n.start_index_map, n.operand_batching_dims, n.start_indices_batching_dims
    rest = _indexed_axis(x, axes, n.collapsed_slice_dims, batch, p["slice_sizes"])
    picks, places = _others(ids.ndim - 1, *own), _others(out.ndim, *n.offset_dims)
    order = [places[axis] for axis in (*own, *picks)] + list(n.offset_dims)
    ids = _grouped(ids.squeeze(-1), *([own, picks] if batch else _each(picks)))
    # Burn leaves an index out of range undefined. Where JAX was told what it means, that is shown.
    filled = mode == lax.GatherScatterMode.FILL_OR_DROP and p["fill_value"] == p["fill_value"]
    at = _clamped(ids, x.shape[axes[0]]) if filled or mode == lax.GatherScatterMode.CLIP else ids

    def take(tensor: Any, indices: Any) -> jax.Array:
        return tensor.at[indices].get(mode=mode, wrap_negative_indices=False)

    def take_along(tensor: Any, indices: Any) -> jax.Array:
        return jax.vmap(jax.vmap(take, 1, 1))(tensor, indices)

    if batch:
        table = _grouped(x, batch, axes, rest)
        indices = jnp.broadcast_to(at[..., None], (*at.shape, table.shape[2]))
        y = record("Gather", take_along, tensor=table, dim=1, indices=indices)
    elif x.ndim == 2 and axes == (0,) and _is_float(x):
        y = embedding(lambda weights, indices: take(weights, indices), x, at)
    else:
        y = record("Select", take, tensor=x.transpose(*axes, *rest), dim=0, indices=at.ravel())
    if filled:
        y = y.reshape(*ids.shape, math.prod(x.shape[axis] for axis in rest))
        y = jnp.where((at == ids)[..., None], y, jnp.array(p["fill_value"], y.dtype))
    return _ungrouped(y, out.shape, order)


def _scatter_add(out: Any, x: Any, ids: Any, new: Any, *, dimension_numbers: Any, **p: Any) -> Any:
    n, mode = dimension_numbers, p["mode"]
    axes, batch = n.scatter_dims_to_operand_dims, n.operand_batching_dims
    own, windows = n.scatter_indices_batching_dims, n.update_window_dims
    spanned = _others(x.ndim, *n.inserted_window_dims, *batch)
    sizes = {axis: new.shape[at] for axis, at in zip(spanned, windows, strict=True)}
    rest = _indexed_axis(
        x, axes, n.inserted_window_dims, batch, dict.fromkeys(range(x.ndim)) | sizes
    )
    picks, places = _others(ids.ndim - 1, *own), _others(new.ndim, *windows)
    new = _grouped(new, *([places[axis] for axis in group] for group in (own, picks)), windows)
    at = ids = _grouped(ids.squeeze(-1), own, picks)
    if mode != lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        at = _clamped(ids, x.shape[axes[0]])
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        new = jnp.where((at == ids)[..., None], new, 0)

    def add(tensor: Any, indices: Any, value: Any) -> jax.Array:
        return tensor.at[indices].add(value, wrap_negative_indices=False)

    def add_along(tensor: Any, indices: Any, value: Any) -> jax.Array:
        return jax.vmap(jax.vmap(add, 1, 1))(tensor, indices, value)

    table = _grouped(x, batch, axes, rest)
    if batch:
        indices = jnp.broadcast_to(at[..., None], new.shape)
        y = record("Scatter", add_along, tensor=table, dim=1, indices=indices, value=new)
    else:
        table, at, new = (a.squeeze(0) for a in (table, at, new))
        y = record("SelectAssign", add, tensor=table, dim=0, indices=at, value=new)
    return _ungrouped(y, x.shape, [*batch, *axes, *rest])


# Each takes the type of the result first.
REWRITES: dict[str, Function] = {
    "dot_general": _dot,
    "conv_general_dilated": _conv,
    "reduce_window_max": lambda out, x, **p: _pooled(max_pool, out.shape, x, **p),
    "reduce_window_sum": lambda out, x, **p: _pooled(_window_sum, out.shape, x, **p),
    "select_and_scatter_add": _unpool,
    "gather": _gather,
    "scatter-add": _scatter_add,
    "one_minus_square": lambda out, x, **_: (1 + x) * (1 - x),
}
