"""A config is a value."""

import copy
import dataclasses
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import initializers
from tests.users import KEY, Block, Tower


def test_compares_and_hashes_by_value():
    a, b = fnn.Linear(2, 3), fnn.Relu()
    assert len({Tower([a, b]), Tower((fnn.Linear(2, 3), fnn.Relu()))}) == 1
    assert Tower([a, b]) != Tower([b, a])
    assert fnn.Sequential(x=a, y=b) != fnn.Sequential(y=b, x=a)
    assert fnn.Relu() != fnn.Tanh()


def test_is_frozen_and_copies():
    block = Block(4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        block.dim = 5
    assert block.with_rate(0.5) == block.replace(rate=0.5) == Block(4, 0.5) != block
    assert dataclasses.replace(block, dim=5) == Block(5)
    assert copy.deepcopy(block) == pickle.loads(pickle.dumps(block)) == block


def test_passes_through_jit_as_an_argument():
    assert jax.tree.leaves(Block(4)) == []
    assert jax.jit(lambda config: jnp.zeros(config.dim))(Block(4)).shape == (4,)


def test_fields_are_normalised():
    assert fnn.Conv2d(1, 2, 3) == fnn.Conv2d(np.int64(1), 2.0, [3, 3], padding="VALID")
    assert type(fnn.Dropout(1).prob) is float


def test_untyped_fields_tell_one_from_true():
    class Holder(fnn.Config):
        value: object

    assert len({Holder(1), Holder(1.0), Holder(True)}) == 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fnn.Linear(True, 2), r"Linear.d_input: got True, wanted int"),
        (lambda: fnn.Linear(2.5, 2), r"Linear.d_input: got 2.5"),
        (lambda: fnn.Linear(0, 2), "at least 1"),
        (lambda: fnn.Linear(2, 2, bias=1), "Linear.bias: got 1, wanted bool"),
        (lambda: fnn.Linear(2, 2, bais=False), "Did you mean 'bias'"),
        (lambda: fnn.Linear(2), "needs the field 'd_output'"),
        (lambda: fnn.Linear(2, 2, False), "too many positional"),
        (lambda: fnn.Dropout(float("nan")), "Dropout.prob"),
        (lambda: fnn.Dropout(jnp.array(0.5)), "holds no array"),
        (lambda: fnn.Sequential(fnn.Relu), "call it to get an instance"),
        (lambda: fnn.Sequential(fnn.Relu(), b=fnn.Relu()), "unnamed and named"),
        (lambda: fnn.Sequential(train=fnn.Relu()), "reserved"),
        (lambda: fnn.Sequential(**{"a/b": fnn.Relu()}), "without '/'"),
    ],
)
def test_a_wrong_field_is_named(build, message):
    with pytest.raises(fnn.ConfigError, match=message):
        build()


def test_a_field_cannot_be_deleted():
    with pytest.raises(dataclasses.FrozenInstanceError):
        del fnn.Linear(2, 3).bias


def test_editors_see_the_signature():
    assert str(inspect.signature(Block)) == "(dim, rate=0.1)"


def test_a_long_repr_is_indented():
    model = fnn.Sequential(*[fnn.Linear(100, 100, bias=False)] * 3)
    assert repr(model) == "Sequential(\n" + "    Linear(100, 100, bias=False),\n" * 3 + ")"


def test_an_indented_repr_names_each_field():
    model = fnn.TransformerEncoder(8, 16, 2, 1, mask=fnn.AttentionMask.Causal, norm_first=True)
    model = model.with_rotary(fnn.Rotary(64, 4))
    assert repr(model).startswith("TransformerEncoder(\n    d_model=8,\n    d_ff=16,\n")
    assert eval(repr(model), vars(fnn).copy()) == model


def test_a_registered_lambda_pickles():
    layer = fnn.Lambda(fnn.register(lambda x: x, "identity"))
    assert pickle.loads(pickle.dumps(layer)) == layer


def test_w_scale_reaches_every_initializer():
    model = fnn.Sequential(fnn.Remat(Block(3)), fnn.LayerNorm(3), fnn.Bias(3), fnn.ScaleShift())
    scaled = model.w_scale(0.5)
    before, after = model.init(KEY)[0], scaled.init(KEY)[0]
    for (path, a), b in zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True):
        drawn = path[0].key == "2" or path[1].key in ("up", "down")
        np.testing.assert_allclose(b, a * (0.5 if drawn else 1), atol=1e-7)
    assert fnn.Config.compose(scaled.decompose()) == scaled
    assert initializers.Ones().w_scale(3) == initializers.Constant(3)
    with pytest.raises(fnn.ConfigError, match="at least 0"):
        model.w_scale(-1)


def test_with_attention_dropout_leaves_other_dropout():
    encoder = fnn.TransformerEncoder(4, 8, 2, 1)
    model = fnn.Sequential(encoder, fnn.Remat(fnn.Attention(2)), fnn.Dropout(0.3))
    assert model.with_attention_dropout(0) == fnn.Sequential(
        encoder.with_attention_dropout(0), fnn.Remat(fnn.Attention(2, dropout=0)), fnn.Dropout(0.3)
    )
    assert encoder.with_attention_dropout(0) == encoder.replace(attention_dropout=0, dropout=0.1)
