"""Pytrees as tensors and an outline in JSON, from which they are rebuilt without an import.

An outline maps the path of each node, parents first, to `[kind, detail]`.
"""

import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from fnn.checkpoint.arrays import Reader, Writer
from fnn.core.errors import CheckpointError, describe

Outline = dict[str, list[Any]]

_PLAIN = (bool, int, float, str, type(None))
_ARRAYS = ("jax", "numpy", "scalar")


def write(writer: Writer, name: str, tree: Any) -> Outline:
    outline: Outline = {}
    for path, node, entry in _walk(_below("extra", name), tree):
        if outline.setdefault(path, entry) is not entry:
            raise CheckpointError(f"cannot save {path}: two keys are spelt alike")
        if entry[0] == "bytes":
            writer.add(path, np.frombuffer(node, np.uint8))
        elif entry[0] in _ARRAYS:
            writer.add(path, node)
    return outline


def read(reader: Reader, name: str, outline: Outline, like: Any) -> Any:
    root = _below("extra", name)
    if like is not None and (faults := _misfits(reader, outline, root, like)):
        raise CheckpointError("\n  ".join([f"the extra {name!r} does not fit like=", *faults]))

    def build(path: str, model: Any) -> Any:
        kind, detail = outline[path]
        if model is not None and (branch := _branch(model)):
            keys, children, structure = branch
            built = [build(_below(path, k), child) for k, child in zip(keys, children, strict=True)]
            return structure.unflatten(built)
        if kind == "dict":
            return {key: build(_below(path, key), None) for key in detail}
        if kind in ("list", "tuple"):
            items = [build(_below(path, index), None) for index in range(detail)]
            return items if kind == "list" else tuple(items)
        if kind == "node":
            raise CheckpointError(
                f"{path} is a {detail}: pass a tree of the same structure, such as "
                "like=jax.eval_shape(optimizer.init, params)"
            )
        return _leaf(reader, path, kind, detail, getattr(model, "sharding", None))

    return build(root, like)


def _leaf(reader: Reader, path: str, kind: str, detail: Any, sharding: Any) -> Any:
    if kind == "value":
        return detail
    if not isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh):
        sharding = None
    if kind == "jax" or sharding:
        return reader.on_device(path, sharding, weak=detail == "weak")
    x = reader.on_host(path)
    return x.tobytes() if kind == "bytes" else x[()] if kind == "scalar" else x


def _below(path: str, key: Any) -> str:
    return f"{path}/{urllib.parse.quote(str(key), safe=' ', errors='surrogatepass')}"


def _branch(node: Any) -> tuple[list[str], list[Any], Any] | None:
    """The keys, children and structure of one level of a pytree, or None for a leaf."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if node is None or (pairs and not pairs[0][0]):
        return None
    keys = [jax.tree_util.keystr(path, simple=True) for path, _ in pairs]
    return keys, [child for _, child in pairs], structure


def _walk(path: str, node: Any) -> Iterator[tuple[str, Any, list[Any]]]:
    """The path, node and outline entry of everything in a tree."""
    if type(node) in _PLAIN:
        yield path, node, ["value", node]
    elif isinstance(node, bytes):
        yield path, node, ["bytes", None]
    elif branch := _branch(node):
        keys, children, _ = branch
        if type(node) is dict and all(type(key) in _PLAIN for key in node):
            yield path, node, ["dict", list(node)]
        elif type(node) in (list, tuple):
            yield path, node, [type(node).__name__, len(node)]
        else:
            yield path, node, ["node", type(node).__name__]
        for key, child in zip(keys, children, strict=True):
            yield from _walk(_below(path, key), child)
    elif isinstance(node, np.ndarray | np.generic):
        yield path, node, ["numpy" if isinstance(node, np.ndarray) else "scalar", None]
    else:
        yield path, node, ["jax", "weak" if getattr(node, "weak_type", False) else None]


def _misfits(reader: Reader, outline: Mapping[str, list[Any]], root: str, like: Any) -> list[str]:
    def account(kind: str, detail: Any, array: Any) -> str:
        if kind in _ARRAYS:
            return describe(array)
        if kind == "value":
            return "None" if detail is None else "a Python value"
        return detail if kind == "node" else kind

    wanted = {path: account(*entry, node) for path, node, entry in _walk(root, like)}  # type: ignore[call-arg]
    got = {
        path: account(kind, detail, reader.type(path) if kind in _ARRAYS else None)
        for path, (kind, detail) in outline.items()
    }
    return (
        [f"missing: {path} {text}" for path, text in wanted.items() if path not in got]
        + [f"extra: {path} {text}" for path, text in got.items() if path not in wanted]
        + [f"differs: {p} {t}, wanted {wanted[p]}" for p, t in got.items() if wanted.get(p, t) != t]
    )
