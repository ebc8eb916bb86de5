"""Marks the ops that a traced graph shows as one operation, whatever they do inside."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Op = TypeVar("Op", bound=Callable[..., jax.Array])


def operation(op: Op) -> Op:
    """Marks `op(options, *arrays)`, whose options are hashable and in which None is no array."""

    @functools.wraps(op)
    def marked(options: Any, *arrays: Any) -> jax.Array:
        with jax.named_scope(op.__name__):
            return op(options, *arrays)

    return cast(Op, marked)
