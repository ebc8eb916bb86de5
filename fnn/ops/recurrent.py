"""The one loop behind every recurrent layer."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.ops import linear
from fnn.ops.cells import Affine, Carry, Cell, Gates
from fnn.ops.numerics import widen
from fnn.ops.tuning import Tuned, is_large

MIN_LENGTH = 2
MIN_ELEMENTS = 64  # of one hidden state, over the whole batch

# Arrays of whole gates side by side: the summed ones, then any that stay apart, the input's first.
# So `[:2]` are all of the input's map, and `[::2]` all of the hidden state's.
Blocks = list[jax.Array]


class Flags(NamedTuple):
    """Booleans `[..., time, 1]`, or None."""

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
    """The hidden states `[..., time, hidden]` of `x [..., time, features]`, and the last carry.

    `valid` and `starts` are `[..., time]`. A position that is not valid is skipped and gives zeros.
    No carry crosses the boundary in front of a start. The carry is at least float32.
    """
    if reverse and starts is not None:
        starts = _ends(starts, jnp.ones_like(starts) if valid is None else valid)
    flags = Flags(*(None if flag is None else flag[..., None] for flag in (valid, starts)))
    x = x if flags.valid is None else jnp.where(flags.valid, x, 0)
    large = is_large(x.shape[-2], MIN_LENGTH) and is_large(carry[0].size, MIN_ELEMENTS)
    loop = _tuned if large else plain
    y, carry = _parted(loop(reverse, x, input_map, hidden_map, carry, cell, flags), len(carry))
    return y.astype(x.dtype), carry


def _ends(starts: jax.Array, valid: jax.Array) -> jax.Array:
    """The valid positions whose next valid position is a start."""

    def step(pending: jax.Array, now: Any) -> Any:
        start, valid = now
        return jnp.where(valid, start, pending), pending & valid

    steps = jnp.moveaxis(starts, -1, 0), jnp.moveaxis(valid, -1, 0)
    _, ends = jax.lax.scan(step, jnp.zeros_like(starts.any(-1)), steps, reverse=True)
    return jnp.moveaxis(ends, 0, -1)


def _joined(y: jax.Array, carry: Carry) -> jax.Array:
    """Both results as the one array that a tuned op gives. XLA cancels this against `_parted`."""
    return jnp.concatenate([y, jnp.stack(carry, -2)], -2)


def _parted(joined: jax.Array, parts: int) -> tuple[jax.Array, Carry]:
    return joined[..., :-parts, :], tuple(jnp.unstack(joined[..., -parts:, :], axis=-2))


def _cleared(carry: Carry, flags: Flags) -> Carry:
    return carry if flags.fresh is None else tuple(jnp.where(flags.fresh, 0, x) for x in carry)


def _cut(cell: Cell, x: jax.Array, carry: Carry) -> Blocks:
    """The columns of a map that are summed with the other map's, and then any that are not."""
    edge = cell.summed_gates * carry[0].shape[-1]
    return jnp.split(x, [edge], -1) if x.shape[-1] > edge else [x]


def _merged(cell: Cell, of_input: Blocks, hidden_map: Affine, carry: Carry) -> Blocks:
    summed, *apart = _cut(cell, hidden_map(carry[0]), carry)
    return [of_input[0] + summed, *of_input[1:], *apart]


def _gates(blocks: Blocks, carry: Carry) -> Gates:
    return [gate for x in blocks for gate in jnp.split(x, x.shape[-1] // carry[0].shape[-1], -1)]


def _advance(flags: Flags, cell: Cell, carry: Carry, gates: Gates) -> tuple[Carry, jax.Array]:
    """The next carry and the output."""
    new = cell(carry, gates)
    if flags.valid is None:
        return new, new[0]
    kept = tuple(jnp.where(flags.valid, a, b) for a, b in zip(new, carry, strict=True))
    return kept, jnp.where(flags.valid, new[0], 0)


def plain(
    reverse: bool,
    x: jax.Array,
    input_map: Affine,
    hidden_map: Affine,
    carry: Carry,
    cell: Cell,
    flags: Flags,
) -> jax.Array:
    def step(carry: Carry, now: Any) -> Any:
        of_input, flags = now
        carry = _cleared(carry, flags)
        blocks = _merged(cell, _cut(cell, of_input, carry), hidden_map, carry)
        return _advance(flags, cell, carry, _gates(blocks, carry))

    x, flags = jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), (x, flags))
    of_inputs = widen(linear.linear(x, *input_map))
    # A scan's carry must start out sharded as the steps leave it.
    zero = jnp.zeros_like(of_inputs.sum((0, -1))[..., None])
    carry = tuple(part + zero for part in carry)
    carry, y = jax.lax.scan(step, carry, (of_inputs, flags), reverse=reverse)
    return _joined(jnp.moveaxis(y, 0, -2), carry)


# Wins by leaving one product in each loop, where stock code also adds to the weights' gradients at
# every step, and by touching little memory. Nothing is turned to put time first, and the same
# buffers hold the input's map, then the gates, then their gradients. A step reads the next one's
# rows of them after its own write: XLA would otherwise fuse that read into the cell, and not
# vectorise the result. Everything is at least float32, for the reason given in `Affine`.


