"""Finds where a NaN or an infinity came from.

The graph is run with a note on each array: who is to blame for its NaNs, and for its infinities.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ir import text
from fnn.ir.graph import Graph, is_traced, title, trace
from fnn.ir.nodes import Node, Tensor
from fnn.ir.records import OperationDescription
from fnn.ir.replay import Iterations, Replay

# Where an infinity ends in one of these, a finite result is likely wrong. Where it ends in an
# exponential, a maximum, a comparison or a selection, it has done a mask's job.
_HIDING = frozenset({"Div", "Recip", "PowfScalar", "Powf", "Tanh", "Erf", "IntoInt", "logistic"})

# These mix elements, so that an infinity which comes out of them is a mask's no longer.
_MIXING = ("Matmul", "Conv", "Deformable", "Sum", "Prod", "AvgPool", "Adaptive", "dot", "conv")

# An infinity of these is new wherever the operands are finite, even beside a mask's.
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Exp", "Log", "Powf", "Recip", "Cast")


@dataclasses.dataclass(frozen=True)
class Finding:
    """The operation that made a NaN or an infinity, and the layer in which it ran.

    `iterations` holds the index of each enclosing loop. If the value came in with the arguments,
    `argument` names the array, and the operation is the first that passed it on.
    """

    kind: Literal["nan", "inf"]
    path: str
    layer: str
    operation: OperationDescription | None
    backward: bool
    iterations: Iterations
    argument: str | None = None

    def __str__(self) -> str:
        what = "NaN" if self.kind == "nan" else "an infinity"
        if self.operation is None:
            return text.printable(f"{self.argument} holds {what}")
        where = f"{self.path} ({self.layer})" if self.path else self.layer or "outside any layer"
        did = f"read {what} from {self.argument}" if self.argument else f"made {what}"
        steps = f", at step {', '.join(map(str, self.iterations))}" if self.iterations else ""
        backward = " in the backward pass" * self.backward
        return text.printable(f"{where}: {title(self.operation)} {did}{backward}{steps}")


def first_nonfinite(fn: Callable[..., Any], /, *args: Any, **keywords: Any) -> Finding | None:
    """Where the first NaN or infinity of `fn(*args, **keywords)` was made, or None if all is well.

    One that reaches the result is reported before an overflow that a division has hidden. A value
    that `where` discards is no finding. Nor is a mask's infinity: one written in the code, or a
    negative one in an argument.

    >>> model = fnn.Sequential(squash=fnn.Tanh(), root=fnn.Lambda(jnp.sqrt))
    >>> gradient = jax.grad(lambda x: model.apply({}, x).sum())
    >>> print(fnn.ir.first_nonfinite(gradient, jnp.zeros(2)))
    root (Lambda): Div made an infinity in the backward pass
    """
    graph = trace(fn, *args, **keywords)
    names = dict(zip(graph._inputs, _argument_names(args, keywords), strict=True))
    hunt = _Hunt(graph)
    for tensor, array in graph._given(args, keywords).items():
        hunt.values[tensor] = _given(array, names.get(tensor, "a constant"))
    hunt.run(graph._nodes)
    results = [hunt.values[x] for x in graph._outputs]
    for blames in [blame for x in results for blame in (x.nan, x.inf)], hunt.hidden:
        if (first := _earliest(blames)) and not first.is_mask:
            return first.finding
    return None


def _argument_names(args: Any, keywords: Any) -> list[str]:
    names = []
    for (group, first, *rest), leaf in jax.tree.leaves_with_path((args, keywords)):
        if is_traced(leaf):
            name = f"argument {first.key if group.idx else first.idx}"
            inside = jax.tree_util.keystr(tuple(rest), simple=True, separator="/")
            names.append(f"{inside} of {name}" if inside else name)
    return names


class _Blame(NamedTuple):
    is_mask: bool  # an argument's -inf, which counts only once it does harm
    time: float
    finding: Finding


class _Noted(NamedTuple):
    """An array. An infinity that is written in the code has no blame."""

    array: jax.Array
    nan: _Blame | None = None
    inf: _Blame | None = None
    parts: Sequence["_Noted"] = ()  # what a loop stacked, for the loop that takes it apart


def _earliest(blames: Iterable[_Blame | None]) -> _Blame | None:
    return min(filter(None, blames), key=lambda blame: blame[:2], default=None)


def _floats(array: jax.Array) -> np.ndarray:
    return np.asarray(array) if jnp.issubdtype(array.dtype, jnp.inexact) else np.zeros(())


def _given(array: jax.Array, name: str) -> _Noted:
    """An array from outside. Its blame is settled by the first operation that passes it on."""

    def blame(kind: Any, is_mask: bool) -> _Blame:
        return _Blame(is_mask, np.inf, Finding(kind, "", "", None, False, (), name))

    x = _floats(array)
    infinities = x[np.isinf(x)]
    return _Noted(
        array,
        blame("nan", False) if np.isnan(x).any() else None,
        blame("inf", bool((infinities == -np.inf).all())) if infinities.size else None,
    )


class _Hunt(Replay):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph._spent)
        self._graph, self._clock = graph, itertools.count()
        self.hidden: list[_Blame] = []

    def array(self, value: _Noted) -> jax.Array:
        return value.array

    def take(self, whole: _Noted, index: int) -> _Noted:
        array = whole.array[index]
        if whole.parts:
            return whole.parts[index]._replace(array=array)
        x = _floats(array)
        nan, inf = (test(x).any() for test in (np.isnan, np.isinf))
        return _Noted(array, whole.nan if nan else None, whole.inf if inf else None)

    def stack(self, parts: list[_Noted], like: Tensor) -> _Noted:
        array = super().stack([part.array for part in parts], like)
        nan, inf = _earliest(x.nan for x in parts), _earliest(x.inf for x in parts)
        return _Noted(array, nan, inf, [part._replace(array=array) for part in parts])

    def after(self, node: Node, iterations: Iterations, inputs: Any, outputs: Any) -> Sequence[Any]:
        if node.flow:
            return outputs
        if not node.inputs:  # a constant in the code: whoever lets its NaN through is to blame
            return [_Noted(array) for array in outputs]
        return [self._noted(node, iterations, inputs, array) for array in outputs]

    def _blame(self, node: Node, iterations: Iterations, kind: Any, cause: _Blame | None) -> _Blame:
        """`cause`, if an operation already bears it. Otherwise this node does."""
        if cause and cause.finding.operation:
            return cause
        step = self._graph._step_at(node, iterations)
        place = step.path, step.layer, step.operation, step.backward, iterations
        if cause is None:
            return _Blame(False, next(self._clock), Finding(kind, *place))
        finding = Finding(cause.finding.kind, *place, cause.finding.argument)
        return _Blame(cause.is_mask, next(self._clock), finding)

    def _noted(self, node: Node, iterations: Iterations, inputs: Any, array: jax.Array) -> _Noted:
        blame, y = functools.partial(self._blame, node, iterations), _floats(array)
        if np.isfinite(y).all():
            if node.name in _HIDING:
                self.hidden += [blame("inf", x.inf) for x in inputs if x.inf]
            return _Noted(array)
        if node.name in ("MaskWhere", "MaskFill"):
            inputs = _chosen(*inputs)
        nan, inf = _earliest(x.nan for x in inputs), _earliest(x.inf for x in inputs)
        nan = blame("nan", nan or inf)._replace(is_mask=False) if np.isnan(y).any() else None
        if not np.isinf(y).any():
            return _Noted(array, nan)
        if node.name.startswith(_MIXING):
            return _Noted(array, nan, blame("inf", inf)._replace(is_mask=False))
        if (inf is None or inf.is_mask) and _is_new(node, inputs, y):
            return _Noted(array, nan, blame("inf", None))
        return _Noted(array, nan, inf and blame("inf", inf))


def _chosen(x: _Noted, mask: _Noted, *value: _Noted) -> list[_Noted]:
    """The operands of a `where`, without blame for the elements that it discards."""
    chosen, picks = [], np.asarray(mask.array)
    for operand, taken in zip((x, *value), (~picks, picks), strict=False):
        kept = np.where(taken, _floats(operand.array), 0)
        nan, inf = np.isnan(kept).any(), np.isinf(kept).any()
        chosen.append(
            _Noted(operand.array, operand.nan if nan else None, operand.inf if inf else None)
        )
    return chosen


def _is_new(node: Node, inputs: Sequence[_Noted], y: np.ndarray) -> bool:
    """Whether `y` holds an infinity that no mask accounts for."""
    if any(isinstance(x, float) and np.isinf(x) for x in node.fields.values()):
        return False
    masked = [np.isinf(_floats(x.array)) for x in inputs]
    if node.name.startswith(_ELEMENTWISE) and node.name != "Expand":
        return bool((np.isinf(y) & (sum(masked) == 0)).any())
    return not any(x.any() for x in masked)
