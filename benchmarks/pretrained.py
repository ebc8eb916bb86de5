"""Pretrained models: embedding speed beside transformers, and the memory that loading takes.

python -m benchmarks.pretrained [embedding | loading]
"""

import argparse
import functools
import importlib
import time

import jax
import jax.numpy as jnp
import numpy as np

import fnn
from benchmarks import timing

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LOADED = [MINILM, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
BATCHES = [(32, 128), (32, 32), (1, 16)]


def embedding():
    import torch
    import transformers

    model, params, _ = fnn.pretrained.load(MINILM)
    peer = transformers.AutoModel.from_pretrained(MINILM, dtype="float32", add_pooling_layer=False)

    @torch.inference_mode()
    def with_torch(ids, mask):
        ids, mask = torch.from_numpy(ids), torch.from_numpy(mask)
        hidden = peer(ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((hidden * mask[..., None]).sum(1)).numpy()

    matrices = [x for x in jax.tree.leaves(params["layers"]) if x.ndim == 2]
    square = jnp.ones((1024, 1024))
    rate = 1024**3 / timing.median_seconds(functools.partial(jax.jit(jnp.dot), square, square))

    def compare(rows, length):
        rng = np.random.default_rng(0)
        ids = rng.integers(1000, 30000, (rows, length))
        lengths = np.linspace(length, length // 2, rows)
        mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
        calls = lambda: model.apply(params, ids, attention_mask=mask), lambda: with_torch(ids, mask)
        np.testing.assert_allclose(calls[0](), calls[1](), atol=1e-4)
        limit = ids.size * sum(x.size for x in matrices) / rate
        return 1e3 * np.array([*timing.in_turns(calls, rounds=3), limit])

    print("The limit is the time of the linear layers alone, at the rate of one large matmul.\n")
    print("| MiniLM, texts x tokens | fnn, ms | transformers, ms | Ratio | Limit, ms |")
    print("|---|---|---|---|---|")
    for rows, length in BATCHES:
        ours, theirs, limit = compare(rows, length)
        print(
            f"| {rows} x {length} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {limit:.1f} |"
        )


def load_once(name):
    """Seconds, the arrays' size, and the peak above a process that has only started JAX."""
    importlib.import_module("fnn.pretrained")
    jax.device_put(0.0).block_until_ready()
    idle, start = timing.resident("VmRSS"), time.perf_counter()
    arrays = jax.block_until_ready(jax.tree.leaves(fnn.pretrained.load(name)))
    return time.perf_counter() - start, sum(x.nbytes for x in arrays), timing.resident() - idle


def loading():
    print(
        "| Loading in float32 | Seconds | Weights, MB | Peak, MB | Ratio |\n|---|---|---|---|---|"
    )
    for name in LOADED:
        fnn.pretrained.load(name)  # downloads it
        with timing.new_process() as process:
            seconds, size, peak = process.submit(load_once, name).result()
        print(
            f"| {name} | {seconds:.1f} | {size / 1e6:.0f} | {peak / 1e6:.0f} | {peak / size:.2f} |"
        )


if __name__ == "__main__":
    parts = {"embedding": embedding, "loading": loading}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    print(timing.machine())
    for run in [parts[chosen]] if chosen else parts.values():
        print()
        run()
