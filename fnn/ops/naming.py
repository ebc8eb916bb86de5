"""Marks the ops that a traced graph shows as one operation, whatever they do inside."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from fnn.core.scope import observer

Op = TypeVar("Op", bound=Callable[..., jax.Array])


def operation(op: Op) -> Op:
    """Marks `op(options, *arrays)`, whose options are hashable and in which None is no array.

    The row of `fnn.ir.modules.MARKED` with the op's name says how it is described. The mark adds
    nothing to an ordinary trace.
    """

    @functools.wraps(op)
    def marked(options: Any, *arrays: Any) -> jax.Array:
        if observer.value is None:
            return op(options, *arrays)
        return observer.value.operation(op, options, arrays)

    return cast(Op, marked)
