"""The workloads in Flax Linen, with channels last."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import CLASSES, Cnn, Transformer


class ConvNet(nn.Module):
    w: Cnn

    @nn.compact
    def __call__(self, x, pad, train):
        for index, channels in enumerate(self.w.channels, 1):
            x = nn.relu(nn.Conv(channels, (3, 3), name=f"conv_{index}")(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.Dropout(self.w.dropout, deterministic=not train)(x).reshape(len(x), -1)
        return nn.Dense(CLASSES, name="head")(nn.relu(nn.Dense(self.w.hidden, name="hidden")(x)))


class Block(nn.Module):
    w: Transformer

    @nn.compact
    def __call__(self, x, mask, train):
        w = self.w
        drop = nn.Dropout(w.dropout, deterministic=not train)
        attend = nn.MultiHeadDotProductAttention(
            w.heads, dropout_rate=w.dropout, broadcast_dropout=False, name="mha"
        )
        h = nn.LayerNorm(1e-5, name="norm_1")(x)
        x += drop(attend(h, mask=mask, deterministic=not train))
        h = nn.Dense(w.d_ff, name="linear_inner")(nn.LayerNorm(1e-5, name="norm_2")(x))
        return x + drop(nn.Dense(w.width, name="linear_outer")(drop(nn.gelu(h, False))))


class Stack(nn.Module):
    w: Transformer

    @nn.compact
    def __call__(self, x, pad, train):
        w = self.w
        if w.vocabulary:
            mask = nn.make_causal_mask(x[:1], dtype=bool)
            x = nn.Embed(w.vocabulary, w.width, name="embed")(x)
        else:
            mask = ~pad[:, None, None, :]
        for index in range(w.layers):
            x = Block(w, name=str(index))(x, mask, train)
        x = nn.LayerNorm(1e-5, name="norm")(x)
        return nn.Dense(w.vocabulary or CLASSES, name="head")(x if w.vocabulary else x[:, 0])


def build(w, key):
    if isinstance(w, Cnn):
        model, x = ConvNet(w), jnp.zeros((1, w.side, w.side, 1))
    else:
        model, x = Stack(w), jnp.zeros((1, 1), int) if w.vocabulary else jnp.zeros((1, 1, w.width))
    params = model.init(key, x, jnp.zeros((1, 1), bool), False)["params"]

    def loss(params, batch, key, train):
        logits = model.apply({"params": params}, batch["x"], batch.get("pad"), train, rngs=key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    return params, loss


def arrange(batch):
    return batch | {"x": batch["x"].transpose(0, 2, 3, 1)} if batch["x"].ndim == 4 else batch


def load(w, params, weights):
    if isinstance(w, Cnn):
        for name in "conv_1", "conv_2":
            weights[name]["weight"] = weights[name]["weight"].transpose(2, 3, 1, 0)
        rows = weights["hidden"]["weight"].reshape(w.channels[1], -1, w.hidden)
        weights["hidden"]["weight"] = rows.swapaxes(0, 1)
    else:
        for name, layer in weights.pop("body")["layers"].items():
            layer["mha"]["out"] = layer["mha"].pop("output")
            weights[name] = layer | layer["pwff"]

    def pick(path, leaf):
        node = weights
        for entry in path[:-1]:
            node = node[entry.key]
        return node["bias" if path[-1].key == "bias" else "weight"].reshape(leaf.shape)

    return jax.tree.map_with_path(pick, params)
