"""Reductions for CPU paths.

In JAX 0.10, XLA writes the whole operand of a long reduction to memory before it starts. Combining
slices is elementwise, so it fuses with whatever makes the operand, and leaves a fraction to write.
Later versions fuse the reduction itself, and would write each slice.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

FOLDS = 8
_WINS = jax.__version_info__ < (0, 11)
_FUSED_LENGTH = 32  # XLA fuses a reduction of up to this many terms itself


def _folded(op: Any, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    pieces = [x]
    if _WINS and any(x.shape[axis] > _FUSED_LENGTH for axis in axes):
        axis = next(axis for axis in axes if x.shape[axis] >= FOLDS)
        width = x.shape[axis] // FOLDS
        *slices, rest = jnp.split(x, [width * (n + 1) for n in range(FOLDS)], axis)
        pieces = [functools.reduce(op, slices), rest]
    return functools.reduce(op, [op.reduce(p, axes, keepdims=True) for p in pieces if p.size])


#: `(x, axes)` to `x.sum(axes, keepdims=True)`, and likewise for the maximum.
folded_sum = functools.partial(_folded, jnp.add)
folded_max = functools.partial(_folded, jnp.maximum)
