import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops import blocked_attention
from fnn.testing import assert_close

KEY = jax.random.key(0)
CAUSAL, Window, Power = fnn.AttentionMask.Causal, fnn.AttentionMask.Window, fnn.AttentionMask.Power
ZEROS = np.zeros((3, 1), np.float32)
TOY = fnn.KeyQueryValue(key=ZEROS, query=ZEROS, value=np.float32([[1], [2], [6]]))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def triple(*shape):
    return fnn.KeyQueryValue(*normal(3, *shape))


def drawn(config):
    """Random parameters, without compiling an initializer."""
    rng, shapes = np.random.default_rng(1), jax.eval_shape(config.init, KEY)[0]
    return jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 2, shapes)


@pytest.mark.parametrize(
    ("layer", "wanted"),
    [
        (fnn.Attention(1), [3, 3, 3]),
        (fnn.Attention(1, CAUSAL), [1, 1.5, 3]),
        (fnn.Attention(1, Window(1)), [1, 1.5, 4]),
        (fnn.Attention(1, Window(0)), [1, 2, 6]),
        (fnn.Attention(1, CAUSAL, quiet_softmax=True), [1 / 2, 3 / 3, 9 / 4]),
    ],
)
def test_equal_scores_give_the_mean_of_the_visible_values(layer, wanted):
    np.testing.assert_allclose(layer.apply({}, TOY).ravel(), wanted, rtol=1e-6)


@pytest.mark.parametrize("length", [3, pytest.param(731, marks=pytest.mark.slow)])
@pytest.mark.parametrize("how", ["mask_pad", "mask_attn", "attention_bias"])
def test_a_query_that_sees_no_key_gives_zeros_and_zero_gradients(how, length):
    everything = np.ones((length,) * (1 if how == "mask_pad" else 2), bool)
    side = {how: -np.inf * everything if how == "attention_bias" else everything}

    @jax.jit
    def run(x):
        y, pull = jax.vjp(lambda x: fnn.Attention(1).apply({}, x, **side), x)
        return y, pull(jnp.ones_like(y))

    assert not np.any(jax.tree.leaves(run(triple(length, 2))))


def test_no_keys_and_no_queries():
    nothing = np.zeros((0, 1), np.float32)
    apply = fnn.Attention(1, CAUSAL).apply
    assert apply({}, TOY._replace(key=nothing, value=nothing)).tolist() == [[0], [0], [0]]
    assert apply({}, TOY._replace(query=nothing)).shape == (0, 1)


def test_very_low_scores_do_not_let_hidden_keys_in():
    x = TOY._replace(key=ZEROS + 1e3, query=ZEROS - 1e3)
    np.testing.assert_allclose(fnn.Attention(1, CAUSAL).apply({}, x).ravel(), [1, 1.5, 3], 1e-6)


