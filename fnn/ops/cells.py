"""What each recurrent layer does with one position, given its two affine maps.

A cell is a pytree, since an activation may have parameters. It is called with the carry, a tuple
whose first array is the hidden state, and with the maps of the input and of that state.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnn.ops.linear import linear

Carry = tuple[jax.Array, ...]
Function = Callable[[jax.Array], jax.Array]
Cell = Callable[[Carry, jax.Array, jax.Array], Carry]


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


def _clipped(x: jax.Array, clip: float | None) -> jax.Array:
    # At the bound itself the gradient passes, as in PyTorch; jnp.clip would halve it.
    return x if clip is None else jnp.where(jnp.abs(x) > clip, jnp.sign(x) * clip, x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RnnCell:
    hidden_activation: Function
    clip: float | None = _static()

    def __call__(self, carry: Carry, of_input: jax.Array, of_hidden: jax.Array) -> Carry:
        return (_clipped(self.hidden_activation(of_input + of_hidden), self.clip),)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GruCell:
    """Gates are in the order reset, update, candidate.

    Where the reset gate comes before the candidate's map, `of_hidden` holds the two gates alone,
    and `candidate` is that map's weight and bias.
    """

    gate_activation: Function
    hidden_activation: Function
    candidate: tuple[jax.Array, jax.Array | None] | None
    clip: float | None = _static()

    def __call__(self, carry: Carry, of_input: jax.Array, of_hidden: jax.Array) -> Carry:
        [hidden], ours = carry, jnp.split(of_input, 3, -1)
        theirs = jnp.split(of_hidden, 3 if self.candidate is None else 2, -1)
        reset, update = (self.gate_activation(ours[i] + theirs[i]) for i in range(2))
        if self.candidate is None:
            recalled = reset * theirs[2]
        else:
            recalled = linear((reset * hidden).astype(self.candidate[0].dtype), *self.candidate)
        new = self.hidden_activation(ours[2] + recalled)
        return (_clipped((1 - update) * new + update * hidden, self.clip),)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LstmCell:
    """Gates are in the order input, forget, candidate, output; `input_forget` has no second."""

    gate_activation: Function
    cell_activation: Function
    hidden_activation: Function
    input_forget: bool = _static()
    clip: float | None = _static()

    def __call__(self, carry: Carry, of_input: jax.Array, of_hidden: jax.Array) -> Carry:
        gates = jnp.split(of_input + of_hidden, 4 - self.input_forget, -1)
        write, read = self.gate_activation(gates[0]), self.gate_activation(gates[-1])
        keep = 1 - write if self.input_forget else self.gate_activation(gates[1])
        cell = _clipped(keep * carry[1] + write * self.cell_activation(gates[-2]), self.clip)
        return read * self.hidden_activation(cell), cell
