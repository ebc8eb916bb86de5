"""One safetensors file that holds a model's config, its arrays and any other trees."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from fnn import tensor_file
from fnn.checkpoint import outlines
from fnn.checkpoint.arrays import Reader, Writer
from fnn.core import files
from fnn.core.config import Config
from fnn.core.errors import CheckpointError, ConfigError, describe, suggest
from fnn.core.files import FilePath
from fnn.core.parts import Param, State, Tree, placements
from fnn.core.scope import STREAM
from fnn.tools.trees import by_path, from_paths, misfits, require_model

__all__ = ["load", "load_arrays", "load_config", "load_extra", "save", "save_arrays"]

FORMAT = 1
MAX_FAULTS = 10_000


def save(
    path: FilePath,
    model: Config,
    params: Mapping[str, Any],
    state: Mapping[str, Any] | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Writes a checkpoint and flushes it to disk. If that fails, the old file stays whole.

    `extra` holds other pytrees by name, such as an optimizer's state, for `load_extra`. Their
    leaves are arrays, typed keys, numbers, text and bytes.
    """
    require_model(model)
    config = files.parse(model.to_json())  # within the limits of `load`
    trees = {"params": by_path(params), "state": by_path(state or {})}
    if faults := _misfits(model, trees):
        hint = ". Pass its state too" * (state is None and any("from state" in f for f in faults))
        raise CheckpointError("\n  ".join([f"the arrays do not fit the model{hint}", *faults]))
    extra = {} if extra is None else extra
    if not isinstance(extra, Mapping) or not all(isinstance(name, str) for name in extra):
        raise ConfigError(f"got extra={describe(extra)}, wanted a dict of trees by name")
    _write(path, config, trees, extra)


def save_arrays(path: FilePath, params: Mapping[str, Any]) -> None:
    """Writes some parameters without a model, such as adapters, for `load_arrays`."""
    _write(path, None, {"params": by_path(params)}, {})


def _write(path: FilePath, config: Any, trees: Tree, extra: Mapping[str, Any]) -> None:
    writer = Writer()
    for kind, tree in trees.items():
        for name, x in tree.items():
            writer.add(f"{kind}/{name}", x)
    written = {name: outlines.write(writer, name, tree) for name, tree in extra.items()}
    header = {"format": FORMAT, "config": config, "extra": written, "types": writer.types}
    tensor_file.write(path, writer.arrays, {"fnn": json.dumps(header, separators=(",", ":"))})


def load(
    path: FilePath, *, model: Config | None = None, shardings: Any = None
) -> tuple[Config, Tree, Tree]:
    """The `(model, params, state)` of a checkpoint. It imports and unpickles nothing.

    `model` replaces the stored config. `shardings`, one for all parameters or a tree such as
    `fnn.shardings` gives, places each array as it is read; the state is replicated on that mesh.
    """
    if model is not None:
        require_model(model)
    with _opened(path) as (reader, header):
        model = _config(header) if model is None else model
        trees = {kind: reader.below(kind) for kind in ("params", "state")}
        if faults := _misfits(model, trees):
            raise CheckpointError("\n  ".join(["the arrays do not fit the model", *faults]))
        places = {"/".join(x.path): s for x, s in placements(model._leaves(Param), shardings)}
        whole = next(iter(places.values()), None) if isinstance(shardings, Mapping) else shardings
        if isinstance(whole, jax.NamedSharding):
            whole = whole.update(spec=jax.P())
        params = {name: reader.on_device(f"params/{name}", s) for name, s in places.items()}
        state = {name: reader.on_device(f"state/{name}", whole) for name in trees["state"]}
    return model, from_paths(params), from_paths(state)


def load_config(path: FilePath) -> Config:
    """The model of a checkpoint, without reading an array."""
    with _opened(path) as (_, header):
        return _config(header)


def load_extra(path: FilePath, name: str, *, like: Any = None) -> Any:
    """The tree that was saved as `extra[name]`.

    A tree of dicts, lists and tuples needs nothing else. Any other, such as an optimizer's state,
    needs `like`: a tree of the same structure, shapes and dtypes, such as
    `jax.eval_shape(optimizer.init, params)`. Where its leaves lie on a mesh, so do the arrays.
    """
    with _opened(path) as (reader, header):
        if name not in header["extra"]:
            hint = suggest(name, header["extra"]) if header["extra"] else "It was saved with none."
            raise CheckpointError(f"it has no extra {name!r}. {hint}")
        return outlines.read(reader, name, header["extra"][name], like)


def load_arrays(path: FilePath) -> Tree:
    """A checkpoint's NumPy arrays, as nested dicts under "params", "state" and "extra".

    It needs none of the model's classes. `fnn.transfer` fits the result to another model.
    """
    with _opened(path) as (reader, _):
        return {
            kind: from_paths(
                {name: reader.on_host(f"{kind}/{name}") for name in reader.below(kind)}
            )
            for kind in ("params", "state", "extra")
        }


@contextlib.contextmanager
def _opened(path: FilePath) -> Iterator[tuple[Reader, dict[str, Any]]]:
    """The file's arrays and header. An error in reading either names the file."""
    with tensor_file.TensorFile(path) as file:
        if "fnn" not in file.metadata:
            raise file.error("it is a safetensors file, but fnn.save did not write it")
        try:
            header = json.loads(file.metadata["fnn"])
            if header["format"] > FORMAT:
                newer = f"it has format {header['format']}, and this fnn reads up to {FORMAT}"
                raise CheckpointError(f"{newer}: upgrade fnn")
            yield Reader(file, header["types"]), header
        except CheckpointError as error:
            raise file.error(str(error).removeprefix(f"{file.path}: ")) from error.__cause__
        except ConfigError:  # the caller's own arguments
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise file.error(f"its header is damaged ({error!r})") from error


def _config(header: Mapping[str, Any]) -> Config:
    if header["config"] is None:
        raise CheckpointError("it holds arrays without a model: read it with fnn.load_arrays")
    try:
        return Config.compose(header["config"])
    except ConfigError as error:
        hint = "To do without the stored config, use fnn.load(path, model=...) or fnn.load_arrays"
        raise CheckpointError(f"cannot rebuild its model: {error}\n{hint}") from error


def _misfits(model: Config, trees: Mapping[str, Mapping[str, Any]]) -> list[str]:
    faults = []
    for kind, variable in ("params", Param), ("state", State):
        arrays = trees[kind]
        if kind == "state":  # a stream's caches are declared nowhere
            arrays = {path: x for path, x in arrays.items() if STREAM not in path.split("/")}
        # A short config can declare more arrays than there is time to list.
        leaves = [*itertools.islice(model._leaves(variable), most := len(arrays) + MAX_FAULTS)]
        faults += misfits(arrays, {"/".join(leaf.path): leaf for leaf in leaves}, kind)
        if len(leaves) == most:
            return [*faults, "and more"]
    return faults
