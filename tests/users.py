"""Layers as a user would write them."""

import jax
import jax.numpy as jnp

import fnn

KEY = jax.random.key(0)


class Block(fnn.Config):
    dim: int
    rate: float = 0.1

    def parts(self):
        return {
            "up": fnn.Linear(self.dim, 2 * self.dim),
            "drop": fnn.Dropout(self.rate),
            "down": fnn.Linear(2 * self.dim, self.dim),
            "gain": fnn.Param((self.dim,), fnn.initializers.Ones()),
        }

    def forward(self, m, x):
        return x + m.gain[None] * m.down(self.encode(m, x))

    def encode(self, m, x):
        hidden = m.drop(jnp.tanh(m.up(x)))
        m.emit("activity", jnp.square(hidden).mean())
        return hidden


class Tower(fnn.Config):
    blocks: tuple[fnn.Config, ...]
    head: fnn.Config | None = None

    def forward(self, m, x):
        for block in m.blocks:
            x = block(x)
        return m.head(x) if self.head else x


class Counter(fnn.Config):
    def parts(self):
        return {"calls": fnn.State((), dtype="int32")}

    def forward(self, m, x):
        m.set("calls", m.calls + 1)
        return x


class Noise(fnn.Config):
    def forward(self, m, x):
        return x + jax.random.uniform(m.rng(), x.shape)


class Shift(fnn.Config):
    def forward(self, m, x, *, shift=None):
        return x if shift is None else x + shift


def around(child, body):
    """A layer with one child, `inner`, whose forward is `body(m, x)`."""

    class Around(fnn.Config):
        inner: fnn.Config

        def forward(self, m, x):
            return body(m, x)

    return Around(child)
