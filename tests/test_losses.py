import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops.loss import MIN_SCORES
from fnn.testing import assert_close

small_and_large = pytest.mark.parametrize("classes", [3, MIN_SCORES])


def value_and_grad(layer, output, *rest, **keywords):
    def loss(output, *rest):
        return layer.apply({}, output, *rest, **keywords)

    return jax.device_get(jax.jit(jax.value_and_grad(loss))(output, *rest))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@small_and_large
@pytest.mark.parametrize("smoothing", [None, pytest.param(0.1, marks=pytest.mark.slow)])
def test_padding_is_left_out_whatever_its_scores(classes, smoothing):
    layer, scores = fnn.CrossEntropy([-100], smoothing=smoothing), ones(3, classes)
    scores[1:] = [[np.nan], [-np.inf]]
    loss, gradient = value_and_grad(layer, scores, np.int32([1, -100, -100]))
    assert_close(loss, math.log(classes))
    assert not gradient[1:].any()
    loss, gradient = value_and_grad(layer, scores, np.int32([-100, -100, -100]))
    assert loss == 0 and not gradient.any()


@small_and_large
def test_a_label_out_of_range_is_loud(classes):
    layer, scores = fnn.CrossEntropy(), ones(2, classes)
    for label in -100, -1, classes:
        with pytest.raises(fnn.ShapeError, match=f"CrossEntropy: got the label {label}, wanted 0"):
            layer.apply({}, scores, np.int32([0, label]))
    loss, gradient = value_and_grad(layer, scores, np.int32([0, -1]))
    assert np.isnan(loss) and np.isnan(gradient[1]).all()


@small_and_large
@pytest.mark.parametrize("soft", [False, True])
def test_a_class_without_mass_adds_nothing(classes, soft):
    scores = np.full((1, classes), -np.inf, np.float32)
    scores[0, :2] = 0
    loss, gradient = value_and_grad(
        fnn.CrossEntropy(), scores, np.eye(1, classes, dtype=np.float32) if soft else np.int32([0])
    )
    assert_close((loss, gradient[0, :2]), (math.log(2), np.array([-0.5, 0.5])))
    assert not gradient[0, 2:].any()


def test_a_probability_of_zero_without_mass_adds_nothing():
    p, target = np.float32([[0.5, 0.5, 0]]), np.float32([[1, 0, 0]])
    got = value_and_grad(fnn.CrossEntropy(logits=False), p, target)
    assert_close(got, (math.log(2), -2 * target))
    log_p, log_target = np.float32([[[-1, -1, -np.inf]], [[0, -np.inf, -np.inf]]])
    for layer, given in (fnn.KLDiv(), target), (fnn.KLDiv(log_target=True), log_target):
        assert_close(value_and_grad(layer, log_p, given, reduction="sum"), (1.0, -target))


def test_one_hot_targets_pad_as_labels_do():
    layer, labels = fnn.CrossEntropy([1], smoothing=0.2), np.int32([0, 1, 2])
    soft = value_and_grad(layer, normal(3, 3), np.eye(3, dtype=np.float32))
    assert_close(soft, value_and_grad(layer, normal(3, 3), labels))


