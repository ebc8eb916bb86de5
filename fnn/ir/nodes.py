"""A graph under construction: tensors, the nodes that make them, and where each node stands."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.parts import Path
from fnn.ir import table

Shape = tuple[int, ...]


class Unnamed(Exception):
    """Burn has no exact name for this use of a primitive, so it stays opaque."""


class Place(NamedTuple):
    """The layer in which a node runs. `stacks` has the path of each enclosing loop's `Repeat`."""

    path: Path = ()
    layer: str = ""
    repeats: bool = False  # the layer is a Repeat, so a scan here runs through its copies
    backward: bool = False
    stacks: tuple[Path | None, ...] = ()

    def text(self, iterations: Sequence[Any]) -> str:
        """The path, with the number of the copy after each `Repeat`."""
        names = list(self.path)
        for stack, index in reversed(list(zip(self.stacks, iterations, strict=True))):
            if stack is not None and self.path[: len(stack)] == stack:
                names.insert(len(stack), str(index))
        return "/".join(names)


@dataclasses.dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: Any
    parents: Sequence["Tensor"] = dataclasses.field(default=(), repr=False)
    maker: "Node | None" = dataclasses.field(default=None, repr=False)
    fill: Any = None  # the one value of all its elements, if that is known and Burn can write it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str | None:
        """One of "Float", "Int" and "Bool", or None for a dtype that Burn lacks."""
        if (name := table.DTYPES.get(self.dtype.name)) is None:
            return None
        return "Bool" if name == "Bool" else "Float" if "F" in name else "Int"


class Carry(NamedTuple):
    first: Tensor
    inside: Tensor
    next: Tensor
    last: Tensor


@dataclasses.dataclass
class Flow:
    """The inside of a scan (its body), a while (its test and body) or a cond (its branches)."""

    blocks: list[list["Node"]]
    carries: list[Carry] = dataclasses.field(default_factory=list)
    slices: list[tuple[Tensor, Tensor]] = dataclasses.field(default_factory=list)  # whole, part
    # What each block gives, and the tensor that holds it afterwards.
    results: list[tuple[Sequence[Tensor], Tensor]] = dataclasses.field(default_factory=list)
    test: Tensor | None = None
    indices: range = range(1)

    def kept(self) -> list[Tensor]:
        """The tensors that must outlive a block."""
        given = [x for parts, _ in self.results for x in parts]
        return [carry.next for carry in self.carries] + given + ([self.test] if self.test else [])


@dataclasses.dataclass(eq=False)
class Node:
    """`function` takes the arrays of `inputs`, and gives one array or a list."""

    variant: str
    name: str
    fields: dict[str, Any]
    place: Place
    function: Callable[..., Any] | None = None
    flow: Flow | None = None
    eqn: Any = None  # what an opaque node stands for
    essential: bool = False  # it stays, even if nothing reads its outputs

    @property
    def inputs(self) -> list[Tensor]:
        return self._tensors(outputs=False)

    @property
    def outputs(self) -> list[Tensor]:
        return self._tensors(outputs=True)

    def _tensors(self, outputs: bool) -> list[Tensor]:
        values = [v for name, v in self.fields.items() if (name in table.OUTPUTS) == outputs]
        flat = (x for value in values for x in (value if isinstance(value, list) else [value]))
        return [x for x in flat if isinstance(x, Tensor)]


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    """Every node, with a loop or a cond after the nodes inside it."""
    for node in nodes:
        for block in node.flow.blocks if node.flow else ():
            yield from walk(block)
        yield node


