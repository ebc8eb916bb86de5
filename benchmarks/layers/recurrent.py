import functools

import jax
import jax.numpy as jnp
import torch
from jax.nn import sigmoid

import fnn
from benchmarks.layers import Case
from benchmarks.layers.basic import affine


def rnn(carry, of_input, of_hidden):
    return [jnp.tanh(of_input + of_hidden)]


def gru(carry, of_input, of_hidden):
    (r, z, n), (hr, hz, hn) = jnp.split(of_input, 3, -1), jnp.split(of_hidden, 3, -1)
    z = sigmoid(z + hz)
    return [(1 - z) * jnp.tanh(n + sigmoid(r + hr) * hn) + z * carry[0]]


def lstm(carry, of_input, of_hidden):
    i, f, g, o = jnp.split(of_input + of_hidden, 4, -1)
    c = sigmoid(f) * carry[1] + sigmoid(i) * jnp.tanh(g)
    return [sigmoid(o) * jnp.tanh(c), c]


def scan(cell, params, x, key=None, reverse=False):
    """A scan over a cell, as Flax and Equinox run one."""

    def step(carry, x):
        carry = cell(carry, affine(params["input"], x), affine(params["hidden"], carry[0]))
        return carry, carry[0]

    zeros = [jnp.zeros((len(x), len(params["hidden"]["weight"])), x.dtype)] * (1 + (cell is lstm))
    return jax.lax.scan(step, zeros, x.swapaxes(0, 1), reverse=reverse)[1].swapaxes(0, 1)


def both_ways(cell, params, x, key=None):
    halves = scan(cell, params["forwards"], x), scan(cell, params["backwards"], x, reverse=True)
    return jnp.concatenate(halves, -1)


def case(name, d_input, d_hidden, *sizes):
    kind, both = name.removeprefix("Bi"), name.startswith("Bi")
    cell = {"Rnn": rnn, "Gru": gru, "Lstm": lstm}[kind]
    return Case(
        f"{name}({d_input}, {d_hidden})",
        getattr(fnn, name)(d_input, d_hidden),
        functools.partial(both_ways if both else scan, cell),
        getattr(torch.nn, kind.upper())(d_input, d_hidden, batch_first=True, bidirectional=both),
        [(*size, d_input) for size in sizes],
    )


CASES = [
    *(case(name, 20, 32, (4, 30)) for name in ("Rnn", "Gru", "Lstm", "BiRnn", "BiGru", "BiLstm")),
    case("Rnn", 100, 300, (48, 100)),
    case("Gru", 100, 300, (48, 100), (1, 500)),
    case("Lstm", 256, 256, (32, 128), (1, 500)),
    case("Lstm", 40, 64, (8, 2000)),
    *(case(name, 150, 200, (20, 70)) for name in ("BiRnn", "BiGru", "BiLstm")),
]
