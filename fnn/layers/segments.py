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
    ids = jnp.concatenate([past["id"], jnp.broadcast_to(as_index(ids), shape)], -1)
    known = jnp.concatenate([past["seen"], jnp.ones(shape, bool) if valid is None else valid], -1)
    # Each position takes the id of the latest valid one at or before it.
    ids, seen = jax.lax.associative_scan(
        lambda a, b: (jnp.where(b[1], b[0], a[0]), a[1] | b[1]), (ids, known), axis=len(batch)
    )
    if keep:
        keep({"id": ids[..., -1:], "seen": seen[..., -1:]})
    return Boundaries(valid, seen[..., :-1] & (ids[..., 1:] != ids[..., :-1]))
