"""Layers that join other layers."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.module import Module
from fnn.core.value import registered_name
from fnn.ops.residual import fenced

__all__ = ["Lambda", "Parallel", "Residual", "Sequential", "Unrolled"]


class _Children(Config, abstract=True):
    # Two lists and not a mapping, so that the order survives tools that sort JSON keys.
    layers: tuple[Config, ...] = ()
    names: tuple[str, ...] | None = None

    def __init__(self, /, *layers: Config, **named: Config) -> None:
        if layers and named:
            raise ConfigError(f"{type(self).__name__} got unnamed and named layers; use one kind")
        self._fill({"layers": layers or tuple(named.values()), "names": tuple(named) or None})

    def __post_init__(self) -> None:
        if self.names is not None and not len(self.layers) == len(self.names) == len({*self.names}):
            raise ConfigError(
                f"got the names {self.names}, wanted one for each layer, all different"
            )
        if self.names == tuple(map(str, range(len(self.layers)))):
            vars(self)["names"] = None

    def parts(self) -> Mapping[str, Config]:
        return dict(zip(self.names or map(str, range(len(self.layers))), self.layers, strict=True))

    def _source(self) -> Any:
        if self.names is None:
            return type(self).__name__, list(self.layers), {}
        return type(self).__name__, [], self.parts()


class Sequential(_Children, init=False):
    """Runs layers in order: `Sequential(a, b)`, or `Sequential(stem=a, head=b)` to name them.

    The first layer gets all the inputs, and each later one the output before it.
    """

    def forward(self, m: Module, x: Any, /, *more: Any) -> Any:
        for name in self._parts:
            x, more = m[name](x, *more), ()
        return x


class Unrolled(Sequential, init=False):
    """What `fnn.unroll` makes of a `Repeat`: a `Sequential` that gives other inputs to each."""

    def forward(self, m: Module, x: Any, /, *more: Any) -> Any:
        for name in self._parts:
            x = m[name](x, *more)
        return x


class Parallel(_Children, init=False):
    """Gives the same inputs to each layer, and returns a tuple for `Cat`, `Stack` or `Sum`."""

    def forward(self, m: Module, /, *inputs: Any) -> tuple[Any, ...]:
        return tuple(m[name](*inputs) for name in self._parts)


class Residual(Config):
    """`shortcut(x) + body(x)`, or `x + body(x)` without a shortcut. The shapes must be equal."""

    body: Config
    shortcut: Config | None = None

    def forward(self, m: Module, x: Any, /, *more: Any) -> jax.Array:
        y, skipped = m.body(x, *more), x if self.shortcut is None else m.shortcut(x)
        if not hasattr(y, "shape") or y.shape != getattr(skipped, "shape", None):
            raise ShapeError(
                f"got {describe(y)} from the body and {describe(skipped)} from the shortcut, "
                "wanted arrays of one shape"
            )
        return fenced(jnp.add(skipped, y))


class Lambda(Config):
    """Any function of the inputs. It can be saved once `fnn.register` has named the function."""

    fn: Callable[..., Any]

    def forward(self, m: Module, /, *inputs: Any) -> Any:
        return self.fn(*inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.fn)
        except (pickle.PicklingError, AttributeError):  # a lambda, or a wrapper such as jnp.sin
            return self._build, (self._values() | {"fn": registered_name(self.fn) or self.fn},)
        return super().__reduce__()
