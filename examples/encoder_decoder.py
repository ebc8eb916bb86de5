"""Trains an encoder-decoder on padded batches to rewrite dates, and decodes with a cache."""

import argparse
import datetime
import string

import jax
import numpy as np
import optax

import fnn

PAD, START, END = range(3)
LETTERS = "_^$ ,-/" + string.digits + string.ascii_lowercase
BATCH, WIDTH, SOURCE, TARGET = 32, 32, 18, 12
STYLES = "{0.day} {0:%B} {0.year}", "{0:%b} {0.day}, {0.year}", "{0.year}-{0:%m}-{0:%d}"


def encode(texts, length):
    return np.array([[*map(LETTERS.index, text.ljust(length, "_"))] for text in texts], np.int32)


def decode(ids):
    return "".join(LETTERS[i] for i in ids if i > END)


def dates(seed, count):
    """Dates in mixed styles, and the same as day/month/year. Both are padded on the right."""
    rng = np.random.default_rng(seed)
    days = [*map(datetime.date.fromordinal, rng.integers(693_596, 766_644, count))]
    sources = [STYLES[rng.integers(len(STYLES))].format(day).lower() for day in days]
    targets = [f"^{day.day}/{day.month}/{day.year}$" for day in days]
    return encode(sources, SOURCE), encode(targets, TARGET)


class Translator(fnn.Config):
    def parts(self):
        embed = fnn.Sequential(fnn.Embedding(len(LETTERS), WIDTH), fnn.PositionalEncoding(WIDTH))
        sizes = {"d_model": WIDTH, "d_ff": 2 * WIDTH, "n_heads": 4, "n_layers": 1, "dropout": 0}
        return {
            "encoder": fnn.Sequential(embed, fnn.TransformerEncoder(**sizes)),
            "decoder": fnn.Sequential(
                embed,
                fnn.TransformerDecoder(**sizes, mask=fnn.AttentionMask.Causal),
                fnn.Linear(WIDTH, len(LETTERS)),
            ),
        }

    def encode(self, m, source):
        """The side inputs of `forward`."""
        padding = source == PAD
        return {"memory": m.encoder(source, mask_pad=padding), "memory_mask_pad": padding}

    def forward(self, m, target):
        return m.decoder(target)


def train(model, steps):
    params, apply = model.init(jax.random.key(0))
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 10, steps))

    def loss(params, source, target):
        # The decoder is causal, so no real token sees the target's padding.
        logits = apply(params, target[:, :-1], **apply(params, source, method="encode"))
        return fnn.CrossEntropy(pad_tokens=[PAD]).apply({}, logits, target[:, 1:])

    @jax.jit
    def step(params, opt_state, batch):
        updates, opt_state = optimizer.update(jax.grad(loss)(params, *batch), opt_state)
        return optax.apply_updates(params, updates), opt_state

    opt_state = optimizer.init(params)
    for index in range(steps):
        params, opt_state = step(params, opt_state, dates(index, BATCH))
    return params


def translate(model, params, source):
    """Encodes once. `generate` then reads one token a step, and caches keys and values."""
    encoded = model.apply(params, source, method="encode")
    start, ends = np.full((len(source), 1), START), {"stop_tokens": END, "pad_token": PAD}
    return np.asarray(fnn.generate(model, params, start, TARGET - 1, **ends, **encoded))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps, model = parser.parse_args().steps, Translator()
    source, target = dates(steps, 200)  # a seed that training does not use
    written = translate(model, train(model, steps), source)
    for given, answer in zip(source[:5], written, strict=False):
        print(f"{decode(given):>{SOURCE}} -> {decode(answer)}")
    print(f"Exactly right: {(written == target).all(1).mean():.1%} of {len(source)} dates")


if __name__ == "__main__":
    main()
