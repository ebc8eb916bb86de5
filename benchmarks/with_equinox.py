"""The workloads in Equinox: one example at a time under `vmap`, flattened once outside the step."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from equinox import nn

from benchmarks.workloads import CLASSES, Cnn


class ConvNet(eqx.Module):
    conv_1: nn.Conv2d
    conv_2: nn.Conv2d
    hidden: nn.Linear
    head: nn.Linear
    drop: nn.Dropout

    def __init__(self, w, key):
        keys = jax.random.split(key, 4)
        self.conv_1 = nn.Conv2d(1, w.channels[0], 3, padding=1, key=keys[0])
        self.conv_2 = nn.Conv2d(*w.channels, 3, padding=1, key=keys[1])
        self.hidden = nn.Linear(w.features, w.hidden, key=keys[2])
        self.head = nn.Linear(w.hidden, CLASSES, key=keys[3])
        self.drop = nn.Dropout(w.dropout)

    def __call__(self, x, pad, key):
        for conv in self.conv_1, self.conv_2:
            x = nn.MaxPool2d(2, 2)(jax.nn.relu(conv(x)))
        return self.head(jax.nn.relu(self.hidden(self.drop(x, key=key).ravel())))


class Block(eqx.Module):
    mha: nn.MultiheadAttention
    linear_inner: nn.Linear
    linear_outer: nn.Linear
    norm_1: nn.LayerNorm
    norm_2: nn.LayerNorm
    drop: nn.Dropout

    def __init__(self, w, key):
        keys = jax.random.split(key, 3)
        biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
        self.mha = nn.MultiheadAttention(
            w.heads, w.width, dropout_p=w.dropout, key=keys[0], **biases
        )
        self.linear_inner = nn.Linear(w.width, w.d_ff, key=keys[1])
        self.linear_outer = nn.Linear(w.d_ff, w.width, key=keys[2])
        self.norm_1, self.norm_2 = nn.LayerNorm(w.width), nn.LayerNorm(w.width)
        self.drop = nn.Dropout(w.dropout)

    def __call__(self, x, mask, key):
        keys = jax.random.split(key, 4)
        h = jax.vmap(self.norm_1)(x)
        x += self.drop(self.mha(h, h, h, mask, key=keys[0]), key=keys[1])
        h = jax.nn.gelu(jax.vmap(self.linear_inner)(jax.vmap(self.norm_2)(x)), False)
        return x + self.drop(jax.vmap(self.linear_outer)(self.drop(h, key=keys[2])), key=keys[3])


class Stack(eqx.Module):
    embed: nn.Embedding | None
    layers: list[Block]
    norm: nn.LayerNorm
    head: nn.Linear

    def __init__(self, w, key):
        keys = jax.random.split(key, w.layers + 2)
        self.embed = nn.Embedding(w.vocabulary, w.width, key=keys[0]) if w.vocabulary else None
        self.layers = [Block(w, key) for key in keys[2:]]
        self.norm = nn.LayerNorm(w.width)
        self.head = nn.Linear(w.width, w.vocabulary or CLASSES, key=keys[1])

    def __call__(self, x, pad, key):
        if self.embed:
            x, mask = jax.vmap(self.embed)(x), jnp.tri(len(x), dtype=bool)
        else:
            mask = jnp.broadcast_to(~pad, (len(x), len(x)))
        for layer, layer_key in zip(
            self.layers, jax.random.split(key, len(self.layers)), strict=True
        ):
            x = layer(x, mask, layer_key)
        x = jax.vmap(self.norm)(x)
        return jax.vmap(self.head)(x) if self.embed else self.head(x[0])


def build(w, key):
    params, static = eqx.partition((ConvNet if isinstance(w, Cnn) else Stack)(w, key), eqx.is_array)
    paths, structure = jax.tree.flatten_with_path(params)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths]

    def loss(params, batch, key, train):
        model = eqx.combine(structure.unflatten([params[name] for name in names]), static)
        keys = jax.random.split(key, len(batch["x"]))
        logits = jax.vmap(nn.inference_mode(model, not train))(batch["x"], batch.get("pad"), keys)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    return dict(zip(names, jax.tree.leaves(params), strict=True)), loss


def arrange(batch):
    return batch


def load(w, params, weights):
    def pick(name, leaf):
        node = weights | weights.get("body", {})
        for part in name.replace("_proj", "").replace("linear_", "pwff/linear_").split("/"):
            node = node[part]
        return (node.T if node.ndim == 2 and "embed" not in name else node).reshape(leaf.shape)

    return {name: pick(name, leaf) for name, leaf in params.items()}
