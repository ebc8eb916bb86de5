"""Reads safetensors files, a few rows at a time."""

import math
import pathlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fnn.core.errors import CheckpointError
from fnn.pretrained.source import Settings, Source
from fnn.tensor_file import open_any

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = ("F64", "F32", "F16", "BF16")
CHUNK = 2**20  # elements
ALIGNMENT = 64  # bytes; JAX's CPU backend adopts such an array without a copy


class Tensor(NamedTuple):
    """A stored tensor that has not been read."""

    file: pathlib.Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of whole rows. Each maps the file anew, or all that was read would stay resident."""
        step = max(CHUNK // math.prod(self.shape[1:]), 1) if self.shape[1:] else self.shape[0]
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            with open_any(self.file, "mmap") as file:
                values = file.get_slice(self.name)[rows]
            yield rows, values

    def equals(self, other: "Tensor") -> bool:
        pairs = zip(self.chunks(), other.chunks(), strict=True)
        comparable = self.shape == other.shape and other.dtype in FLOATS
        return comparable and all(np.array_equal(a, b) for (_, a), (_, b) in pairs)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def list_tensors(source: Source, prefix: str) -> dict[str, Tensor]:
    """Every tensor, by its name without `prefix` and in today's spelling."""
    tensors: dict[str, Tensor] = {}
    for path in _files(source):
        with open_any(path, "mmap") as file:
            for stored in file.keys():  # noqa: SIM118 (it is no dict)
                name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", stored))
                if (name := name.removeprefix(prefix)) in tensors:
                    raise CheckpointError(f"{source.name}: holds the weight {name!r} twice")
                view = file.get_slice(stored)
                tensors[name] = Tensor(path, stored, tuple(view.get_shape()), view.get_dtype())
    return tensors


def _files(source: Source) -> list[pathlib.Path]:
    files = source.fetch(SINGLE, INDEX)
    if SINGLE in files:
        return [files[SINGLE]]
    if INDEX not in files:
        raise CheckpointError(
            f"{source.name}: has no {SINGLE}. fnn does not read pickles such as pytorch_model.bin, "
            "which can run code: load it in transformers and call save_pretrained to convert it"
        )
    names = sorted({*Settings.read(files, INDEX).get("weight_map", dict[str, str]).values()})
    shards = source.fetch(*names) if names else {}
    for name in sorted({*names} - shards.keys()):
        raise CheckpointError(f"{source.name}: {INDEX} names {name!r}, which is missing")
    return list(shards.values())
