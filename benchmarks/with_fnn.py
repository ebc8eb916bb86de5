"""The workloads in fnn. Each library's `build` gives `(params, loss)`."""

import fnn
from benchmarks.workloads import CLASSES, Cnn


def config(w):
    if isinstance(w, Cnn):
        return fnn.Sequential(
            conv_1=fnn.Conv2d(1, w.channels[0], 3, padding="same"),
            relu_1=fnn.Relu(),
            pool_1=fnn.MaxPool2d(2),
            conv_2=fnn.Conv2d(*w.channels, 3, padding="same"),
            relu_2=fnn.Relu(),
            pool_2=fnn.MaxPool2d(2),
            dropout=fnn.Dropout(w.dropout),
            flatten=fnn.Flatten(),
            hidden=fnn.Linear(w.features, w.hidden),
            relu_3=fnn.Relu(),
            head=fnn.Linear(w.hidden, CLASSES),
        )
    body = fnn.TransformerEncoder(
        w.width, w.d_ff, w.heads, w.layers, dropout=w.dropout, norm_first=True
    )
    if w.vocabulary:
        return fnn.Sequential(
            embed=fnn.Embedding(w.vocabulary, w.width),
            body=body.with_mask(fnn.AttentionMask.Causal),
            norm=fnn.LayerNorm(w.width),
            head=fnn.Linear(w.width, w.vocabulary),
        )
    return fnn.Sequential(
        body=body,
        norm=fnn.LayerNorm(w.width),
        first=fnn.Lambda(lambda x: x[:, 0]),
        head=fnn.Linear(w.width, CLASSES),
    )


def build(w, key):
    params, apply = config(w).init(key)

    def loss(params, batch, key, train):
        masks = {"mask_pad": batch["pad"]} if "pad" in batch else {}
        logits = apply(params, batch["x"], train=train, key=key, **masks)
        return fnn.CrossEntropy().apply({}, logits, batch["y"])

    return params, loss


def arrange(batch):
    """The batch in the layout that this library likes best."""
    return batch


def load(w, params, weights):
    """This library's parameters, from fnn's."""
    return weights
