"""`trace`, and the graph that it gives."""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core import files
from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.scope import observer
from fnn.ir import costs, table, text
from fnn.ir.nodes import Node, Tensor, walk
from fnn.ir.records import VARIANTS, OperationDescription, TensorDescription
from fnn.ir.replay import Iterations, Replay
from fnn.ir.tracing import OBSERVER, Reader, hides_code

Hook = Callable[["Step", list[jax.Array], list[jax.Array]], Sequence[jax.Array] | None]


@dataclasses.dataclass(frozen=True)
class Step:
    """An operation, where it stands and what it costs in all its `count` runs.

    In `path`, a `*` stands for the copies of a `Repeat`. A hook sees the copy's number there, and
    the index of each enclosing loop in `iterations`. `layer` is the layer's class name.
    """

    operation: OperationDescription
    path: str
    layer: str
    backward: bool
    count: int
    flops: int
    bytes: int
    iterations: Iterations = ()


def trace(fn: Callable[..., Any], /, *args: Any, **keywords: Any) -> "Graph":
    """The operations of `fn(*args, **keywords)`. Nothing is computed.

    Arguments hold arrays, numbers or `jax.ShapeDtypeStruct`s; other leaves, such as `train=True`,
    are fixed. Operations that no result needs are left out.

    >>> params, apply = fnn.Linear(3, 5).init(jax.random.key(0))
    >>> graph = fnn.ir.trace(apply, params, jnp.ones((4, 3)))
    >>> [op.name for op in graph.operations], graph.flops
    (['Matmul', 'Add'], 120)
    """
    if not callable(fn) or isinstance(fn, Config):
        raise ConfigError(f"got {describe(fn)}, wanted a function such as a model's apply")
    arrays, fixed = _split((args, keywords))

    def flat(*arrays: Any) -> Any:
        structure, leaves = fixed
        given = iter(arrays)
        args, keywords = structure.unflatten(next(given) if x is None else x for x in leaves)
        return fn(*args, **keywords)

    with observer(OBSERVER):
        jaxpr, result = jax.make_jaxpr(flat, return_shape=True)(*arrays)
    return Graph(Reader(jaxpr), fixed, jax.tree.structure(result))


def is_traced(leaf: Any) -> bool:
    is_number = isinstance(leaf, int | float | complex) and not isinstance(leaf, bool)
    return is_number or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)


def _split(tree: Any) -> tuple[list[Any], Any]:
    """A tree's arrays, and the rest of it with None in their places."""
    leaves, structure = jax.tree.flatten(tree)
    fixed = [None if is_traced(x) else x for x in leaves]
    return [x for x in leaves if is_traced(x)], (structure, fixed)