@pytest.mark.parametrize("length", [5, pytest.param(301, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "model",
    [
        fnn.MultiHeadAttention(4, 2, rotary=fnn.Rotary(400, 2)),
        fnn.TransformerEncoder(4, 4, 2, 2, scan=True),
        pytest.param(fnn.MultiHeadAttention(4, 2, mask=Window(2)), marks=pytest.mark.slow),
    ],
)
def test_what_padding_holds_changes_no_other_output(model, length):
    params, x, pad = drawn(model), normal(3, length, 4), normal(3, length) > 0.3
    wanted = np.asarray(model.apply(params, x, mask_pad=pad))[~pad]
    for filler in np.nan, -np.inf, 3e38:
        y = model.apply(params, np.where(pad[..., None], filler, x), mask_pad=pad)
        np.testing.assert_array_equal(np.asarray(y)[~pad], wanted)


@pytest.mark.slow
def test_nan_in_padding_leaves_a_decoders_gradients_as_they_were():
    model, (x, memory), pad = (
        fnn.TransformerDecoder(4, 4, 2, 1),
        normal(2, 2, 5, 4),
        normal(2, 5) > 0,
    )

    @jax.jit
    def gradients(filler):
        target, source = (jnp.where(pad[..., None], filler, a) for a in (x, memory))

        def loss(params):
            y = model.apply(params, target, source, mask_pad=pad, memory_mask_pad=pad)
            return jnp.where(pad[..., None], 0, y).sum()

        return jax.grad(loss)(drawn(model))

    assert_close(gradients(np.nan), gradients(1.0))


@pytest.mark.parametrize("length", [40, 301])
def test_dropout_has_one_mask_on_every_path_and_one_for_each_example_and_head(length):
    batch, heads, layer = 3, 2, fnn.Attention(2, dropout=0.25)
    assert (batch * heads * length**2 >= blocked_attention.MIN_SCORES) == (length == 301)
    # With equal scores and one-hot values, the output is the dropped weights.
    zeros = np.zeros((batch, length, heads), np.float32)
    x = fnn.KeyQueryValue(zeros, zeros, np.tile(np.eye(length, dtype="f"), (batch, 1, heads)))
    y = np.asarray(layer.apply({}, x, train=True, key=KEY))
    y = y.reshape(batch, length, heads, length).swapaxes(1, 2)
    assert_close(y, layer.apply({}, x, train=True, key=KEY, method="weights"))
    np.testing.assert_allclose(y[y != 0], 1 / length / 0.75, rtol=1e-5)
    kept = (y != 0).reshape(batch * heads, -1)
    np.testing.assert_allclose(kept.mean(1), 0.75, atol=0.04)
    np.testing.assert_allclose(np.corrcoef(kept), np.eye(batch * heads), atol=0.1)


def test_dropout_is_off_at_inference_and_total_at_one():
    layer = fnn.Attention(1, dropout=1)
    assert np.all(layer.apply({}, TOY)) and not np.any(layer.apply({}, TOY, train=True, key=KEY))


def test_with_attention_dropout_reaches_both_attentions_and_nothing_else():
    layer = fnn.TransformerDecoder(4, 4, 2, 1).with_attention_dropout(0.5).parts()["layers"][0]
    assert (layer.self_attn.dropout, layer.cross_attn.dropout) == (0.5, 0.5)
    assert (layer.pwff.dropout, layer.dropout.prob) == (0.1, 0.1)


def test_capture_reads_the_weights():
    model, x, memory = fnn.TransformerDecoder(4, 4, 2, 1, mask=CAUSAL), normal(3, 4), normal(5, 4)
    params = drawn(model)
    _, seen = fnn.capture(model, "**/weights")(params, x, memory)
    own, cross = seen["layers/0/self_attn/attention/weights"], seen["layers/0/cross_attn/weights"]
    alone = model.parts()["layers"][0].self_attn
    assert_close(own, alone.apply(params["layers"]["0"]["self_attn"], x, method="weights"))
    assert cross.shape == (2, 3, 5) and np.allclose(np.sum(cross, -1), 1)


def test_cross_attention_reads_no_mask_of_the_target():
    cross, x, memory = fnn.CrossAttention(4, 4, 2, 2, 3), normal(3, 4), normal(3, 4, seed=1)
    params, model = drawn(cross), fnn.Parallel(cross, fnn.MultiHeadAttention(4, 2))
    side = {
        "mask_pad": np.array([True, False, False]),
        "mask_attn": np.eye(3, dtype=bool),
        "segment_ids": np.arange(3),
        "attention_bias": normal(3, 3),
    }
    y, _ = model.apply(drawn(model) | {"0": params}, x, memory=memory, **side)
    assert_close(y, cross.apply(params, x, memory))


def test_precision_is_not_widened_by_the_memory_or_the_bias():
    model = fnn.Precision(fnn.TransformerDecoder(4, 4, 2, 1), "bfloat16")
    side = {"memory": normal(5, 4), "attention_bias": normal(3, 3)}
    assert jax.eval_shape(model.apply, drawn(model), normal(3, 4), **side).dtype == jnp.bfloat16


def test_a_scanned_encoder_is_the_unscanned_one():
    model, x = fnn.TransformerEncoder(4, 4, 2, 2, dropout=0.3), normal(2, 3, 4)
    params = drawn(model)
    stacked = {"layers": jax.tree.map(lambda *x: np.stack(x), *params["layers"].values())}
    wanted = model.apply(params, x, train=True, key=KEY)
    assert_close(model.with_scan(True).apply(stacked, x, train=True, key=KEY), wanted)


def test_rotary_angles_are_not_rounded_to_bfloat16():
    x = np.array([[1, 0]], jnp.bfloat16)
    y = fnn.Rotary(300, 2).apply({}, x, positions=np.array([257]))
    assert y.dtype == jnp.bfloat16 and float(y[0, 0]) == pytest.approx(0.819, abs=4e-3)


@pytest.mark.parametrize(
    ("pairs", "wanted"), [("Adjacent", [0.540, 0.841, 0, 0]), ("Halves", [0.540, 0, 0.841, 0])]
)
def test_rotary_pairs(pairs, wanted):
    y = fnn.Rotary(2, 4, pairs=pairs).apply({}, np.float32([[0, 0, 0, 0], [1, 0, 0, 0]]))
    np.testing.assert_allclose(np.asarray(y)[1], wanted, atol=1e-3)


def test_the_fixed_table_is_neither_trained_nor_state():
    layer = fnn.PositionalEncoding(4)
    assert layer.init()[0] == layer.init_state() == {}


@pytest.mark.parametrize(
    "layer",
    [fnn.Rotary(3, 2), fnn.PositionalEncoding(2, max_sequence_size=3), fnn.PositionEmbedding(3, 2)],
)
def test_a_position_out_of_range_raises_or_is_nan(layer):
    params, x = drawn(layer), normal(3, 2)
    for bad in 3, -1:
        with pytest.raises(fnn.ShapeError, match=f"got the position {bad}, wanted .* below .*=3"):
            layer.apply(params, x, positions=np.array([0, bad, 2]))
    y = jax.jit(layer.apply)(params, normal(4, 2))
    assert np.isnan(y).all(1).tolist() == [False, False, False, True]


def temporaries(model, x):
    step = jax.jit(jax.grad(lambda *args: jnp.sin(model.apply(*args)).sum(), (0, 1)))
    cpu = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    args = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=cpu),
        (jax.eval_shape(model.init, KEY)[0], x),
    )
    return step.lower(*args).compile().memory_analysis().temp_size_in_bytes


