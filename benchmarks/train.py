"""Training steps beside Flax and Equinox: `python -m benchmarks.train [workload ...]`."""

import argparse
import contextlib
import functools
import importlib
import statistics
import time

import jax
import numpy as np
import optax

from benchmarks import timing, with_fnn
from benchmarks.workloads import WORKLOADS

LIBRARIES = ("fnn", "flax", "equinox")
ROUNDS = 5

_next_step = None  # each worker process keeps one training run


def make_step(loss, optimizer):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, opt_state, batch, key):
        key, step_key = jax.random.split(key)
        value, grads = jax.value_and_grad(loss)(params, batch, step_key, True)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, key, value

    return step


def start(library, workload, weights):
    """Builds and compiles in this process. Gives the time to first step, memory and a loss."""
    global _next_step
    module, optimizer = importlib.import_module(f"benchmarks.with_{library}"), optax.adamw(1e-4)
    batch = jax.device_put(module.arrange(workload.data(np.random.default_rng(0))))
    key = jax.random.key(0)
    began = time.perf_counter()
    params, loss = module.build(workload, key)
    carry = [params, optimizer.init(params), key]
    step = make_step(loss, optimizer).lower(*carry[:2], batch, key).compile()

    def next_step():
        *carry[:], value = step(*carry[:2], batch, carry[2])
        return value

    _next_step = next_step
    jax.block_until_ready((next_step(), carry))
    first = time.perf_counter() - began
    with jax.default_matmul_precision("highest"):
        shared = module.load(workload, carry[0], weights)
        check = float(jax.jit(loss, static_argnums=3)(shared, batch, key, False))
    return first, step.memory_analysis().temp_size_in_bytes, check


def measure():
    return timing.median_seconds(_next_step)


def compare(workload):
    """Per library: seconds a step, seconds to the first step, and bytes of temporaries."""
    weights = jax.device_get(with_fnn.config(workload).init(jax.random.key(1))[0])
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(timing.new_process()) for name in LIBRARIES}
        starts = {n: w.submit(start, n, workload, weights).result() for n, w in workers.items()}
        np.testing.assert_allclose([s[2] for s in starts.values()], starts["fnn"][2], rtol=1e-4)
        rounds = [
            {n: w.submit(measure).result() for n, w in workers.items()} for _ in range(ROUNDS)
        ]
    return {n: (statistics.median(r[n] for r in rounds), *starts[n][:2]) for n in LIBRARIES}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    print(timing.machine(), "\nEach cell: " + " / ".join(LIBRARIES), end="\n\n")
    print(
        "| Workload | Step, ms | Speed-up | To first step, s | Temporaries, MB |\n"
        + "|---" * 5
        + "|"
    )
    for name in parser.parse_args().workloads:
        steps, firsts, temporaries = zip(*compare(WORKLOADS[name]).values(), strict=True)
        cells = [
            " / ".join(f"{1e3 * s:.3g}" if s < 1 else f"{1e3 * s:.0f}" for s in steps),
            f"{min(steps[1:]) / steps[0]:.2f}x",
            " / ".join(f"{s:.1f}" for s in firsts),
            " / ".join(f"{b / 1e6:.0f}" for b in temporaries),
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