class Graph:
    """A traced function. `print(graph)` shows it as a table.

    `steps` lists the operations in order, with the body of a loop or cond once, just before an
    opaque record of the loop itself. `inputs` and `outputs` describe the flattened arrays.
    """

    def __init__(self, reader: Reader, fixed: Any, result: Any) -> None:
        self._nodes, self._constants = reader.nodes, reader.constants
        self._inputs, self._outputs = reader.inputs, reader.outputs
        self._fixed, self._result = fixed, result
        self._spent = _last_uses(self._nodes, self._outputs)
        ids: dict[Tensor, int] = collections.defaultdict(lambda: len(ids))
        self.inputs, self.constants = (
            tuple(_description(x, ids[x], "ReadOnly") for x in tensors)
            for tensors in (self._inputs, self._constants)
        )
        self._steps = {node: self._step(node, n, ids) for node, n in costs.counted(self._nodes)}
        self.outputs = tuple(_description(x, ids[x], "ReadOnly") for x in self._outputs)
        self.steps = tuple(self._steps.values())
        self.operations = tuple(step.operation for step in self.steps)

    def _step(self, node: Node, count: int, ids: dict[Tensor, int]) -> Step:
        left = collections.Counter(node.inputs)

        def described(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return list(map(described, value)) if isinstance(value, list) else value
            left[value] -= 1  # of a tensor that is read twice, the second read is the last
            is_last = left[value] == 0 and value in self._spent[node]
            status = "NotInit" if left[value] < 0 else "ReadWrite" if is_last else "ReadOnly"
            return _description(value, ids[value], status)

        fields = {name: described(value) for name, value in node.fields.items()}
        place, operation = node.place, VARIANTS[node.variant](node.name, **fields)
        spent = count * costs.flops(node), count * costs.traffic(node)
        path = place.text("*" * len(place.stacks))
        return Step(operation, path, place.layer, place.backward, count, *spent)

    def _step_at(self, node: Node, iterations: Iterations) -> Step:
        path = node.place.text(iterations)
        return dataclasses.replace(self._steps[node], path=path, iterations=iterations)

    @functools.cached_property
    def flops(self) -> int:
        """Two for each multiply-add of the matrix products and convolutions."""
        return sum(step.flops for step in self.steps)

    @functools.cached_property
    def bytes(self) -> int:
        """What the operations would read and write if none were fused."""
        return sum(step.bytes for step in self.steps)

    @functools.cached_property
    def is_exact(self) -> bool:
        """False if the costs miss something: a while loop's trips, or an opaque call's inside."""
        return not any(map(hides_code, self._steps))

    def run(self, /, *args: Any, hook: Hook | None = None, **keywords: Any) -> Any:
        """The function's result, computed one operation at a time.

        `hook(step, inputs, outputs)` is called after each with lists of arrays. If it returns a
        list, that replaces the outputs.
        """
        replay = _Hooked(self, hook)
        replay.values.update(self._given(args, keywords))
        replay.run(self._nodes)
        return self._result.unflatten(replay.values[x] for x in self._outputs)

    def _given(self, args: Any, keywords: Any) -> dict[Tensor, jax.Array]:
        arrays, fixed = _split((args, keywords))
        if fixed != self._fixed:
            raise ShapeError(
                f"got the arguments {fixed[0]}, wanted those that were traced, with the same "
                f"fixed values: {self._fixed[0]}"
            )
        values = {
            x: jnp.asarray(v, x.dtype if x.kind else None) for x, v in self._constants.items()
        }
        for tensor, x in zip(self._inputs, arrays, strict=True):
            is_shape = isinstance(x, jax.ShapeDtypeStruct)
            if is_shape or (jnp.shape(x), jax.typeof(x).dtype) != (tensor.shape, tensor.dtype):
                got = "only a shape, " * is_shape + describe(x)
                raise ShapeError(f"got {got}, wanted an array as traced: {describe(tensor)}")
            values[tensor] = jnp.asarray(x)
        return values

    def decompose(self) -> Any:
        """The JSON tree, as Python data. Each operation in it is in Burn's format."""
        ends = {"inputs": self.inputs, "constants": self.constants, "outputs": self.outputs}
        steps = [vars(step) | {"operation": step.operation.decompose()} for step in self.steps]
        return {
            **{name: [x.decompose() for x in tensors] for name, tensors in ends.items()},
            "steps": [{k: v for k, v in step.items() if k != "iterations"} for step in steps],
        }

    def to_json(self) -> str:
        """The JSON text that `save` writes. It holds no array."""
        return json.dumps(self.decompose(), indent=2)

    def save(self, path: files.FilePath) -> None:
        """Writes `to_json()` to a file. If that fails, the old file stays whole."""
        files.write(path, self.to_json().encode())

    def __repr__(self) -> str:
        least = "" if self.is_exact else "at least "
        flops, traffic = text.scaled(self.flops, "FLOPs"), text.scaled(self.bytes, "B")
        return f"Graph: {len(self.steps)} operations, {least}{flops}, {least}{traffic}"

    def __str__(self) -> str:
        header = ("layer", "operation", "inputs", "outputs", "runs", "FLOPs", "bytes")
        rows = [
            (
                step.path,
                title(step.operation) + " (backward)" * step.backward,
                " ".join(f"%{x.id}" for x in step.operation.inputs),
                ", ".join(map(str, step.operation.outputs)),
                str(step.count),
                f"{step.flops:,}" if step.flops else "",
                f"{step.bytes:,}",
            )
            for step in self.steps
        ]
        return f"{text.table(header, rows, header[4:])}\n{self!r}"


def title(operation: OperationDescription) -> str:
    return f"{operation.name} (opaque)" if operation.variant == "Opaque" else operation.name


class _Hooked(Replay):
    def __init__(self, graph: Graph, hook: Hook | None) -> None:
        super().__init__(graph._spent)
        self._graph, self._hook = graph, hook

    def after(self, node: Node, iterations: Iterations, inputs: Any, outputs: Any) -> Sequence[Any]:
        if self._hook is None:
            return outputs
        step = self._graph._step_at(node, iterations)
        if (new := self._hook(step, inputs, list(outputs))) is None:
            return outputs
        got = list(map(describe, new)) if isinstance(new, list | tuple) else describe(new)
        if got != (wanted := list(map(describe, outputs))):
            raise ShapeError(f"got {got} from the hook for {node.name}, wanted None or {wanted}")
        return new


def _description(x: Tensor, number: int, status: str) -> TensorDescription:
    dtype = table.DTYPES.get(x.dtype.name) or {"Opaque": x.dtype.name}
    return TensorDescription(number, x.shape, status, dtype)


def _last_uses(nodes: list[Node], outputs: list[Tensor]) -> dict[Node, set[Tensor]]:
    needed, spent = set(outputs), {}
    for node in reversed(list(walk(nodes))):
        spent[node] = set(node.inputs) - needed
        needed.update(node.inputs, node.flow.kept() if node.flow else ())
    return spent
