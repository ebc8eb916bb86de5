"""`summary`: each layer's output, parameters, bytes and FLOPs."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fnn.core.config import Config, Wrapper, children
from fnn.core.errors import ConfigError, suggest
from fnn.core.parts import Leaf, Param, Path, State, nest
from fnn.ir.calls import Call, calls
from fnn.tools import summary_views
from fnn.tools.trees import require_model

__all__ = ["summary"]


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A layer's figures, which include its children's. `summary["layers/0"]` is a part's.

    `output` holds the `jax.ShapeDtypeStruct`s of the layer's first call, and is None if it was not
    called. `bytes` is the size of its parameters and state. `flops` is counted as `fnn.ir` does,
    and is only a lower bound where `is_exact` is false.
    """

    path: str = dataclasses.field(compare=False)
    layer: str
    output: Any
    parameters: int
    bytes: int
    flops: int
    is_exact: bool
    children: dict[str, "Summary"]

    def rows(self) -> Iterator["Summary"]:
        """This layer and every layer in it, each before its children."""
        yield self
        for child in self.children.values():
            yield from child.rows()

    def __getitem__(self, path: str) -> "Summary":
        for name, child in self.children.items():
            if f"{path}/".startswith(f"{name}/"):
                return child if path == name else child[path[len(name) + 1 :]]
        owner = self.path or self.layer
        raise ConfigError(f"{owner} has no layer {path!r}. {suggest(path, self.children)}")

    def __repr__(self) -> str:
        return summary_views.as_text(self)

    def _repr_html_(self) -> str:
        return summary_views.as_html(self)


def summary(model: Config, /, *inputs: Any, dtype: DTypeLike = jnp.float32, **side: Any) -> Summary:
    """What `model.apply(params, *inputs, **side)` would hold and compute. Nothing is allocated.

    Inputs are arrays or `jax.ShapeDtypeStruct`s, and `dtype` is that of the parameters. The result
    prints as a table, and shows as a collapsible tree in a notebook.

    >>> model = fnn.Sequential(fnn.Linear(3, 5), fnn.Relu())
    >>> found = fnn.summary(model, jax.ShapeDtypeStruct((4, 3), "float32"))
    >>> found.parameters, found.bytes, found.flops, found["1"].output.shape
    (20, 80, 120, (4, 5))
    """
    require_model(model)
    for x in inputs[:1]:
        if type(x) is tuple and x and all(type(size) is int for size in x):
            raise ConfigError(f"got a shape, wanted an array: jax.ShapeDtypeStruct({x}, 'float32')")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ConfigError(f"got dtype={jnp.dtype(dtype)}, wanted a float")
    params, state = list(model._leaves(Param)), list(model._leaves(State))

    def type_of(leaf: Leaf) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, getattr(leaf.variable, "dtype", None) or dtype)

    def types(leaves: list[Leaf]) -> Any:
        return nest((leaf.path, type_of(leaf)) for leaf in leaves)

    side = {"key": jax.eval_shape(jax.random.key, 0), "state": types(state)} | side
    apply = model.apply.with_options(**side)
    root = calls(lambda apply, *args: apply(*args), apply, types(params), *inputs)

    tally = _Tally(model)
    tally.add_call(root, (), 1)
    for leaf in params + state:
        owner, size = tally.owner(leaf.path), math.prod(leaf.shape)
        tally.parameters[owner] += size * isinstance(leaf.variable, Param)
        tally.bytes[owner] += size * type_of(leaf).dtype.itemsize
    return tally.row(())


class _Tally:
    """The figures of each layer without its children's, by path."""

    def __init__(self, model: Config) -> None:
        self.layers = dict(_layers(model, ()))
        self.calls: dict[Path, Call] = {}
        self.parameters, self.bytes, self.flops = (collections.Counter[Path]() for _ in range(3))

    def owner(self, path: Path) -> Path:
        return path if path in self.layers else self.owner(path[:-1])

    def add_call(self, call: Call, path: Path, runs: int) -> None:
        self.calls.setdefault(path, call)
        self.flops[path] += runs * call.flops
        for child, count in call.children:
            # A layer may also call a model that is no part of it, whose cost stays with that layer.
            if _bare(self.layers.get(path + child.path)) == _bare(child.config):
                self.flops[path] -= runs * count * child.flops
                self.add_call(child, path + child.path, runs * count)

    def row(self, path: Path) -> Summary:
        config, call = self.layers[path], self.calls.get(path)
        rows = {name: self.row((*path, *name.split("/"))) for name in children(config)}
        below = rows.values()
        return Summary(
            "/".join(path),
            _title(config),
            call.output if call else None,
            self.parameters[path] + sum(row.parameters for row in below),
            self.bytes[path] + sum(row.bytes for row in below),
            self.flops[path] + sum(row.flops for row in below),
            call.is_exact if call else all(row.is_exact for row in below),
            rows,
        )


def _layers(config: Config, path: Path) -> Iterator[tuple[Path, Config]]:
    yield path, config
    for name, child in children(config).items():
        yield from _layers(child, (*path, *name.split("/")))


def _bare(config: Config | None) -> Config | None:
    return _bare(config.layer) if isinstance(config, Wrapper) else config


def _title(config: Config) -> str:
    name = type(config).__name__
    if not isinstance(config, Wrapper):
        return name
    copies = f", {config.n}" if hasattr(config, "n") else ""
    return f"{name}({_title(config.layer)}{copies})"
