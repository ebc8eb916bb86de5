import numpy as np
import pytest

import fnn
from tests.parity import assert_matches, normal, torch

F = torch.nn.functional
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("batch", [(), (2, 3), (5, 7001)])
def test_linear(seed, batch):
    rng = np.random.default_rng(seed)
    layer = fnn.Linear(*rng.integers(2, 40, 2), bias=seed < 2, layout=["Row", "Col"][seed % 2])

    def reference(params, x):
        weight = params["weight"] if layer.layout == "Col" else params["weight"].T
        return F.linear(x, weight, params.get("bias"))

    assert_matches(layer, reference, normal(rng, *batch, layer.d_input))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("layout", ["Row", "Col"])
def test_a_large_weight_and_few_rows(rows, layout):
    def reference(params, x):
        return F.linear(
            x, params["weight"].T if layout == "Row" else params["weight"], params["bias"]
        )

    x = normal(np.random.default_rng(0), rows, 480)
    assert_matches(fnn.Linear(480, 601, layout=layout), reference, x)


@pytest.mark.parametrize("shape", [(), (3, 5), (40_000,)])
@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_embedding(shape, dtype):
    ids = np.random.default_rng(0).integers(256, size=shape).astype(dtype)
    assert_matches(fnn.Embedding(300, 3), lambda p, ids: F.embedding(ids, p["weight"]), ids)


def test_soft_ids_bias_and_scale_shift():
    x = normal(np.random.default_rng(0), 2, 5)
    assert_matches(fnn.Embedding(5, 3), lambda p, x: x @ p["weight"], x)
    assert_matches(fnn.Bias(5), lambda p, x: x + p["bias"], x)
    assert_matches(fnn.ScaleShift(), lambda p, x: p["weight"] * x + p["bias"], x)
