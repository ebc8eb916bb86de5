import jax
import numpy as np
import pytest

import fnn
from fnn.ops.activation import MIN_ELEMENTS
from tests.parity import assert_matches, normal, torch

F = torch.nn.functional

# Each constant is exact in binary, so that the inputs land on the kinks.
POINTWISE = {
    fnn.Celu(0.75): lambda x: F.celu(x, 0.75),
    fnn.Celu(-8): lambda x: F.celu(x, -8),
    fnn.Elu(0.75): lambda x: F.elu(x, 0.75),
    fnn.Gelu(): F.gelu,
    fnn.Gelu(approximate=True): lambda x: F.gelu(x, approximate="tanh"),
    fnn.HardShrink(0.25): lambda x: F.hardshrink(x, 0.25),
    fnn.HardSigmoid(1 / 6): F.hardsigmoid,
    fnn.HardSigmoid(-0.5, 0.25): lambda x: F.hardtanh(0.25 - x / 2, 0, 1),
    fnn.HardSwish(): F.hardswish,
    fnn.LeakyRelu(0.25): lambda x: F.leaky_relu(x, 0.25),
    fnn.Relu(): F.relu,
    fnn.Selu(): F.selu,
    fnn.Shrink(0.5, 0.25): lambda x: F.hardshrink(x, 0.5) - 0.25 * F.hardshrink(x, 0.5).sign(),
    fnn.Sigmoid(): F.sigmoid,
    fnn.Silu(): F.silu,
    fnn.SoftShrink(0.25): lambda x: F.softshrink(x, 0.25),
    fnn.Softplus(2): lambda x: F.softplus(x, 2),
    fnn.Softsign(): F.softsign,
    fnn.Tanh(): F.tanh,
    fnn.ThresholdedRelu(0.5): lambda x: F.threshold(x, 0.5, 0),
}
QUARTERS = np.arange(-16, 17, dtype=np.float32) / 4


@pytest.mark.parametrize("layer", POINTWISE, ids=repr)
def test_on_and_between_the_kinks(layer):
    assert_matches(layer, lambda _, x: POINTWISE[layer](x), QUARTERS, tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, MIN_ELEMENTS])
@pytest.mark.parametrize("layer", POINTWISE, ids=repr)
def test_each_element_from_tiny_to_huge(layer, size):
    x = np.geomspace(1e-6, 300 if layer == fnn.Celu(-8) else 1e6, size // 2, dtype=np.float32)
    x = np.concatenate([x, -x])
    y, slope = jax.jit(jax.value_and_grad(lambda x: ((y := layer.apply({}, x)).sum(), y), 0, True))(
        x
    )
    wanted = POINTWISE[layer](tensor := torch.tensor(x, dtype=torch.float64, requires_grad=True))
    wanted.sum().backward()
    np.testing.assert_allclose(y[1], wanted.detach(), rtol=1e-5, atol=2e-6)
    np.testing.assert_allclose(slope, tensor.grad, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (fnn.PRelu(), (7,)),
        (fnn.PRelu(3), (2, 3, 4, 5)),
        (fnn.PRelu(3, channels_last=True), (2, 4, 3)),
        pytest.param(fnn.PRelu(3), (40000, 3), marks=pytest.mark.slow),
    ],
)
def test_prelu(layer, shape):
    def reference(params, x):
        if layer.channels_last:
            return F.prelu(x.movedim(-1, 1), params["weight"]).movedim(1, -1)
        return F.prelu(x, params["weight"])

    assert_matches(layer, reference, normal(np.random.default_rng(0), *shape).round())


@pytest.mark.parametrize("dim", [0, -1])
def test_glu(dim):
    x = normal(np.random.default_rng(0), 4, 3, 6)
    assert_matches(fnn.GLU(dim), lambda _, x: F.glu(x, dim), x)


@pytest.mark.parametrize(
    ("bias", "layout", "rows"),
    [(True, "Row", 3), pytest.param(False, "Col", 5000, marks=pytest.mark.slow)],
)
def test_swiglu(bias, layout, rows):
    def reference(params, x):
        inner, outer = (
            F.linear(x, p["weight"] if layout == "Col" else p["weight"].T, p.get("bias"))
            for p in (params["linear_inner"], params["linear_outer"])
        )
        return F.silu(inner) * outer

    x = normal(np.random.default_rng(0), 2, rows, 5)
    assert_matches(fnn.SwiGlu(5, 11, bias=bias, layout=layout), reference, x)
