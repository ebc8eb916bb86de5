"""Burn's spelling, and Burn's own numbers where a copy of them lies beside the checkout."""

import json
import pathlib

import numpy as np
import pytest

import fnn
from fnn import burn

VECTORS = pathlib.Path(__file__).parents[2] / "shared" / "burn-vectors.json"
CAUSAL = fnn.AttentionMask.Causal


@pytest.mark.parametrize(
    ("made", "wanted"),
    [
        (burn.Config.attention(2, CAUSAL), fnn.Attention(2, CAUSAL, dropout=0.2)),
        (burn.Config.batch_norm(3, 0.5, 0.25), fnn.BatchNorm(3, epsilon=0.5, momentum=0.25)),
        (burn.Config.bias(3), fnn.Bias(3)),
        (burn.Config.cache(3), fnn.Cache(3)),
        (burn.Config.dropout(chance=0.5), fnn.Dropout(0.5)),
        (burn.Config.embedding(5, 3), fnn.Embedding(n_embedding=5, d_model=3)),
        (burn.Config.flatten(range(1, 3)), fnn.Flatten(start=1, end=3)),
        (burn.Config.flatten(slice(None)), fnn.Flatten(0)),
        (burn.Config.layer_norm(3), fnn.LayerNorm(3)),
        (burn.Config.linear(False, 2, 3), fnn.Linear(d_input=2, d_output=3, bias=False)),
        (burn.Config.max_pool_2d([3, 2], [2, 1]), fnn.MaxPool2d((3, 2), stride=(2, 1))),
        (burn.Config.relu(), fnn.Relu()),
        (burn.Config.reshape([0, -1]), fnn.Reshape((0, -1))),
        (burn.Config.rotary(distance=9, head=4), fnn.Rotary(max_sequence_length=9, d_model=4)),
        (burn.Config.scale_shift(), fnn.ScaleShift()),
        (burn.Config.tanh(), fnn.Tanh()),
        (burn.Unfold4dConfig.new([2, 3]).with_stride([1, 2]), fnn.Unfold4d((2, 3), stride=(1, 2))),
        (burn.Conv2dConfig.new([1, 2], [3, 4]), fnn.Conv2d(1, 2, (3, 4))),
        (
            burn.RotaryEncodingConfig.compose({"max_sequence_length": 9, "d_model": 4}),
            fnn.Rotary(9, 4),
        ),
        (burn.CatLayer.new(1), fnn.Cat(1)),
        (burn.MseLoss(), fnn.Mse()),
    ],
    ids=lambda config: type(config).__name__,
)
def test_constructors(made, wanted):
    assert made == wanted


def test_set_attention_dropout_says_whether_it_found_attention():
    found = burn.Config.set_attention_dropout(fnn.Attention(2), 0.2)
    assert found == (fnn.Attention(2, dropout=0.2), True)
    assert burn.Config.set_attention_dropout(fnn.Attention(2), 0.5)[0].dropout == 0.5
    assert burn.Config.set_attention_dropout(fnn.Dropout(0.1), 0.5) == (fnn.Dropout(0.1), False)


def test_an_encoder_input_is_fnns():
    made = burn.TransformerEncoderInput.new("x").mask_pad("m")
    assert made == fnn.TransformerEncoderInput("x").mask_pad("m")
    assert isinstance(made, burn.TransformerEncoderInput)


@pytest.mark.parametrize(
    "vector", json.loads(VECTORS.read_bytes()) if VECTORS.exists() else [], ids=lambda v: v["name"]
)
def test_burns_numbers(vector):
    layer = fnn.Config.compose({vector["layer"]: vector["config"]})
    names = {"gamma": "weight", "beta": "bias"}
    params = {names.get(name, name): np.float32(x) for name, x in vector["params"].items()}
    state = {name: params.pop(name) for name in layer.init_state()}
    inputs = [np.array(x) for x in vector["inputs"]]
    side = {"reduction": vector["reduction"]} if "reduction" in vector else {}
    y, state = layer.apply(params, *inputs, state=state, train="mode" in vector, **side)
    if vector.get("mode") == "train_once_then_eval":
        y, _ = layer.apply(params, *inputs, state=state)
    wanted = vector.get("expected_pytorch", vector["expected"])
    np.testing.assert_allclose(y, wanted, atol=vector["atol"], rtol=0)
    for name, value in vector.get("expected_state", {}).items():
        np.testing.assert_allclose(state[name], value, atol=vector["atol"], rtol=0)
    for reduction in {"mean", "sum"} & {key.removeprefix("expected_") for key in vector}:
        assert layer.apply({}, *inputs, reduction=reduction) == vector[f"expected_{reduction}"]