@pytest.mark.parametrize("rows", [1, MIN_SCORES // 300 + 1])
def test_narrow_labels_do_not_wrap(rows):
    _, gradient = value_and_grad(fnn.CrossEntropy(), ones(rows, 300), np.full(rows, 7, np.uint8))
    assert np.flatnonzero(gradient[0] < 0).tolist() == [7]


def test_reductions():
    x, zeros = np.float32([[1, 2, 3], [4, 5, 6]]), 0 * ones(2, 3)
    wanted = {"Auto": 91 / 6, "sum": 91, fnn.Reduction.BatchMean: 91 / 2, "none": x**2}
    for reduction, value in wanted.items():
        assert_close(fnn.Mse().apply({}, (x, zeros), reduction=reduction), value)
    assert fnn.KLDiv().apply({}, -x, zeros + 1, reduction="auto") == 21 / 2
    assert fnn.CosineEmbedding(reduction="none").apply({}, x, x, ones(2)).shape == (2,)
    assert fnn.Mse().apply({}, ones(0, 3), ones(0, 3)) == 0
    with pytest.raises(fnn.ConfigError, match="Mse: got 'average', wanted the reduction 'mean'"):
        fnn.Mse().apply({}, x, x, reduction="average")


def test_a_root_has_a_finite_gradient_at_no_error():
    got = value_and_grad(fnn.Lp(0.5), np.float32([1, 5]), ones(2), reduction="sum")
    assert_close(got, (2.0, np.array([0, 0.25])))


def test_a_zero_vector_has_a_cosine_of_zero():
    loss, gradient = value_and_grad(fnn.CosineEmbedding(), 0 * ones(3), ones(3), 1)
    assert loss == 1 and np.isfinite(gradient).all()


def test_binary_smoothing_of_a_vector_has_two_classes():
    loss = fnn.BinaryCrossEntropy(smoothing=0.2).apply({}, ones(3) / 4, ones(3, dtype=bool))
    assert_close(loss, -0.9 * math.log(0.25) - 0.1 * math.log(0.75))


def test_a_target_that_cannot_fit_its_frames():
    logits, repeated = ones(2, 3), np.int32([1, 1])
    loss, gradient = value_and_grad(fnn.CTC(), logits, repeated)
    assert loss == np.inf and not np.isfinite(gradient).all()
    loss, gradient = value_and_grad(fnn.CTC(zero_infinity=True), logits, repeated)
    assert loss == 0 and not gradient.any()


def test_ctc_of_no_labels_is_all_blanks():
    assert_close(fnn.CTC().apply({}, ones(2, 3), ones(0, dtype=np.int32)), 2 * math.log(3))


@pytest.mark.parametrize(
    ("layer", "shape", "paths", "steps"), [(fnn.CTC(), (3, 3), 3, 2), (fnn.RNNT(), (3, 3, 3), 2, 3)]
)
def test_alignments_ignore_padding_and_classes_that_cannot_occur(layer, shape, paths, steps):
    scores = np.full(shape, np.nan, np.float32)
    inside = (slice(2),) * (len(shape) - 1)
    scores[inside] = 0, 0, -np.inf
    loss, gradient = value_and_grad(layer, scores, np.int32([1, -1]), 2, 1)
    assert_close(loss, -math.log(paths / 2**steps))
    assert np.isfinite(gradient).all() and not gradient[np.isnan(scores)].any()


@pytest.mark.parametrize(
    ("layer", "struct"),
    [
        (fnn.BinaryCrossEntropy(), {"weights": None, "smoothing": None, "logits": False}),
        (fnn.CosineEmbedding(), {"margin": 0.0, "reduction": "Mean"}),
        (
            fnn.CrossEntropy([]),
            {"pad_tokens": [], "weights": None, "smoothing": None, "logits": True},
        ),
        (fnn.CTC(), {"blank": 0, "zero_infinity": False}),
        (fnn.Huber(1.5), {"delta": 1.5}),
        (fnn.KLDiv(), {"log_target": False}),
        (fnn.Lp(3), {"p": 3.0}),
        (fnn.PoissonNll(), {"log_input": True, "full": False, "eps": 1e-8}),
        (fnn.RNNT(), {"blank": 0, "logits": True}),
        (fnn.SmoothL1(), {"beta": 1.0}),
        (fnn.Reduction.BatchMean, "BatchMean"),
    ],
)
def test_burns_structs_load(layer, struct, tmp_path):
    (path := tmp_path / "loss.json").write_text(json.dumps(struct))
    assert type(layer).load(path) == layer
    assert json.dumps(layer.decompose(tagged=False)) == json.dumps(struct)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fnn.CrossEntropy(weights=[1, 0]), "above 0"),
        (lambda: fnn.CrossEntropy(smoothing=1.5), "from 0 to 1"),
        (lambda: fnn.CosineEmbedding(margin=2), "from -1 to 1"),
        (lambda: fnn.CosineEmbedding(reduction="max"), "wanted the reduction"),
        (lambda: fnn.Lp(0), "above 0"),
        (lambda: fnn.LinearCrossEntropy(2, 3, weights=[1]), "got 1 weights, wanted n_classes=3"),
        (lambda: fnn.Mse().apply({}, ones(2)), "got no target"),
    ],
)
def test_bad_fields(build, message):
    with pytest.raises(fnn.ConfigError, match=message):
        build()


LABELS = np.int32([[1], [2]])


@pytest.mark.parametrize(
    ("layer", "inputs", "message"),
    [
        (fnn.Mse(), (ones(3, 1), ones(3)), "Mse: got float32[3, 1] as the output and float32[3]"),
        (fnn.Huber(1), (ones(2, 1), LABELS), "as the target, wanted floats"),
        (fnn.BinaryCrossEntropy(), (ones(2), LABELS), "wanted equal shapes"),
        (fnn.BinaryCrossEntropy([1, 2, 3]), (ones(3), ones(3)), "which has 2 classes"),
        (fnn.CrossEntropy(), (ones(2, 3), LABELS), "integer labels [2] or float targets [2, 3]"),
        (fnn.CrossEntropy(), (ones(2, 3), ones(2)), "integer labels [2]"),
        (fnn.CrossEntropy(), (ones(2, 3), ones(2, dtype=bool)), "wanted integers"),
        (fnn.CrossEntropy(weights=[1, 2]), (ones(2, 1, 3), LABELS), "the 2 weighted classes"),
        (fnn.CosineEmbedding(), (ones(2, 3), ones(2, 3), LABELS), "[2, 3], [2, 3] and [2]"),
        (fnn.CTC(), (ones(5, 2, 3), LABELS), "batch axes, which come first"),
        (fnn.CTC(blank=3), (ones(2, 5, 3), LABELS), "blank=3"),
        (fnn.CTC(), (ones(2, 5, 3), LABELS, LABELS), "as input_lengths, wanted shape [2]"),
        (fnn.RNNT(), (ones(2, 5, 1, 3), LABELS), "[..., time, 2, classes]"),
        (fnn.LinearCrossEntropy(3, 4), (ones(2, 3), ones(2, 4)), "wanted integer labels [2]"),
    ],
)
def test_bad_shapes(layer, inputs, message):
    params, apply = jax.eval_shape(layer.init, jax.random.key(0))
    with pytest.raises(fnn.ShapeError, match=re.escape(message)):
        jax.eval_shape(apply, params, *inputs)


