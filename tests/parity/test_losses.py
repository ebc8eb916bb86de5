import numpy as np
import pytest

import fnn
from fnn.ops.linear_loss import BLOCK_LOGITS, BLOCK_ROWS
from fnn.ops.loss import MIN_SCORES
from tests.parity import assert_matches, normal, torch

F = torch.nn.functional

REDUCTIONS = "mean", "none", "sum"


def seeds(count, quick=1):
    marks = [[pytest.mark.slow] * (seed >= quick) for seed in range(count)]
    return pytest.mark.parametrize("seed", [pytest.param(s, marks=m) for s, m in enumerate(marks)])


def setting(seed):
    """A generator, a reduction, and the shape of scores: large for odd seeds."""
    rng = np.random.default_rng(seed)
    classes = int(rng.integers(3, 90))
    rows = MIN_SCORES // classes if seed % 2 else 5
    return rng, REDUCTIONS[seed % 3], (2, rows, classes)


def uniform(rng, *shape):
    return rng.uniform(0.01, 0.99, shape).astype(np.float32)


def assert_same(layer, function, *inputs, reduction, **options):
    """Compares with a function of PyTorch's that takes the same inputs."""

    def reference(_, *tensors):
        return function(*tensors, reduction=reduction, **options)

    assert_matches(layer, reference, *inputs, reduction=reduction)


def reduced(losses, reduction):
    return losses if reduction == "none" else getattr(losses, reduction)()


@seeds(3)
@pytest.mark.parametrize(
    ("layer", "function", "options"),
    [
        (fnn.Mse(), F.mse_loss, {}),
        (fnn.Lp(1), F.l1_loss, {}),
        (fnn.Lp(2), F.mse_loss, {}),
        (fnn.Lp(2.5), lambda a, b, reduction: reduced((a - b).abs() ** 2.5, reduction), {}),
        (fnn.Huber(0.5), F.huber_loss, {"delta": 0.5}),
        (fnn.SmoothL1(0.5), F.smooth_l1_loss, {"beta": 0.5}),
        (fnn.SmoothL1(0), F.smooth_l1_loss, {"beta": 0.0}),
    ],
)
def test_errors_on_and_between_the_kinks(layer, function, options, seed):
    rng, reduction, shape = setting(seed)
    output, target = (4 * normal(rng, 2, *shape)).round() / 4
    assert_same(layer, function, output, target, reduction=reduction, **options)


def cross_entropy_options(rng, seed, classes):
    weights = rng.uniform(0.2, 3, classes).tolist() if seed % 4 >= 2 else None
    return {"weights": weights, "smoothing": rng.uniform() if seed % 8 >= 4 else None}


def torch_cross_entropy(scores, target, reduction, weights, smoothing):
    losses = F.cross_entropy(
        scores.flatten(0, 1),
        target.flatten(0, 1),
        weight=weights and torch.tensor(weights, dtype=torch.float64),
        label_smoothing=smoothing or 0.0,
        reduction=reduction,
    )
    return losses.reshape(scores.shape[:-1]) if reduction == "none" else losses


@seeds(12, quick=8)
def test_cross_entropy_of_labels(seed):
    rng, reduction, shape = setting(seed)
    options = cross_entropy_options(rng, seed, shape[-1])
    labels = rng.integers(shape[-1], size=shape[:-1], dtype=np.int32)
    labels[0, :2] = -100, 1

    def function(scores, labels, **options):
        return torch_cross_entropy(scores, labels.where(labels != 1, -100), **options)

    layer, scores = fnn.CrossEntropy([-100, 1], **options), 5 * normal(rng, *shape) + 1000
    assert_same(layer, function, scores, labels, reduction=reduction, **options)


@seeds(8)
@pytest.mark.parametrize("logits", [True, False])
def test_cross_entropy_of_soft_targets(seed, logits):
    rng, reduction, shape = setting(seed)
    options = cross_entropy_options(rng, 7 - seed, shape[-1])
    p, target = rng.dirichlet(np.ones(shape[-1]), (2, *shape[:-1])).astype(np.float32)

    def function(scores, target, reduction, **options):
        if logits:
            return torch_cross_entropy(scores, target, reduction, **options)
        mass = target.lerp(torch.tensor(1 / shape[-1]).double(), options["smoothing"] or 0.0)
        weights = torch.tensor(options["weights"] or 1.0, dtype=torch.float64)
        return reduced(-(weights * mass * scores.log()).sum(-1), reduction)

    layer, scores = fnn.CrossEntropy(**options, logits=logits), np.log(p) if logits else p
    assert_same(layer, function, scores, target, reduction=reduction, **options)


def test_cross_entropy_of_probabilities_and_labels():
    rng = np.random.default_rng(0)
    inputs = uniform(rng, 4, 3), np.int32([2, -100, 0, 1])
    assert_same(
        fnn.CrossEntropy([-100], [1, 2, 4], logits=False),
        lambda p, labels, **options: F.nll_loss(p.log(), labels, **options),
        *inputs,
        reduction="mean",
        weight=torch.tensor([1, 2, 4]).double(),
    )


