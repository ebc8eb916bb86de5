"""The cache in which causal attention keeps a stream's keys and values.

It has a slot for each of `max_length` positions, padded or not. A window that is shorter keeps a
ring instead: a row's key number `n` goes to slot `n % slots`, and padding goes nowhere. Either way
a step writes one slot in place, and a write that has no slot is dropped.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from fnn.core.errors import ShapeError
from fnn.core.module import Module
from fnn.core.parts import Tree
from fnn.layers import inputs, sequences
from fnn.layers.attending import Keys
from fnn.ops.stored_attention import write

EMPTY = -1  # the order of a slot that holds nothing, or padding


def with_earlier_keys(m: Module, keys: Keys) -> Keys:
    """In a stream, keeps a chunk's keys and adds those before them. In a full pass, `keys`."""
    stream = m.stream(functools.partial(_empty, keys))
    if stream is None:
        return keys
    (past, keep), context = stream, keys.context
    length, queries = keys.key.shape[-3], context.query_positions.shape[-1]
    if queries != length:
        raise ShapeError(f"got {queries} queries and {length} keys, wanted as many in a stream")
    blank = jnp.zeros_like(keys.key[..., 0, 0], jnp.int32)  # [..., time], sharded as the chunk is
    order, slots = blank + context.key_positions, past["order"].shape[-1]
    valid = True if context.hidden_keys is None else ~context.hidden_keys
    columns = blank + past["length"] + inputs.last_axis(jnp.arange(length, dtype=jnp.int32), blank)
    chunk = {
        "key": sequences.for_buffer(keys.key.swapaxes(-3, -2), past["key"]),
        "value": sequences.for_buffer(keys.value.swapaxes(-3, -2), past["value"]),
        "order": jnp.where(valid, order, EMPTY),
    }
    is_ring = "columns" in past
    max_length = past["extent"].shape[-1] if is_ring else slots
    fits = sequences.require_room(m, past["length"], length, max_length)
    targets, filled = columns, past["length"] + length
    if is_ring:
        chunk["columns"] = columns
        stays = valid & (columns < max_length) & (order > order[..., -1:] - slots)
        targets = jnp.where(stays, order % slots, slots)
    past |= {name: sequences.sharded_like(past[name], x) for name, x in chunk.items()}
    seen = {name: write(past[name], targets, entries) for name, entries in chunk.items()}
    keep(past | seen | {"length": filled})
    joins = is_ring and length > 1  # the chunk has pushed out keys that its first queries see
    if joins:
        seen, filled = _joined(past, chunk), jnp.minimum(past["length"], slots) + length
    contiguous = joins and keys.pattern.contiguous
    pattern = dataclasses.replace(keys.pattern, contiguous=contiguous, fills_from_end=joins)
    context = context._replace(key_positions=seen["order"], hidden_keys=seen["order"] == EMPTY)
    arrays = seen["key"], seen["value"]
    return Keys(*arrays, context, pattern, max_length, seen.get("columns"), filled, fits)


def _empty(keys: Keys, max_length: int) -> Tree:
    reach = keys.pattern.reach
    slots = max_length if reach is None else min(reach + 1, max_length)
    shape = (*keys.key.shape[:-3], slots)
    cache = {
        "key": sequences.buffer_like(keys.key.swapaxes(-3, -2), slots),
        "value": sequences.buffer_like(keys.value.swapaxes(-3, -2), slots),
        "order": jnp.full(shape, EMPTY, jnp.int32),
        "length": jnp.int32(0),
    }
    if slots == max_length:
        return cache
    # "extent" holds nothing: its shape makes max_length known while tracing.
    return cache | {"columns": jnp.zeros(shape, jnp.int32), "extent": jnp.zeros((0, max_length))}


def _joined(ring: Tree, chunk: Tree) -> Tree:
    """The entries of a ring, oldest first, and then those of a chunk."""
    order = ring["order"]
    slots = order.shape[-1]
    oldest = order.max(-1, keepdims=True) + 1
    turned = (oldest + inputs.last_axis(jnp.arange(slots), order)) % slots

    def join(old: jax.Array, new: jax.Array) -> jax.Array:
        at, axis = (turned, -1) if old.ndim == order.ndim else (turned[..., None, :, None], -2)
        return jnp.concatenate([jnp.take_along_axis(old, at, axis, mode="clip"), new], axis)

    return {name: join(ring[name], entries) for name, entries in chunk.items()}
