import subprocess
import sys

import jax
import numpy as np
import pytest

import fnn
from fnn.testing import assert_close
from fnn.tools.trees import by_path
from tests.users import KEY, Block, Tower, around

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
ENCODER = fnn.TransformerEncoder(4, 8, 2, 2)


def unbiased(linear):
    return linear.with_bias(False)


def shapes(model):
    return {path: x.shape for path, x in by_path(jax.eval_shape(model.init, KEY)[0]).items()}


def test_rewrite_goes_through_fields_and_wrappers():
    def build(linear):
        return Tower([fnn.Repeat(fnn.Residual(linear), 2), fnn.Relu()], fnn.Sequential(a=linear))

    linear = fnn.Linear(4, 4)
    assert fnn.rewrite(build(linear), fnn.Linear, unbiased) == build(unbiased(linear))
    assert fnn.rewrite(build(linear), ["**/body", "head/a"], unbiased) == build(unbiased(linear))
    assert fnn.rewrite(linear, fnn.Linear, unbiased) == unbiased(linear)


def test_rewrite_adds_and_removes_wrappers():
    model = fnn.Sequential(a=fnn.Repeat(Block(4), 2))
    wrapped = fnn.rewrite(model, "a", fnn.Remat)
    assert wrapped == fnn.Sequential(a=fnn.Repeat(fnn.Remat(Block(4)), 2))
    assert fnn.rewrite(wrapped, fnn.Remat, lambda remat: remat.layer) == model


@pytest.mark.parametrize("scan", [False, True])
def test_rewrite_reaches_children_that_parts_builds(scan):
    model = ENCODER.with_scan(scan)
    new = fnn.rewrite(model, "layers/**/query", unbiased)
    gone = shapes(model).keys() - shapes(new).keys()
    assert gone == {f"layers/{i}mha/query/bias" for i in ([""] if scan else ["0/", "1/"])}
    assert fnn.Config.compose(new.decompose()) == new
    assert fnn.rewrite(new, "**/query", lambda linear: linear.with_bias(True)) == model
    params, _ = model.init(KEY)
    zeroed = jax.tree.map(lambda x, no: 0 * x if no else x, params, fnn.select(params, [*gone]))
    kept, _ = fnn.transfer(new, params, drop="**/query/bias")
    assert_close(new.apply(kept, X), model.apply(zeroed, X))


def test_rewrite_falls_back_where_a_field_refuses_the_child():
    layer = fnn.MultiHeadAttention(4, 2, rotary=fnn.Rotary(8, 2))
    assert fnn.rewrite(layer, "rotary", fnn.Remat) == fnn.Edited(
        layer, {"rotary": fnn.Remat(fnn.Rotary(8, 2))}
    )


def test_a_wrong_rewrite_is_named():
    with pytest.raises(fnn.ConfigError, match="The nearest paths are 'layers/0/mha/query'"):
        fnn.rewrite(ENCODER, "layers/*/query", unbiased)
    with pytest.raises(fnn.ConfigError, match="up: the function gave None"):
        fnn.rewrite(Block(4), "up", lambda layer: None)


@pytest.mark.parametrize(
    "model",
    [
        fnn.rewrite(ENCODER.with_scan(True), "**/value", unbiased),
        fnn.Vmap(
            fnn.Repeat(fnn.Repeat(fnn.Sequential(fnn.Dropout(0.5), fnn.BatchNorm(3)), 2), 3), 2
        ),
        around(fnn.Remat(fnn.Repeat(fnn.Linear(4, 4), 2)), lambda m, x: m.inner(x)),
    ],
    ids=["encoder", "nested", "user"],
)
def test_unroll_keeps_the_function(model):
    params, state = model.init(KEY)[0], model.init_state()
    new, new_params, new_state = fnn.unroll(model, params, state)
    assert "Repeat" not in repr(new)
    assert_close((new_params, new_state), (new.init(KEY)[0], new.init_state()), tolerance=0)
    y, after = model.apply(params, X, train=True, key=KEY, state=state)
    wanted = y, fnn.unroll(model, params, after)[2]
    assert_close(new.apply(new_params, X, train=True, key=KEY, state=new_state), wanted)


def test_unroll_gives_the_plain_encoder_and_keeps_other_inputs():
    scanned = ENCODER.with_scan(True)
    assert fnn.unroll(scanned, scanned.init(KEY)[0])[0] == ENCODER
    model = fnn.Repeat(fnn.Lambda(lambda x, step=0: x + step), 3)
    assert fnn.unroll(model, {})[0].apply({}, 0.0, 2.0) == model.apply({}, 0.0, 2.0) == 6


def test_unroll_carries_a_stream_on():
    model = ENCODER.replace(scan=True, mask=fnn.AttentionMask.Causal)
    params, apply = model.init(KEY)
    _, state = apply(params, X[:, :2], state=model.init_cache(X, max_length=3))
    new, new_params, state = fnn.unroll(model, params, state)
    assert_close(new.apply(new_params, X[:, 2:], state=state)[0], apply(params, X)[:, 2:])


LINEAR, RELU = fnn.Linear(4, 4), fnn.Relu()


@pytest.mark.parametrize(
    ("a", "b", "wanted"),
    [
        (ENCODER, ENCODER, []),
        (ENCODER, ENCODER.with_d_ff(9), [("", "d_ff", 8, 9)]),
        (
            ENCODER,
            fnn.rewrite(ENCODER, "layers/1/mha/key", unbiased),
            [("layers/1/mha/key", "bias", True, False)],
        ),
        (
            Tower([fnn.Repeat(LINEAR, 2)]),
            Tower([fnn.Repeat(unbiased(LINEAR), 3), RELU], LINEAR),
            [
                ("blocks/0", "bias", True, False),
                ("blocks/0", "n", 2, 3),
                ("blocks/1", None, None, RELU),
                ("head", None, None, LINEAR),
            ],
        ),
        (fnn.Sequential(a=RELU), fnn.Sequential(a=LINEAR), [("a", None, RELU, LINEAR)]),
        (
            fnn.Sequential(a=RELU, b=LINEAR),
            fnn.Sequential(b=LINEAR, a=RELU),
            [("", "names", ("a", "b"), ("b", "a"))],
        ),
    ],
)
def test_diff(a, b, wanted):
    assert fnn.diff(a, b) == wanted


def test_a_fingerprint_is_the_same_in_another_process():
    source = "fnn.Sequential(b=fnn.TransformerEncoder(4, 8, 2, 2), a=fnn.Relu())"
    script = f"import fnn; print(fnn.fingerprint({source}))"
    theirs = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    assert (
        fnn.fingerprint(eval(source))
        == theirs
        != fnn.fingerprint(fnn.Sequential(a=RELU, b=ENCODER))
    )
