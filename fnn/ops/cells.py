"""What each recurrent layer does with one position, after the two affine maps."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from fnn.ops import linear

Carry = tuple[jax.Array, ...]  # the hidden state comes first
Gates = list[jax.Array]  # each as wide as the hidden state
Function = Callable[[jax.Array], jax.Array]


class Affine(NamedTuple):
    """A map that multiplies in its weight's dtype, and gives that of its input."""

    weight: jax.Array
    bias: jax.Array | None

    def __call__(self, x: jax.Array) -> jax.Array:
        # The cast is repeated, not saved. On a CPU, each step of a loop that stacks 16-bit floats
        # converts the whole stack, which takes time in the square of the length.
        def run(x: jax.Array) -> jax.Array:
            return linear.plain(False, x.astype(self.weight.dtype), *self).astype(x.dtype)

        return run(x) if x.dtype == self.weight.dtype else jax.checkpoint(run, prevent_cse=False)(x)

    def columns(self, which: slice) -> "Affine":
        return jax.tree.map(lambda x: x[..., which], self)


class Cell(Protocol):
    """Gives the next carry. It is a pytree, since an activation may have parameters.

    The first `summed_gates` are sums of the two maps. A further one comes as two: the input's
    part, then the hidden state's if that map has one.
    """

    summed_gates: ClassVar[int]

    def __call__(self, carry: Carry, gates: Gates) -> Carry: ...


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
    summed_gates: ClassVar[int] = 1

    def __call__(self, carry: Carry, gates: Gates) -> Carry:
        return (_clipped(self.hidden_activation(gates[0]), self.clip),)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GruCell:
    """Gates are in the order reset, update, candidate.

    Where the reset gate comes before the candidate's map, that map is `candidate`, and no part of
    the hidden state's map.
    """

    gate_activation: Function
    hidden_activation: Function
    candidate: Affine | None
    clip: float | None = _static()
    summed_gates: ClassVar[int] = 2

    def __call__(self, carry: Carry, gates: Gates) -> Carry:
        [hidden], (reset, update) = carry, map(self.gate_activation, gates[:2])
        recalled = reset * gates[3] if self.candidate is None else self.candidate(reset * hidden)
        new = self.hidden_activation(gates[2] + recalled)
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
    summed_gates: ClassVar[int] = 4

    def __call__(self, carry: Carry, gates: Gates) -> Carry:
        write, read = self.gate_activation(gates[0]), self.gate_activation(gates[-1])
        keep = 1 - write if self.input_forget else self.gate_activation(gates[1])
        cell = _clipped(keep * carry[1] + write * self.cell_activation(gates[-2]), self.clip)
        return read * self.hidden_activation(cell), cell
