"""Trains eight classifiers at once under `jax.vmap`. Far from the data, they disagree.

Each has its own weights, batches, dropout masks, running statistics and optimizer state.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnn

MEMBERS, BATCH, WIDTH, ARMS = 8, 64, 32, 3


class Hidden(fnn.Config):
    d_input: int

    def parts(self):
        linear = fnn.Linear(self.d_input, WIDTH, bias=False)
        return {"linear": linear, "norm": fnn.BatchNorm(WIDTH), "drop": fnn.Dropout(0.05)}

    def forward(self, m, x):
        return m.drop(jnp.sin(m.norm(m.linear(x))))


MODEL = fnn.Sequential(Hidden(2), Hidden(WIDTH), fnn.Linear(WIDTH, ARMS))


def spirals(seed, count):
    """Noisy points on the arms of a spiral of radius 1, and the arm of each."""
    rng = np.random.default_rng(seed)
    arm, radius = rng.integers(ARMS, size=count), rng.uniform(0.1, 1, count)
    angle = 2 * np.pi * (arm / ARMS + radius) + rng.normal(0, 0.3, count)
    return jnp.array(radius * [np.cos(angle), np.sin(angle)]).T, jnp.array(arm)


def train(points, arms, steps):
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, steps))

    def start(key):
        params, _ = MODEL.init(key)
        return params, MODEL.init_state(), optimizer.init(params)

    def loss(params, state, key):
        pick, drop = jax.random.split(key)
        rows = jax.random.choice(pick, len(points), (BATCH,))
        logits, state = MODEL.apply(params, points[rows], state=state, train=True, key=drop)
        return fnn.CrossEntropy().apply({}, logits, arms[rows]), state

    @jax.jit
    @jax.vmap
    def step(params, state, opt_state, key):
        grads, state = jax.grad(loss, has_aux=True)(params, state, key)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), state, opt_state

    members = jax.vmap(start)(jax.random.split(jax.random.key(0), MEMBERS))
    for keys in jax.random.split(jax.random.key(1), (steps, MEMBERS)):
        members = step(*members, keys)
    return members[:2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    params, state = train(*spirals(0, 300), parser.parse_args().steps)

    def votes(x):
        logits, _ = jax.vmap(lambda p, s: MODEL.apply(p, x, state=s))(params, state)
        return np.asarray(logits).argmax(-1)  # [members, points]

    points, arms = spirals(1, 2000)
    near, far = votes(points), votes(4 + points)
    majority = np.eye(ARMS)[near].sum(0).argmax(-1)
    print(f"Held-out accuracy: {(majority == arms).mean():.1%}")
    split_near, split_far = ((v != v[0]).any(0).mean() for v in (near, far))
    print(f"The members disagree on {split_near:.1%} of those points, {split_far:.1%} of far ones")


if __name__ == "__main__":
    main()
