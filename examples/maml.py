"""MAML: learns weights from which one gradient step on ten points fits a new sine wave."""

import argparse

import jax
import jax.numpy as jnp
import optax

import fnn

TASKS, SHOTS, INNER_RATE = 25, 10, 0.01


class Regressor(fnn.Config):
    width: int
    depth: int

    def parts(self):
        sizes = [1] + [self.width] * self.depth
        return {
            "hidden": [fnn.Linear(size, self.width) for size in sizes[:-1]],
            "head": fnn.Linear(self.width, 1),
        }

    def forward(self, m, x):
        for layer in m.hidden:
            x = jax.nn.silu(layer(x))
        return m.head(x)


MODEL = Regressor(40, 2)


def task(key):
    """Two sets of points on one random wave: one to learn from, and one to be judged on."""
    wave, points = jax.random.split(key)
    amplitude, phase = jax.random.uniform(wave, (2,))
    x = jax.random.uniform(points, (2, SHOTS, 1), minval=-5, maxval=5)
    y = (0.1 + 4.9 * amplitude) * jnp.sin(x + jnp.pi * phase)
    return (x[0], y[0]), (x[1], y[1])


def loss(params, x, y):
    return fnn.Mse().apply({}, MODEL.apply(params, x), y)


def errors(params, keys):
    """The mean error on these tasks, after a step of adaptation and before it."""

    def one(key):
        support, query = task(key)
        grads = jax.grad(loss)(params, *support)  # the outer gradient goes through this one
        adapted = jax.tree.map(lambda p, g: p - INNER_RATE * g, params, grads)
        return loss(adapted, *query), loss(params, *query)

    return jax.tree.map(jnp.mean, jax.vmap(one)(keys))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    params, _ = MODEL.init(jax.random.key(0))
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    @jax.jit
    def step(params, opt_state, key):
        grads, _ = jax.grad(errors, has_aux=True)(params, jax.random.split(key, TASKS))
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state

    opt_state = optimizer.init(params)
    for key in jax.random.split(jax.random.key(1), steps):
        params, opt_state = step(params, opt_state, key)
    after, before = jax.jit(errors)(params, jax.random.split(jax.random.key(2), 500))
    print(f"Squared error on new waves: {before:.2f} before adapting, {after:.2f} after one step")


if __name__ == "__main__":
    main()
