"""Tiny models, their data, and the helpers that the training tests share."""

import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import optax

import fnn

ROOT = pathlib.Path(__file__).parents[2]

LINE = fnn.Linear(4, 1)
NET = fnn.Sequential(
    up=fnn.Linear(4, 8, bias=False),
    norm=fnn.BatchNorm(8),
    relu=fnn.Relu(),
    drop=fnn.Dropout(0.3),
    head=fnn.Linear(8, 1),
)


def batch(step, rows=8):
    x = np.random.default_rng(step).standard_normal((rows, 4), np.float32)
    return {"x": x, "y": x[:, :1] - x[:, 1:2] * x[:, 2:3]}


def loss(apply, params, state, batch, key):
    y, state = apply(params, batch["x"], state=state, key=key)
    error = y - batch["y"]
    return (error**2).mean(), (state, {"bias": error.mean()})


def fit(model=LINE, optimizer=None, loss=loss, batches=batch, **options):
    options = {"key": jax.random.key(0), "steps": 4, "progress": False} | options
    return fnn.training.fit(model, optimizer or optax.sgd(0.1), loss, batches, **options)


class Shuffled:
    """Five batches, in a new order each epoch, as a loader with a seeded generator gives them."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return map(batch, self.rng.permutation(5))


def assert_same(got, wanted):
    """Two results are equal bit for bit."""
    got, wanted = ((r.params, r.state, r.opt_state, dict(r.history.train)) for r in (got, wanted))
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), got, wanted)


def python(*arguments, cache=None, **options):
    """Starts Python in a new process. With a `cache`, later ones need not compile again."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    if cache:
        environment["JAX_COMPILATION_CACHE_DIR"] = str(cache)
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen(command, cwd=ROOT, env=environment, **options)


def finish(process, code=0):
    """All that a process prints, once it has ended with this code."""
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == code, output
    return output
