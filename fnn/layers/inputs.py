"""The checks that layers make on their inputs. The core adds the layer's path to each error."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp

from fnn.core.errors import LooksAhead, ShapeError, describe
from fnn.core.module import Module

Forward = TypeVar("Forward", bound=Callable[..., Any])


def each(forward: Forward) -> Forward:
    """Lets a layer of one array take a tuple or list of them too, and treat each alike."""

    @functools.wraps(forward)
    def mapped(self: Any, m: Module, x: Any, *args: Any, **side: Any) -> Any:
        if isinstance(x, tuple | list):
            return jax.tree.map(lambda leaf: forward(self, m, leaf, *args, **side), x)
        return forward(self, m, x, *args, **side)

    return cast(Forward, mapped)


def array(x: Any, name: str = "input") -> jax.Array:
    if not (hasattr(x, "shape") and hasattr(x, "dtype")) and not isinstance(x, int | float):
        paired = isinstance(x, tuple) and len(x) == 2 and isinstance(x[1], dict)
        hint = ". With state=, unpack the result: y, state = apply(...)" * paired
        raise ShapeError(f"got a {type(x).__name__} as the {name}, wanted an array{hint}")
    return jnp.asarray(x)


def floats(x: Any, *last_axes: int | str, name: str = "input") -> jax.Array:
    """`x` as a float array that ends in these axes: each a size, or the name of a free one."""
    x = array(x, name)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ShapeError(f"got {describe(x)} as the {name}, wanted floats: use .astype('float32')")
    pairs = zip(reversed(last_axes), reversed(x.shape), strict=False)
    if x.ndim < len(last_axes) or any(not isinstance(a, str) and a != b for a, b in pairs):
        wanted = ", ".join(map(str, ("...", *last_axes)))
        hint = ". A list of numbers must be made an array first" * (x.ndim == 0)
        hint += ". Is a Flatten missing?" * (x.ndim > 2 and last_axes == (math.prod(x.shape[1:]),))
        raise ShapeError(f"got {describe(x)} as the {name}, wanted shape [{wanted}]{hint}")
    return x


def integers(x: Any, name: str) -> jax.Array:
    if not jnp.issubdtype((x := array(x, name)).dtype, jnp.integer):
        raise ShapeError(f"got {describe(x)} as the {name}, wanted integers")
    return x


def fitted(x: jax.Array, name: str, batch: Sequence[int], tail: Sequence[int]) -> jax.Array:
    """`x [*batch, *tail]`, where batch axes may be missing or 1, raised to that full rank."""
    lead = x.ndim - len(tail)
    pairs = zip(reversed(x.shape[:lead]), reversed(batch), strict=False)
    if (
        not 0 <= lead <= len(batch)
        or x.shape[lead:] != tuple(tail)
        or any(got not in (1, wanted) for got, wanted in pairs)
    ):
        raise ShapeError(f"got {describe(x)} as {name}, wanted shape {[*batch, *tail]}")
    return jnp.expand_dims(x, range(len(batch) - lead))


def mask(x: Any, name: str, batch: Sequence[int], tail: Sequence[int]) -> jax.Array:
    if (x := array(x, name)).dtype != bool:
        raise ShapeError(
            f"got {describe(x)} as {name}, wanted a boolean mask in which True hides. For a "
            "tokenizer's mask, pass mask_pad=(attention_mask == 0)"
        )
    return fitted(x, name, batch, tail)


def axis(dim: int, x: jax.Array, extra: int = 0) -> int:
    """`dim` as an axis from 0, of an array with `extra` more axes than `x`."""
    rank = x.ndim + extra
    if not -rank <= dim < rank:
        raise ShapeError(f"got {describe(x)}, which has no place for dim={dim}")
    return dim % rank


def refuse_streaming(m: Module, reason: str) -> None:
    def refuse(max_length: int) -> NoReturn:
        raise LooksAhead(f"cannot stream: {reason}")

    m.stream(refuse)


def last_axis(vector: Any, like: jax.Array) -> jax.Array:
    """`vector` raised to the rank of `like`, so that no code relies on rank promotion."""
    return jnp.expand_dims(vector, range(like.ndim - vector.ndim))
