import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.testing import assert_close

KEY = jax.random.key(0)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def drawn(config):
    """Random parameters, without compiling an initializer."""
    rng, shapes = np.random.default_rng(1), jax.eval_shape(config.init, KEY)[0]
    return jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 2, shapes)


def test_the_reset_gate_scales_the_hidden_bias():
    config = fnn.Gru(1, 1)
    params = jax.tree.map(np.zeros_like, drawn(config))
    params["hidden"]["bias"][2] = 1
    assert config.apply(params, np.ones((1, 1), np.float32)).item() == pytest.approx(0.2311, 1e-3)


@pytest.mark.parametrize("width", [3, pytest.param(64, marks=pytest.mark.slow)])
def test_padding_is_skipped_wherever_it_stands_and_whatever_it_holds(width):
    config = fnn.BiRnn(2, width, return_carry=True)
    params, x = drawn(config), normal(2, 2)
    pad = np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0], [1, 1, 1]], bool)
    padded = np.full((4, 3, 2), np.nan, np.float32)
    padded[~pad] = np.tile(x, (3, 1))

    def total(params, x, **side):
        y, carry = config.apply(params, x, **side)
        return y.sum() + carry.sum(), (y, carry)

    run = jax.jit(jax.grad(total, has_aux=True))
    gradients, (y, carry) = jax.device_get(run(params, padded, mask_pad=pad))
    wanted_gradients, (wanted, wanted_carry) = jax.device_get(run(params, x))
    assert_close((y[~pad], carry[:3]), (np.tile(wanted, (3, 1)), np.tile(wanted_carry, (3, 1))))
    assert_close(gradients, jax.tree.map(lambda x: 3 * x, wanted_gradients))
    assert not y[pad].any() and not carry[3].any()


@pytest.mark.parametrize("by", ["segment_ids", "reset"])
def test_packed_documents_equal_the_same_documents_alone(by):
    config = fnn.BiLstm(2, 3, return_carry=True)
    params, documents = drawn(config), normal(3, 2, 2)
    alone, (hidden, _) = jax.device_get(config.apply(params, documents))
    pad = np.array([1, 0, 0, 1, 0, 1, 0, 0, 0, 1], bool)
    x = np.zeros((10, 2), np.float32)
    x[~pad] = documents.reshape(6, 2)
    marks = {  # padding holds marks too, which must count for nothing
        "segment_ids": np.array([9, 4, 4, 9, 1, 9, 1, 4, 4, 9]),
        "reset": np.array([0, 1, 0, 0, 1, 1, 0, 1, 0, 1], bool),
    }
    y, carry = jax.device_get(config.apply(params, x, mask_pad=pad, **{by: marks[by]}))
    assert_close(y[~pad], alone.reshape(6, 6))
    assert_close(carry[0], np.concatenate([hidden[-1, :3], hidden[0, 3:]]))


def test_a_reset_clears_a_carry_that_is_not_finite():
    config, x = fnn.Rnn(2, 3), normal(4, 2)
    params, reset = drawn(config), np.arange(4) == 0
    spoilt, zeros = (np.full(3, value, np.float32) for value in (np.nan, 0))
    assert_close(*(config.apply(params, x, carry, reset=reset) for carry in (spoilt, zeros)))


def test_a_stream_starts_from_the_first_carry_and_equals_the_full_pass():
    config = fnn.Lstm(2, 3, return_carry=True, batch_first=False)
    params, x, first = drawn(config), normal(6, 2, 2), tuple(normal(2, 2, 3))
    side = {
        "mask_pad": np.array([[1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0]], bool),
        "segment_ids": np.array([[0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1]]),
    }
    state, pieces = config.init_cache(x, max_length=6), []
    for start, stop in itertools.pairwise(range(0, 7, 2)):
        cut = {name: value[:, start:stop] for name, value in side.items()}
        (y, carry), state = config.apply(params, x[start:stop], first, state=state, **cut)
        pieces.append(y)
    assert_close((np.concatenate(pieces), carry), config.apply(params, x, first, **side))


@pytest.mark.parametrize("layer", [fnn.Lstm(2, 3, reverse=True), fnn.BiGru(2, 3)])
def test_a_layer_that_reads_backwards_refuses_to_stream(layer):
    with pytest.raises(fnn.ConfigError, match=rf"body \({type(layer).__name__}\).*cannot stream"):
        fnn.Sequential(body=layer).init_cache(normal(1, 4, 2), max_length=4)


def test_an_empty_sequence_keeps_the_carry():
    config, first = fnn.Rnn(2, 3, return_carry=True), normal(3)
    y, carry = config.apply(drawn(config), normal(4, 5, 0, 2), first)
    assert y.shape == (4, 5, 0, 3)
    assert_close(carry, np.broadcast_to(first, (4, 5, 3)))


def test_the_cell_is_summed_in_float32_under_bfloat16():
    config = fnn.Precision(fnn.Lstm(1, 1, return_carry=True), "bfloat16")
    params = jax.tree.map(np.zeros_like, drawn(config))
    params["input"]["bias"][:] = 30  # every gate is open, so the cell counts positions
    _, (_, cell) = config.apply(params, normal(1024, 1))
    assert cell.dtype == jnp.bfloat16 and cell.item() == 1024  # bfloat16 would stop at 256


