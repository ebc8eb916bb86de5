import json

import jax
import numpy as np
import pytest

import fnn
from fnn.ops.activation import MIN_ELEMENTS
from tests.catalogue.activations import POINTWISE

KAIMING = {"KaimingUniform": {"gain": 0.5773502691896258, "fan_out_only": False}}


@pytest.mark.parametrize("size", [1, MIN_ELEMENTS])
def test_gelu_is_exact_by_default(size):
    x = np.full(size, -3, np.float32)
    np.testing.assert_allclose(fnn.Gelu().apply({}, x), -0.004050, atol=1e-6)
    np.testing.assert_allclose(fnn.Gelu(approximate=True).apply({}, x), -0.003637, atol=1e-6)


def test_no_activation_hides_a_nan():
    outputs = fnn.Parallel(*POINTWISE).apply({}, np.float32("nan"))
    assert np.isnan(outputs).all()


@pytest.mark.parametrize(
    ("layer", "struct"),
    [
        (fnn.Celu(), {"alpha": 1.0}),
        (fnn.Elu(), {"alpha": 1.0}),
        (fnn.HardShrink(), {"lambda": 0.5}),
        (fnn.HardSigmoid(), {"alpha": 0.2, "beta": 0.5}),
        (fnn.LeakyRelu(), {"negative_slope": 0.01}),
        (fnn.PRelu(), {"num_parameters": 1, "alpha": 0.25}),
        (fnn.Shrink(lambda_=0.25), {"lambda": 0.25, "bias": 0.5}),
        (fnn.SoftShrink(lambda_=2), {"lambda": 2.0}),
        (fnn.Softplus(), {"beta": 1.0}),
        (
            fnn.SwiGlu(3, 5),
            {"d_input": 3, "d_output": 5, "bias": False, "initializer": KAIMING, "layout": "Row"},
        ),
        (fnn.ThresholdedRelu(), {"alpha": 1.0}),
    ],
)
def test_burns_structs_and_enum_load(layer, struct, tmp_path):
    (path := tmp_path / "layer.json").write_text(json.dumps(struct))
    assert type(layer).load(path) == layer
    assert fnn.Config.compose({type(layer).__name__: struct}) == layer
    assert list(layer.decompose(tagged=False).items())[: len(struct)] == list(struct.items())


def test_burns_variants_without_fields_load():
    for name in "Gelu", "Relu", "Selu", "Sigmoid", "Tanh", "HardSwish", "Softsign":
        assert fnn.Config.compose(name) == getattr(fnn, name)()
        assert getattr(fnn, name)().decompose() == name
    assert fnn.Config.compose("GeluApproximate") == fnn.Gelu(approximate=True)
    assert fnn.Gelu(approximate=True).decompose() == "GeluApproximate"
    assert fnn.GLU.compose({"dim": 2}) == fnn.GLU(2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fnn.Celu(0), "other than 0"),
        (lambda: fnn.Softplus(0), "above 0"),
        (lambda: fnn.SoftShrink(-1), "at least 0"),
        (lambda: fnn.LeakyRelu(float("inf")), "finite"),
        (lambda: fnn.Shrink.compose({"lambda": 1, "lambda_": 2}), "lambda_"),
    ],
)
def test_bad_fields(build, message):
    with pytest.raises(fnn.ConfigError, match=message):
        build()


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (fnn.Relu(), np.ones(3, np.int32), r"Relu: got int32\[3\].*wanted floats"),
        (fnn.Tanh(), np.ones(3, bool), "Tanh: got bool"),
        (fnn.GLU(), np.ones((2, 3)), r"got float32\[2, 3\], wanted an even size"),
        (fnn.GLU(2), np.ones((2, 4)), "no place for dim=2"),
        (fnn.PRelu(3), np.ones((2, 1, 3)), r"\[batch, 3, ...\]; or use channels_last=True"),
        (fnn.PRelu(3, channels_last=True), np.ones((2, 1)), r"\[..., 3\]"),
        (fnn.SwiGlu(3, 5), np.ones((2, 4)), r"linear_inner \(Linear\): .*\[..., 3\]"),
    ],
)
def test_bad_input(layer, x, message):
    params, apply = jax.eval_shape(layer.init, jax.random.key(0))
    with pytest.raises(fnn.ShapeError, match=message):
        jax.eval_shape(apply, params, x)
