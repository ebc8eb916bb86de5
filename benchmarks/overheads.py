"""What `apply`, `init` and long attention cost: `python -m benchmarks.overheads`."""

import functools
import importlib
import time

import jax
import jax.numpy as jnp

import fnn
from benchmarks import timing
from benchmarks.workloads import LISTED, Transformer


def by_hand(params, x):
    x = jax.nn.relu(x @ params["0"]["weight"] + params["0"]["bias"])
    return x @ params["2"]["weight"] + params["2"]["bias"]


def embed_by_hand(params, ids):
    return by_hand(params["1"], params["0"]["weight"][ids])


def calls():
    def mlp(width):
        return fnn.Sequential(fnn.Linear(width, width), fnn.Relu(), fnn.Linear(width, 10))

    def embedded(width):
        return fnn.Sequential(fnn.Embedding(1000, width), mlp(width))

    cases = {
        "MLP of width 16, batch 1": (mlp(16), by_hand, jnp.ones((1, 16))),
        "MLP of width 512, batch 32": (mlp(512), by_hand, jnp.ones((32, 512))),
        "The first, after an embedding": (embedded(16), embed_by_hand, jnp.arange(1)),
        "The second, after an embedding": (embedded(512), embed_by_hand, jnp.arange(32)),
    }
    print("| Call | apply, µs | Hand-written jit, µs | Ratio |\n" + "|---" * 4 + "|")
    for name, (model, function, x) in cases.items():
        params, apply = model.init(jax.random.key(0))
        both = [functools.partial(f, params, x) for f in (apply, jax.jit(function))]
        ours, theirs = timing.in_turns(both, rounds=9, budget=0.1)
        print(f"| {name} | {1e6 * ours:.1f} | {1e6 * theirs:.1f} | {ours / theirs:.2f} |")


def cold_init(library, workload):
    module, key = importlib.import_module(f"benchmarks.with_{library}"), jax.random.key(0)
    began = time.perf_counter()
    jax.block_until_ready(module.build(workload, key)[0])
    return time.perf_counter() - began


def inits():
    print("\n| Cold init, 24 layers | fnn, s | Flax, s | Speed-up |\n" + "|---" * 4 + "|")
    for workload in LISTED["deep"], Transformer(1, 1, layers=24):
        seconds = []
        for library in "fnn", "flax":
            with timing.new_process() as process:
                seconds.append(process.submit(cold_init, library, workload).result())
        ours, theirs = seconds
        print(f"| Width {workload.width} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f}x |")


def attention_memory():
    apply = fnn.Attention(4, fnn.AttentionMask.Causal).apply
    step = jax.jit(jax.grad(lambda x: jnp.square(apply({}, x)).sum()))
    print("\n| Causal attention, 4 heads of 64, with gradient | Temporaries, MB |\n|---|---|")
    for length in 4096, 16384:
        x = fnn.KeyQueryValue(*[jax.ShapeDtypeStruct((1, length, 256), jnp.float32)] * 3)
        size = step.lower(x).compile().memory_analysis().temp_size_in_bytes
        print(f"| {length:,} tokens | {size / 1e6:.0f} |")


if __name__ == "__main__":
    print(timing.machine(), end="\n\n")
    calls()
    inits()
    attention_memory()
