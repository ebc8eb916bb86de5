import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import fnn
from benchmarks.layers import Case

F = torch.nn.functional

SHAPES = [(70, 256), (8192, 256)]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def unit(rng, *shape):
    return rng.uniform(0.01, 0.99, shape).astype(np.float32)


def labels(rng, classes, *shape):
    return rng.integers(1, classes, shape, np.int32)


def signs(rng, rows, _):
    return rng.choice(np.int32([-1, 1]), rows)


def drawn(*samplers, shapes=SHAPES):
    return [lambda rng, s=s: tuple(sample(rng, *s) for sample in samplers) for s in shapes]


def loss(layer, stock, pytorch, sizes, name=None):
    """A case from peers that have no parameters. `stock` is unreduced."""
    peer = pytorch and (lambda params, *inputs: pytorch(*inputs))
    name = name or repr(layer)
    return Case(name, layer, lambda params, *inputs, key: stock(*inputs).mean(), peer, sizes)


def binary(p, target):
    return -target * jnp.maximum(jnp.log(p), -100) - (1 - target) * jnp.maximum(jnp.log1p(-p), -100)


def smoothed(scores, ids):
    target = optax.smooth_labels(jax.nn.one_hot(ids, scores.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(scores, target)


def cosine(a, b, target):
    cos = optax.cosine_similarity(a, b, epsilon=1e-12)
    return jnp.where(target == 1, 1 - cos, jnp.maximum(cos, 0))


def ctc(logits, ids):
    return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), ids, jnp.zeros(ids.shape))


def torch_ctc(logits, ids):
    lengths = ([n] * len(ids) for n in (logits.shape[1], ids.shape[1]))
    return F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), ids, *lengths)


@jax.vmap
def transducer(logits, ids):
    """A scan over time, with a cumulative log-sum-exp over the labels."""
    log_p = jax.nn.log_softmax(logits)
    emitted = jnp.take_along_axis(log_p[:, :-1], ids[None, :, None], -1)[..., 0]
    climbs = jnp.pad(emitted.cumsum(1), ((0, 0), (1, 0)))

    def step(alpha, frame):
        climb, blank = frame
        return jax.lax.cumlogsumexp(alpha - climb) + climb + blank, None

    first = climbs[0] + log_p[0, :, 0]
    return -jax.lax.scan(step, first, (climbs[1:], log_p[1:, :, 0]))[0][-1]


def head(cross_entropy):
    def unfused(params, x, ids, key=None):
        return cross_entropy(x @ params["weight"] + params["bias"], ids).mean()

    return unfused


SCORES = drawn(
    normal,
    lambda rng, rows, classes: labels(rng, classes, rows),
    shapes=[(64, 10), (32, 1000), (300, 1000), (2048, 16384)],
)

CASES = [
    loss(fnn.Mse(), optax.squared_error, F.mse_loss, drawn(normal, normal)),
    loss(fnn.Lp(1), lambda a, b: jnp.abs(a - b), F.l1_loss, drawn(normal, normal)),
    loss(
        fnn.Lp(1.5),
        lambda a, b: jnp.abs(a - b) ** 1.5,
        lambda a, b: ((a - b).abs() ** 1.5).mean(),
        drawn(normal, normal),
    ),
    loss(fnn.Huber(1), optax.huber_loss, F.huber_loss, drawn(normal, normal)),
    loss(fnn.SmoothL1(), optax.huber_loss, F.smooth_l1_loss, drawn(normal, normal)),
    loss(
        fnn.PoissonNll(), lambda x, n: jnp.exp(x) - n * x, F.poisson_nll_loss, drawn(normal, unit)
    ),
    loss(fnn.CosineEmbedding(), cosine, F.cosine_embedding_loss, drawn(normal, normal, signs)),
    loss(
        fnn.KLDiv(),
        optax.kl_divergence,
        lambda log_q, p: F.kl_div(log_q, p, reduction="batchmean"),
        drawn(normal, unit),
    ),
    loss(fnn.BinaryCrossEntropy(), binary, F.binary_cross_entropy, drawn(unit, unit)),
    loss(
        fnn.BinaryCrossEntropy(logits=True),
        optax.sigmoid_binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
        drawn(normal, unit),
    ),
    loss(
        fnn.CrossEntropy(), optax.softmax_cross_entropy_with_integer_labels, F.cross_entropy, SCORES
    ),
    loss(
        fnn.CrossEntropy(smoothing=0.1),
        smoothed,
        lambda scores, ids: F.cross_entropy(scores, ids, label_smoothing=0.1),
        SCORES[::2],
    ),
    loss(
        fnn.CrossEntropy(),
        optax.softmax_cross_entropy,
        F.cross_entropy,
        drawn(normal, unit),
        name="CrossEntropy, soft targets",
    ),
    loss(
        fnn.CTC(),
        ctc,
        torch_ctc,
        drawn(
            lambda rng, batch, time, classes: normal(rng, batch, time, classes),
            lambda rng, batch, time, classes: labels(rng, classes, batch, time // 5),
            shapes=[(4, 50, 30), (16, 400, 256)],
        ),
    ),
    loss(
        fnn.RNNT(),
        transducer,
        None,
        drawn(
            lambda rng, batch, time, classes: normal(rng, batch, time, time // 5 + 1, classes),
            lambda rng, batch, time, classes: labels(rng, classes, batch, time // 5),
            shapes=[(4, 50, 30), (8, 150, 128)],
        ),
    ),
    Case(
        "LinearCrossEntropy",
        fnn.LinearCrossEntropy(256, 8192),
        head(optax.softmax_cross_entropy_with_integer_labels),
        head(F.cross_entropy),
        drawn(
            normal, lambda rng, rows, _: labels(rng, 8192, rows), shapes=[(70, 256), (2048, 256)]
        ),
    ),
]
