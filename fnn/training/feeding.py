"""Draws batches from a function or an iterable, and finds its place in them again."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from fnn.core.errors import CheckpointError, ConfigError, describe
from fnn.training.arguments import is_function

Batches = Callable[[int], Any] | Iterable[Any]

_TENSOR = "torch.Tensor"  # marks one in a saved position


class RanOut(Exception):
    """The iterable has no more batches, and cannot start again."""


class Feed:
    """`feed(step)` is the next batch. An iterable that can start again does, for another epoch."""

    def __init__(self, batches: Batches) -> None:
        self._is_function = is_function(batches)
        self._batches: Any = batches
        self._open: Any = None

    @property
    def _iterator(self) -> Any:
        if self._open is None:
            self._open = iter(self._batches)
        return self._open

    def __call__(self, step: int) -> Any:
        return owned(self._batches(step) if self._is_function else self._next())

    def _next(self) -> Any:
        for _ in "this epoch", "the next":
            try:
                return next(self._iterator)
            except StopIteration:
                self._open = None
        raise RanOut

    def position(self) -> Any:
        """The loader's own state, as PyTorch's or Grain's protocol gives it; None without one."""
        if hasattr(self._batches, "state_dict"):
            return jax.tree.map(_from_torch, self._batches.state_dict())
        if not self._is_function and hasattr(self._iterator, "get_state"):
            return self._iterator.get_state()
        return None

    def restore(self, step: int, position: Any) -> None:
        """Goes to where an earlier run stood after `step` batches."""
        if position is None:
            try:
                for _ in range(0 if self._is_function else step):
                    self._next()
            except RanOut:
                raise ConfigError(
                    f"the batches ran out before the {step} that the run has used were skipped, "
                    "wanted an iterable that starts from its first batch"
                ) from None
        elif hasattr(self._batches, "load_state_dict"):
            self._batches.load_state_dict(jax.tree.map(_to_torch, position, is_leaf=_is_tensor))
            self._open = None
        elif not self._is_function and hasattr(self._iterator, "set_state"):
            self._iterator.set_state(position)
        else:
            raise CheckpointError(
                f"the checkpoint holds a loader's state, and {describe(self._batches)} takes none"
            )


def owned(batch: Any) -> Any:
    """The batch as our own arrays: a loader may refill its buffer while a step still reads it."""

    def own(x: Any) -> Any:
        if isinstance(x, jax.Array):
            return x
        if (array := np.asarray(x)).dtype.kind in "OSU":
            raise ConfigError(f"got {describe(x)} in a batch, wanted only arrays and numbers")
        return array.copy()

    def plain(node: Any) -> Any:  # a tokenizer's batch is a mapping that JAX does not know
        return jax.tree.map(plain, dict(node)) if isinstance(node, Mapping) else own(node)

    return jax.tree.map(plain, batch)


def _from_torch(x: Any) -> Any:
    return {_TENSOR: x.numpy()} if type(x).__module__ == "torch" and hasattr(x, "numpy") else x


def _is_tensor(node: Any) -> bool:
    return isinstance(node, dict) and _TENSOR in node


def _to_torch(x: Any) -> Any:
    return importlib.import_module("torch").tensor(np.array(x[_TENSOR])) if _is_tensor(x) else x
