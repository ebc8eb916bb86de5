"""A run's folder of checkpoints.

One process writes `step-00000100.safetensors`, which `fnn.load` opens. Several write the folder
`step-00000100.orbax`: a small file of notes each, and then Orbax's `arrays`, which appears in one
step. Any number of processes reads both kinds.
"""

import itertools
import pathlib
import re
import shutil
from typing import Any

import jax
import numpy as np

from fnn import extras
from fnn.checkpoint import load, load_extra, save
from fnn.core.config import Config
from fnn.core.errors import CheckpointError, describe
from fnn.core.files import FilePath
from fnn.layers.containers import Sequential
from fnn.tools.trees import by_path
from fnn.training import layout
from fnn.training.history import History, Table
from fnn.training.step import Run, divided, typed

_NAME = re.compile(r"step-(\d+)\.(safetensors|orbax)")
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")


class Folder:
    """The checkpoints of the run that has this model, this key and arrays of these `shapes`."""

    def __init__(self, path: FilePath, keep: int, model: Config, key: Any, shapes: Run) -> None:
        self.path, self._keep = pathlib.Path(path).absolute(), keep
        self._model, self._shapes = model, shapes._replace(key=None)
        self._key = layout.put(typed(key), shapes.key.sharding)
        self._identity = {
            "model": model.to_json(),
            "key": str(np.asarray(jax.random.key_data(key)).tolist()),
            "trainable set": "\n".join(sorted(by_path(shapes.trained))),
            "type of parameter or state": _outline((shapes.params, shapes.state)),
            "optimizer structure": _outline(shapes.opt_state),
        }
        if jax.process_count() > 1:
            _orbax()  # a missing extra should not wait for the first save
        self.path.mkdir(parents=True, exist_ok=True)

    def save(self, run: Run, history: History, position: Any) -> None:
        notes = {
            "identity": self._identity,
            "history": [dict(history.train), dict(history.eval)],
            "processes": jax.process_count(),
            "position": position,
        }
        run = run._replace(key=None)  # it is part of the identity
        stem = self.path / f"step-{int(run.step):08}"
        if jax.process_count() == 1:
            extra = {"run": _rest(run), "notes": notes}
            save(stem.with_suffix(".safetensors"), self._model, run.params, run.state, extra=extra)
        else:
            (folder := stem.with_suffix(".orbax")).mkdir(exist_ok=True)
            save(_notes_file(folder, jax.process_index()), Sequential(), {}, extra={"notes": notes})
            with _orbax().StandardCheckpointer() as checkpointer:
                checkpointer.save(folder / "arrays", _named(run))
        if jax.process_index() == 0:
            self._tidy()

    def resume(self) -> tuple[Run, History, Any] | None:
        """The newest run, its history and this process's place in the data, if there is one."""
        if not (found := self._checkpoints()):
            return None
        path = found[-1]
        notes = load_extra(_notes_file(path, 0), "notes")
        for name, ours in self._identity.items():
            stored = notes["identity"][name]
            for theirs, mine in itertools.zip_longest(stored.splitlines(), ours.splitlines()):
                if theirs != mine:
                    theirs, mine = ((line or "nothing more").strip() for line in (theirs, mine))
                    raise CheckpointError(
                        f"{path} is from a run with another {name}: it has {theirs!r} where this "
                        f"run has {mine!r}. Give checkpoints= a new folder"
                    )
        position = notes["position"]
        if position is not None and notes["processes"] != jax.process_count():
            raise CheckpointError(
                f"{path} holds the state of {notes['processes']} loader(s), wanted one for each "
                f"of {jax.process_count()} process(es). Resume in as many processes as saved it"
            )
        if position is not None and jax.process_index():
            position = load_extra(_notes_file(path, jax.process_index()), "notes")["position"]
        run = self._read_orbax(path) if path.suffix == ".orbax" else self._read_file(path)
        return run._replace(key=self._key), History(*map(Table, notes["history"])), position

    def _read_file(self, path: pathlib.Path) -> Run:
        shapes = self._shapes
        places = shapes.step.sharding and jax.tree.map(lambda x: x.sharding, shapes.params)
        _, params, state = load(path, model=self._model, shardings=places)
        return Run(*divided(params, shapes), state, *load_extra(path, "run", like=_rest(shapes)))

    def _read_orbax(self, path: pathlib.Path) -> Run:
        here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        wanted = {n: x.update(sharding=x.sharding or here) for n, x in _named(self._shapes).items()}
        try:
            with _orbax().StandardCheckpointer() as checkpointer:
                arrays = checkpointer.restore(path / "arrays", wanted)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error
        return jax.tree.unflatten(jax.tree.structure(self._shapes), [arrays[n] for n in wanted])

    def _checkpoints(self) -> list[pathlib.Path]:
        """The whole ones, oldest first."""
        whole = [
            (int(match[1]), path)
            for path in self.path.iterdir()
            if (match := _NAME.fullmatch(path.name))
            and (match[2] == "safetensors" or (path / "arrays").exists())
        ]
        return [path for _, path in sorted(whole)]

    def _tidy(self) -> None:
        """Removes older checkpoints, and what a killed save has left behind."""
        kept = self._checkpoints()[-self._keep :]
        for path in self.path.iterdir():
            if path not in kept and (_NAME.fullmatch(path.name) or _DRAFT.fullmatch(path.name)):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _orbax() -> Any:
    return extras.library("orbax.checkpoint", "orbax")


def _notes_file(checkpoint: pathlib.Path, process: int) -> pathlib.Path:
    is_folder = checkpoint.suffix == ".orbax"
    return checkpoint / f"process-{process}.safetensors" if is_folder else checkpoint


def _rest(run: Run) -> tuple[Any, ...]:
    return run.opt_state, run.key, run.step, run.halted


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _named(run: Run) -> dict[str, Any]:
    return {_name(path).replace("/", "."): x for path, x in jax.tree.leaves_with_path(run)}


def _outline(tree: Any) -> str:
    """A line for each array, and for each stage of an optimizer that keeps none."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, tuple) and not x)
    return "\n".join(f"{_name(path)} {describe(x)}" for path, x in leaves)
