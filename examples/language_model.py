"""Trains a small causal transformer on Python's own documentation, with a hand-written loop."""

import argparse
import functools
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from rich.progress import track

import fnn

BATCH, LENGTH, WIDTH, HEADS = 16, 128, 96, 4


def read_text():
    """The alphabet, and the ids of a training text and of a held-out one."""
    # The topics repeat each other's paragraphs, which would leak into the held-out text.
    unique = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    alphabet = sorted(set("\n".join(unique)))
    index = {letter: i for i, letter in enumerate(alphabet)}
    training = [paragraph for i, paragraph in enumerate(unique) if i % 10]
    texts = "\n\n".join(training), "\n\n".join(unique[::10])
    return alphabet, *(np.array([index[letter] for letter in text], np.int32) for text in texts)


def build(letters):
    body = fnn.TransformerEncoder(
        d_model=WIDTH,
        d_ff=4 * WIDTH,
        n_heads=HEADS,
        n_layers=2,
        dropout=0.0,
        norm_first=True,
        mask=fnn.AttentionMask.Causal,
        rotary=fnn.Rotary(LENGTH, WIDTH // HEADS),
    )
    return fnn.Sequential(
        embed=fnn.Embedding(letters, WIDTH),
        body=body,
        norm=fnn.LayerNorm(WIDTH),
        head=fnn.Linear(WIDTH, letters),
    )


def loss(params, apply, windows):
    return fnn.CrossEntropy().apply({}, apply(params, windows[:, :-1]), windows[:, 1:])


def train(model, ids, steps):
    params, apply = model.init(jax.random.key(0))
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 6e-3, steps // 10, steps))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, opt_state, windows):
        value, grads = jax.value_and_grad(loss)(params, apply, windows)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    opt_state, rng = optimizer.init(params), np.random.default_rng(0)
    for _ in track(range(steps), "Training"):
        starts = rng.integers(len(ids) - LENGTH, size=(BATCH, 1))
        params, opt_state, value = step(params, opt_state, ids[starts + np.arange(LENGTH + 1)])
        value.block_until_ready()  # or the bar would run ahead of the work
    return params


def bigram_loss(ids, windows, letters):
    counts = np.full((letters, letters), 0.01)
    np.add.at(counts, (ids[:-1], ids[1:]), 1)
    return -np.log(counts / counts.sum(1, keepdims=True))[windows[:, :-1], windows[:, 1:]].mean()


def sample(model, params, alphabet, prompt):
    """Continues the prompt. The cache lets each step read one new letter."""
    chunk = jnp.array([[alphabet.index(letter) for letter in prompt]])
    state = model.init_cache(chunk, max_length=LENGTH)
    for key in jax.random.split(jax.random.key(1), LENGTH - len(prompt)):
        logits, state = model.apply(params, chunk, state=state)
        chunk = jax.random.categorical(key, logits[:, -1:] / 0.6)
        prompt += alphabet[chunk.item()]
    return prompt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps
    alphabet, ids, held_out = read_text()
    model = build(len(alphabet))
    params = train(model, ids, steps)
    windows = np.lib.stride_tricks.sliding_window_view(held_out, LENGTH + 1)[::LENGTH]
    ours, bigram = loss(params, model.apply, windows), bigram_loss(ids, windows, len(alphabet))
    print(f"Held-out loss: {ours:.2f} nats a letter. A bigram model's: {bigram:.2f}.\n")
    print(sample(model, params, alphabet, "The "))


if __name__ == "__main__":
    main()