@pytest.mark.slow
@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("layer", [fnn.Lstm(2, 1), fnn.Gru(2, 1, reset_after=False)])
def test_no_step_copies_or_converts_the_whole_sequence(layer, width):
    """Either would make the time grow with the square of the length."""
    config = fnn.Precision(layer.with_d_hidden(width), "bfloat16")
    step = jax.jit(jax.grad(lambda params, x: config.apply(params, x).sum()))
    with jax.default_device(jax.devices("cpu")[0]):
        text = step.lower(drawn(config), normal(2, 97, 2)).compile().as_text()
    names = set(re.findall(r"body=(\S+?)[,\s]", text))
    bodies = [part for part in text.split("\n\n") if part.split(" ")[0] in names]
    written = re.findall(r"(\S+) = (\w+)\[(?:2,97|97,2),\S+ (?:fusion|copy)\(", "".join(bodies))
    assert written
    assert [(n, dtype) for n, dtype in written if dtype == "bf16" or "update-slice" not in n] == []


def test_each_gate_is_drawn_on_its_own():
    weight = fnn.Gru(4, 4, initializer=fnn.initializers.Orthogonal()).init(KEY)[0]["hidden"]
    gates = np.split(np.asarray(weight["weight"]), 3, 1)
    assert_close([gate.T @ gate for gate in gates], [np.eye(4)] * 3)
    assert not np.allclose(gates[0], gates[1])
    weight = fnn.Lstm(20, 30).init(KEY)[0]["input"]["weight"]
    assert np.std(np.asarray(weight)) == pytest.approx((2 / 50) ** 0.5, 0.05)


BURN_FIELDS = {
    fnn.Rnn: "initializer batch_first reverse hidden_activation",
    fnn.BiRnn: "initializer batch_first hidden_activation",
    fnn.Gru: "reset_after initializer gate_activation hidden_activation",
    fnn.BiGru: "reset_after initializer batch_first gate_activation hidden_activation",
    fnn.Lstm: "initializer batch_first reverse input_forget gate_activation cell_activation "
    "hidden_activation",
    fnn.BiLstm: "initializer batch_first input_forget gate_activation cell_activation "
    "hidden_activation",
}
BURN_DEFAULTS = {
    "initializer": {"XavierNormal": {"gain": 1.0}},
    "batch_first": True,
    "reverse": False,
    "reset_after": True,
    "input_forget": False,
    "gate_activation": "Sigmoid",
    "cell_activation": "Tanh",
    "hidden_activation": "Tanh",
}


@pytest.mark.parametrize("layer", BURN_FIELDS)
def test_burns_json(layer, tmp_path):
    struct = {"d_input": 2, "d_hidden": 3, "bias": False, "clip": None}
    struct |= {name: BURN_DEFAULTS[name] for name in BURN_FIELDS[layer].split()}
    written = layer(2, 3, bias=False).decompose(tagged=False)
    assert [item for item in written.items() if item[0] in struct] == list(struct.items())
    struct |= {"clip": 2.0, "hidden_activation": {"LeakyRelu": {"negative_slope": 0.2}}}
    (tmp_path / "layer.json").write_text(json.dumps(struct))
    wanted = layer(2, 3, bias=False, clip=2, hidden_activation=fnn.LeakyRelu(negative_slope=0.2))
    assert layer.load(tmp_path / "layer.json") == wanted


X, H = normal(4, 5, 2), normal(4, 3)


@pytest.mark.parametrize(
    ("config", "inputs", "side", "message"),
    [
        (fnn.Rnn(3, 3), [X], {}, r"wanted shape \[..., time, 3\]"),
        (fnn.Rnn(2, 3), [X[0, 0]], {}, r"wanted shape \[..., time, 2\]"),
        (fnn.Rnn(2, 3), [X.astype(int)], {}, "wanted floats"),
        (fnn.Lstm(2, 3), [X, H], {}, r"wanted a pair \(hidden, cell\)"),
        (fnn.Gru(2, 3), [X, (H, H)], {}, "tuple as the carry"),
        (fnn.Gru(2, 3), [X, H[None]], {}, r"as the carry, wanted shape \[4, 3\]"),
        (fnn.BiGru(2, 3), [X, H], {}, r"as the carry, wanted shape \[4, 6\]"),
        (fnn.Gru(2, 3), [X], {"carry": H}, "no layer takes the keyword 'carry'"),
        (fnn.Gru(2, 3), [X], {"reset": np.zeros((4, 5))}, "as reset, wanted booleans"),
        (fnn.Gru(2, 3), [X], {"reset": np.zeros(4, bool)}, r"as reset, wanted shape \[4, 5\]"),
        (fnn.Gru(2, 3), [X], {"mask_pad": np.zeros((4, 5))}, "wanted a boolean mask"),
        (fnn.Rnn(2, 3, hidden_activation=fnn.Linear(3, 1)), [X], {}, "an activation gave"),
        (fnn.Rnn(2, 3, hidden_activation=fnn.Dropout(0)), [X], {"dropout_prob": 0.5}, "side input"),
    ],
)
def test_bad_input(config, inputs, side, message):
    with pytest.raises((fnn.ShapeError, fnn.ConfigError), match=message):
        config.apply(drawn(config), *inputs, **side)


def test_a_clip_is_positive():
    with pytest.raises(fnn.ConfigError, match="above 0"):
        fnn.Lstm(2, 3, clip=0)
