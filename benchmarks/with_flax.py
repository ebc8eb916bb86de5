"""The workloads in Flax Linen, with channels last."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

from benchmarks import workloads
from benchmarks.workloads import CLASSES


class Mlp(nn.Module):
    w: workloads.Mlp

    @nn.compact
    def __call__(self, x, pad, train):
        for width in self.w.widths[1:]:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(CLASSES)(x)


class Cnn(nn.Module):
    w: workloads.Cnn

    @nn.compact
    def __call__(self, x, pad, train):
        for channels in self.w.channels:
            x = nn.max_pool(nn.relu(nn.Conv(channels, (self.w.kernel,) * 2)(x)), (2, 2), (2, 2))
        x = nn.Dropout(self.w.dropout, deterministic=not train)(x).reshape(len(x), -1)
        x = nn.relu(nn.Dense(self.w.hidden, name="hidden")(x))
        return nn.Dense(CLASSES)(x)


class ResNet(nn.Module):
    w: workloads.ResNet

    @nn.compact
    def __call__(self, x, pad, train):
        def units(chain, x):
            for u in chain:
                sizes = u.channels_out, (u.kernel,) * 2, u.stride, u.kernel // 2
                x = nn.Conv(*sizes, feature_group_count=u.groups, use_bias=False)(x)
                x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
                x = nn.relu(x) if u.relu else x
            return x

        x = units([self.w.stem], x)
        for block in self.w.blocks:
            x = units(block.body, x) + units(block.shortcut, x)
            x = nn.relu(x) if block.relu else x
        return nn.Dense(CLASSES)(x.mean((1, 2)))


class Recurrent(nn.Module):
    w: workloads.Recurrent

    @nn.compact
    def __call__(self, x, pad, train):
        for _ in range(2):
            x = nn.RNN(nn.OptimizedLSTMCell(self.w.width))(x)
        return nn.Dense(CLASSES)(x[:, -1])


class Block(nn.Module):
    w: workloads.Transformer

    @nn.compact
    def __call__(self, x, mask, train):
        w, drop = self.w, nn.Dropout(self.w.dropout, deterministic=not train)
        attend = nn.MultiHeadDotProductAttention(
            w.heads, dropout_rate=0 if w.mixed else w.dropout, broadcast_dropout=False
        )
        x += drop(attend(nn.LayerNorm(1e-5)(x), mask=mask, deterministic=not train))
        h = nn.Dense(w.d_ff)(nn.LayerNorm(1e-5)(x))
        return x + drop(nn.Dense(w.width)(drop(nn.gelu(h, False))))


class Transformer(nn.Module):
    w: workloads.Transformer

    @nn.compact
    def __call__(self, x, pad, train):
        w = self.w
        if w.vocabulary:
            x, mask = nn.Embed(w.vocabulary, w.width)(x), nn.make_causal_mask(x[:1], dtype=bool)
        else:
            mask = ~pad[:, None, None, :]
        for _ in range(w.layers):
            x = Block(w)(x, mask, train)
        x = nn.LayerNorm(1e-5)(x)
        return nn.Dense(w.vocabulary or CLASSES)(x if w.vocabulary else x[:, 0])


def narrowed(x):
    return x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x


def build(w, key):
    model = globals()[type(w).__name__](w)
    small = dataclasses.replace(w, batch=1, **{"length": 1} if hasattr(w, "length") else {})
    example = arrange(small.data(np.random.default_rng(0)))
    state = model.init(key, jnp.asarray(example["x"]), example.get("pad"), False)

    def forward(params, state, batch, key, train):
        if getattr(w, "mixed", False):  # each layer computes in the dtype of its arrays
            params, batch = jax.tree.map(narrowed, (params, batch))
        inputs = batch["x"], batch.get("pad"), train
        return model.apply(state | {"params": params}, *inputs, rngs=key, mutable=list(state))

    return state.pop("params"), state, forward


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), labels).mean()


def arrange(batch):
    return batch | {"x": batch["x"].transpose(0, 2, 3, 1)} if batch["x"].ndim == 4 else batch


def load(w, params, arrays):
    """`params` must be in the order in which `init` made them."""
    loaded, arrays = {}, iter(arrays)
    for path, leaf in traverse_util.flatten_dict(params).items():
        if "LSTM" in path[0]:
            if not any(known[0] == path[0] for known in loaded):
                cell = {name: next(arrays) for name in ("ikernel", "hkernel", "hbias")}
            (source, gate), name = path[-2:]
            array = np.split(cell[source + name], 4, -1)["ifgo".index(gate)]
        elif (array := next(arrays)).ndim == 4:
            array = array.transpose(2, 3, 1, 0)
        elif path == ("hidden", "kernel"):
            array = array.reshape(w.channels[1], -1, w.hidden).swapaxes(0, 1)
        loaded[path] = array.reshape(leaf.shape)
    return traverse_util.unflatten_dict(loaded)
