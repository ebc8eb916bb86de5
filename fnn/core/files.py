"""Reads and writes JSON files, within stated limits and without ever losing the old file."""

import collections
import contextlib
import json
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterator
from typing import Any

from fnn.core.errors import ConfigError

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 150
_TOO_DEEP = f"the config is nested deeper than the limit of {MAX_DEPTH} levels"

FilePath = str | os.PathLike[str]


def read(path: FilePath) -> bytes:
    try:
        with open(os.fspath(path), "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}") from error


def parse(data: bytes | str) -> Any:
    if len(data) > MAX_BYTES:
        raise ConfigError(f"the config is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return json.loads(data, object_pairs_hook=unique)
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except ValueError as error:
        raise ConfigError(f"not valid JSON: {error}") from error


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict of the pairs. A repeated key is ambiguous, so it is refused."""
    if len(result := dict(pairs)) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ConfigError(f"the key {key!r} appears more than once")
    return result


def check_depth(data: Any) -> None:
    level = [data]
    for _ in range(MAX_DEPTH + 1):
        nodes = [node for node in level if isinstance(node, dict | list | tuple)]
        level = [x for node in nodes for x in (node.values() if isinstance(node, dict) else node)]
        if not level:
            return
    raise ConfigError(_TOO_DEEP)


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[pathlib.Path]:
    """A draft to write, which then replaces the file in one step. A failure leaves the old one."""
    target = pathlib.Path(path).resolve()
    # In a folder, which also holds whatever temporary files the writer leaves if it is killed.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp") / "draft"
    try:
        draft.parent.mkdir()
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        draft.chmod(0o600)
        yield draft
        _flush(draft, os.O_RDWR)
        draft.chmod(mode)
        os.replace(draft, target)
        if os.name == "posix":  # the new name is on disk only once its folder is
            _flush(target.parent, os.O_RDONLY)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)


def _flush(path: pathlib.Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: FilePath, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)
