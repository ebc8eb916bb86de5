"""Fine-tunes DistilGPT2 on Python's documentation with LoRA, then merges, saves and reloads it."""

import argparse
import pathlib
import tempfile
from pydoc_data.topics import topics

import jax
import numpy as np
import optax

import fnn

NAME, BATCH, LENGTH = "distilbert/distilgpt2", 4, 64


def windows(tokenizer, text):
    ids = np.array(tokenizer.encode(" ".join(text.split())), np.int32)
    return np.lib.stride_tricks.sliding_window_view(ids, LENGTH + 1)[::LENGTH]


def loss(apply, params, state, batch, key):
    logits = apply(params, batch[:, :-1], key=key)
    return fnn.CrossEntropy().apply({}, logits, batch[:, 1:]), (state, {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps, key = parser.parse_args().steps, jax.random.key(0)
    base, params, _ = fnn.pretrained.load(NAME)
    tokenizer = fnn.pretrained.load_tokenizer(NAME)
    training = windows(tokenizer, topics["specialnames"] + topics["types"])
    held_out = windows(tokenizer, topics["execmodel"])[:8]

    def batches(step):
        return np.random.default_rng(step).choice(training, BATCH)

    model = fnn.rewrite(base, ["**/query", "**/value"], lambda linear: fnn.Lora(linear, 8, 16))
    params, _ = fnn.transfer(model, params, key=key, fresh="**/lora_*")
    before, _ = loss(model.apply, params, {}, held_out, key)
    options = {"key": key, "steps": steps, "params": params, "trainable": "**/lora_*"}
    params = fnn.training.fit(model, optax.adam(2e-3), loss, batches, **options).params
    after, _ = loss(model.apply, params, {}, held_out, key)
    print(f"Held-out loss: {before:.2f} before, {after:.2f} after")

    wanted = model.apply(params, held_out[:1])
    with tempfile.TemporaryDirectory() as folder:
        fnn.save(path := pathlib.Path(folder, "merged.safetensors"), *fnn.merge_lora(model, params))
        merged, params, _ = fnn.load(path)
    gap = abs(merged.apply(params, held_out[:1]) - wanted).max()
    print(f"The merged model, saved and loaded, gives the same logits to within {gap:.5f}")


if __name__ == "__main__":
    main()
