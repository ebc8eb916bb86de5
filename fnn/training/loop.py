"""`fit`: the loop around a `Step`."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from fnn.core.config import Config
from fnn.core.errors import ConfigError
from fnn.core.fields import Count, Size, checked
from fnn.core.files import FilePath
from fnn.core.parts import Tree
from fnn.tools.paths import Where
from fnn.tools.trees import merge
from fnn.training import arguments, layout, nonfinite
from fnn.training.feeding import Batches, Feed, RanOut
from fnn.training.folder import Folder
from fnn.training.history import History
from fnn.training.interrupts import Interrupts
from fnn.training.objective import Loss
from fnn.training.progress import Progress
from fnn.training.step import Run, Step


class Result:
    """A run after `step` updates: its `params`, `state`, `opt_state` and `history`."""

    def __init__(self, run: Run, history: History) -> None:
        self._run, self.history, self.step = run, history, history.train.rows

    def _kept(self, tree: Any) -> Any:
        return tree

    @functools.cached_property
    def params(self) -> Tree:
        return merge(self._kept(self._run.trained), self._run.frozen)

    @functools.cached_property
    def state(self) -> Tree:
        return self._kept(self._run.state)

    @functools.cached_property
    def opt_state(self) -> Any:
        return self._kept(self._run.opt_state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(step={self.step}, history={self.history})"


class Report(Result):
    """What a callback gets: a `Result` so far, with the mean `metrics` since the last report.

    After an evaluation, `metrics` also holds "eval/loss" and so on. Arrays that the callback reads
    are copies, so it may keep them.
    """

    def __init__(self, run: Run, history: History, metrics: dict[str, float]) -> None:
        super().__init__(run, history)
        self.metrics = metrics

    def _kept(self, tree: Any) -> Any:
        if self._run.step.is_deleted():
            raise ConfigError("the run has gone on: read a report's arrays inside the callback")
        return jax.tree.map(jnp.copy, tree)


def fit(
    model: Config,
    optimizer: optax.GradientTransformation,
    loss: Loss,
    batches: Batches,
    *,
    key: Any,
    steps: int,
    params: Tree | None = None,
    state: Tree | None = None,
    trainable: Where = "**",
    accumulate: int = 1,
    mesh: Mesh | None = None,
    rules: Any = None,
    batch_axes: str | Sequence[str] | None = None,
    eval_batches: Iterable[Any] | None = None,
    eval_every: int = 1000,
    callback: Callable[[Report], Any] | None = None,
    callback_every: int = 100,
    checkpoints: FilePath | None = None,
    save_every: int = 1000,
    keep: int = 3,
    progress: bool = True,
) -> Result:
    """Trains until `steps` updates are done. It never changes or uses up the caller's arrays.

    `batches` is a function of the step, counted from 0, or an iterable. `Step` describes `loss`,
    `trainable`, `accumulate` and the mesh. `eval_batches` are evaluated, `callback` is called and
    a checkpoint is saved each so many steps, and at the end. A callback stops the run by returning
    True. A run resumes from the newest checkpoint in `checkpoints`, which keeps the last `keep`.

    >>> import optax
    >>> from fnn.training import fit
    >>> def loss(apply, params, state, x, key):
    ...     return jnp.mean((apply(params, x) - 3 * x) ** 2), (state, {})
    >>> model, x, key = fnn.Linear(1, 1, bias=False), jnp.ones((4, 1)), jax.random.key(0)
    >>> result = fit(model, optax.sgd(0.5), loss, [x], key=key, steps=2, progress=False)
    >>> result.params["weight"].tolist()
    [[3.0]]
    """
    steps = checked("steps", steps, Count)
    periods = {"eval_every": eval_every, "callback_every": callback_every, "save_every": save_every}
    periods = {name: checked(name, value, Size) for name, value in periods.items()}
    keep, feed = checked("keep", keep, Size), Feed(batches)
    arguments.require_batches(batches)
    arguments.require_eval_batches(eval_batches)
    if callback is not None:
        arguments.require_function(callback, "callback", "report")
    if params is not None and rules is None:
        found, placed = layout.of_arrays(params)
        mesh, rules = (found, placed) if mesh in (None, found) else (mesh, None)
    options = {"mesh": mesh, "rules": rules, "batch_axes": batch_axes}
    step = Step(model, optimizer, loss, trainable=trainable, accumulate=accumulate, **options)
    shown, folder = Progress(steps, progress), None
    if checkpoints is not None:
        arguments.require_folder(checkpoints)
        folder = Folder(checkpoints, keep, model, key, step.shapes(key, params, state))
    if folder and (resumed := folder.resume()):
        run, history, position = resumed
        if (done := history.train.rows) >= steps:
            shown.say(f"No steps are left: the run in {folder.path} is at step {done} of {steps}")
            return Result(run, history)
        shown.say(f"Resuming from step {done} in {folder.path}")
        feed.restore(done, position)
    else:
        run, history = step.start(key, params, state), History()
        nonfinite.check_params(run)
    loop = _Loop(step, run, history, feed, shown, folder, eval_batches, callback, **periods)

    def earlier() -> tuple[Run, Any]:
        found = folder and folder.resume()
        return (found[0], found[2]) if found else (step.start(key, params, state), None)

    try:
        loop.until(steps)
    except nonfinite.NonFiniteError as error:
        # A bad gradient shows a step late, when the arrays that gave it are gone.
        repeatable = jax.process_count() == 1 and not isinstance(batches, Iterator)
        if error.parameters and repeatable and (folder or error.step <= save_every):
            nonfinite.find_gradient(error, step, earlier, Feed(batches), history)
        raise
    return Result(loop.run, history)


@dataclasses.dataclass
class _Loop:
    step: Step
    run: Run
    history: History
    feed: Feed
    progress: Progress
    folder: Folder | None
    eval_batches: Iterable[Any] | None
    callback: Callable[[Report], Any] | None
    eval_every: int
    callback_every: int
    save_every: int

    def __post_init__(self) -> None:
        self._done = self._saved = self._reported = self._evaluated = self.history.train.rows
        self._unread: tuple[Any, Any] | None = None

    def until(self, steps: int) -> None:
        several = jax.process_count() > 1
        interrupts = Interrupts(self.run.step.sharding.mesh if several and self.folder else None)
        deferred = interrupts.deferred() if self.folder else contextlib.nullcontext()
        with deferred, self.progress.running(self._done):
            while self._done < steps and not interrupts.is_due():
                try:
                    batch = self.feed(self._done)
                except RanOut:
                    self._run_out(steps)
                    break
                except Exception:
                    if interrupts.caught and not several:
                        break  # the signal has also ended the loader's workers
                    raise
                self._advance(batch)
                if self._attend(last=self._done == steps):
                    break
            self._read()
            self.progress.update(self.history, last=True)
            self._save()
            if interrupts.caught and self.folder and self._done:
                self.progress.say(f"Stopped at step {self._done}, and saved in {self.folder.path}")

    def _run_out(self, steps: int) -> None:
        if self._done == 0:
            raise ConfigError("batches is empty") from None
        self._attend(last=True)
        warnings.warn(f"the batches ran out at step {self._done} of {steps}", stacklevel=4)

    def _advance(self, batch: Any) -> None:
        self.run, metrics = self.step(self.run, batch)
        self._done += 1
        self._read()  # the step before, so that the device has work while Python catches up
        self._unread = metrics, batch

    def _read(self) -> None:
        """Waits for the oldest step whose metrics are not in the history yet."""
        if self._unread:
            metrics, batch = self._unread
            if not math.isfinite(loss := float(metrics["loss"])):
                raise nonfinite.explain(self.step, self.run, batch, loss)
            self.history.train.append(metrics | {"loss": loss, "step": self.history.train.rows})
            self._unread = None
            self.progress.update(self.history)

    def _attend(self, *, last: bool) -> bool:
        """Does what is due after a step, and tells whether the callback wants to stop."""
        try:
            stop = self._report(last=last)
        except Exception as error:
            # The steps so far are sound. Other processes, though, would not join in a save.
            if jax.process_count() == 1 and not isinstance(error, nonfinite.NonFiniteError):
                self._save()
            raise
        if self.folder and self._done % self.save_every == 0:
            self._save()
        return stop

    def _report(self, *, last: bool) -> bool:
        done, metrics, stop = self._done, {}, False
        due = last or done % self.eval_every == 0
        if self.eval_batches is not None and due and self._evaluated < done:
            self._read()
            means = self.step.evaluate(self.run, self.eval_batches)
            self.history.eval.append(means | {"step": done})
            self.progress.evaluated(done, means)
            metrics, self._evaluated = {f"eval/{name}": x for name, x in means.items()}, done
        due = last or bool(metrics) or done % self.callback_every == 0
        if self.callback and due and (metrics or self._reported < done):
            self._read()
            since = self.history.train.means(min(self._reported, done - 1))
            answer = self.callback(Report(self.run, self.history, since | metrics))
            # Only a truth value stops the run: a logger may return anything, such as a byte count.
            stop = answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(answer))
            self._reported = done
        return stop

    def _save(self) -> None:
        if self._saved < self._done:
            self._read()
            nonfinite.check_params(self.run)
            if self.folder:
                self.folder.save(self.run, self.history, self.feed.position())
            self._saved = self._done
