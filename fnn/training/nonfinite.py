"""Stops a run whose loss or parameters are NaN or infinite, and says where that began.

Each search can itself fail, as when the model fits no single device. The error then goes without.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnn import ir
from fnn.core.errors import Error, ShapeError
from fnn.core.parts import Tree
from fnn.tools.trees import by_path
from fnn.training.feeding import Feed
from fnn.training.history import History
from fnn.training.step import Run, Step


class NonFiniteError(Error, FloatingPointError):
    """A loss or a parameter that is NaN or infinite. `run` and `batch` are what that step read.

    `parameters` holds the paths of those that are not finite.
    """

    step: int
    run: Run
    batch: Any
    parameters: list[str]


def check_params(run: Run) -> None:
    """Raises if a parameter is not finite."""
    if bad := _bad_params(run):
        raise _error(f"at step {int(run.step)}", run, None, bad)


def explain(step: Step, run: Run, batch: Any, loss: float) -> NonFiniteError:
    """The error for a halted run. It runs the bad step again to find the cause."""
    message, bad = f"the loss is {loss} at step {int(run.step)}", _bad_params(run)
    if not bad:
        message += _refusal(step, run, batch) or _origin(step, run, batch, of_gradient=False)
    return _error(message, run, batch, bad)


def find_gradient(
    error: NonFiniteError,
    step: Step,
    earlier: Callable[[], tuple[Run, Any]],
    feed: Feed,
    history: History,
) -> None:
    """Adds to the error where the gradient that spoilt its parameters began.

    It replays from `earlier()`, a run and its place in the data, for as long as the losses repeat.
    """
    with contextlib.suppress(Exception):
        (run, position), losses, last = earlier(), history.train["loss"], error.step - 1
        feed.restore(first := int(run.step), position)
        for index in range(first, last):
            run, metrics = step(run, feed(index))
            if float(metrics["loss"]) != losses[index]:
                return
        if first <= last and not _bad_params(run):
            error.args = (f"{error}{_origin(step, run, feed(last), of_gradient=True)}",)


def _refusal(step: Step, run: Run, batch: Any) -> str:
    """What a layer says of a bad value, such as a label out of range, when nothing is traced."""
    with contextlib.suppress(Exception), jax.set_mesh(None):
        params, state, key, index = jax.device_get((run.params, run.state, run.key, run.step))
        try:
            step._measure(params, state, jax.device_get(batch), jax.random.fold_in(key, index))
        except ShapeError as error:
            return f". It began in {error}"
    return ""


def _origin(step: Step, run: Run, batch: Any, *, of_gradient: bool) -> str:
    """Where the loss or the gradient went wrong, found one operation at a time."""
    with contextlib.suppress(Exception), jax.set_mesh(None):
        own = jax.device_get(run._replace(opt_state=None))

        def replay(params: Tree, state: Tree, batch: Any) -> Any:
            grads, (_, metrics) = step._gradient(own._replace(trained=params, state=state), batch)
            return grads if of_gradient else metrics["loss"]

        if finding := ir.first_nonfinite(replay, own.trained, state=own.state, batch=batch):
            return f". It began in {finding}"
    return ""


def _error(message: str, run: Run, batch: Any, bad: list[str]) -> NonFiniteError:
    done = int(run.step)
    if bad:
        listed = ", ".join(bad[:8]) + f" and {len(bad) - 8} more" * (len(bad) > 8)
        cause = f"the gradient or update of step {done - 1} or before" if done else "the start"
        message += f": these parameters are not finite, from {cause}: {listed}"
    error = NonFiniteError(message)
    error.step, error.run, error.batch, error.parameters = done, run, batch, bad
    return error


@jax.jit
def _finite(arrays: list[jax.Array]) -> list[jax.Array]:
    return [jnp.isfinite(x).all() for x in arrays]


def _bad_params(run: Run) -> list[str]:
    params = by_path(run.params)
    return [path for path, ok in zip(params, _finite([*params.values()]), strict=True) if not ok]
