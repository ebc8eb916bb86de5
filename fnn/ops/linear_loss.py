"""A linear head and its cross-entropy, computed a block of rows at a time on every platform."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.ops.linear import linear
from fnn.ops.loss import label_cross_entropy
from fnn.ops.numerics import widen

# Small blocks stay in the cache, but each adds to the weight's whole gradient, so a wide input gets
# up to twice as many rows.
BLOCK_ROWS = 128
BLOCK_LOGITS = 2**20  # with few classes, a block takes as many rows as make this
_BLOCKS_OF_UNKNOWN_ROWS = 16


class Head(NamedTuple):
    turned: bool  # the weight is [classes, d_input]
    smoothing: float


def linear_cross_entropy(
    head: Head,
    summed: bool,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    labels: jax.Array,
    class_weights: jax.Array | None,
) -> jax.Array:
    """The losses of `x [..., d_input]` and `labels [...]`, or their sum. A label of -1 costs 0."""

    def run(x: jax.Array, params: Any, labels: jax.Array, class_weights: Any) -> jax.Array:
        count = _block_count(labels.size, x.shape[-1], weight.shape[0 if head.turned else 1])
        rows = _in_blocks(x.reshape(labels.size, x.shape[-1]), count, 0)
        ids = _in_blocks(labels.ravel(), count, -1)
        params = jax.tree.map(lambda param: _varying_like(rows, param), params)
        if summed:
            return _total(head, rows, params, ids, class_weights)
        losses = _each_loss(head, rows, params, ids, class_weights)
        return losses.T.ravel()[: labels.size].reshape(labels.shape)

    return _on_any_mesh(run, summed, x, (weight, bias), labels, class_weights)


def _on_any_mesh(
    run: Callable[..., jax.Array], summed: bool, x: jax.Array, *rest: Any
) -> jax.Array:
    """Leaves explicit axes to the partitioner, as their rules cannot follow rows into blocks."""
    sharding = jax.typeof(x).sharding
    if sharding.mesh.explicit_axes:
        out = sharding.update(spec=jax.P() if summed else jax.P(*tuple(sharding.spec)[:-1]))
        run = jax.sharding.auto_axes(run, axes=sharding.mesh.explicit_axes, out_sharding=out)
    return run(x, *rest)


def _varying_like(rows: jax.Array, param: jax.Array) -> jax.Array:
    """Under `shard_map`, each device's loss needs its own gradient, not the sum over devices."""
    axes = jax.typeof(rows).mat.varying - jax.typeof(param).mat.varying
    return jax.lax.pcast(param, tuple(axes), to="varying")


def _block_count(rows: Any, width: int, classes: int) -> int:
    if not isinstance(rows, int):
        return _BLOCKS_OF_UNKNOWN_ROWS
    size = max(BLOCK_ROWS, min(width, 2 * BLOCK_ROWS), BLOCK_LOGITS // classes)
    return max(1, -(-rows // size))


def _in_blocks(rows: jax.Array, count: int, fill: int) -> jax.Array:
    """Deals rows out in turn, so that each block takes its share of every shard."""
    size = (rows.shape[0] + count - 1) // count
    widths = [(0, size * count - rows.shape[0], 0)] + [(0, 0, 0)] * (rows.ndim - 1)
    rows = jax.lax.pad(rows, jnp.array(fill, rows.dtype), widths)
    return rows.reshape(size, count, *rows.shape[1:]).swapaxes(0, 1)


def _losses(head: Head, rows: jax.Array, params: Any, ids: jax.Array, class_weights: Any) -> Any:
    rows = jnp.where(ids[:, None] < 0, 0, rows)  # or a NaN there would reach the weight's gradient
    weight, bias = params
    logits = linear(rows, weight, bias, head.turned)
    return label_cross_entropy(head.smoothing, logits, ids, class_weights)


def _each_loss(head: Head, rows: jax.Array, params: Any, ids: jax.Array, class_weights: Any) -> Any:
    """Its backward pass makes each block's logits again."""

    def block(given: Any) -> jax.Array:
        return _losses(head, given[0], params, given[1], class_weights)

    return jax.lax.map(jax.checkpoint(block, prevent_cse=False), (rows, ids))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(head: Head, rows: jax.Array, params: Any, ids: jax.Array, class_weights: Any) -> Any:
    return _each_loss(head, rows, params, ids, class_weights).sum()


@_total.defjvp
def _push_total(head: Head, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A sum has one gradient, up to a factor. Taking it at once saves making the logits twice."""
    rows, params, ids, class_weights = primals

    def block_total(rows: jax.Array, params: Any, ids: jax.Array) -> jax.Array:
        return _losses(head, rows, params, ids, class_weights).sum()

    def step(d_params: Any, given: Any) -> Any:
        total, (d_rows, more) = jax.value_and_grad(block_total, (0, 1))(given[0], params, given[1])
        return jax.tree.map(jnp.add, d_params, more), (total, widen(d_rows))

    zeros = jax.tree.map(lambda param: jnp.zeros_like(widen(param)), params)
    step = jax.checkpoint(step, prevent_cse=False)  # for second derivatives
    d_params, (totals, d_rows) = jax.lax.scan(step, zeros, (rows, ids))
    products = jax.tree.map(lambda d, t: (d * t).sum(), (d_rows, d_params), tangents[:2])
    return totals.sum(), jax.tree.reduce(jnp.add, products).astype(totals.dtype)
