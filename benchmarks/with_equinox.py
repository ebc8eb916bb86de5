"""The workloads in Equinox: one example at a time under `vmap`, flattened once outside the step."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from equinox import nn

from benchmarks.workloads import CLASSES


class Mlp(eqx.Module):
    layers: list[nn.Linear]

    def __init__(self, w, keys):
        pairs = itertools.pairwise((*w.widths, CLASSES))
        self.layers = [nn.Linear(*pair, key=next(keys)) for pair in pairs]

    def __call__(self, x, pad, state, key):
        for layer in self.layers[:-1]:
            x = jax.nn.relu(layer(x))
        return self.layers[-1](x), state


class Cnn(eqx.Module):
    convs: list[nn.Conv2d]
    hidden: nn.Linear
    head: nn.Linear
    drop: nn.Dropout

    def __init__(self, w, keys):
        pairs = itertools.pairwise((1, *w.channels))
        self.convs = [nn.Conv2d(*p, w.kernel, padding=w.kernel // 2, key=next(keys)) for p in pairs]
        self.hidden = nn.Linear(w.features, w.hidden, key=next(keys))
        self.head = nn.Linear(w.hidden, CLASSES, key=next(keys))
        self.drop = nn.Dropout(w.dropout)

    def __call__(self, x, pad, state, key):
        for conv in self.convs:
            x = nn.MaxPool2d(2, 2)(jax.nn.relu(conv(x)))
        return self.head(jax.nn.relu(self.hidden(self.drop(x, key=key).ravel()))), state


def units(chain, keys):
    layers = []
    for u in chain:
        options = {"padding": u.kernel // 2, "groups": u.groups, "use_bias": False}
        layers += [nn.Conv2d(*u[:4], **options, key=next(keys))]
        layers += [nn.BatchNorm(u.channels_out, "batch", momentum=0.9, mode="batch")]
        layers += [nn.Lambda(jax.nn.relu)] * u.relu
    return nn.Sequential(layers)


class ResNet(eqx.Module):
    stem: nn.Sequential
    blocks: list
    head: nn.Linear

    def __init__(self, w, keys):
        self.stem = units([w.stem], keys)
        self.blocks = [(units(b.body, keys), units(b.shortcut, keys), b.relu) for b in w.blocks]
        self.head = nn.Linear(w.features, CLASSES, key=next(keys))

    def __call__(self, x, pad, state, key):
        x, state = self.stem(x, state)
        for body, shortcut, relu in self.blocks:
            y, state = body(x, state)
            x, state = shortcut(x, state)
            x = jax.nn.relu(x + y) if relu else x + y
        return self.head(x.mean((1, 2))), state


class Recurrent(eqx.Module):
    cells: list[nn.LSTMCell]
    head: nn.Linear

    def __init__(self, w, keys):
        self.cells = [nn.LSTMCell(w.width, w.width, key=next(keys)) for _ in range(2)]
        self.head = nn.Linear(w.width, CLASSES, key=next(keys))

    def __call__(self, x, pad, state, key):
        for cell in self.cells:

            def step(carry, x, cell=cell):
                carry = cell(x, carry)
                return carry, carry[0]

            _, x = jax.lax.scan(step, (jnp.zeros(cell.hidden_size),) * 2, x)
        return self.head(x[-1]), state


class Block(eqx.Module):
    norm_1: nn.LayerNorm
    mha: nn.MultiheadAttention
    norm_2: nn.LayerNorm
    inner: nn.Linear
    outer: nn.Linear
    drop: nn.Dropout

    def __init__(self, w, keys):
        biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
        self.mha = nn.MultiheadAttention(
            w.heads, w.width, dropout_p=w.dropout, key=next(keys), **biases
        )
        self.inner = nn.Linear(w.width, w.d_ff, key=next(keys))
        self.outer = nn.Linear(w.d_ff, w.width, key=next(keys))
        self.norm_1, self.norm_2 = nn.LayerNorm(w.width), nn.LayerNorm(w.width)
        self.drop = nn.Dropout(w.dropout)

    def __call__(self, x, mask, key):
        keys = jax.random.split(key, 4)
        h = jax.vmap(self.norm_1)(x)
        x += self.drop(self.mha(h, h, h, mask, key=keys[0]), key=keys[1])
        h = jax.nn.gelu(jax.vmap(self.inner)(jax.vmap(self.norm_2)(x)), False)
        return x + self.drop(jax.vmap(self.outer)(self.drop(h, key=keys[2])), key=keys[3])


class Transformer(eqx.Module):
    embed: nn.Embedding | None
    layers: list[Block]
    norm: nn.LayerNorm
    head: nn.Linear

    def __init__(self, w, keys):
        self.embed = nn.Embedding(w.vocabulary, w.width, key=next(keys)) if w.vocabulary else None
        self.layers = [Block(w, keys) for _ in range(w.layers)]
        self.norm = nn.LayerNorm(w.width)
        self.head = nn.Linear(w.width, w.vocabulary or CLASSES, key=next(keys))

    def __call__(self, x, pad, state, key):
        if self.embed:
            x, mask = jax.vmap(self.embed)(x), jnp.tri(len(x), dtype=bool)
        else:
            mask = jnp.broadcast_to(~pad, (len(x), len(x)))
        for layer, own in zip(self.layers, jax.random.split(key, len(self.layers)), strict=True):
            x = layer(x, mask, own)
        x = jax.vmap(self.norm)(x)
        return jax.vmap(self.head)(x) if self.embed else self.head(x[0]), state


def build(w, key):
    keys = iter(jax.random.split(key, 100))
    model, state = nn.make_with_state(globals()[type(w).__name__])(w, keys)
    params, static = eqx.partition(model, eqx.is_array)
    (params, structure), (state, layout) = jax.tree.flatten(params), jax.tree.flatten(state)

    def forward(params, state, batch, key, train):
        model = nn.inference_mode(eqx.combine(structure.unflatten(params), static), not train)
        keys = jax.random.split(key, len(batch["x"]))
        mapped = jax.vmap(model, (0, 0, None, 0), (0, None), axis_name="batch")
        logits, state = mapped(batch["x"], batch.get("pad"), layout.unflatten(state), keys)
        return logits, jax.tree.leaves(state)

    return params, state, forward


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def arrange(batch):
    return batch


def load(w, params, arrays):
    turned = [x.T if x.ndim == 2 else x for x in arrays]
    if getattr(w, "vocabulary", None):
        turned[0] = arrays[0]
    return [x.reshape(leaf.shape) for x, leaf in zip(turned, params, strict=True)]
