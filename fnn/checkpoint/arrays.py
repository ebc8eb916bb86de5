"""Arrays of any of JAX's dtypes, typed keys included, as the tensors of a safetensors file."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.errors import CheckpointError, ConfigError, describe
from fnn.tensor_file import DTYPES, TensorFile


class Writer:
    """Collects tensors, and the `types` of those that do not speak for themselves."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.types: dict[str, dict[str, str]] = {}

    def add(self, name: str, x: Any) -> None:
        if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array | np.ndarray | np.generic):
            raise CheckpointError(
                f"cannot save {name}: got {describe(x)} of type {type(x).__name__}, "
                "wanted an array that holds values"
            )
        if isinstance(x, jax.Array) and x.is_deleted():
            raise CheckpointError(f"cannot save {name}: it was deleted or donated")
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            raise CheckpointError(f"cannot save {name}: other processes hold part of it. Use Orbax")
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            self.types[name] = {"key": str(jax.random.key_impl(x))}  # type: ignore[arg-type]
            x = jax.random.key_data(x)  # type: ignore[arg-type]
        x = np.asarray(x, x.dtype.newbyteorder("="))
        if x.dtype.name not in DTYPES.values():  # stored as its bytes, on one more axis
            if not jnp.issubdtype(x.dtype, jnp.number) or x.dtype.kind == "m":
                raise CheckpointError(f"cannot save {name}: got {describe(x)}, wanted numbers")
            self.types[name] = {"dtype": x.dtype.name}
            x = np.ascontiguousarray(x[..., None]).view(np.uint8)
        self.arrays[name] = x


class Reader:
    """The inverse of `Writer`."""

    def __init__(self, file: TensorFile, types: Mapping[str, Mapping[str, str]]) -> None:
        self._file, self._types = file, types

    def below(self, kind: str) -> dict[str, Any]:
        """The shape and dtype of each array under `kind`, by the rest of its path."""
        names = (name for name in self._file.types if name.startswith(f"{kind}/"))
        return {name.removeprefix(f"{kind}/"): self.type(name) for name in names}

    def type(self, name: str) -> jax.ShapeDtypeStruct:
        stored, note = self._file.types[name], self._types.get(name)
        if not note:
            return stored
        if "key" in note:
            return jax.eval_shape(lambda x: jax.random.wrap_key_data(x, impl=note["key"]), stored)
        return jax.ShapeDtypeStruct(stored.shape[:-1], jnp.dtype(note["dtype"]))

    def on_host(self, name: str) -> np.ndarray:
        """The array in NumPy. A typed key comes as its words."""
        x, note = self._file.read(name), self._types.get(name, {})
        return x.view(jnp.dtype(note["dtype"])).reshape(x.shape[:-1]) if "dtype" in note else x

    def on_device(self, name: str, sharding: Any = None, weak: bool = False) -> jax.Array:
        x: Any = self.on_host(name)
        if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
            raise CheckpointError(
                f"{name} is {x.dtype}, which JAX would narrow. Enable x64, or use fnn.load_arrays"
            )
        if impl := self._types.get(name, {}).get("key"):
            x = jax.random.wrap_key_data(x, impl=impl)
        elif weak:  # an update keeps the type of the array that it updates
            x = jnp.full(x.shape, x.dtype.type(0).item()).at[...].set(x)
        try:
            return jax.device_put(x, sharding)
        except ValueError as error:
            raise ConfigError(f"cannot place {name}: {error}") from error