LONG = jax.ShapeDtypeStruct((1, 16384, 256), np.float32)


def test_causal_attention_over_16384_tokens_needs_under_500_mb():
    assert temporaries(fnn.Attention(4, CAUSAL), fnn.KeyQueryValue(LONG, LONG, LONG)) < 500e6


@pytest.mark.slow
def test_unread_weights_take_no_memory_inside_wrappers():
    model = fnn.Repeat(fnn.Remat(fnn.MultiHeadAttention(256, 4, mask=CAUSAL)), 2)
    assert temporaries(model, LONG) < 500e6


KAIMING = {"KaimingUniform": {"gain": 0.5773502691896258, "fan_out_only": False}}
SOFTMAX = {"dropout": 0.1, "min_float": -10000.0, "quiet_softmax": True}
STACK = {"d_model": 8, "d_ff": 16, "n_heads": 2, "n_layers": 3, "dropout": 0.2, "norm_first": True}
STACK |= {"quiet_softmax": False, "initializer": KAIMING}
STACK |= {"activation": "Relu", "layer_norm_eps": 1e-6}
STACK_OPTIONS = {"dropout": 0.2, "norm_first": True, "activation": "Relu", "layer_norm_eps": 1e-6}


@pytest.mark.parametrize(
    ("config", "struct"),
    [
        (fnn.Attention(4), {"heads": 4, "mask": "None", "dropout": 0.2}),
        (fnn.Attention(4, CAUSAL), {"heads": 4, "mask": "Causal", "dropout": 0.2}),
        (fnn.Attention(4, Window(16)), {"heads": 4, "mask": {"Window": 16}, "dropout": 0.2}),
        (fnn.Attention(4, Power(2, 8)), {"heads": 4, "mask": {"Power": {"block": 2, "window": 8}}}),
        (
            fnn.KQV(4, 2, 3),
            {"embed": 4, "kdim": 2, "vdim": 3, "initializer": {"XavierNormal": {"gain": 1.0}}},
        ),
        (fnn.Cache(5), {"limit": 5}),
        (fnn.Rotary(9, 4), {"max_sequence_length": 9, "d_model": 4, "theta": 10000.0}),
        (
            fnn.PositionalEncoding(4),
            {"d_model": 4, "max_sequence_size": 5000, "max_timescale": 10000},
        ),
        (
            fnn.MultiHeadAttention(8, 2, quiet_softmax=True),
            {"d_model": 8, "n_heads": 2, **SOFTMAX, "initializer": KAIMING},
        ),
        (
            fnn.CrossAttention(8, 6, 4, 2, 3, quiet_softmax=True),
            {"d_model": 8, "d_context": 6, "n_heads": 4, "n_heads_kv": 2, "d_head": 3, **SOFTMAX},
        ),
        (
            fnn.PositionWiseFeedForward(8, 16),
            {
                "d_model": 8,
                "d_ff": 16,
                "dropout": 0.1,
                "initializer": KAIMING,
                "activation": "Gelu",
            },
        ),
        (fnn.TransformerEncoder(8, 16, 2, 3, **STACK_OPTIONS), STACK),
        (fnn.TransformerDecoder(8, 16, 2, 3, **STACK_OPTIONS), STACK),
    ],
)
def test_burns_json(config, struct, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(struct))
    assert type(config).load(path) == config
    assert config.decompose(tagged=False).items() >= struct.items()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fnn.Attention(0), "heads: got 0"),
        (lambda: fnn.Attention(4, heads_kv=3), "got 3 key heads, wanted a divisor of 4"),
        (lambda: fnn.Attention(4, "Casual"), "mask: got 'Casual', wanted AttentionMask.Causal"),
        (lambda: Window(-1), "got -1"),
        (lambda: Window(2**40), "wanted at most"),
        (lambda: Power(0, 4), "block: got 0"),
        (lambda: fnn.Cache(0), "limit: got 0"),
        (lambda: fnn.Rotary(8, 3), "got 3, wanted an even width"),
        (lambda: fnn.Rotary(8, 4, theta=0), "theta: got 0"),
        (lambda: fnn.Rotary(2**40, 4), "wanted a length below"),
        (lambda: fnn.PositionalEncoding(5), "got 5, wanted an even width"),
        (lambda: fnn.MultiHeadAttention(6, 4), "got d_model=6, wanted a multiple of n_heads=4"),
        (lambda: fnn.MultiHeadAttention(8, 2, rotary=fnn.Rotary(9, 8)), "one head's: 4"),
        (lambda: fnn.CrossAttention(8, 8, 4, 3, 2), "got 3 key heads"),
        (lambda: fnn.TransformerDecoder(6, 8, 4, 1), "got d_model=6"),
        (lambda: fnn.TransformerEncoder(8, 8, 4, 10**9), "at most 10000 layers"),
    ],
)
def test_bad_fields(build, message):
    with pytest.raises(fnn.ConfigError, match=message):
        build()


