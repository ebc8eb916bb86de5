"""Recurrent layers, in one direction or both."""

import functools
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from fnn.core.apply import Apply
from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import Positive, Size
from fnn.core.initializers import Initializer, Orthogonal, XavierNormal
from fnn.core.module import Module
from fnn.core.parts import Param, Tree
from fnn.layers import inputs, segments
from fnn.layers.activation import Activation, Sigmoid, Tanh
from fnn.layers.linear import bias_param
from fnn.ops.cells import Affine, Carry, Cell, GruCell, LstmCell, RnnCell
from fnn.ops.recurrent import recur

__all__ = ["BiGru", "BiLstm", "BiRnn", "Gru", "Lstm", "Rnn"]


class _Recurrent(Config, abstract=True):
    """What the six layers share. A subclass gives its fields, its gates and its cell."""

    d_input: Size
    d_hidden: Size
    _: KW_ONLY
    bias: bool = True
    return_carry: bool = False
    clip: Positive | None = None
    initializer: Initializer = XavierNormal()
    batch_first: bool = True

    _gates = 1
    _carry_arrays = 1

    def _directions(self) -> dict[str, bool]:
        """Whether each pass is reversed, by the name of its parameters. A lone pass has none."""
        return {"forwards": False, "backwards": True}

    def _cell(self, activations: Tree, hidden_map: Affine) -> tuple[Cell, Affine]:
        """The cell, and the map of the hidden state that it is to be given."""
        return RnnCell(**activations, clip=self.clip), hidden_map

    def parts(self) -> dict[str, Any]:
        maps = {"input": self._map(self.d_input), "hidden": self._map(self.d_hidden)}
        one_pass = {**maps, **super().parts()}
        names = self._directions()
        return one_pass if len(names) == 1 else dict.fromkeys(names, one_pass)

    def _map(self, fan_in: int) -> dict[str, Param | None]:
        """The gates side by side, each drawn as a `Linear` of its own would be."""
        fans: dict[str, Any] = {"fan_in": fan_in, "fan_out": self.d_hidden}
        width, draw = self._gates * self.d_hidden, self.initializer
        per_gate = functools.partial(_draw_each_gate, draw, self._gates)
        return {
            "weight": Param(
                (fan_in, width), per_gate if isinstance(draw, Orthogonal) else draw, **fans
            ),
            "bias": bias_param(width, draw, **fans) if self.bias else None,
        }

    def forward(
        self,
        m: Module,
        x: jax.Array,
        carry: Any = None,
        /,  # as a side input, one carry would reach every recurrent layer of a model
        *,
        mask_pad: Any = None,
        reset: Any = None,
        segment_ids: Any = None,
    ) -> Any:
        directions = self._directions()
        if any(directions.values()):
            inputs.refuse_streaming(m, "it reads the sequence from its end")
        x = inputs.floats(x, "time", self.d_input)
        x = x if self.batch_first else jnp.moveaxis(x, 0, -2)
        x = x.astype(jnp.result_type(x, _part(m, next(iter(directions)), "input")["weight"]))
        valid, starts = _boundaries(m, x, mask_pad, reset, segment_ids)
        carry, keep = _resume(m, self._first_carry(x, carry))
        passes = []
        for index, (name, reverse) in enumerate(directions.items()):
            own = tuple(jnp.split(part, len(directions), -1)[index] for part in carry)
            input_map, hidden_map = (_affine(_part(m, name, of), x) for of in ("input", "hidden"))
            activations = {field: _activation(m, name, field) for field in super().parts()}
            cell, hidden_map = self._cell(activations, hidden_map)
            passes.append(recur(cell, x, input_map, hidden_map, own, valid, starts, reverse))
        y, carry = jax.tree.map(lambda *halves: jnp.concatenate(halves, -1), *passes)
        keep(carry)
        y = y if self.batch_first else jnp.moveaxis(y, -2, 0)
        carry = tuple(part.astype(y.dtype) for part in carry)
        return (y, carry if len(carry) > 1 else carry[0]) if self.return_carry else y

    def _first_carry(self, x: jax.Array, given: Any) -> Carry:
        """The carry as arrays `[*batch, width]` of at least float32."""
        batch, width = x.shape[:-2], self.d_hidden * len(self._directions())
        zeros = jnp.zeros((*batch, width), jnp.promote_types(x.dtype, jnp.float32))
        if given is None:
            return (zeros,) * self._carry_arrays
        if self._carry_arrays == 1:
            given = [given]
        elif not isinstance(given, tuple | list) or len(given) != self._carry_arrays:
            raise ShapeError(f"got {describe(given)} as the carry, wanted a pair (hidden, cell)")
        parts = (inputs.floats(part, name="carry").astype(zeros.dtype) for part in given)
        return tuple(zeros + inputs.fitted(part, "the carry", batch, [width]) for part in parts)

    def _to_burn(self, struct: dict[str, Any]) -> Any:
        # Burn's fields in Burn's order, then those that it lacks.
        return {name: struct[name] for name in _JSON_ORDER if name in struct} | struct


_JSON_ORDER = (
    *("d_input", "d_hidden", "bias", "clip", "reset_after", "initializer", "batch_first"),
    *("reverse", "input_forget", "gate_activation", "cell_activation", "hidden_activation"),
)


def _draw_each_gate(draw: Initializer, gates: int, key: Any, shape: Any, dtype: Any) -> jax.Array:
    block = shape[0], shape[1] // gates
    return jnp.concatenate([draw(own, block, dtype) for own in jax.random.split(key, gates)], 1)


def _part(m: Module, direction: str, name: str) -> Any:
    return (m[direction] if direction else m)[name]


