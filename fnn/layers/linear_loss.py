"""A classifier's head, fused with its loss."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import Positive, Probability, Size
from fnn.core.initializers import DEFAULT, Initializer
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.linear import Linear
from fnn.layers.loss import read_labels
from fnn.layers.reduction import divisor, kind_of, pair
from fnn.ops.linear import linear
from fnn.ops.linear_loss import Head, linear_cross_entropy
from fnn.ops.numerics import nan_unless

__all__ = ["LinearCrossEntropy"]


class LinearCrossEntropy(Config):
    """`Linear` and then `CrossEntropy`, with the fields of both, never holding the full logits.

    `apply(params, hidden, target)` takes `[..., d_input]` and integer labels `[...]`. The
    parameters are the `Linear`'s, and `method="logits"` gives its output.

    >>> params, apply = fnn.LinearCrossEntropy(8, 100).init(jax.random.key(0))
    >>> apply(params, jnp.ones((2, 8)), jnp.array([3, 99])).shape
    ()
    >>> apply(params, jnp.ones((2, 8)), method="logits").shape
    (2, 100)
    """

    d_input: Size
    n_classes: Size
    _: KW_ONLY
    bias: bool = True
    initializer: Initializer = DEFAULT
    layout: Literal["Row", "Col"] = "Row"
    pad_tokens: Sequence[int] | None = None
    weights: Sequence[Positive] | None = None
    smoothing: Probability | None = None

    def __post_init__(self) -> None:
        if self.weights is not None and len(self.weights) != self.n_classes:
            raise ConfigError(f"got {len(self.weights)} weights, wanted n_classes={self.n_classes}")

    def parts(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("bias", "initializer", "layout")}
        return Linear(self.d_input, self.n_classes, **options).parts()

    def logits(self, m: Module, hidden: jax.Array) -> jax.Array:
        x = inputs.floats(hidden, self.d_input)
        return linear(x, m.weight, m.bias if self.bias else None, self.layout == "Col")

    def forward(
        self, m: Module, hidden: Any, /, target: Any = None, *, reduction: Any = "mean"
    ) -> jax.Array:
        hidden, target = pair(hidden, target)
        x, kind = inputs.floats(hidden, self.d_input), kind_of(reduction)
        if inputs.array(target, "target").shape != x.shape[:-1]:
            wanted = f"integer labels {list(x.shape[:-1])}"
            raise ShapeError(f"got {describe(target)} as the target, wanted {wanted}")
        dtype = jnp.result_type(x, m.weight, jnp.float32)
        labels = read_labels(m, target, self.n_classes, self.pad_tokens, self.weights, dtype)
        head = Head(self.layout == "Col", self.smoothing or 0.0)
        bias = m.bias if self.bias else None
        losses = linear_cross_entropy(
            head, kind != "None", x, m.weight, bias, labels.ids, labels.class_weights
        )
        if kind == "None":
            return nan_unless(labels.ok, losses)
        return nan_unless(labels.ok.all(), losses) / divisor(kind, x.shape[:-1], labels.shares)
