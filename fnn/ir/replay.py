"""Runs a graph's nodes one at a time."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from fnn.ir.nodes import Flow, Node, Tensor

Iterations = tuple[int, ...]


class Replay:
    """Holds the value of each tensor until its last use. A subclass may hold more than arrays."""

    def __init__(self, spent: Mapping[Node, set[Tensor]]) -> None:
        self._spent = spent
        self.values: dict[Tensor, Any] = {}

    def after(self, node: Node, iterations: Iterations, inputs: Any, outputs: Any) -> Sequence[Any]:
        """The values to keep for a node that has run."""
        return outputs

    def array(self, value: Any) -> Any:
        return value

    def take(self, whole: Any, index: int) -> Any:
        return whole[index]

    def stack(self, parts: list[Any], like: Tensor) -> Any:
        return jnp.stack(parts) if parts else jnp.zeros(like.shape, like.dtype)

    def run(self, nodes: Sequence[Node], iterations: Iterations = ()) -> None:
        for node in nodes:
            inputs = self._get(node.inputs)
            if node.flow:
                runs: Callable[..., Any] = self._branch if node.name == "cond" else self._loop
                outputs = runs(node.flow, iterations)
            elif node.function:
                made = node.function(*map(self.array, inputs))
                outputs = made if isinstance(made, list) else [made]
            self._set(node.outputs, self.after(node, iterations, inputs, outputs))
            for x in self._spent[node]:
                del self.values[x]

    def _get(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [self.values[x] for x in tensors]

    def _set(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> None:
        self.values.update(zip(tensors, values, strict=True))

    def _test(self, flow: Flow) -> int:
        return int(self.array(self.values[flow.test])) if flow.test else 1

    def _branch(self, flow: Flow, iterations: Iterations) -> list[Any]:
        index = self._test(flow)
        self.run(flow.blocks[index], iterations)
        return self._get([parts[index] for parts, _ in flow.results])

    def _loop(self, flow: Flow, iterations: Iterations) -> list[Any]:
        carried, given = self._get([carry.first for carry in flow.carries]), {}
        *asking, body = flow.blocks
        for index in itertools.count() if flow.test else flow.indices:
            self._set([carry.inside for carry in flow.carries], carried)
            for whole, part in flow.slices:
                self.values[part] = self.take(self.values[whole], index)
            for block in asking:
                self.run(block, (*iterations, index))
            if not self._test(flow):
                break
            self.run(body, (*iterations, index))
            carried = self._get([carry.next for carry in flow.carries])
            given[index] = self._get([part for [part], _ in flow.results])
        return carried + [
            self.stack([given[index][n] for index in sorted(given)], whole)
            for n, (_, whole) in enumerate(flow.results)
        ]
