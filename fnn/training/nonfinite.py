"""Stops a run whose loss or parameters are NaN or infinite, and says where that began."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from fnn import ir
from fnn.core.errors import Error
from fnn.core.parts import Tree
from fnn.tools.trees import by_path
from fnn.training.step import Run, Step


class NonFiniteError(Error, FloatingPointError):
    """A loss or a parameter that is NaN or infinite. `run` and `batch` are what that step read."""

    step: int
    run: Run
    batch: Any = None


def check_params(run: Run) -> None:
    """Raises if a parameter is not finite."""
    if fault := _bad_params(run):
        raise _error(f"at step {int(run.step)}, {fault}", run, None)


def explain(step: Step, run: Run, batch: Any, loss: float) -> NonFiniteError:
    """The error for a halted run. It runs the bad step again, one operation at a time."""
    message = f"the loss is {loss} at step {int(run.step)}"
    if fault := _bad_params(run):
        return _error(f"{message}: {fault}", run, batch)
    # The search can itself fail, as when the model fits no single device. The step still matters.
    with contextlib.suppress(Exception), jax.set_mesh(None):
        own = jax.device_get(run._replace(opt_state=None))

        def replay(params: Tree, state: Tree, batch: Any) -> jax.Array:
            return step._gradient(own._replace(trained=params, state=state), batch)[1][1]["loss"]

        if finding := ir.first_nonfinite(replay, own.trained, state=own.state, batch=batch):
            message += f". It began in {finding}"
    return _error(message, run, batch)


def _error(message: str, run: Run, batch: Any) -> NonFiniteError:
    error = NonFiniteError(message)
    error.step, error.run, error.batch = int(run.step), run, batch
    return error


@jax.jit
def _finite(arrays: list[jax.Array]) -> list[jax.Array]:
    return [jnp.isfinite(x).all() for x in arrays]


def _bad_params(run: Run) -> str:
    params = by_path(run.params)
    bad = [path for path, ok in zip(params, _finite([*params.values()]), strict=True) if not ok]
    if not bad:
        return ""
    listed = ", ".join(bad[:8]) + f" and {len(bad) - 8} more" * (len(bad) > 8)
    cause = (
        f"the gradient or update of step {int(run.step) - 1} or before" if run.step else "the start"
    )
    return f"these parameters are not finite, from {cause}: {listed}"
