"""Derives every key of a model from one key and a path."""

import functools
import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.errors import ConfigError, describe

_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA77], np.uint32)


def seed(key: Any) -> jax.Array:
    """The caller's key, typed and scrambled once, so that nearby keys share nothing."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == np.uint32 and shape == (2,):
        key = jax.random.wrap_key_data(key)
    elif dtype is None or shape != () or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise ConfigError(f"got the key {describe(key)}, wanted one key, such as jax.random.key(0)")
    return jax.random.fold_in(key, 0)


@functools.lru_cache(maxsize=4096)
def _hash(name: str) -> np.ndarray:
    if name.isdecimal() and len(name) < 10 and name == str(int(name)):
        return np.full(2, int(name), np.uint32)  # child "3" gets the keys of scan step 3
    return np.frombuffer(hashlib.blake2b(name.encode(), digest_size=8).digest(), "<u4")


def digest(route: Iterable[Any]) -> Any:
    """Folds names and uint32 stack indices into 64 bits, in NumPy unless an index is traced."""
    folded = _MULTIPLIERS
    for segment in route:
        folded = (folded + (_hash(segment) if isinstance(segment, str) else segment)) * _MULTIPLIERS
        folded = folded ^ (folded >> 15)
    return folded


@jax.jit
def derive(seed: jax.Array, digest: Any) -> jax.Array:
    """The key at a digest. One XOR, where a `fold_in` per segment would compile to a loop each."""
    words = jax.random.key_data(seed)
    words = words ^ jnp.resize(digest, words.shape)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(seed))
