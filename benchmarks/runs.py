"""Runs one workload in each library, each in a process of its own."""

import contextlib
import functools
import importlib
import importlib.util
import statistics
import time
from typing import NamedTuple

import jax
import numpy as np
import optax

from benchmarks import timing
from benchmarks.workloads import ResNet

PACKAGES = {"fnn": "fnn", "Flax": "flax", "Equinox": "equinox", "PyTorch": "torch"}
INSTALLED = [name for name, package in PACKAGES.items() if importlib.util.find_spec(package)]

_worker = {}  # a worker process's run and step


class Result(NamedTuple):
    seconds: float
    first_seconds: float  # from building the model to the end of its first step
    peak_bytes: int  # on a CPU, above the process with its library imported
    temporary_bytes: int | None


class JaxRun:
    def __init__(self, library, w, batch):
        self.library, self.w, self.key = library, w, jax.random.key(0)
        self.batch = jax.block_until_ready(jax.device_put(library.arrange(batch)))

    def build(self):
        self.params, self.state, self.forward = self.library.build(self.w, self.key)

    def loss(self, params, state, batch, key, train):
        logits, state = self.forward(params, state, batch, key, train)
        return self.library.cross_entropy(logits, batch["y"]), state

    def training_step(self):
        optimizer = optax.adamw(1e-4)

        @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
        def update(params, state, opt_state, key, batch):
            key, own = jax.random.split(key)
            gradient = jax.value_and_grad(self.loss, has_aux=True)
            (value, state), grads = gradient(params, state, batch, own, True)
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), state, opt_state, key, value

        carry = [self.params, self.state, optimizer.init(self.params), self.key]
        compiled = self.compiled(update, *carry, self.batch)

        def step():
            *carry[:], value = compiled(*carry, self.batch)
            self.state = carry[1]
            return value

        return step

    def inference_step(self):
        arrays = self.params, self.state, self.batch, self.key
        predict = jax.jit(lambda *arrays: self.forward(*arrays, False)[0])
        return functools.partial(self.compiled(predict, *arrays), *arrays)

    def compiled(self, function, *arrays):
        compiled = function.lower(*arrays).compile()
        self.temporaries = compiled.memory_analysis().temp_size_in_bytes
        return compiled

    def loss_with(self, arrays, train):
        params = self.library.load(self.w, self.params, arrays)
        with jax.default_matmul_precision("highest"):
            loss = jax.jit(self.loss, static_argnums=4)
            return float(loss(params, self.state, self.batch, self.key, train)[0])


def _start(name, w, mode):
    library = importlib.import_module(f"benchmarks.with_{name.lower()}")
    batch = w.data(np.random.default_rng(0))
    run = library.Run(w, batch) if name == "PyTorch" else JaxRun(library, w, batch)
    _worker["idle"], began = timing.resident("VmRSS"), time.perf_counter()
    run.build()
    step = getattr(run, f"{mode}_step")()
    jax.block_until_ready(step())
    _worker.update(run=run, step=step)
    return time.perf_counter() - began


def _measure():
    return timing.median_seconds(_worker["step"], budget=0.5, least=1)


def _memory(name):
    if name == "PyTorch" and (cuda := importlib.import_module("torch").cuda).is_available():
        peak = cuda.max_memory_allocated()
    elif name != "PyTorch" and (usage := jax.devices()[0].memory_stats()):
        peak = usage["peak_bytes_in_use"]
    else:
        peak = timing.resident() - _worker["idle"]
    return peak, _worker["run"].temporaries


def _weights(w):
    return importlib.import_module("benchmarks.with_fnn").weights(w)


def _loss(w, arrays):
    # BatchNorm's running statistics have moved by now, and dropout masks differ between libraries.
    return _worker["run"].loss_with(arrays, train=isinstance(w, ResNet))


def compare(w, mode="training", libraries=INSTALLED, rounds=3):
    """Each library's `Result`. In training, all must give the same loss from the same weights."""
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(timing.new_process()) for name in libraries}

        def each(function, *args):
            return {
                name: worker.submit(function, *args).result() for name, worker in workers.items()
            }

        firsts = {n: worker.submit(_start, n, w, mode).result() for n, worker in workers.items()}
        times = [each(_measure) for _ in range(rounds)]
        memory = {name: worker.submit(_memory, name).result() for name, worker in workers.items()}
        if mode == "training":
            losses = each(_loss, w, workers["fnn"].submit(_weights, w).result())
            slack = 0.01 if getattr(w, "mixed", False) else 1e-4
            np.testing.assert_allclose(
                [*losses.values()], losses["fnn"], slack, err_msg=str(losses)
            )
    medians = {name: statistics.median(row[name] for row in times) for name in libraries}
    return {name: Result(medians[name], firsts[name], *memory[name]) for name in libraries}
