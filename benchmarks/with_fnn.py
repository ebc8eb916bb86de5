"""The workloads in fnn.

Each JAX library's `build` gives `(params, state, forward)`, where `forward(params, state, batch,
key, train)` gives the logits and the new state. Its `load` gives `params` from the arrays of
`weights`, so that the losses can be compared.
"""

import itertools

import jax
import numpy as np

import fnn
from benchmarks.workloads import CLASSES, Cnn, Mlp, Recurrent, ResNet
from fnn.ops.cudnn_attention import has_kernel


def mlp(w):
    hidden = [(fnn.Linear(*pair), fnn.Relu()) for pair in itertools.pairwise(w.widths)]
    return fnn.Sequential(*itertools.chain(*hidden), fnn.Linear(w.widths[-1], CLASSES))


def cnn(w):
    return fnn.Sequential(
        fnn.Conv2d(1, w.channels[0], w.kernel, padding="same"),
        fnn.Relu(),
        fnn.MaxPool2d(2),
        fnn.Conv2d(*w.channels, w.kernel, padding="same"),
        fnn.Relu(),
        fnn.MaxPool2d(2),
        fnn.Dropout(w.dropout),
        fnn.Flatten(),
        fnn.Linear(w.features, w.hidden),
        fnn.Relu(),
        fnn.Linear(w.hidden, CLASSES),
    )


def units(chain):
    layers = []
    for u in chain:
        options = {"stride": u.stride, "padding": u.kernel // 2, "groups": u.groups, "bias": False}
        layers += [fnn.Conv2d(*u[:3], **options), fnn.BatchNorm(u.channels_out)]
        layers += [fnn.Relu()] * u.relu
    return fnn.Sequential(*layers)


def resnet(w):
    layers = [units([w.stem])]
    for block in w.blocks:
        layers += [
            fnn.Residual(units(block.body), units(block.shortcut) if block.shortcut else None)
        ]
        layers += [fnn.Relu()] * block.relu
    head = fnn.AdaptiveAvgPool2d(1), fnn.Flatten(), fnn.Linear(w.features, CLASSES)
    return fnn.Sequential(*layers, *head)


def lstm(w):
    layer, last = fnn.Lstm(w.width, w.width), fnn.Lambda(lambda x: x[:, -1])
    return fnn.Sequential(layer, layer, last, fnn.Linear(w.width, CLASSES))


def transformer(w):
    body = fnn.TransformerEncoder(
        w.width, w.d_ff, w.heads, w.layers, dropout=w.dropout, norm_first=True
    )
    norm, head = fnn.LayerNorm(w.width), fnn.Linear(w.width, w.vocabulary or CLASSES)
    if w.mixed:
        body = body.with_attention_dropout(0)
    if w.vocabulary:
        causal = body.with_mask(fnn.AttentionMask.Causal)
        return fnn.Sequential(fnn.Embedding(w.vocabulary, w.width), causal, norm, head)
    return fnn.Sequential(body, norm, fnn.Lambda(lambda x: x[:, 0]), head)


def config(w):
    return {Mlp: mlp, Cnn: cnn, ResNet: resnet, Recurrent: lstm}.get(type(w), transformer)(w)


def build(w, key):
    mixed = getattr(w, "mixed", False)
    model = fnn.Precision(config(w), "bfloat16") if mixed else config(w)
    params, apply = model.init(key)
    if mixed and has_kernel():
        apply = apply.with_options(attention_kernel="cudnn")

    def forward(params, state, batch, key, train):
        masks = {"mask_pad": batch["pad"]} if "pad" in batch else {}
        return apply(params, batch["x"], state=state, train=train, key=key, **masks)

    return params, model.init_state(), forward


def cross_entropy(logits, labels):
    return fnn.CrossEntropy().apply({}, logits, labels)


def arrange(batch):
    """The batch in the layout that this library likes best."""
    return batch


def weights(w):
    """fnn's initial arrays in the order of their use. An LSTM has two weights, and one bias."""

    def walk(node):
        if not isinstance(node, dict):
            return [np.asarray(node)]
        if "hidden" in node:
            bias = node["input"]["bias"] + node["hidden"]["bias"]
            return walk(dict(enumerate([node["input"]["weight"], node["hidden"]["weight"], bias])))
        names = ("norm_1", "mha", "norm_2", "pwff") if "mha" in node else node
        return [array for name in names for array in walk(node[name])]

    return walk(config(w).init(jax.random.key(1))[0])


def load(w, params, arrays):
    return config(w).init(jax.random.key(1))[0]
