"""Activation functions as layers. At a kink, each has PyTorch's gradient."""

import abc
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp

from fnn.core import files
from fnn.core.config import Config
from fnn.core.errors import ShapeError, describe
from fnn.core.fields import Accept, Finite, Holds, NonNegative, Positive, Require, Size
from fnn.core.initializers import DEFAULT, Constant, Initializer
from fnn.core.module import Module
from fnn.core.parts import Param
from fnn.core.storable import CLASSES
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.layers.linear import Linear
from fnn.layers.norm import channel_axis
from fnn.ops.activation import gelu, leaky_relu, shrink, unit_clip
from fnn.ops.numerics import widen

__all__ = [
    "GLU",
    "Celu",
    "Elu",
    "Gelu",
    "HardShrink",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "PRelu",
    "Relu",
    "Selu",
    "Shrink",
    "Sigmoid",
    "Silu",
    "SoftShrink",
    "Softplus",
    "Softsign",
    "SwiGlu",
    "Tanh",
    "ThresholdedRelu",
]

#: A field that holds an activation: any layer, or the name of one, such as "Relu".
Activation = Annotated[
    Config | str, Holds(Config), Accept(lambda x: Config.compose(x) if isinstance(x, str) else x)
]


class Relu(Config):
    """`max(x, 0)`."""

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return jax.nn.relu(inputs.floats(x))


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


class _Formula(Config, abstract=True):
    """A function of each element. It runs in at least float32, so bfloat16 is rounded once."""

    @abc.abstractmethod
    def _of(self, x: jax.Array) -> jax.Array: ...

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.floats(x)
        return self._of(widen(x)).astype(x.dtype)


class Tanh(_Formula):
    """The hyperbolic tangent."""

    def _of(self, x: jax.Array) -> jax.Array:
        return jnp.tanh(x)


class Sigmoid(_Formula):
    """`1 / (1 + exp(-x))`."""

    def _of(self, x: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(x)


class Silu(_Formula):
    """`x * sigmoid(x)`, also known as Swish."""

    def _of(self, x: jax.Array) -> jax.Array:
        return jax.nn.silu(x)


class LeakyRelu(_Formula):
    """`x` above 0, and `negative_slope * x` elsewhere."""

    negative_slope: Finite = 0.01

    def _of(self, x: jax.Array) -> jax.Array:
        return leaky_relu(x, self.negative_slope)


class ThresholdedRelu(_Formula):
    """`x` above `alpha`, and 0 elsewhere."""

    alpha: Finite = 1.0

    def _of(self, x: jax.Array) -> jax.Array:
        return jnp.where(x <= self.alpha, 0, x)


class Elu(_Formula):
    """`x` above 0, and `alpha * (exp(x) - 1)` elsewhere."""

    alpha: Finite = 1.0

    def _of(self, x: jax.Array) -> jax.Array:
        return jax.nn.elu(x, self.alpha)


class Celu(_Formula):
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` elsewhere."""

    alpha: Annotated[Finite, Require(lambda x: x != 0, "a number other than 0")] = 1.0

    def _of(self, x: jax.Array) -> jax.Array:
        return jax.nn.celu(x, self.alpha)


class Selu(_Formula):
    """The self-normalising ELU: about `1.0507 * elu(x, alpha=1.6733)`."""

    def _of(self, x: jax.Array) -> jax.Array:
        return jax.nn.selu(x)


class Softplus(_Formula):
    """`log(1 + exp(beta * x)) / beta`."""

    beta: Positive = 1.0

    def _of(self, x: jax.Array) -> jax.Array:
        return jax.nn.softplus(self.beta * x) / self.beta


class Softsign(_Formula):
    """`x / (1 + |x|)`."""

    def _of(self, x: jax.Array) -> jax.Array:
        return jax.nn.soft_sign(x)


class HardSigmoid(_Formula):
    """`alpha * x + beta`, clipped to 0 and 1. The default is Burn's; PyTorch's has `alpha=1/6`."""

    alpha: Finite = 0.2
    beta: Finite = 0.5

    def _of(self, x: jax.Array) -> jax.Array:
        return unit_clip(x, self.alpha, self.beta)


class HardSwish(_Formula):
    """`x * clip(x / 6 + 0.5, 0, 1)`."""

    def _of(self, x: jax.Array) -> jax.Array:
        return x * unit_clip(x, 1 / 6, 0.5)


class _Shrinking(_Formula, abstract=True):
    """Zero from `-lambda_` to `lambda_`. The JSON key is Burn's `lambda`."""

    lambda_: NonNegative = 0.5

    @classmethod
    def _burn_keys(cls) -> tuple[str, ...]:
        return ("lambda",)

    def _to_burn(self, struct: dict[str, Any]) -> Any:
        return {"lambda": struct.pop("lambda_"), **struct}

    @classmethod
    def _from_burn(cls, struct: dict[str, Any]) -> dict[str, Any]:
        return files.unique([("lambda_" if k == "lambda" else k, v) for k, v in struct.items()])


class HardShrink(_Shrinking):
    """`x` where `|x| > lambda_`, and 0 elsewhere."""

    def _of(self, x: jax.Array) -> jax.Array:
        return shrink(x, self.lambda_, 0)


class SoftShrink(_Shrinking):
    """`x - sign(x) * lambda_` where `|x| > lambda_`, and 0 elsewhere."""

    def _of(self, x: jax.Array) -> jax.Array:
        return shrink(x, self.lambda_, self.lambda_)


class Shrink(_Shrinking):
    """`x - sign(x) * bias` where `|x| > lambda_`, and 0 elsewhere."""

    bias: Finite = 0.5

    def _of(self, x: jax.Array) -> jax.Array:
        return shrink(x, self.lambda_, self.bias)


class PRelu(Config):
    """A leaky ReLU whose slope `weight [num_parameters]` is trained, and starts at `alpha`.

    One slope serves any shape. More are one per channel of `[batch, num_parameters, ...]`.
    """

    num_parameters: Size = 1
    alpha: Finite = 0.25
    _: KW_ONLY
    channels_last: bool = False

    def parts(self) -> dict[str, Any]:
        return {"weight": Param((self.num_parameters,), Constant(self.alpha))}

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.floats(x)
        if self.num_parameters == 1:
            slope = m.weight[0]
        elif self.channels_last:
            slope = inputs.last_axis(m.weight, inputs.floats(x, self.num_parameters))
        else:
            channel_axis(x, self.num_parameters, False)
            slope = jnp.expand_dims(m.weight, (0, *range(2, x.ndim)))
        return leaky_relu(widen(x), widen(slope)).astype(x.dtype)


class GLU(Config):
    """`a * sigmoid(b)`, where `a` and `b` are the two halves of the input along `dim`."""

    dim: int = -1

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.floats(x)
        if x.shape[axis := inputs.axis(self.dim, x)] % 2:
            raise ShapeError(f"got {describe(x)}, wanted an even size at dim={self.dim}")
        return jax.nn.glu(widen(x), axis).astype(x.dtype)


class SwiGlu(Config):
    """`silu(linear_inner(x)) * linear_outer(x)`: `[..., d_input]` to `[..., d_output]`."""

    d_input: Size
    d_output: Size
    _: KW_ONLY
    bias: bool = False
    initializer: Initializer = DEFAULT
    layout: Literal["Row", "Col"] = "Row"

    def parts(self) -> dict[str, Any]:
        return dict.fromkeys(["linear_inner", "linear_outer"], Linear(**self._values()))

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        gate = m.linear_inner(x)
        return (jax.nn.silu(widen(gate)) * m.linear_outer(x)).astype(gate.dtype)
