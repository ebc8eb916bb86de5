"""Finds a checkpoint's files, and reads the settings in them."""

import dataclasses
import glob
import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from fnn.core.errors import CheckpointError, ConfigError, describe
from fnn.core.fields import checked
from fnn.core.files import FilePath
from fnn.extras import library


class Source:
    """A folder, or a hub repository at one commit. A folder of the same name wins."""

    def __init__(self, name: FilePath, revision: str | None) -> None:
        self.name, self._revision = os.fspath(name), revision
        self._folder = pathlib.Path(name).expanduser()
        self._is_local = bool(self.name) and self._folder.is_dir()
        is_path = not isinstance(name, str) or name[:1] in "./~" or self._folder.exists()
        if is_path and not self._is_local:
            raise CheckpointError(
                f"got {self.name!r}, wanted a folder or a hub name such as 'openai-community/gpt2'"
            )
        if self._is_local and revision is not None:
            raise ConfigError(f"got revision={revision!r}, but {self.name!r} is a folder")

    def fetch(self, *names: str) -> dict[str, pathlib.Path]:
        """Those of the named files that exist, downloaded if need be."""
        for name in names:  # some come from the checkpoint's own files
            if (path := pathlib.PurePath(name)).anchor or ".." in path.parts:
                raise CheckpointError(f"{self.name}: got the file {name!r}, wanted one inside it")
        if not self._is_local:
            folder = library("huggingface_hub", "pretrained").snapshot_download(
                self.name, revision=self._revision, allow_patterns=list(map(glob.escape, names))
            )
            # The folder is named after the commit, which later files must come from too.
            self._folder = pathlib.Path(folder)
            self._revision = self._folder.name
        return {name: self._folder / name for name in names if (self._folder / name).is_file()}


def read_text(path: pathlib.Path) -> str:
    """A UTF-8 file, without a byte-order mark and with any line ends as newlines."""
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{path}: cannot be read as UTF-8 text: {error}") from error


def read_json(path: pathlib.Path, kind: type = dict) -> Any:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: cannot be read as JSON: {error}") from error
    if not isinstance(data, kind):
        raise ConfigError(f"{path}: got {describe(data)}, wanted a JSON {kind.__name__}")
    return data


@dataclasses.dataclass(frozen=True)
class Settings:
    """A JSON object. Only the keys that are asked for are checked, and null counts as absent."""

    title: str
    values: Mapping[str, Any]

    @classmethod
    def read(cls, files: Mapping[str, pathlib.Path], name: str) -> Self:
        """The settings in one of `files`; none if it is not there."""
        return cls(str(files.get(name, name)), read_json(files[name]) if name in files else {})

    def get(self, key: str, hint: Any, default: Any = dataclasses.MISSING) -> Any:
        if self.values.get(key) is None and default is not dataclasses.MISSING:
            return default
        return checked(f"{self.title}: {key}", self.values.get(key), hint)

    def choice(self, key: str, options: Mapping[Any, Any], default: Any = None) -> Any:
        """What `options` holds for the key's value."""
        value = default if self.values.get(key) is None else self.values[key]
        if isinstance(value, list | dict) or value not in options:
            self.refuse(key, "one of " + ", ".join(map(repr, options)))
        return options[value]

    def only(self, **supported: Any) -> None:
        """Refuses any other value of these keys."""
        for key, value in supported.items():
            if self.values.get(key) not in (None, value):
                self.refuse(key, repr(value))

    def refuse(self, key: str, wanted: str) -> NoReturn:
        got = describe(self.values.get(key))
        raise ConfigError(f"{self.title}: {key}: got {got}, but fnn supports only {wanted}")

    def section(self, key: str) -> "Settings":
        self.get(key, dict, None)
        return Settings(f"{self.title}: {key}", self.values.get(key) or {})

    def first_of(self, *keys: str) -> str:
        """The first of a key's spellings that is present, or else the last."""
        return next((key for key in keys if self.values.get(key) is not None), keys[-1])
