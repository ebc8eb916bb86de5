"""Sums for CPU paths.

XLA's CPU backend writes the whole operand of a long sum to memory before it adds. A sum of slices
is elementwise, so it fuses with whatever makes the operand, and leaves a fraction to write.
"""

import functools

import jax
import jax.numpy as jnp

FOLDS = 8
_FUSED_LENGTH = 32  # XLA fuses a sum of up to this many terms itself


def folded_sum(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """`x.sum(axes, keepdims=True)`."""
    if all(x.shape[axis] <= _FUSED_LENGTH for axis in axes):
        return x.sum(axes, keepdims=True)
    axis = next(axis for axis in axes if x.shape[axis] >= FOLDS)
    width = x.shape[axis] // FOLDS
    *slices, rest = jnp.split(x, [width * (n + 1) for n in range(FOLDS)], axis)
    return functools.reduce(jnp.add, slices).sum(axes, keepdims=True) + rest.sum(
        axes, keepdims=True
    )
