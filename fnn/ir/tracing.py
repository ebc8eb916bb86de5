"""Traces a function under an observer, and reads its jaxpr into nodes."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from fnn.core.errors import ShapeError, describe
from fnn.core.scope import Scope, observer
from fnn.ir.modules import MARKED
from fnn.ir.nodes import Builder, Carry, Flow, Node, Place, Tensor, Unnamed, walk
from fnn.ir.primitives import RULES
from fnn.ir.recording import Record, derivative_p, record_p
from fnn.ir.rewrites import REWRITES
from fnn.layers.wrappers import Repeat
from fnn.ops.tuning import choice_p, tangent_p

_CALLS = (
    "jit",
    "closed_call",
    "call",
    "eval_jaxpr",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
)


class Mark(str):
    """The name of a `jax.named_scope` that carries a place, so that no path needs parsing."""

    place: Place

    def __new__(cls, place: Place) -> Self:
        self = super().__new__(cls, repr(place))
        self.place = place
        return self


class Observer:
    """Marks each layer's equations with its place, and hands marked ops to their rows."""

    def layer(self, scope: Scope, method: str, args: tuple[Any, ...]) -> Any:
        config = scope.config
        place = Place(scope.setting.path, type(config).__name__, isinstance(config, Repeat))
        with jax.named_scope(Mark(place)):
            return config._call(scope, method, args)

    def operation(self, op: Callable[..., Any], options: Any, arrays: tuple[Any, ...]) -> Any:
        if op.__name__ not in MARKED:
            return op(options, *arrays)
        arrays = tuple(x if x is None else jnp.asarray(x) for x in arrays)
        return MARKED[op.__name__](op, options, *arrays)


OBSERVER = Observer()


def marks(eqn: Any) -> list[Mark]:
    return [s.name for s in eqn.source_info.name_stack.stack if isinstance(s.name, Mark)]


def _is_transposed(eqn: Any) -> bool:
    stack = eqn.source_info.name_stack.stack
    return any(type(s).__name__ == "Transform" and s.name == "transpose" for s in stack)


def tensor_like(var: Any) -> Tensor:
    shape = getattr(var.aval, "shape", ())  # a token has neither shape nor dtype
    if not all(isinstance(size, int | np.integer) for size in shape):
        raise ShapeError(f"got {describe(var.aval)}, wanted sizes that are known")
    return Tensor(tuple(map(int, shape)), getattr(var.aval, "dtype", jax.dtypes.float0))


