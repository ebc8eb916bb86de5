"""Reads and writes safetensors files, and says what is wrong with one that cannot be read."""

import os
import re
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from fnn.core import files
from fnn.core.errors import CheckpointError
from fnn.core.files import FilePath

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

# What the library reads into NumPy.
DTYPES = (
    {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
    | {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
    | {
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    }
)

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as torch.save or numpy.savez writes",
    b"\x80": "a pickle",
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x1f\x8b": "compressed with gzip",
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
    b"{": "JSON; fnn.Config.load reads a config",
}


def open_any(path: FilePath, backend: str) -> Any:
    """The library's reader of any safetensors file, or an error that names the cause."""
    try:
        with open(path, "rb") as file:  # Python's errors say more than the library's
            start = file.read(32)
        return safetensors.safe_open(path, "numpy", backend=backend)
    except OSError as error:
        raise CheckpointError(f"{path}: cannot read the file: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path}: {_cause(start, os.path.getsize(path), error)}") from error


class TensorFile:
    """An open safetensors file. It goes on reading the same arrays if the path is replaced."""

    def __init__(self, path: FilePath) -> None:
        self.path = os.fspath(path)
        # A mapped file would end the process if someone shortened it meanwhile.
        self._file = open_any(self.path, "pread")
        self.metadata: dict[str, str] = self._file.metadata() or {}
        self.types = {name: self._type(name) for name in self._file.offset_keys()}

    def _type(self, name: str) -> jax.ShapeDtypeStruct:
        tensor = self._file.get_slice(name)
        if (code := tensor.get_dtype()) not in DTYPES:
            raise self.error(f"the array {name!r} has the dtype {code}, which fnn cannot read")
        return jax.ShapeDtypeStruct(tensor.get_shape(), jnp.dtype(DTYPES[code]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._file.__exit__(*exception)

    def read(self, name: str) -> np.ndarray:
        """One array, in memory of its own."""
        try:
            return self._file.get_tensor(name)
        except (safetensors.SafetensorError, ValueError) as error:
            raise self.error(f"cannot read the array {name!r}: {error}") from error

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {message}")


def _cause(start: bytes, size: int, error: Exception) -> str:
    claimed = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{":  # how every header begins
        for magic, kind in _OTHER_FORMATS.items():
            if start.startswith(magic) and size > 8:
                return f"not a safetensors file: it is {kind}"
        return f"truncated: it has only {size} bytes" if size <= 8 else "not a safetensors file"
    if claimed > MAX_HEADER_BYTES:
        return f"its header claims {claimed:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
    if claimed > size - 8:
        return f"truncated: its header alone needs {claimed:,} bytes, and it has {size:,}"
    if "not fully covered" in str(error):
        return f"truncated or padded: its {size:,} bytes are not what its header lists"
    return f"its header is damaged ({error})"


def write(path: FilePath, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replaces the file in one step, and flushes it to disk."""
    # The library reads an array's memory as it lies, whatever the strides.
    arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    with files.replacing(path) as draft:
        try:
            safetensors.numpy.save_file(arrays, draft, metadata)
        except safetensors.SafetensorError as error:
            if code := re.search(r"\(os error (\d+)\)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
            raise CheckpointError(f"{os.fspath(path)}: cannot be written ({error})") from error