@seeds(8)
def test_linear_cross_entropy(seed):
    rng, reduction, _ = setting(seed)
    classes = BLOCK_LOGITS // BLOCK_ROWS + 3 if seed % 2 == 0 else 11
    shape, turned = (2, BLOCK_ROWS + 4), seed in (3, 4)
    options = cross_entropy_options(rng, seed, classes)
    labels = rng.integers(classes, size=shape, dtype=np.int32)
    labels[0, :9] = -100

    def reference(params, x, labels):
        logits = F.linear(x, params["weight"] if turned else params["weight"].T, params.get("bias"))
        return torch_cross_entropy(logits, labels, reduction, **options)

    layer = fnn.LinearCrossEntropy(
        5, classes, bias=not turned, layout="Col" if turned else "Row", pad_tokens=[-100], **options
    )
    assert_matches(layer, reference, 3 * normal(rng, *shape, 5), labels, reduction=reduction)


@seeds(4)
@pytest.mark.parametrize("logits", [True, False])
def test_binary_cross_entropy(seed, logits):
    rng, reduction, shape = setting(seed)
    weights, smoothing = rng.uniform(0.2, 3, shape[-1]), seed / 10
    function = F.binary_cross_entropy_with_logits if logits else F.binary_cross_entropy

    def smoothed(x, target, **options):
        return function(x, (1 - smoothing) * target + smoothing / shape[-1], **options)

    layer = fnn.BinaryCrossEntropy(weights.tolist(), smoothing, logits)
    x = (20 * normal(rng, *shape)).round() if logits else uniform(rng, *shape)
    options = {"reduction": reduction, "weight": torch.tensor(weights)}
    assert_same(layer, smoothed, x, uniform(rng, *shape), **options)


def test_binary_cross_entropy_of_certainties():
    p, labels = np.float32([0, 0, 1, 1]), np.int32([0, 1, 0, 1])

    def function(p, labels, **options):
        weight = torch.tensor([3, 7]).double()[labels]
        return F.binary_cross_entropy(p, labels.double(), weight, **options)

    assert_same(fnn.BinaryCrossEntropy([3, 7]), function, p, labels, reduction="none")


@seeds(4)
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
def test_kl_divergence(seed, log_target):
    rng, _, shape = setting(seed)
    log_q, p = np.log(uniform(rng, *shape)), uniform(rng, *shape)
    options = {"reduction": ("batchmean", *REDUCTIONS)[seed], "log_target": log_target}
    assert_same(fnn.KLDiv(log_target), F.kl_div, log_q, np.log(p) if log_target else p, **options)


@seeds(4, quick=2)
def test_poisson(seed):
    rng, reduction, shape = setting(seed)
    options = {"log_input": seed % 2 == 0, "full": seed in (0, 3), "eps": 1e-3}
    x, counts = 3 * uniform(rng, *shape), rng.poisson(2, shape).astype(np.int32)
    x[0, 0] = 0

    def function(x, counts, **options):
        return F.poisson_nll_loss(x, counts.double(), **options)

    assert_same(fnn.PoissonNll(**options), function, x, counts, reduction=reduction, **options)


@seeds(3)
def test_cosine_embedding(seed):
    rng, reduction, (_, rows, width) = setting(seed)
    (a, b), signs = normal(rng, 2, 3 * rows, width), rng.choice(np.int32([-1, 1]), 3 * rows)
    options = {"reduction": reduction, "margin": rng.uniform(-0.1, 0.1)}
    assert_same(
        fnn.CosineEmbedding(options["margin"]), F.cosine_embedding_loss, a, b, signs, **options
    )


def sequences(rng, time, most, classes, blank):
    """Labels with repeats, and lengths from empty to full."""
    labels = rng.choice([c for c in range(classes) if c != blank], (6, most)).astype(np.int32)
    frames, lengths = rng.integers(1, time + 1, 6), rng.integers(most + 1, size=6)
    frames[:3], lengths[:3] = (time, time, 1), (most, 0, most)
    return labels, frames.astype(np.int32), lengths.astype(np.int32)


@seeds(6)
def test_ctc(seed):
    rng, reduction, _ = setting(seed)
    (time, most), classes = (200, 40) if seed % 2 else (9, 4), 3 + seed
    options = {"blank": seed % classes, "zero_infinity": True}

    def function(logits, *rest, **options):
        return F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), *rest, **options)

    inputs = 2 * normal(rng, 6, time, classes), *sequences(rng, time, most, classes, seed % classes)
    assert_same(fnn.CTC(**options), function, *inputs, reduction=reduction, **options)


def transducer_loss(log_p, labels, blank):
    """The recurrence of Graves (2012), one cell at a time. PyTorch itself has no such loss."""
    alpha = {(0, 0): log_p.new_zeros(())}
    for t, u in list(np.ndindex(*log_p.shape[:2]))[1:]:
        ways = [alpha[t - 1, u] + log_p[t - 1, u, blank]] if t else []
        ways += [alpha[t, u - 1] + log_p[t, u - 1, labels[u - 1]]] if u else []
        alpha[t, u] = torch.stack(ways).logsumexp(0)
    return -(alpha[len(log_p) - 1, len(labels)] + log_p[-1, -1, blank])


@seeds(4)
def test_transducer(seed):
    rng, reduction, _ = setting(seed)
    (time, most), classes = [(5, 3), (30, 12), (2, 6), (1, 0)][seed], 4 + seed
    layer = fnn.RNNT(blank=seed, logits=seed != 2)

    def function(scores, labels, frames, lengths, reduction):
        rows = zip(
            scores.log_softmax(-1) if layer.logits else scores, labels, frames, lengths, strict=True
        )
        losses = [transducer_loss(x[:t, : u + 1], y[:u], seed) for x, y, t, u in rows]
        return reduced(torch.stack(losses), reduction)

    inputs = normal(rng, 6, time, most + 1, classes), *sequences(rng, time, most, classes, seed)
    assert_same(layer, function, *inputs, reduction=reduction)
