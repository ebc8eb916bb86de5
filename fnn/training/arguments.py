"""Refuses a wrong function, source of batches or folder, before any work is done."""

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from fnn.core.config import Config
from fnn.core.errors import ConfigError, describe


def require_function(fn: Any, name: str, *parameters: str) -> None:
    """Raises unless `fn` can be called with these arguments."""
    fits = callable(fn) and not isinstance(fn, Config)
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*parameters)
    except TypeError:
        fits = False
    except ValueError:  # a built-in function may not tell its signature
        pass
    if not fits:
        wanted = f"a function of ({', '.join(parameters)})"
        raise ConfigError(f"got {describe(fn)} as {name}, wanted {wanted}")


def is_function(batches: Any) -> bool:
    return callable(batches) and not isinstance(batches, Iterable)


def require_batches(batches: Any) -> None:
    if is_function(batches):
        require_function(batches, "batches", "step")
    elif not _holds_batches(batches):
        raise ConfigError(
            f"got {describe(batches)} as batches, wanted a function of the step or an iterable. "
            "To train on one batch, put it in a list"
        )


def require_eval_batches(batches: Any) -> None:
    if batches is not None and (isinstance(batches, Iterator) or not _holds_batches(batches)):
        raise ConfigError(
            f"got {describe(batches)} as eval_batches, wanted a list of batches or a loader: "
            "something to go through more than once"
        )


def require_folder(path: Any) -> None:
    """A URL would become a folder on this machine's disk, and be lost with the machine."""
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        wanted = "the path of a local or mounted folder"
        raise ConfigError(f"got {describe(path)} as checkpoints, wanted {wanted}")


def _holds_batches(value: Any) -> bool:
    """False for a single batch too: `(x, y)` would be read as a batch `x`, and then a batch `y`."""
    is_pair = isinstance(value, tuple) and any(hasattr(x, "shape") for x in value)
    is_batch = is_pair or isinstance(value, Mapping | str | np.ndarray | jax.Array)
    return not is_batch and (hasattr(value, "__iter__") or hasattr(value, "__getitem__"))
