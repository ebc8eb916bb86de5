"""What `mask_pad` and `segment_ids` mean to every layer that mixes positions.

A padded position is skipped as if it were absent, wherever it stands. A document is a run of equal
`segment_ids` among the other positions, and may go on from one chunk of a stream to the next.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.core.errors import ShapeError
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.ops.numerics import as_index


class Boundaries(NamedTuple):
    """Two boolean arrays `[*batch, time]`. Each is None if its side input was not given."""

    valid: jax.Array | None  # the positions that are not padding
    starts: jax.Array | None  # the valid positions that begin any document but the first


def boundaries(
    m: Module, batch: Sequence[int], length: int, mask_pad: Any, segment_ids: Any
) -> Boundaries:
    """Checks both side inputs. In a stream, it also refuses a chunk with other batch axes."""
    shape, edge = (*batch, length), (*batch, 1)

    def fresh(_: int = 0) -> dict[str, jax.Array]:
        return {"id": jnp.zeros(edge, int), "seen": jnp.zeros(edge, bool)}

    past, keep = m.stream(fresh) or (None, None)
    if past and past["seen"].shape != edge:
        wanted = list(past["seen"].shape[:-1])
        raise ShapeError(f"got a chunk with batch axes {list(batch)}, but init_cache saw {wanted}")
    valid = None
    if mask_pad is not None:
        valid = jnp.broadcast_to(~inputs.mask(mask_pad, "mask_pad", batch, [length]), shape)
    if segment_ids is None:
        return Boundaries(valid, None)
    past = past or fresh()
    ids = inputs.fitted(inputs.integers(segment_ids, "segment_ids"), "segment_ids", batch, [length])
    ids, seen = jnp.broadcast_to(as_index(ids), shape), jnp.ones(shape, bool)
    steps = jax.lax.broadcasted_iota(jnp.int32, shape, len(batch))
    if valid is not None:  # each position takes the id of the latest valid one at or before it
        latest = jax.lax.cummax(jnp.where(valid, steps, -1), len(batch))
        ids, latest = jnp.broadcast_arrays(ids, latest)  # gives both one sharding
        ids = jnp.where(latest < 0, past["id"], jnp.take_along_axis(ids, latest, -1))
        seen = (latest >= 0) | past["seen"]
    if keep and length:
        keep({"id": ids[..., -1:].astype(int), "seen": seen[..., -1:]})
    id_before, seen_before = (
        jnp.where(steps == 0, past[name], jnp.roll(x, 1, -1))
        for name, x in (("id", ids), ("seen", seen))
    )
    return Boundaries(valid, seen_before & (ids != id_before))


class Counts(NamedTuple):
    """Where each position stands. The arrays are `[*batch, time]`; a batch axis may have size 1."""

    valid: jax.Array | None  # None if there is no padding
    order: jax.Array  # counts valid positions from 0; a padded one repeats the one before, or is -1
    first: jax.Array | None  # the `order` at which its document begins; None stands for 0

    @property
    def positions(self) -> jax.Array:
        """`order`, restarting with each document."""
        return self.order if self.first is None else self.order - self.first

    @property
    def last(self) -> jax.Array:
        """The `order` at which each position's document ends, as far as these positions show."""
        begins = self.positions == 0
        begins = begins if self.valid is None else begins & self.valid
        endless = jnp.iinfo(jnp.int32).max
        ends = jnp.where(begins & (self.order > 0), self.order - 1, endless)
        ends = jnp.concatenate([ends[..., 1:], jnp.full_like(ends[..., :1], endless)], -1)
        return jax.lax.cummin(ends, ends.ndim - 1, reverse=True)


def count_valid(valid: jax.Array) -> jax.Array:
    """The `order` of `Counts`."""
    return jnp.cumsum(valid, -1, dtype=jnp.int32) - 1


def counts(m: Module, batch: Sequence[int], length: int, mask_pad: Any, segment_ids: Any) -> Counts:
    """Counts the positions of a full pass, or goes on counting those of a stream."""
    valid, starts = boundaries(m, batch, length, mask_pad, segment_ids)
    if valid is None:
        order = jnp.expand_dims(jnp.arange(length, dtype=jnp.int32), range(len(batch)))
    else:
        order = count_valid(valid)
    edge = (*batch, 1)
    past, keep = m.stream(
        lambda _: {"count": jnp.zeros(edge, jnp.int32), "first": jnp.zeros(edge, jnp.int32)}
    ) or (None, None)
    first = None
    if past:
        order = past["count"] + order
        first = jnp.broadcast_to(past["first"], order.shape)
    if starts is not None:
        first = jax.lax.cummax(jnp.where(starts, order, 0 if first is None else first), len(batch))
    if keep and length and first is not None:
        keep({"count": order[..., -1:] + 1, "first": first[..., -1:]})
    return Counts(valid, order, first)
