"""Affine maps and embeddings."""

from dataclasses import KW_ONLY
from typing import Any, Literal

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ShapeError, describe
from fnn.core.fields import Size
from fnn.core.initializers import DEFAULT, Initializer, Normal, Ones, Orthogonal, Zeros
from fnn.core.module import Module
from fnn.core.parts import Param
from fnn.layers import inputs
from fnn.layers.inputs import each
from fnn.ops.linear import linear, lookup
from fnn.ops.numerics import as_index

__all__ = ["Bias", "Embedding", "Linear", "ScaleShift"]


def bias_param(size: int, initializer: Initializer, **fans: Any) -> Param:
    """A bias, drawn as its weight is. `Orthogonal` has no vectors, so there it starts at zero."""
    return Param((size,), Zeros() if isinstance(initializer, Orthogonal) else initializer, **fans)


class Linear(Config):
    """`x @ weight + bias`: `[..., d_input]` to `[..., d_output]`.

    `weight` is `[d_input, d_output]`; `layout="Col"` stores its transpose, to tie an embedding.
    """

    d_input: Size
    d_output: Size
    _: KW_ONLY
    bias: bool = True
    initializer: Initializer = DEFAULT
    layout: Literal["Row", "Col"] = "Row"

    def parts(self) -> dict[str, Any]:
        fans: dict[str, Any] = {"fan_in": self.d_input, "fan_out": self.d_output}
        shape, turned = (self.d_input, self.d_output), self.layout == "Col"
        weight = Param(
            shape[::-1] if turned else shape, self.initializer, transposed=turned, **fans
        )
        bias = bias_param(self.d_output, self.initializer, **fans) if self.bias else None
        return {"weight": weight, "bias": bias}

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.floats(x, self.d_input)
        bias = m.sharded("bias") if self.bias else None
        return linear(x, m.sharded("weight"), bias, self.layout == "Col")


class Bias(Config):
    """Adds a trained vector to `[..., dim]`."""

    dim: Size
    _: KW_ONLY
    initializer: Initializer = Normal()

    def parts(self) -> dict[str, Any]:
        return {"bias": bias_param(self.dim, self.initializer, fan_out=self.dim)}

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return inputs.floats(x, self.dim) + inputs.last_axis(m.bias, x)


class ScaleShift(Config):
    """`weight * x + bias` with two trained scalars, each `[1]`. They default to 1 and 0."""

    initializer: Initializer | None = None

    def parts(self) -> dict[str, Any]:
        weight = Param((1,), self.initializer or Ones())
        return {"weight": weight, "bias": Param((1,), self.initializer or Zeros())}

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return m.weight[0] * inputs.floats(x) + m.bias[0]


class Embedding(Config):
    """Looks up integer ids `[...]` in `weight [n_embedding, d_model]`, to give `[..., d_model]`.

    Floats `[..., n_embedding]` are soft ids, and give `x @ weight`.
    """

    n_embedding: Size
    d_model: Size
    _: KW_ONLY
    initializer: Initializer = Normal()

    def parts(self) -> dict[str, Any]:
        return {"weight": Param((self.n_embedding, self.d_model), self.initializer)}

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        if jnp.issubdtype(inputs.array(x).dtype, jnp.floating):
            if jnp.shape(x)[-1:] != (self.n_embedding,):
                wanted = f"integer ids, or soft ids of shape [..., {self.n_embedding}]"
                raise ShapeError(f"got {describe(inputs.array(x))}, wanted {wanted}")
            return linear(inputs.array(x), m.weight, None)
        ids = as_index(inputs.integers(x, "ids"))
        message = f"got the id {{}}, wanted ids from 0 to {self.n_embedding - 1}"
        m.require((ids >= 0) & (ids < self.n_embedding), message, ids)
        return lookup(None, m.weight, ids)