@pytest.mark.parametrize(
    ("layer", "inputs", "message"),
    [
        (fnn.BinaryCrossEntropy(), (1.5, 1), "got the probability 1.5"),
        (fnn.BinaryCrossEntropy(logits=True), (1.5, -1), "got the target -1"),
        (fnn.CrossEntropy(logits=False), (np.float32([1, -2]), 0), "got the probability -2"),
        (fnn.KLDiv(), (-1.0, -0.5), "got the target -0.5, wanted a probability"),
        (fnn.PoissonNll(), (1.0, -3), "got the target -3"),
        (fnn.PoissonNll(log_input=False), (-1.0, 3), "got the rate -1"),
        (fnn.CosineEmbedding(), (ones(2), ones(2), 0), "got the target 0.0, wanted 1 or -1"),
        (fnn.CTC(zero_infinity=True), (ones(1, 3), np.int32([1, 0])), "got the label 0"),
        (fnn.CTC(), (ones(2, 3), LABELS[0], 3), "got 3 in input_lengths, wanted 0 to 2"),
        (fnn.RNNT(), (ones(2, 2, 3), LABELS[0], 2, -1), "got -1 in target_lengths"),
        (fnn.LinearCrossEntropy(2, 3), (ones(2), 3), "got the label 3, wanted 0 to 2"),
    ],
)
def test_a_bad_value_raises_or_gives_nan(layer, inputs, message):
    params, apply = layer.init(jax.random.key(0))
    with pytest.raises(fnn.ShapeError, match=message):
        apply(params, *inputs)
    assert np.isnan(jax.jit(apply)(params, *inputs))


def test_the_fused_head_is_a_linear_layer():
    key, x = jax.random.key(0), normal(2, 3)
    (params, apply), (same, linear) = (
        fnn.LinearCrossEntropy(3, 5).init(key),
        fnn.Linear(3, 5).init(key),
    )
    assert_close((params, apply(params, x, method="logits")), (same, linear(same, x)))


def test_the_fused_head_ignores_padded_rows_whatever_they_hold():
    params, apply = fnn.LinearCrossEntropy(3, 5, pad_tokens=[-1]).init(jax.random.key(0))
    outcome = jax.jit(jax.value_and_grad(apply, (0, 1)))
    x, labels = normal(2, 3), np.int32([4, -1])
    spoilt = np.where(labels[:, None] < 0, np.nan, x)
    assert_close(outcome(params, spoilt, labels), outcome(params, x, labels))
    assert not any(map(np.any, jax.tree.leaves(outcome(params, spoilt, np.int32([-1, -1])))))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_fused_head_never_holds_the_logits(reduction):
    tokens, classes = 8192, 50000
    params, apply = jax.eval_shape(fnn.LinearCrossEntropy(64, classes).init, jax.random.key(0))
    step = jax.jit(jax.grad(lambda *given: apply(*given, reduction=reduction).sum(), (0, 1)))
    given = params, ones(8, tokens // 8, 64), ones(8, tokens // 8, dtype=np.int32)
    temporaries = step.lower(*given).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 4 * tokens * classes / 6
    for platform in "cuda", "tpu":
        text = jax.export.export(step, platforms=[platform])(*given).mlir_module()
        sizes = [math.prod(map(int, s.split("x"))) for s in re.findall(r"<([\dx]+)xf32>", text)]
        assert max(sizes) < tokens * classes / 16


@pytest.mark.slow
def test_the_fused_head_gives_each_device_its_own_gradient():
    params, apply = fnn.LinearCrossEntropy(3, 5).init(jax.random.key(0))
    x, labels = normal(4, 2, 3), np.arange(8, dtype=np.int32).reshape(4, 2) % 5
    on_devices = jax.shard_map(
        lambda *given: apply(*given)[None],
        mesh=jax.sharding.Mesh(jax.devices("cpu"), ("data",)),
        in_specs=(jax.P(), jax.P("data"), jax.P("data")),
        out_specs=jax.P("data"),
    )
    got, wanted = (
        jax.jit(jax.grad(lambda *given, f=f: jnp.square(f(*given)).sum(), (0, 1)))(
            params, x, labels
        )
        for f in (on_devices, jax.vmap(apply, (None, 0, 0)))
    )
    assert_close(got, wanted)