class Builder:
    """Appends nodes. Within one layer, it merges the reshapes and transposes that cancel."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Tensor, Any] = {}
        self.place = Place()

    def add(self, variant: str, name: str, fields: dict[str, Any], **rest: Any) -> list[Tensor]:
        node = Node(variant, name, fields, self.place, **rest)
        self.nodes.append(node)
        inputs, outputs = node.inputs, node.outputs
        for out in outputs:
            out.maker, out.parents = node, inputs
        return outputs

    def named(self, name: str, function: Callable[..., Any], /, **fields: Any) -> list[Tensor]:
        """Adds the operation in the variant that suits its first tensor."""
        values = [value[0] if isinstance(value, list) else value for value in fields.values()]
        kind = next(x for x in values if isinstance(x, Tensor)).kind
        for variant in f"Base{kind}", f"Numeric{kind}", str(kind), "Module":
            if kinds := table.OPERATIONS.get(variant, {}).get(name):
                return self.add(variant, name, {k: fields.get(k) for k in kinds}, function=function)
        raise Unnamed

    def emit(
        self, name: str, function: Callable[..., Any], shape: Shape, dtype: Any, /, **fields: Any
    ) -> Tensor:
        return self.named(name, function, **fields, out=Tensor(tuple(shape), dtype))[0]

    def constant(self, value: Any, like: Tensor) -> Tensor:
        if like.shape == () and like.kind and not isinstance(value, jax.Array):
            return self.full(value, (), like.dtype)
        self.constants[like] = value
        return like

    def full(self, value: Any, shape: Shape, dtype: Any) -> Tensor:
        exact, like = np.asarray(value).astype(dtype), Tensor((), dtype)
        if like.kind == "Bool" or (like.kind == "Int" and not -(2**31) <= exact.item() < 2**31):
            self.constants[like] = exact
            return self.expand(like, shape)
        # A float32 is written with its shortest digits, as in Burn.
        fill = float(str(exact)) if dtype == np.float32 else exact.item()
        name = {"0": "Zeros", "0.0": "Zeros", "1": "Ones", "1.0": "Ones"}.get(repr(fill), "Full")
        out = self.emit(name, lambda: jnp.full(shape, exact), shape, dtype, value=fill)
        out.fill = fill
        return out

    def source(self, x: Tensor, *names: str) -> Tensor:
        """The input of the node that made `x`, if that is one of `names` in this layer."""
        node = x.maker
        return node.inputs[0] if node and node.name in names and node.place == self.place else x

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        x, shape = x if x.shape == tuple(shape) else self.source(x, "Reshape"), tuple(shape)
        if x.shape == shape:
            return x
        if x.fill is not None:
            return self.full(x.fill, shape, x.dtype)
        return self.emit("Reshape", lambda x: jax.lax.reshape(x, shape), shape, x.dtype, input=x)

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        if x.fill is not None and x.shape != shape:
            return self.full(x.fill, shape, x.dtype)
        if x.size == math.prod(shape) > 0 or x.shape == shape:
            return self.reshape(x, shape)

        def expand(x: jax.Array) -> jax.Array:
            return jnp.broadcast_to(x, shape)

        return self.emit("Expand", expand, shape, x.dtype, input=x, shape=shape)

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if (earlier := self.source(x, "Permute", "SwapDims")) is not x and x.maker:
            order = _order(x.maker)
            x, axes = earlier, [order[axis] for axis in axes]
        shape = tuple(x.shape[axis] for axis in axes)
        long = [axis for axis in axes if x.shape[axis] != 1]
        if long == sorted(long) or x.fill is not None:
            return self.reshape(x, shape)

        def permute(x: jax.Array) -> jax.Array:
            return jax.lax.transpose(x, axes)

        if len(moved := [i for i, axis in enumerate(axes) if i != axis]) == 2:
            dim1, dim2 = moved
            return self.emit("SwapDims", permute, shape, x.dtype, input=x, dim1=dim1, dim2=dim2)
        return self.emit("Permute", permute, shape, x.dtype, input=x, axes=tuple(axes))


def _order(node: Node) -> Sequence[int]:
    if node.name == "Permute":
        return node.fields["axes"]
    first, second = node.fields["dim1"], node.fields["dim2"]
    return [{first: second, second: first}.get(i, i) for i in range(len(node.inputs[0].shape))]
