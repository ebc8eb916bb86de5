"""Trains a diffusion U-Net to draw frames, and samples with an average of its weights.

`--export FILE` writes the sampler for any batch size, which needs `pip install flatbuffers`. A
process without fnn runs it:
`jax.export.deserialize(pathlib.Path(FILE).read_bytes()).call(noise)`.
"""

import argparse
import functools
import itertools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnn

SIZE, BATCH, WIDTH = 8, 32, 16


def frames():
    """The outline of every rectangle with sides of 4 or more: `[count, 1, SIZE, SIZE]`."""
    spans = [(a, b) for a, b in itertools.combinations(range(SIZE + 1), 2) if b - a >= 4]
    images = -np.ones((len(spans) ** 2, 1, SIZE, SIZE), np.float32)
    for i, ((top, bottom), (left, right)) in enumerate(itertools.product(spans, spans)):
        images[i, 0, top:bottom, left:right] = 1
        images[i, 0, top + 1 : bottom - 1, left + 1 : right - 1] = -1
    return images


class Block(fnn.Config):
    channels: int

    def parts(self):
        conv = fnn.Conv2d(self.channels, self.channels, 3, padding="same")
        time = fnn.Linear(WIDTH, self.channels)
        return {"first": conv, "time": time, "norm": fnn.GroupNorm(4, self.channels), "last": conv}

    def forward(self, m, x, *, when):
        h = m.norm(m.first(x) + m.time(when)[..., None, None])
        return x + m.last(jax.nn.silu(h))


class UNet(fnn.Config):
    """Guesses the clean image from a noisy one, and from its time in [0, 1]."""

    def parts(self):
        return {
            "time": fnn.Linear(WIDTH, WIDTH),
            "stem": fnn.Sequential(fnn.Conv2d(1, WIDTH, 3, padding="same"), Block(WIDTH)),
            "low": fnn.Sequential(
                fnn.Conv2d(WIDTH, 2 * WIDTH, 2, stride=2),
                Block(2 * WIDTH),
                fnn.ConvTranspose2d(2 * WIDTH, WIDTH, 2, stride=2),
            ),
            "head": fnn.Sequential(Block(2 * WIDTH), fnn.Conv2d(2 * WIDTH, 1, 1)),
        }

    def forward(self, m, x, t):
        angles = t[:, None] * jnp.geomspace(1, 30, WIDTH // 2)[None]
        when = jax.nn.silu(m.time(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)))
        skip = m.stem(x, when=when)  # a side input: it reaches each Block through the containers
        return m.head(jnp.concatenate([skip, m.low(skip, when=when)], 1), when=when)


def shares(t):
    """How much of the image and how much noise there is at the times `t`."""
    angle = t[:, None, None, None] * jnp.pi / 2
    return jnp.cos(angle), jnp.sin(angle)


def train(model, images, steps):
    params, apply = model.init(jax.random.key(0))
    optimizer = optax.adam(optax.cosine_decay_schedule(8e-3, steps, 0.1))

    def loss(params, key):
        pick, time, draw = jax.random.split(key, 3)
        clean, t = jax.random.choice(pick, images, (BATCH,)), jax.random.uniform(time, (BATCH,))
        signal, noise = shares(t)
        noisy = signal * clean + noise * jax.random.normal(draw, clean.shape)
        return fnn.Mse().apply({}, apply(params, noisy, t), clean)

    @jax.jit
    def step(params, average, opt_state, key):
        updates, opt_state = optimizer.update(jax.grad(loss)(params, key), opt_state)
        params = optax.apply_updates(params, updates)
        return params, optax.incremental_update(params, average, 20 / steps), opt_state

    average, opt_state = params, optimizer.init(params)
    for key in jax.random.split(jax.random.key(1), steps):
        params, average, opt_state = step(params, average, opt_state, key)
    return average


def sample(model, params, noise, steps=20):
    """Walks from pure noise to an image, as DDIM does."""

    def step(x, t):
        t = jnp.full(x.shape[:1], t)
        clean = model.apply(params, x, t).clip(-1, 1)
        (signal, noise), (next_signal, next_noise) = shares(t), shares(t - 1 / steps)
        return next_signal * clean + next_noise * (x - signal * clean) / noise, None

    return jax.lax.scan(step, noise, jnp.arange(steps, 0, -1) / steps)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--export", type=pathlib.Path, metavar="FILE")
    options, model, images = parser.parse_args(), UNet(), frames()
    sampler = jax.jit(functools.partial(sample, model, train(model, images, options.steps)))
    noise = np.random.default_rng(0).standard_normal((100, 1, SIZE, SIZE), np.float32)
    drawn = np.asarray(sampler(noise))[:, 0] > 0
    for row in drawn[:6].swapaxes(0, 1):
        print("   ".join("".join(np.where(line, "#", ".")) for line in row))
    exact = drawn[(drawn[:, None] == (images[:, 0] > 0)).all((2, 3)).any(1)]
    print(f"{len(exact)} of 100 samples are exact frames, {len(np.unique(exact, axis=0))} distinct")
    if options.export:
        shape = jax.export.symbolic_shape(f"batch, 1, {SIZE}, {SIZE}")
        exported = jax.export.export(sampler)(jax.ShapeDtypeStruct(shape, np.float32))
        options.export.write_bytes(exported.serialize())


if __name__ == "__main__":
    main()
