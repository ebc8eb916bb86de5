import jax
import jax.numpy as jnp
import torch

import fnn
from benchmarks.layers import Case


def affine(params, x, key=None):
    return x @ params["weight"] + params["bias"]


def dropout(params, x, key):
    return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)


CASES = [
    Case(
        "Linear",
        fnn.Linear(256, 1024),
        affine,
        torch.nn.Linear(256, 1024),
        [(2, 60, 256), (8, 256, 256)],
    ),
    Case("Dropout", fnn.Dropout(0.1), dropout, torch.nn.Dropout(0.1), [(32, 100), (2048, 1024)]),
]
