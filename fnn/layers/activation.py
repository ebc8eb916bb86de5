"""Activation functions as layers."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.fields import Accept, Holds
from fnn.core.module import Module
from fnn.core.storable import CLASSES
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.ops.activation import gelu

__all__ = ["Gelu", "Relu", "Tanh"]

#: A field that holds an activation: any layer, or the name of one, such as "Relu".
Activation = Annotated[
    Config | str, Holds(Config), Accept(lambda x: Config.compose(x) if isinstance(x, str) else x)
]


class Relu(Config):
    """`max(x, 0)`."""

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return jax.nn.relu(inputs.floats(x))


class Tanh(Config):
    """The hyperbolic tangent."""

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return jnp.tanh(inputs.floats(x))


class Gelu(Config):
    """The exact GELU, as in PyTorch. `approximate=True` gives the tanh form, JAX's default."""

    approximate: bool = False

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return gelu(inputs.floats(x), self.approximate)

    def _encode(self, per_side: bool) -> Any:
        if type(self) is not Gelu:
            return super()._encode(per_side)
        return "GeluApproximate" if self.approximate else "Gelu"


class _GeluApproximate(Gelu, abstract=True):
    """Burn's tag for `Gelu(approximate=True)`."""

    @classmethod
    def _from_struct(cls, struct: Any) -> Any:
        return Gelu._from_struct(struct).replace(approximate=True)


CLASSES["GeluApproximate"] = _GeluApproximate
