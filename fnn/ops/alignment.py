"""Losses that sum over every alignment of a label sequence with a sequence of frames.

Both walk a lattice in log space. A state that cannot be reached holds a huge finite number, which
keeps every derivative finite where -inf would not.
"""

import functools

import jax
import jax.numpy as jnp

_NEVER = -1e30


def is_impossible(losses: jax.Array) -> jax.Array:
    """Whether no alignment has any probability."""
    return losses > -_NEVER / 2


def ctc(
    blank: int, logits: jax.Array, labels: jax.Array, frames: jax.Array, lengths: jax.Array
) -> jax.Array:
    """Of `logits [..., T, classes]` and `labels [..., U]`, up to `frames` and `lengths`."""
    active = _positions(logits[..., 0]) < frames[..., None]
    log_p = jax.nn.log_softmax(jnp.where(active[..., None], logits, 0))
    # The states are the labels, with a blank before, between and after them.
    states = _padded(labels, blank, 1, min(1, labels.shape[-1]), 1)
    skips = jnp.where(states == _shifted(states, 2, blank), _NEVER, 0).astype(log_p.dtype)
    # Whole rows of time, so that the gradient's scatter adds vectors and not single numbers.
    emitted = _floored(jnp.take_along_axis(log_p.mT, states[..., None], -2, mode="clip")).mT

    @functools.partial(jax.checkpoint, prevent_cse=False)  # saves one lattice, and not several
    def step(alpha: jax.Array, frame: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        emitted, active = frame
        arrived = _log_sum(alpha, _shifted(alpha, 1), _shifted(alpha, 2) + skips)
        return jnp.where(active[..., None], arrived + emitted, alpha), None

    steps = jnp.moveaxis(emitted, -2, 0), jnp.moveaxis(active, -1, 0)
    alpha, _ = jax.lax.scan(step, _start(emitted), steps)
    return -_log_sum(_pick(alpha, 2 * lengths), _pick(_shifted(alpha, 1), 2 * lengths))


def transducer(
    blank: int,
    normalise: bool,
    scores: jax.Array,
    labels: jax.Array,
    frames: jax.Array,
    lengths: jax.Array,
) -> jax.Array:
    """Of `scores [..., T, U + 1, classes]` and `labels [..., U]`, likewise.

    Each step crosses one diagonal of the lattice, so there are `T + U` steps and not `T * U`.
    """
    grid = scores[..., 0]
    active = (_positions(grid, -2) < frames[..., None, None]) & (
        _positions(grid) <= lengths[..., None, None]
    )
    scores = jnp.where(active[..., None], scores, 0)
    following = _padded(labels, blank, 0, 1)
    moves = jnp.stack([jnp.full_like(following, blank), following], -1)
    log_p = jnp.take_along_axis(scores, moves[..., None, :, :], -1, mode="clip")
    if normalise:
        log_p -= jax.nn.logsumexp(scores, -1, keepdims=True)
    log_p = jnp.where(active[..., None], _floored(log_p), _NEVER)
    blanks, emitted = _diagonals(log_p[..., 0]), _diagonals(log_p[..., 1])

    def step(alpha: jax.Array, diagonal: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        blanks, emitted, index = diagonal
        arrived = _log_sum(alpha + blanks, _shifted(alpha + emitted, 1))
        return jnp.where((index < frames + lengths)[..., None], arrived, alpha), None

    alpha, _ = jax.lax.scan(step, _start(grid), (blanks, emitted, jnp.arange(blanks.shape[0])))
    return -_pick(alpha, lengths)


def _diagonals(grid: jax.Array) -> jax.Array:
    """`[..., T, U]` as `[T + U - 1, ..., U]`, in which `[n, ..., u]` is `grid[..., n - u, u]`."""
    *batch, frames, width = grid.shape
    count = frames + width - 1
    # Rows that are read back one element shorter each slip one place further.
    rows = _padded(jnp.swapaxes(grid, -1, -2), _NEVER, 0, width)
    flat = rows.reshape(*batch, width * (count + 1))[..., : width * count]
    return jnp.moveaxis(flat.reshape(*batch, width, count), -1, 0)


def _positions(x: jax.Array, axis: int = -1) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim)


def _start(grid: jax.Array) -> jax.Array:
    """The first `alpha [..., states]` of a lattice `[..., T, states]`: all mass on state 0."""
    zeros = jnp.zeros_like(grid[..., 0, :])
    return jnp.where(_positions(zeros) == 0, zeros, _NEVER)


def _padded(x: jax.Array, fill: float, before: int, after: int, between: int = 0) -> jax.Array:
    widths = [(0, 0, 0)] * (x.ndim - 1) + [(before, after, between)]
    return jax.lax.pad(x, jnp.array(fill, x.dtype), widths)


def _shifted(x: jax.Array, by: int, fill: float = _NEVER) -> jax.Array:
    return _padded(x, fill, by, -by)


def _floored(log_p: jax.Array) -> jax.Array:
    return jnp.where(log_p < _NEVER, _NEVER, log_p)


def _pick(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.where(_positions(x) == index[..., None], x, 0).sum(-1)


def _log_sum(*terms: jax.Array) -> jax.Array:
    top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, terms))
    return top + jnp.log(functools.reduce(jnp.add, [jnp.exp(term - top) for term in terms]))
