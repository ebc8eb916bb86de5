"""Burn's ten initializers. Each draws in float32, whatever dtype is asked for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fnn.core.errors import ConfigError
from fnn.core.fields import Finite, NonNegative, normalise
from fnn.core.storable import Storable, is_ours

Fans = tuple[int | None, int | None]

# Compiling a generator takes far longer than running it, so small draws share these few sizes.
_BUCKETS = (2**16, 2**18)


class Initializer(Storable, abstract=True):
    """A rule for initial values, called like those of `jax.nn.initializers`."""

    def __call__(
        self,
        key: Any,
        shape: Sequence[int],
        dtype: DTypeLike = jnp.float32,
        *,
        fan_in: int | None = None,
        fan_out: int | None = None,
    ) -> jax.Array:
        sampler, scale, shift = self._recipe((fan_in, fan_out))
        if sampler is None:
            return jnp.full(shape, np.float32(shift), dtype)
        size, drawn = math.prod(shape), tuple(shape)
        if sampler is not _orthogonal and not isinstance(key, jax.core.Tracer):
            # An element's bits depend on its flat index alone, so a longer draw starts the same.
            drawn = next(((bucket,) for bucket in _BUCKETS if size <= bucket), (size,))
        return _place(_draw(sampler, drawn, key), scale, shift, tuple(shape), jnp.dtype(dtype))

    def _recipe(self, fans: Fans) -> tuple[Callable[..., jax.Array] | None, float, float]:
        """A sampler of `(key, shape, dtype)`, and the scale and shift of what it draws."""
        raise ConfigError(f"{type(self).__name__} is not one of fnn's ten initializers")

    def w_scale(self, factor: float) -> "Initializer":
        """The initializer whose values are `factor` times as large."""
        factor = normalise(factor, NonNegative)
        numbers = {name: v for name, v in self._values().items() if isinstance(v, float)}
        return self.replace(**{name: number * factor for name, number in numbers.items()})

    def _source(self) -> Any:
        name, args, keywords = super()._source()
        return "initializers." * is_ours(type(self)) + name, args, keywords


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(sampler: Callable[..., jax.Array], shape: tuple[int, ...], key: Any) -> jax.Array:
    return sampler(key, shape, jnp.float32)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _place(drawn: jax.Array, scale: Any, shift: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    if drawn.shape != shape:
        drawn = drawn[: math.prod(shape)].reshape(shape)
    # Under an outer jit XLA would merge the constants, and round otherwise than an eager call.
    drawn, scale, shift = jax.lax.optimization_barrier((drawn, scale, shift))
    scaled = drawn * jnp.float32(scale)
    # The select keeps the product and the sum from fusing, which only some programs would do.
    return (jnp.where(scaled == 0, 0, scaled) + jnp.float32(shift)).astype(dtype)


def _orthogonal(key: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.nn.initializers.orthogonal(column_axis=0)(key, shape, dtype)


def _fan(initializer: Initializer, fans: Fans, use_in: bool, use_out: bool) -> int:
    total = 0
    for name, fan, used in zip(("fan_in", "fan_out"), fans, (use_in, use_out), strict=True):
        if used and fan is None:
            raise ConfigError(f"{initializer!r} needs a {name}, and this parameter has none")
        total += (fan or 0) * used
    return total


def _uniform(std: float) -> Any:
    return jax.random.uniform, 2 * math.sqrt(3) * std, -math.sqrt(3) * std


class Zeros(Initializer):
    """All zeros."""

    def _recipe(self, fans: Fans) -> Any:
        return None, 0.0, 0.0


class Ones(Initializer):
    """All ones."""

    def _recipe(self, fans: Fans) -> Any:
        return None, 0.0, 1.0

    def w_scale(self, factor: float) -> Initializer:
        return Constant(1.0).w_scale(factor)


class Constant(Initializer):
    """One value everywhere."""

    value: float

    def _recipe(self, fans: Fans) -> Any:
        return None, 0.0, self.value


class Uniform(Initializer):
    """U(min, max)."""

    min: Finite
    max: Finite

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ConfigError(f"got min={self.min} and max={self.max}, wanted min <= max")

    def _recipe(self, fans: Fans) -> Any:
        return jax.random.uniform, self.max - self.min, self.min


class Normal(Initializer):
    """N(mean, std²), not truncated."""

    mean: Finite = 0.0
    std: NonNegative = 1.0

    def _recipe(self, fans: Fans) -> Any:
        return jax.random.normal, self.std, self.mean


class _Kaiming(Initializer, abstract=True):
    gain: NonNegative = 1.0
    fan_out_only: bool = False

    def _std(self, fans: Fans) -> float:
        return self.gain / math.sqrt(_fan(self, fans, not self.fan_out_only, self.fan_out_only))


class KaimingUniform(_Kaiming):
    """U(±gain·sqrt(3/fan)), where fan is the fan-in, or the fan-out if `fan_out_only`."""

    def _recipe(self, fans: Fans) -> Any:
        return _uniform(self._std(fans))


class KaimingNormal(_Kaiming):
    """Normal with std gain/sqrt(fan). There is no built-in sqrt(2): pass it as the gain."""

    def _recipe(self, fans: Fans) -> Any:
        return jax.random.normal, self._std(fans), 0.0


class _Xavier(Initializer, abstract=True):
    gain: NonNegative = 1.0

    def _std(self, fans: Fans) -> float:
        return self.gain * math.sqrt(2 / _fan(self, fans, True, True))


class XavierUniform(_Xavier):
    """U(±gain·sqrt(6/(fan_in + fan_out)))."""

    def _recipe(self, fans: Fans) -> Any:
        return _uniform(self._std(fans))


class XavierNormal(_Xavier):
    """Normal with std gain·sqrt(2/(fan_in + fan_out))."""

    def _recipe(self, fans: Fans) -> Any:
        return jax.random.normal, self._std(fans), 0.0


class Orthogonal(Initializer):
    """`gain` times a `[shape[0], rest]` matrix with orthonormal rows or columns."""

    gain: NonNegative = 1.0

    def _recipe(self, fans: Fans) -> Any:
        return _orthogonal, self.gain, 0.0


#: Burn's default for weights and biases: U(±1/sqrt(fan_in)).
DEFAULT = KaimingUniform(0.5773502691896258)
