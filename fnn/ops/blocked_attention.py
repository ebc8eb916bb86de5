"""Attention in blocks, for a CPU.

Wins because a block of scores stays in the cache, hidden keys are skipped, and the backward pass
recomputes each block from its log-sum-exp, so that memory grows linearly with the length.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.ops import dropout
from fnn.ops.attention import Context, Pattern, exponentials, hide, plain
from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, in_blocks, is_large

MIN_SCORES = 2**19  # fewer than these fit in the cache at once
MIN_QUERIES = 16  # decoding reads each key once anyway
BLOCK_SCORES = 2**18
BLOCK_ROWS = 256
MAX_BANDS = 4  # each is compiled separately


@functools.partial(jax.jit, static_argnums=0)
def attention(
    pattern: Pattern, query: Any, key: Any, value: Any, bias: Any, context: Context
) -> jax.Array:
    """`attention.plain`, by the best path."""
    scores = math.prod(query.shape[:-1]) * key.shape[-3]
    large = is_large(scores, MIN_SCORES) and is_large(query.shape[-3], MIN_QUERIES)
    return (_tuned if large else plain)(pattern, query, key, value, bias, context)


class _Band(NamedTuple):
    """`blocks` blocks of `rows` queries, from `start` on. Each needs at most `keys` keys."""

    start: int
    rows: int
    blocks: int
    keys: int


def _bands(pattern: Pattern, queries: int, keys: int) -> Iterator[_Band]:
    offset = max(keys - queries, 0)
    reach = pattern.reach if pattern.contiguous else None
    rows = BLOCK_ROWS if pattern.causal else max(BLOCK_ROWS, BLOCK_SCORES // keys)
    blocks, rest = divmod(queries, rows)
    per_band = -(-blocks // MAX_BANDS) if pattern.causal and reach is None else blocks
    plan = [(b * rows, rows, min(per_band, blocks - b)) for b in range(0, blocks, per_band or 1)]
    for start, size, count in plan + [(blocks * rows, rest, 1)] * (rest > 0):
        seen = min(start + size * count + offset, keys) if pattern.causal else keys
        yield _Band(start, size, count, seen if reach is None else min(seen, size + reach))


class _Block(NamedTuple):
    """Some queries and keys of the heads in hand, with the context that goes with them."""

    row: Any
    column: Any
    band: _Band
    bias: jax.Array | None
    context: Context
    first_rows: jax.Array  # [n, heads]: where each head starts among the rows of the dropout mask

    def rows(self, x: jax.Array, axis: int = -2) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, self.row, self.band.rows, axis % x.ndim)

    def columns(self, x: jax.Array, axis: int = -2) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, self.column, self.band.keys, axis % x.ndim)

    def scores(self, pattern: Pattern, query: jax.Array, key: jax.Array) -> jax.Array:
        scores = jnp.einsum("nhqd,nkd->nhqk", self.rows(query), self.columns(key))
        if (bias := self.bias) is not None:
            bias = bias if bias.shape[-2] == 1 else self.rows(bias)
            scores = scores + self.columns(bias, -1).astype(scores.dtype)
        return hide(pattern, self.context.of_queries(self.rows).of_keys(self.columns), scores)

    def drop(self, x: jax.Array) -> jax.Array:
        seed, prob = self.context.seed, self.context.prob
        if seed is None or prob is None:
            return x
        rows = jnp.uint32(self.row) + jnp.arange(self.band.rows, dtype=jnp.uint32)
        columns = jnp.uint32(self.column) + jnp.arange(self.band.keys, dtype=jnp.uint32)
        kept = dropout.kept(seed, prob, self.first_rows[..., None] + rows[None, None], columns)
        return jnp.where(kept, x * dropout.gain(prob).astype(x.dtype), 0)


def _sweep(
    pattern: Pattern,
    bias: jax.Array | None,
    context: Context,
    shape: tuple[int, ...],
    arrays: Any,
    visit: Callable[[_Block, Any, Any], tuple[Any, Any]],
    start: Callable[[Any], Any],
) -> tuple[Any, Any]:
    """Runs `visit(block, arrays, carry) -> (carry, rows)` on every block, a few key heads a time.

    `arrays` lead with one axis for batch and key head. Returns each head's last carry, and the
    `rows` of its blocks joined along the query axis.
    """
    *batch, groups, heads, queries, keys = shape

    def pick(x: jax.Array, unit: jax.Array) -> jax.Array:
        own = x.shape[: len(batch)]
        example = jnp.broadcast_to(jnp.arange(math.prod(own)).reshape(own), batch).ravel()
        flat = x.reshape(-1, *x.shape[len(batch) :])
        if flat.ndim == 4 and flat.shape[1] > 1:  # a mask or bias per head
            flat = flat.reshape(-1, groups, heads, *flat.shape[2:])
            return flat[example[unit // groups], unit % groups]
        return flat if len(flat) == 1 else flat[example[unit // groups]]

    def some_heads(inputs: Any) -> tuple[Any, Any]:
        unit, arrays = inputs
        by_example = bias, context._replace(seed=None, prob=None)
        own_bias, local = jax.tree.map(lambda x: pick(x, unit), by_example)
        local = local._replace(seed=context.seed, prob=context.prob)
        head = jnp.uint32(unit[:, None]) * heads + jnp.arange(heads, dtype=jnp.uint32)[None]

        def step(band: _Band, carry: Any, index: Any) -> tuple[Any, Any]:
            row = band.start + index * band.rows
            column = jnp.clip(row + band.rows + max(keys - queries, 0), band.keys, keys) - band.keys
            return visit(_Block(row, column, band, own_bias, local, head * queries), arrays, carry)

        carry, pieces = start(arrays), []
        for band in _bands(pattern, queries, keys):
            if band.blocks == 1:
                carry, rows = step(band, carry, 0)
            else:
                indices = jnp.arange(band.blocks)
                carry, rows = jax.lax.scan(functools.partial(step, band), carry, indices)
                rows = jax.tree.map(lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, 2), 2, 4), rows)
            pieces.append(rows)
        return carry, jax.tree.map(lambda *x: jnp.concatenate(x, 2), *pieces)

    together = BLOCK_SCORES // (heads * min(queries, BLOCK_ROWS) * keys)
    inputs = in_blocks(together, (jnp.arange(math.prod(batch) * groups), arrays))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), jax.lax.map(some_heads, inputs))


def _by_head(x: jax.Array, groups: int) -> jax.Array:
    """`[..., T, H, D]` to `[batch * groups, H / groups, T, D]`."""
    length, heads, width = x.shape[-3:]
    return widen(x).swapaxes(-3, -2).reshape(-1, heads // groups, length, width)


def _by_position(x: jax.Array, like: jax.Array) -> jax.Array:
    *batch, length, heads, _ = like.shape
    return x.reshape(*batch, heads, length, -1).swapaxes(-3, -2).astype(like.dtype)


def _prepare(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[Any, Any]:
    *batch, queries, heads, width = query.shape
    keys, groups = key.shape[-3:-1]
    q, k, v = (_by_head(x, groups) for x in (query, key, value))
    return (*batch, groups, heads // groups, queries, keys), (q * width**-0.5, k[:, 0], v[:, 0])


def _forward(pattern: Pattern, query: Any, key: Any, value: Any, bias: Any, context: Any) -> Any:
    def visit(block: _Block, arrays: Any, carry: None) -> tuple[None, Any]:
        q, k, v = arrays
        numerators, total, top = exponentials(pattern, block.scores(pattern, q, k))
        y = jnp.einsum("nhqk,nkd->nhqd", block.drop(numerators), block.columns(v))
        return None, (y / total, top + jnp.log(total))

    _, (y, log_total) = _sweep(
        pattern, bias, context, *_prepare(query, key, value), visit, lambda _: None
    )
    return _by_position(y, query), [log_total]


def _backward(pattern: Pattern, arrays: Any, y: Any, saved: Any, dy: Any) -> list[jax.Array]:
    query, key, value, bias, context = arrays
    shape, (q, k, v) = _prepare(query, key, value)
    dy, y = (_by_head(x, key.shape[-2]) for x in (dy, y))

    def add(block: _Block, total: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
        # Accumulated transposed, because a matmul is slow when its large operand is.
        left = jax.lax.optimization_barrier(jax.lax.collapse(block.rows(left), 1, 3).mT)
        new = block.columns(total, -1) + left @ jax.lax.collapse(right, 1, 3)
        return jax.lax.dynamic_update_slice_in_dim(total, new, block.column, 2)

    def add_to_bias(block: _Block, total: jax.Array, d_scores: jax.Array) -> jax.Array:
        if total.shape[2] == 1:
            d_scores = block.columns(total, -1) + d_scores.sum(2, keepdims=True)
        corner = 0, 0, 0 if total.shape[2] == 1 else block.row, block.column
        return jax.lax.dynamic_update_slice(total, d_scores, jnp.array(corner, jnp.int32))

    def visit(block: _Block, arrays: Any, carry: Any) -> tuple[Any, jax.Array]:
        (q, k, v, dy, log_total, inner), (dk, dv, d_bias) = arrays, carry
        weights = jnp.exp(block.scores(pattern, q, k) - block.rows(log_total))
        dropped = block.drop(weights)
        d_dropped = jnp.einsum("nhqd,nkd->nhqk", block.rows(dy), block.columns(v))
        d_scores = dropped * d_dropped - weights * block.rows(inner)
        dq = jnp.einsum("nhqk,nkd->nhqd", d_scores, block.columns(k))
        d_bias = None if bias is None else add_to_bias(block, d_bias, d_scores)
        return (add(block, dk, q, d_scores), add(block, dv, dy, dropped), d_bias), dq

    def start(arrays: Any) -> Any:
        q, k, v = arrays[:3]
        d_bias = None if bias is None else jnp.zeros(q.shape[:2] + bias.shape[-2:], q.dtype)
        return jnp.zeros_like(k.mT), jnp.zeros_like(v.mT), d_bias

    inputs = q, k, v, dy, saved[0], (dy * y).sum(-1, keepdims=True)
    (dk, dv, d_bias), dq = _sweep(pattern, bias, context, shape, inputs, visit, start)
    dq = dq * query.shape[-1] ** -0.5
    gradients = [_by_position(dq, query), _by_position(dk.mT, key), _by_position(dv.mT, value)]
    if bias is not None:
        shared = [axis for axis, size in enumerate(bias.shape) if size == 1]
        d_bias = d_bias.reshape(*query.shape[:-3], -1, *bias.shape[-2:])
        gradients.append(d_bias.sum(shared, keepdims=True).astype(bias.dtype))
    return gradients


_tuned = Tuned(plain, _forward, _backward, inexact=4)
