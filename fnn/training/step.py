"""One step of training, compiled, for `fit` and for loops of one's own."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from fnn.core import keys
from fnn.core.config import Config, Wrapper
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import Size, checked
from fnn.core.parts import Tree
from fnn.core.scope import Scope
from fnn.tools.paths import Where
from fnn.tools.sharding import shardings_like
from fnn.tools.trees import by_path, declared, from_paths, merge, misfits, require_model, split
from fnn.training import feeding, layout, objective
from fnn.training.arguments import require_function
from fnn.training.history import Table
from fnn.training.objective import Loss, Metrics


class Run(NamedTuple):
    """Every array that a step reads. `step` counts the updates so far."""

    trained: Tree
    frozen: Tree
    state: Tree
    opt_state: Any
    key: Any
    step: Any
    halted: Any  # whether a loss has been NaN or infinite

    @property
    def params(self) -> Tree:
        """The trained and the frozen parameters, as `apply` takes them."""
        return merge(self.trained, self.frozen)


class Step:
    """`run, metrics = step(run, batch)`: one update, jitted. It uses up the old `run`'s arrays.

    `loss(apply, params, state, batch, key)` gives `(loss, (state, metrics))`. Its `apply` defaults
    to `train=True`, and its key is `jax.random.fold_in(run.key, run.step)`. A loss that is not
    finite halts the run: its arrays stay as they were, and every later step reports NaN.

    `trainable` names the parameters to train. `accumulate` splits each batch into that many parts,
    which run in turn. On a `mesh`, `rules` are those of `fnn.shardings`, one or a list, and rows
    are split across `batch_axes`, by default the mesh's first axis.
    """

    def __init__(
        self,
        model: Config,
        optimizer: optax.GradientTransformation,
        loss: Loss,
        *,
        trainable: Where = "**",
        accumulate: int = 1,
        mesh: Mesh | None = None,
        rules: Any = None,
        batch_axes: str | Sequence[str] | None = None,
    ) -> None:
        require_model(model)
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ConfigError(f"got {describe(optimizer)}, wanted an optimizer: optax.adam(1e-3)")
        require_function(loss, "loss", "apply", "params", "state", "batch", "key")
        self._model, self._loss, self._trainable = model, loss, trainable
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._accumulate = checked("accumulate", accumulate, Size)
        self._layout = layout.choose(model, mesh, rules, batch_axes)
        self._programs: dict[Any, Any] = {}

    def start(self, key: Any, params: Tree | None = None, state: Tree | None = None) -> Run:
        """The run before its first step. It holds copies of whatever steps will overwrite.

        `params` default to `model.init(key)`, and `state` to `model.init_state(key)`.
        """
        places = self._places(shapes := self.shapes(key, params, state))
        if params is None:
            params, _ = self._model.init(key, shardings=self._layout.params)
        if state is None:
            state = self._model.init_state(key, shardings=self._layout.replicated)
        given = *split(params, self._trainable), dict(state), typed(key)
        trained, frozen, state, key = jax.tree.map(
            lambda x, kind: layout.put(x, kind.sharding), given, (*shapes[:3], shapes.key)
        )
        with self._layout.entered():
            run = self._layout.jit(self._first, places and _changing(places))(trained, state)
        return run._replace(frozen=frozen, key=key)

    def shapes(self, key: Any, params: Tree | None = None, state: Tree | None = None) -> Run:
        """What `start` gives, as `ShapeDtypeStruct`s with their shardings. It allocates nothing."""
        wanted = declared(self._model)
        if params is None:
            types = {p: jax.ShapeDtypeStruct(x.shape, np.float32) for p, x in wanted.items()}
            params = from_paths(types)
        if faults := misfits(by_path(params), wanted, "params"):
            raise ShapeError("\n  ".join(["the params do not fit the model", *faults]))
        jax.eval_shape(keys.seed, typed(key))
        trained, frozen = split(_bare(params), self._trainable)
        if not trained:
            raise ConfigError(f"trainable={describe(self._trainable)} leaves nothing to train")
        state = jax.eval_shape(self._model.init_state, key) if state is None else dict(state)
        run = jax.eval_shape(self._first, trained, _bare(state))
        run = _bare(run._replace(frozen=frozen, key=typed(key)))
        return _bare(run, self._places(run))

    def __call__(self, run: Run, batch: Any) -> tuple[Run, Metrics]:
        batch = self._placed(batch, self._accumulate)
        with self._layout.entered():
            new, metrics = self._program(run)(_changing(run), run.frozen, run.key, batch)
        return new._replace(frozen=run.frozen, key=run.key), metrics

    def lower(self, run: Run, batch: Any) -> jax.stages.Lowered:
        """The step's program, for `.compile().memory_analysis()`. Only shapes are read."""
        rows, replicated = self._layout.rows, self._layout.replicated
        layout.check_rows(batch, self._accumulate, self._layout.parts)
        batch = _bare(batch, jax.tree.map(lambda x: rows if np.ndim(x) else replicated, batch))
        with self._layout.entered():
            return self._program(run).lower(_changing(run), run.frozen, run.key, batch)

    def evaluate(self, run: Run, batches: Iterable[Any]) -> dict[str, float]:
        """The weighted means of the loss and metrics. Here `apply` ignores `train=True`."""
        table, params = Table(), run.params
        for index, batch in enumerate(batches):
            batch = self._placed(feeding.owned(batch), 1)
            with self._layout.entered():
                table.append(self._evaluation(params, run.state, run.key, index, batch))
        if not table:
            raise ConfigError("got no batches to evaluate on")
        return table.means()

    def _placed(self, batch: Any, accumulate: int) -> Any:
        layout.check_rows(batch, accumulate, self._layout.parts)
        return self._layout.feed(batch)

    def _places(self, run: Run) -> Any:
        """The sharding of each of a run's arrays; None without a mesh."""
        if self._layout.params is None:
            return None
        trained, frozen = divided(self._layout.params, run)
        opt_state = shardings_like(_bare(run.opt_state), _bare(run.trained, trained))
        everywhere = jax.tree.map(lambda _: self._layout.replicated, run)
        return everywhere._replace(trained=trained, frozen=frozen, opt_state=opt_state)

    def _program(self, run: Run) -> Any:
        if not self._programs:
            places = self._places(run)
            results = places and (_changing(places), self._layout.replicated)
            update = functools.partial(self._update, places and _changing(places))
            self._programs["step"] = self._layout.jit(update, results, donate_argnums=0)
        return self._programs["step"]

    @functools.cached_property
    def _evaluation(self) -> Any:
        apply = _Inference(self._model).apply

        def evaluate(params: Tree, state: Tree, key: Any, index: Any, batch: Any) -> Metrics:
            key = jax.random.fold_in(key, ~jnp.uint32(index))  # far from the keys of the steps
            return objective.measure(self._loss, apply, params, state, batch, key)[1][1]

        return self._layout.jit(evaluate, self._layout.replicated)

    def _first(self, trained: Tree, state: Tree) -> Run:
        run = Run(trained, {}, state, self._optimizer.init(trained), None, jnp.int32(0), False)
        # Copies, and of no weak type: those would compute differently after a checkpoint.
        return jax.tree.map(lambda x: jnp.array(x, jax.typeof(x).dtype), run)

    def _measure(self, params: Tree, state: Tree, batch: Any, key: Any) -> Any:
        apply = self._model.apply.with_options(train=True)
        return objective.measure(self._loss, apply, params, state, batch, key)

    def _gradient(self, run: Run, batch: Any, places: Any = None) -> Any:
        def of_trained(trained: Tree, *rest: Any) -> Any:
            return self._measure(merge(trained, run.frozen), *rest)

        def place(grads: Tree) -> Tree:
            return self._layout.constrain(grads, places) if places else grads

        gradient = functools.partial(jax.grad(of_trained, has_aux=True), run.trained)
        key = jax.random.fold_in(run.key, run.step)
        grads, rest = objective.accumulated(gradient, self._accumulate, place)(
            run.state, batch, key
        )
        return place(grads), rest

    def _update(self, places: Any, old: Run, frozen: Tree, key: Any, batch: Any) -> Any:
        grads, (state, metrics) = self._gradient(
            old._replace(frozen=frozen, key=key), batch, places and places.trained
        )
        loss = jnp.where(old.halted, jnp.nan, metrics["loss"])

        def updated(old: Run) -> Run:
            updates, moments = self._optimizer.update(grads, old.opt_state, old.trained, value=loss)
            trained = optax.apply_updates(old.trained, updates)
            new = old._replace(trained=trained, state=state, opt_state=moments, step=old.step + 1)
            return self._layout.constrain(objective.retyped(new, old), places)

        # The old arrays are all that is needed to find the cause, so a bad step keeps them.
        ok = jnp.isfinite(loss)
        if jax.default_backend() == "cpu":  # where a select makes XLA copy the optimizer's state
            new = jax.lax.cond(ok, updated, lambda old: old, old)
        else:  # a GPU would wait for the host to branch
            new = jax.tree.map(functools.partial(jax.lax.select, ok), updated(old), old)
        return new._replace(halted=~ok), metrics | {"loss": loss}


class _Inference(Wrapper, abstract=True):
    """Keeps a model in inference mode, so that one loss function serves for evaluation too."""

    def _inner(self, scope: Scope) -> Scope:
        return super()._inner(scope).replace(train=False)


def _changing(run: Run) -> Run:
    """The arrays that a step overwrites. Frozen ones stay the caller's, and are never copied."""
    return Run(run.trained, {}, run.state, run.opt_state, None, run.step, run.halted)


def divided(params: Tree, like: Run) -> tuple[Tree, Tree]:
    """A tree with an entry for each parameter, in the parts that a run trains and freezes."""
    entries = by_path(params)
    trained, frozen = (from_paths({p: entries[p] for p in by_path(part)}) for part in like[:2])
    return trained, frozen


def typed(key: Any) -> Any:
    return jax.random.wrap_key_data(key) if getattr(key, "dtype", None) == np.uint32 else key


def _bare(tree: Any, shardings: Mapping[str, Any] | Run | None = None) -> Any:
    """The shapes and dtypes of a tree, with these shardings or with none."""

    def bare(x: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(x)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding)

    return jax.tree.map(bare, tree) if shardings is None else jax.tree.map(bare, tree, shardings)
