"""Low-rank adapters."""

from typing import Any

import jax

from fnn.core.config import Config
from fnn.core.fields import Positive, Size
from fnn.core.initializers import DEFAULT
from fnn.core.module import Module
from fnn.core.parts import Param
from fnn.layers.inputs import each
from fnn.layers.linear import Linear
from fnn.ops.linear import linear

__all__ = ["Lora"]


class Lora(Config):
    """A `Linear` plus `alpha / rank * x @ lora_a @ lora_b`. It starts as the same function.

    `weight` and `bias` keep their paths. `lora_a` is `[d_input, rank]`, and `lora_b`, which starts
    at zero, `[rank, d_output]`. `alpha` defaults to `rank`.
    """

    linear: Linear
    rank: Size
    alpha: Positive | None = None

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    def parts(self) -> dict[str, Any]:
        d_input, d_output = self.linear.d_input, self.linear.d_output
        down = Param((d_input, self.rank), DEFAULT, fan_in=d_input)
        return self.linear.parts() | {"lora_a": down, "lora_b": Param((self.rank, d_output))}

    @each
    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        y = self.linear.forward(m, x)
        return y + linear(self.scale * linear(x, m.lora_a, None), m.lora_b, None).astype(y.dtype)
