"""The one loop behind every recurrent layer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.ops.cells import Carry, Cell
from fnn.ops.linear import linear
from fnn.ops.numerics import widen


class Affine(NamedTuple):
    weight: jax.Array
    bias: jax.Array | None


class Flags(NamedTuple):
    """Booleans `[time, ..., 1]`, or None."""

    valid: jax.Array | None  # the positions that are not skipped
    fresh: jax.Array | None  # the valid positions at which the carry is cleared first


def recur(
    cell: Cell,
    x: jax.Array,
    input_map: Affine,
    hidden_map: Affine,
    carry: Carry,
    valid: jax.Array | None,
    starts: jax.Array | None,
    reverse: bool,
) -> tuple[jax.Array, Carry]:
    """The hidden states `[time, ..., hidden]` of `x [time, ..., features]`, and the last carry.

    `valid` and `starts` are `[time, ...]`. A position that is not valid is skipped and gives zeros.
    No carry crosses the boundary in front of a start. The carry is at least float32.
    """
    if reverse and starts is not None:
        starts = _ends(starts, jnp.ones_like(starts) if valid is None else valid)
    flags = Flags(*(None if flag is None else flag[..., None] for flag in (valid, starts)))
    x = x if flags.valid is None else jnp.where(flags.valid, x, 0)
    return plain(reverse, cell, x, input_map, hidden_map, carry, flags)


def _ends(starts: jax.Array, valid: jax.Array) -> jax.Array:
    """The valid positions whose next valid position is a start."""

    def step(pending: jax.Array, flags: Any) -> Any:
        return jnp.where(flags[1], flags[0], pending), pending & flags[1]

    return jax.lax.scan(step, jnp.zeros_like(starts.any(0)), (starts, valid), reverse=True)[1]


def plain(
    reverse: bool,
    cell: Cell,
    x: jax.Array,
    input_map: Affine,
    hidden_map: Affine,
    carry: Carry,
    flags: Flags,
) -> tuple[jax.Array, Carry]:
    def step(carry: Carry, now: Any) -> Any:
        of_input, (valid, fresh) = now
        if fresh is not None:
            carry = tuple(jnp.where(fresh, 0, part) for part in carry)
        of_hidden = linear(carry[0].astype(x.dtype), *hidden_map)
        new = cell(carry, widen(of_input), widen(of_hidden))
        if valid is None:
            return new, new[0].astype(x.dtype)
        kept = tuple(jnp.where(valid, a, b) for a, b in zip(new, carry, strict=True))
        return kept, jnp.where(valid, new[0], 0).astype(x.dtype)

    of_inputs = linear(x, *input_map)
    # A scan's carry must start out sharded as the steps leave it.
    zero = jnp.zeros_like(of_inputs.sum((0, -1))[..., None])
    carry, y = jax.lax.scan(
        step, tuple(part + zero for part in carry), (of_inputs, flags), reverse=reverse
    )
    return y, carry
