import jax
import numpy as np
import pytest

import fnn
from fnn.testing import assert_close
from tests.users import KEY

IDS = np.array([[1, 4, 2]])
MODEL = fnn.Tied(
    fnn.Sequential(
        embed=fnn.Embedding(5, 4),
        body=fnn.TransformerEncoder(4, 8, 2, 2, scan=True),
        head=fnn.Linear(4, 5, layout="Col"),
    ),
    {"head/weight": "embed/weight"},
)


def test_the_formula():
    rng = np.random.default_rng(0)
    shapes = {"weight": (3, 4), "bias": (4,), "lora_a": (3, 2), "lora_b": (2, 4), "x": (5, 3)}
    p = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    x = p.pop("x")
    wanted = x @ (p["weight"] + 3 * p["lora_a"] @ p["lora_b"]) + p["bias"]
    assert_close(fnn.Lora(fnn.Linear(3, 4), 2, 6).apply(p, x), wanted)


@pytest.mark.parametrize(("where", "stays_tied"), [("**/query", True), (fnn.Linear, False)])
def test_it_starts_as_the_same_function_and_merges_back(where, stays_tied):
    base, _ = MODEL.init(KEY)
    model = fnn.rewrite(MODEL, where, lambda linear: fnn.Lora(linear, 2, 4))
    params, _ = fnn.transfer(model, base, key=KEY, fresh="**/lora_*")
    assert_close(model.apply(params, IDS), MODEL.apply(base, IDS))
    adapters, rest = fnn.split(params, "**/lora_*")
    params = fnn.merge(jax.tree.map(lambda x: np.asarray(x) + np.float32(0.3), adapters), rest)
    merged, merged_params = fnn.merge_lora(model, params)
    assert merged == (MODEL if stays_tied else MODEL.layer)
    assert_close(merged.apply(merged_params, IDS), model.apply(params, IDS))
    assert not np.allclose(model.apply(params, IDS), MODEL.apply(base, IDS), atol=1e-3)
    with pytest.raises(fnn.CheckpointError, match="missing from params: embed/weight"):
        fnn.merge_lora(model, adapters)


def test_adapters_save_alone(tmp_path):
    adapters, _ = fnn.split(fnn.Lora(fnn.Linear(3, 4), 2).init(KEY)[0], "lora_*")
    fnn.save_arrays(tmp_path / "adapters", adapters)
    assert_close(fnn.load_arrays(tmp_path / "adapters")["params"], adapters, tolerance=0)
    with pytest.raises(fnn.CheckpointError, match="arrays without a model"):
        fnn.load(tmp_path / "adapters")