def _at(buffers: Any, time: Any) -> Any:
    """One position of each `[..., time, columns]`. Past either end it gives the nearest."""

    def read(x: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(
            x, time, x.ndim - 2, False, allow_negative_indices=False
        )

    return jax.tree.map(read, buffers)


def _put(buffer: jax.Array, x: jax.Array, time: jax.Array, column: int = 0) -> jax.Array:
    start = [jnp.asarray(i, time.dtype) for i in (*[0] * (x.ndim - 1), time, column)]
    return jax.lax.dynamic_update_slice(
        buffer, x[..., None, :], start, allow_negative_indices=False
    )


def _rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _forward(reverse: bool, *arrays: Any) -> Any:
    x, input_map, hidden_map, carry, cell = jax.tree.map(widen, arrays[:-1])
    flags, length = arrays[-1], x.shape[-2]

    def step(state: Any, time: jax.Array) -> Any:
        (carry, buffers, of_input), now = state, _at(flags, time)
        carry = _cleared(carry, now)
        if input_map.bias is not None:
            biases = _cut(cell, jnp.expand_dims(input_map.bias, range(x.ndim - 2)), carry)
            of_input = list(map(jnp.add, of_input, biases))
        blocks = _merged(cell, of_input, hidden_map, carry)
        new, y = _advance(now, cell, carry, _gates(blocks, carry))
        buffers = jax.tree.map(functools.partial(_put, time=time), buffers, (y, carry, blocks))
        return (new, buffers, _at(buffers[2][:2], time - 1 if reverse else time + 1)), None

    blank = jnp.zeros((*x.shape[:-1], carry[0].shape[-1]), x.dtype)
    weights = _cut(cell, input_map.weight, carry)
    mapped = [(_rows(x) @ weight).reshape(*x.shape[:-1], -1) for weight in weights]
    apart = [blank for _ in _cut(cell, hidden_map.weight, carry)[1:]]
    buffers = blank, (blank,) * len(carry), mapped + apart
    state = carry, buffers, _at(mapped, length - 1 if reverse else 0)
    state, _ = jax.lax.scan(step, state, jnp.arange(length), reverse=reverse)
    carry, (y, carries, gates), _ = state
    return _joined(y, carry), [*carries, *gates]


def _backward(reverse: bool, arrays: Any, _: Any, saved: Any, d_joined: jax.Array) -> Any:
    x, input_map, hidden_map, first, cell = jax.tree.map(widen, arrays[:-1])
    flags, length = arrays[-1], x.shape[-2]
    carries, buffers = tuple(saved[: len(first)]), saved[len(first) :]
    dy, d_last = _parted(d_joined, len(first))
    # Without the barrier, XLA moves these slices into the loop.
    hidden_weights = jax.lax.optimization_barrier(_cut(cell, hidden_map.weight, first))

    def step(state: Any, time: jax.Array) -> Any:
        d_carry, d_cell, buffers, blocks = state
        now, carry, d_output = _at((flags, carries, dy), time)
        _, pull = jax.vjp(functools.partial(_advance, now), cell, carry, _gates(blocks, carry))
        d_own, (d_hidden, *d_rest), d_gates = pull((d_carry, d_output))
        d_cell = jax.tree.map(jnp.add, d_cell, d_own)
        buffers, supply = list(buffers), iter(d_gates)
        for index, block in enumerate(blocks):  # gate by gate: a concatenation is not vectorised
            for column in range(0, block.shape[-1], d_hidden.shape[-1]):
                buffers[index] = _put(buffers[index], next(supply), time, column)
        d_hidden += _pulled(_at(buffers[::2], time), hidden_weights)
        blocks = _at(buffers, time + 1 if reverse else time - 1)
        return (_cleared((d_hidden, *d_rest), now), d_cell, buffers, blocks), None

    last = _at(buffers, 0 if reverse else length - 1)
    state = d_last, jax.tree.map(jnp.zeros_like, cell), buffers, last
    state, _ = jax.lax.scan(step, state, jnp.arange(length), reverse=not reverse)
    d_first, d_cell, buffers, _ = state
    buffers = [_rows(buffer) for buffer in buffers]
    gradients = (
        _pulled(buffers[:2], _cut(cell, input_map.weight, first)).reshape(x.shape),
        _map_gradient(input_map, _rows(x), buffers[:2]),
        _map_gradient(hidden_map, _rows(carries[0]), buffers[::2]),
        d_first,
        d_cell,
    )
    return jax.tree.map(lambda d, x: d.astype(x.dtype), gradients, arrays[:-1])


def _pulled(d_blocks: Blocks, weights: Blocks) -> jax.Array:
    """The gradient of a map's input."""
    pairs = zip(d_blocks, weights, strict=True)
    return functools.reduce(jnp.add, (linear.plain(True, d, weight, None) for d, weight in pairs))


def _map_gradient(affine: Affine, x: jax.Array, d_blocks: Blocks) -> Affine:
    turned = jax.lax.optimization_barrier(x.T)  # as in `linear.outer_sum`, but once for all blocks
    d_bias = None if affine.bias is None else jnp.concatenate([d.sum(0) for d in d_blocks])
    return Affine(jnp.concatenate([turned @ d for d in d_blocks], 1), d_bias)


_tuned = Tuned(plain, _forward, _backward, inexact=5)
