"""What all losses share: how they take their two inputs, and how they reduce."""

import math
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp

from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import Mismatch, spelling
from fnn.core.module import Module
from fnn.core.storable import Storable
from fnn.layers import inputs
from fnn.ops.loss import total
from fnn.ops.numerics import nan_unless, widen

_KINDS = "Mean", "Sum", "BatchMean", "Auto", "None"


class Reduction(Storable):
    """`Mean`, `Sum`, `BatchMean` or `Auto`. A loss takes their names in any case, and "none".

    `BatchMean` divides the sum by the size of the first axis. `Auto` is `Mean`, except in `KLDiv`.
    """

    kind: Literal["Mean", "Sum", "BatchMean", "Auto", "None"]

    Mean: ClassVar["Reduction"]
    Sum: ClassVar["Reduction"]
    BatchMean: ClassVar["Reduction"]
    Auto: ClassVar["Reduction"]

    @classmethod
    def _coerce(cls, value: Any) -> Self:
        return value if isinstance(value, cls) else cls._decode(value)

    def _encode(self, per_side: bool) -> Any:
        return self.kind

    _struct = _encode

    @classmethod
    def _decode(cls, data: Any) -> Self:
        if not isinstance(data, str) or spelling(data, _KINDS) not in _KINDS:
            raise Mismatch(data, "the reduction 'mean', 'sum', 'batchmean', 'auto' or 'none'")
        return cls(spelling(data, _KINDS))

    def _source(self) -> Any:
        return "Reduction('None')" if self.kind == "None" else f"Reduction.{self.kind}"


Reduction.Mean, Reduction.Sum = Reduction("Mean"), Reduction("Sum")
Reduction.BatchMean, Reduction.Auto = Reduction("BatchMean"), Reduction("Auto")


def kind_of(reduction: Any, auto: str = "Mean") -> str:
    kind = Reduction._coerce(reduction).kind
    return auto if kind == "Auto" else kind


def divisor(kind: str, shape: tuple[int, ...], weights: jax.Array | None) -> Any:
    """What the sum of losses of this shape is divided by. A mean of nothing is 0, not NaN."""
    if kind == "Mean" and weights is not None:
        return jnp.where(weights.sum() == 0, 1, weights.sum())
    axes = {"Mean": shape, "BatchMean": shape[:1], "Sum": ()}[kind]
    return jax.core.max_dim(math.prod(axes), 1)


def reduce(losses: jax.Array, reduction: Any, weights: jax.Array | None = None) -> jax.Array:
    """The mean divides by the total of `weights`, if there are any."""
    kind = kind_of(reduction)
    return losses if kind == "None" else total(losses) / divisor(kind, losses.shape, weights)


def pair(output: Any, target: Any) -> tuple[Any, Any]:
    """Also takes both as one `(output, target)`, as they come from `Parallel`."""
    if target is not None:
        return output, target
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise ConfigError("got no target, wanted apply(params, output, target)")
    return output[0], output[1]


def matched(output: Any, target: Any, counts: bool = False) -> tuple[jax.Array, jax.Array]:
    """Floats of one shape, in at least float32. A target of `counts` may be integer or boolean."""
    output, target = pair(output, target)
    output = inputs.floats(output, name="output")
    target = inputs.array(target, "target") if counts else inputs.floats(target, name="target")
    if output.shape != target.shape:
        got = f"{describe(output)} as the output and {describe(target)} as the target"
        raise ShapeError(f"got {got}, wanted equal shapes")
    dtype = widen(jnp.zeros((), jnp.result_type(output, target))).dtype
    return output.astype(dtype), target.astype(dtype)


def checked(m: Module, losses: jax.Array, ok: jax.Array, message: str, value: Any) -> jax.Array:
    """`losses`, where `ok` holds. Elsewhere it raises `message`, or gives NaN under a transform."""
    m.require(ok, message, value)
    return nan_unless(ok, losses)