X, PAIR = normal(2, 3, 4), fnn.Attention(2)
QKV, DECODER = triple(2, 3, 4), fnn.TransformerDecoder(4, 4, 2, 1)
HINT = r"wanted a boolean mask.*mask_pad=\(attention_mask == 0\)"


@pytest.mark.parametrize(
    ("layer", "x", "side", "message"),
    [
        (PAIR, X, {}, "wanted a KeyQueryValue"),
        (PAIR, QKV._replace(query=X[..., :3]), {}, r"query float32\[2, 3, 3\].*2 \* D"),
        (PAIR, QKV._replace(value=X[:, :2]), {}, r"value float32\[2, 2, 4\]"),
        (PAIR, QKV._replace(key=X.astype("i")), {}, "as the key, wanted floats"),
        (PAIR, QKV, {"mask_pad": np.float32([0, 0, -np.inf])}, HINT),
        (PAIR, QKV, {"mask_attn": np.ones((3, 3), "i")}, HINT),
        (PAIR, QKV, {"mask_pad": np.ones((3, 2), bool)}, r"mask_pad, wanted shape \[2, 3\]"),
        (PAIR, QKV, {"mask_attn": np.ones((3, 1), bool)}, r"mask_attn, wanted shape \[2, 3, 3\]"),
        (PAIR, QKV, {"attention_bias": np.ones((3, 3), bool)}, "attention_bias, wanted floats"),
        (PAIR, QKV, {"attention_bias": normal(3, 3, 3)}, r"wanted shape \[2, 2, 3, 3\]"),
        (PAIR, QKV, {"segment_ids": normal(2, 3)}, "segment_ids, wanted integers"),
        (PAIR, QKV._replace(query=X[:, :1]), {"segment_ids": np.arange(3)}, "1 queries and 3 keys"),
        (fnn.Rotary(9, 6), X, {}, "wanted a last axis that 6 divides"),
        (fnn.Rotary(9, 2), X, {"positions": normal(3)}, "positions, wanted integers"),
        (fnn.PositionalEncoding(4), X[..., :1], {}, r"wanted shape \[..., time, 4\]"),
        (fnn.PositionEmbedding(9, 4), X[0, 0], {}, r"wanted shape \[..., time, 4\]"),
        (DECODER, X, {}, "TransformerDecoder: got no memory"),
        (DECODER, X, {"memory": X[:1]}, "layers/0/cross_attn .*wanted the same batch axes"),
        (DECODER, X, {"memory": X[..., :2]}, r"as the memory, wanted shape \[..., time, 4\]"),
        (DECODER, X, {"memory": X, "memory_mask_pad": X[0] > 0}, "as memory_mask_pad, wanted"),
        (DECODER, X, {"memory": X, "memory_mask_attn": X > 0}, "as memory_mask_attn, wanted"),
        (fnn.CrossAttention(4, 4, 2, 2, 2), X, {"mask_pad": X > 0}, "mean 'memory_mask_pad'"),
    ],
)
def test_bad_input(layer, x, side, message):
    with pytest.raises((fnn.ShapeError, fnn.ConfigError), match=message):
        layer.apply(drawn(layer), x, **side)