def _affine(arrays: Tree, x: jax.Array) -> Affine:
    return jax.tree.map(lambda a: a.astype(x.dtype), Affine(arrays["weight"], arrays.get("bias")))


def _activation(m: Module, direction: str, name: str) -> Partial:
    """A child as a function that is also a pytree of its parameters."""
    apply, params, _ = m.unbind(f"{direction}/{name}" if direction else name)
    if jax.tree.leaves(apply):
        raise ConfigError(f"{name} takes a side input, but it sees one position at a time")
    return Partial(_activate, apply, params)


def _activate(apply: Apply, params: Tree, x: jax.Array) -> jax.Array:
    rows = x.reshape(-1, x.shape[-1]) if params else x  # PRelu looks for its channels on axis 1
    y = apply(params, rows)
    if getattr(y, "shape", None) != rows.shape:
        raise ShapeError(f"an activation gave {describe(y)}, wanted shape {list(rows.shape)}")
    return y.reshape(x.shape).astype(x.dtype)


def _boundaries(m: Module, x: jax.Array, mask_pad: Any, reset: Any, segment_ids: Any) -> Any:
    """`segments.boundaries` of `x [..., time, features]`, with each reset a start."""
    *batch, length, _ = x.shape
    valid, starts = segments.boundaries(m, batch, length, mask_pad, segment_ids)
    if reset is not None:
        if (reset := inputs.array(reset, "reset")).dtype != bool:
            raise ShapeError(f"got {describe(reset)} as reset, wanted booleans")
        reset = jnp.broadcast_to(inputs.fitted(reset, "reset", batch, [length]), (*batch, length))
        reset = reset if valid is None else reset & valid
        starts = reset if starts is None else starts | reset
    return valid, starts


def _resume(m: Module, first: Carry) -> tuple[Carry, Any]:
    """The carry at which a stream stopped, or else `first`, and a function that keeps the next."""

    def cache(carry: Carry, begun: bool = True) -> Tree:
        return {"carry": jnp.stack(carry, -2), "begun": jnp.asarray(begun)}

    stream = m.stream(lambda _: cache(first, begun=False))
    if stream is None:
        return first, lambda carry: None
    past, keep = stream
    carry = jnp.where(past["begun"], past["carry"], jnp.stack(first, -2))
    return tuple(jnp.unstack(carry, axis=-2)), lambda carry: keep(cache(carry))


class _OneWay(_Recurrent, abstract=True):
    _: KW_ONLY
    reverse: bool = False

    def _directions(self) -> dict[str, bool]:
        return {"": self.reverse}


class _Rnn(_Recurrent, abstract=True):
    _: KW_ONLY
    hidden_activation: Activation = Tanh()


class _Gru(_Recurrent, abstract=True):
    _: KW_ONLY
    reset_after: bool = True
    gate_activation: Activation = Sigmoid()
    hidden_activation: Activation = Tanh()

    _gates = 3

    def _cell(self, activations: Tree, hidden_map: Affine) -> tuple[Cell, Affine]:
        candidate, edge = None, 2 * self.d_hidden
        if not self.reset_after:
            candidate = hidden_map.columns(slice(edge, None))
            hidden_map = hidden_map.columns(slice(edge))
        return GruCell(**activations, candidate=candidate, clip=self.clip), hidden_map


class _Lstm(_Recurrent, abstract=True):
    _: KW_ONLY
    input_forget: bool = False
    gate_activation: Activation = Sigmoid()
    cell_activation: Activation = Tanh()
    hidden_activation: Activation = Tanh()

    _carry_arrays = 2

    @property
    def _gates(self) -> int:  # type: ignore[override]
        return 3 if self.input_forget else 4

    def _cell(self, activations: Tree, hidden_map: Affine) -> tuple[Cell, Affine]:
        return LstmCell(**activations, input_forget=self.input_forget, clip=self.clip), hidden_map


class Rnn(_Rnn, _OneWay):
    """`h = hidden_activation(input(x) + hidden(h))`, called as `Lstm` is. Its carry is `h`."""


class Gru(_Gru, _OneWay):
    """PyTorch's gated recurrent unit, called as `Lstm` is. Its carry is the hidden state.

    `reset_after=False` applies the reset gate to the hidden state, before the candidate's map.
    """


class Lstm(_Lstm, _OneWay):
    """Long short-term memory: `[..., time, d_input]` to `[..., time, d_hidden]`.

    An optional second input is the first carry, `(hidden, cell)`, each `[..., d_hidden]`.
    `return_carry=True` gives `(sequence, last carry)`. Three side inputs are `[..., time]`:
    `mask_pad` skips positions, which give zeros; `reset` and a change in `segment_ids` start a new
    sequence from a carry of zeros. `clip` bounds the cell, and `input_forget=True` forgets as much
    as it writes. `batch_first=False` puts time first in the input and the output alone.

    >>> params, apply = fnn.Lstm(3, 5, return_carry=True).init(jax.random.key(0))
    >>> y, (hidden, cell) = apply(params, jnp.ones((2, 7, 3)))
    >>> y.shape, hidden.shape
    ((2, 7, 5), (2, 5))
    """


class BiRnn(_Rnn):
    """An `Rnn` in each direction. Outputs and carries are `2 * d_hidden` wide, forwards first."""


class BiGru(_Gru):
    """A `Gru` in each direction. Outputs and carries are `2 * d_hidden` wide, forwards first."""


class BiLstm(_Lstm):
    """An `Lstm` in each direction. Outputs and carries are `2 * d_hidden` wide, forwards first."""
