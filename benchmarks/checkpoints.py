"""Saves and loads 1 GB beside bare safetensors doing the same, and measures the memory it takes.

Run `python -m benchmarks.checkpoints`. The files go to the folder that TMPDIR names.
"""

import argparse
import os
import pathlib
import tempfile

import jax
import numpy as np
import safetensors.flax

import fnn
from benchmarks import timing

WIDTH = 2048


def model_and_params(gigabytes):
    count = max(1, round(gigabytes * 1e9 / (4 * WIDTH**2)))
    model = fnn.Sequential(*[fnn.Linear(WIDTH, WIDTH, bias=False)] * count)
    weight = np.random.default_rng(0).random((WIDTH, WIDTH), np.float32)
    # Waiting for each array keeps the set-up from raising the peak that `growth` reads.
    arrays = (jax.device_put(weight + index).block_until_ready() for index in range(count))
    return model, {str(index): {"weight": x} for index, x in enumerate(arrays)}


def flush(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def bare_save(path, model, params):
    """The same promise as `fnn.save`: atomic, and on disk when it returns."""
    draft = path.with_suffix(".draft")
    safetensors.flax.save_file({name: x["weight"] for name, x in params.items()}, draft)
    flush(draft)
    draft.replace(path)
    flush(path.parent)


SAVES = {"fnn": fnn.save, "safetensors": bare_save}
LOADS = {"fnn": fnn.load, "safetensors": safetensors.flax.load_file}


def growth(job, name, folder, gigabytes):
    """How far one save or load raises a fresh process's peak memory."""
    args = model_and_params(gigabytes) if job == "save" else ()
    jax.devices()
    before = timing.resident()
    jax.block_until_ready((SAVES if job == "save" else LOADS)[name](folder / name, *args))
    return timing.resident() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["memory", "save", "load"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary)
        for job in ("save", "load") if options.only in (None, "memory") else ():
            for name in SAVES:
                with timing.new_process() as process:
                    grown = process.submit(growth, job, name, folder, options.gigabytes).result()
                print(f"{job}, {name}: peak memory grows by {grown / 1e9:.2f} GB", flush=True)
        if options.only != "memory":
            compare_times(folder, options)


def compare_times(folder, options):
    model, params = model_and_params(options.gigabytes)
    print(f"{sum(x.nbytes for x in jax.tree.leaves(params)) / 1e9:.2f} GB; {timing.machine()}")
    calls = {
        "save": [lambda n=n: SAVES[n](folder / n, model, params) for n in SAVES],
        "load": [lambda n=n: LOADS[n](folder / n) for n in LOADS],
    }
    for save in calls["save"]:
        save()
    for job in [options.only] if options.only else calls:
        ours, bare = timing.in_turns(calls[job], options.rounds, budget=0)
        print(f"{job}: fnn {ours:.2f} s, safetensors {bare:.2f} s, {ours / bare:.2f}x", flush=True)


if __name__ == "__main__":
    main()