class Reader(Builder):
    """Reads one jaxpr: `inputs`, `outputs`, and the `nodes` that the outputs need."""

    def __init__(self, jaxpr: Any) -> None:
        super().__init__()
        self._made: set[Tensor] = set()
        self._used: set[Tensor] = set()
        self.inputs = [tensor_like(var) for var in jaxpr.jaxpr.invars]
        with observer(OBSERVER):
            self.outputs = self._read(jaxpr, self.inputs)
        everything = list(walk(self.nodes))
        kept = [x for node in everything if node.essential for x in node.inputs + node.outputs]
        live = _ancestors([*self.outputs, *kept])
        # JAX computes parts of a derivative early. They are the nodes that only it needs.
        ends = [*self.outputs, *kept, *(self._made - self._used)]
        forward = _ancestors(ends, lambda x: not (x.maker and x.maker.place.backward))
        for node in everything:
            if node.outputs and forward.isdisjoint(node.outputs):
                node.place = node.place._replace(backward=True)
        self.nodes = _pruned(self.nodes, live)
        self.constants = {x: value for x, value in self.constants.items() if x in live}

    def is_whole(self, eqn: Any) -> bool:
        """Whether to keep an equation, as one opaque node."""
        return False

    def _read(self, jaxpr: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            known[var] = self.constant(value, tensor_like(var))

        def find(var: Any) -> Tensor:
            is_literal = isinstance(var, Literal)
            return self.constant(var.val, tensor_like(var)) if is_literal else known[var]

        outer = self.place
        for eqn in jaxpr.eqns:
            place = next((mark.place for mark in reversed(marks(eqn))), outer)
            backward = outer.backward or _is_transposed(eqn)
            self.place = place._replace(backward=backward, stacks=outer.stacks)
            outputs = self._equation(eqn, [find(var) for var in eqn.invars])
            known.update(zip(eqn.outvars, outputs, strict=True))
        self.place = outer
        return [find(var) for var in jaxpr.outvars]

    def _equation(self, eqn: Any, inputs: list[Tensor]) -> list[Tensor]:
        name, outputs = eqn.primitive.name, [tensor_like(var) for var in eqn.outvars]
        is_known = all(x.kind for x in inputs + outputs)
        if self.is_whole(eqn):
            return self._opaque(eqn, inputs, outputs, essential=True)
        if name in _CALLS:
            return self._read(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
        try:
            if name in ("scan", "while", "cond"):
                return getattr(self, f"_{name}")(inputs, outputs, **eqn.params)
            if eqn.primitive is record_p and is_known:
                outputs = self._record(eqn.params["plain"], inputs, outputs)
            elif eqn.primitive in (record_p, derivative_p, choice_p, tangent_p):
                outputs = self._inline(eqn.params["plain"], inputs)
            elif name in REWRITES and is_known and all(x.size for x in inputs + outputs):
                rewrite = functools.partial(REWRITES[name], eqn.outvars[0].aval, **eqn.params)
                outputs = self._inline(rewrite, inputs)
            elif name in RULES and is_known:
                made = RULES[name](self, eqn, *inputs)
                outputs = made if isinstance(made, list) else [made]
            else:
                raise Unnamed
        except Unnamed:
            self._opaque(eqn, inputs, outputs, essential=bool(eqn.effects))
        self._made.update(outputs)
        self._used.update(x for x in inputs if x not in outputs)
        return outputs

    def _inline(self, function: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        return self._read(jax.make_jaxpr(lambda *arrays: function(*arrays))(*types), inputs)

    def _record(self, record: Record, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        made = dict(zip(record.outputs, outputs, strict=True))
        return self.named(record.name, record, **record.by_name(inputs), **record.options, **made)

    def _opaque(self, eqn: Any, inputs: Any, outputs: Any, essential: bool) -> list[Tensor]:
        def run(*arrays: Any) -> Any:
            made = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
            return list(made) if eqn.primitive.multiple_results else made

        fields, name = {"inputs": inputs, "outputs": outputs}, eqn.primitive.name
        return self.add("Opaque", name, fields, function=run, eqn=eqn, essential=essential)

    def _block(self, jaxpr: Any, inputs: list[Tensor], loops: bool) -> tuple[list[Node], Any]:
        nodes, place = self.nodes, self.place
        self.nodes = []
        if loops:
            stack = place.path if place.repeats else None
            self.place = place._replace(repeats=False, stacks=(*place.stacks, stack))
        outputs = self._read(jaxpr, inputs)
        block, self.nodes, self.place = self.nodes, nodes, place
        return block, outputs

    def _close(self, name: str, flow: Flow, outputs: list[Tensor]) -> list[Tensor]:
        """Adds the node that holds a flow, and links the tensors inside to those outside."""
        test = [flow.test] if flow.test else []
        essential = any(node.essential for block in flow.blocks for node in block)
        needed = test if essential else []
        self.add("Opaque", name, {"inputs": needed, "outputs": outputs}, flow=flow)
        self.nodes[-1].essential = essential
        for carry in flow.carries:
            carry.inside.parents = [carry.first, carry.next]
            carry.last.parents = [carry.inside, *test]
            self._used.update((carry.first, carry.next))
        for whole, part in flow.slices:
            part.parents = [whole]
        for parts, whole in flow.results:
            whole.parents = [*parts, *test]
            self._used.update(parts)
        self._used.update([*test, *(whole for whole, _ in flow.slices)])
        self._made.update(carry.last for carry in flow.carries)
        self._made.update(whole for _, whole in flow.results)
        return outputs

    def _scan(self, inputs: Any, outputs: Any, *, jaxpr: Any, length: int, **p: Any) -> Any:
        if "ft_in" in p:  # JAX 0.11 and later
            fixed, carried, _ = (len(list(x)) for x in p["ft_in"].update(inputs).unpack())
        else:
            fixed, carried = p["num_consts"], p["num_carry"]
        inside = [tensor_like(var) for var in jaxpr.jaxpr.invars[fixed:]]
        body, given = self._block(jaxpr, inputs[:fixed] + inside, loops=True)
        flow = Flow(
            [body],
            list(map(Carry, inputs[fixed : fixed + carried], inside, given, outputs)),
            list(zip(inputs[fixed + carried :], inside[carried:], strict=True)),
            [([y], out) for y, out in zip(given[carried:], outputs[carried:], strict=True)],
            indices=range(length)[:: -1 if p["reverse"] else 1],
        )
        return self._close("scan", flow, outputs)

    def _while(
        self, inputs: Any, outputs: Any, *, cond_jaxpr: Any, body_jaxpr: Any, **p: Any
    ) -> Any:
        if cond_jaxpr.out_avals[0].shape:  # under vmap, each example stops at its own step
            raise Unnamed
        first, second = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
        inside = [Tensor(x.shape, x.dtype) for x in outputs]
        asking, [test] = self._block(cond_jaxpr, inputs[:first] + inside, loops=True)
        body, given = self._block(body_jaxpr, inputs[first:second] + inside, loops=True)
        carries = list(map(Carry, inputs[second:], inside, given, outputs))
        return self._close("while", Flow([asking, body], carries, test=test), outputs)

    def _cond(self, inputs: Any, outputs: Any, *, branches: Any, **p: Any) -> Any:
        read = [self._block(branch, inputs[1:], loops=False) for branch in branches]
        results: Any = [([given[i] for _, given in read], out) for i, out in enumerate(outputs)]
        flow = Flow([block for block, _ in read], results=results, test=inputs[0])
        return self._close("cond", flow, outputs)


def hides_code(node: Node) -> bool:
    """Whether a node holds code whose cost the graph does not know."""
    if node.eqn is None or node.essential or node.name.startswith(("scatter", "reduce", "select")):
        return node.name == "while"
    return any(True for _ in jaxprs_in_params(node.eqn.params))


def _ancestors(ends: Iterable[Tensor], passes: Callable[[Tensor], bool] = bool) -> set[Tensor]:
    found, waiting = set(), list(ends)
    while waiting:
        if (x := waiting.pop()) not in found and passes(x):
            found.add(x)
            waiting.extend(x.parents)
    return found


def _pruned(nodes: list[Node], live: set[Tensor]) -> list[Node]:
    """The nodes that are needed. A flow's inputs become all that it reads from outside."""
    nodes = [node for node in nodes if node.essential or not live.isdisjoint(node.outputs)]
    for node in nodes:
        if flow := node.flow:
            flow.blocks = [_pruned(block, live) for block in flow.blocks]
            flow.carries = [carry for carry in flow.carries if carry.inside in live]
            flow.slices = [pair for pair in flow.slices if pair[1] in live]
            flow.results = [pair for pair in flow.results if pair[1] in live]
            inner = [node for block in flow.blocks for node in block]
            local = {x for node in inner for x in node.outputs}
            local.update([c.inside for c in flow.carries], [part for _, part in flow.slices])
            read = [c.first for c in flow.carries] + [whole for whole, _ in flow.slices]
            read += [x for node in inner for x in node.inputs] + flow.kept()
            node.fields = {
                "inputs": [x for x in dict.fromkeys(read) if x not in local],
                "outputs": [c.last for c in flow.carries] + [whole for _, whole in flow.results],
            }
    return nodes
