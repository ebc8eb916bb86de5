"""`apply` and `m`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.testing import assert_close
from tests.users import KEY, Block, Counter, Noise, Shift, Tower, around

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


def test_a_users_layer_computes_what_it_says():
    params, apply = Block(4).init(KEY)
    up, down = (jax.device_get(params[name]) for name in ("up", "down"))
    hidden = np.tanh(X @ up["weight"] + up["bias"])
    assert type(params) is type(params["up"]) is dict
    assert_close(apply(params, X), X + hidden @ down["weight"] + down["bias"])
    assert_close(apply(params, X, method="encode"), hidden)
    outer = around(Block(4), lambda m, x: m.inner.encode(x))
    assert_close(outer.apply({"inner": params}, X), hidden)
    with pytest.raises(fnn.ConfigError, match="Did you mean 'encode'"):
        apply(params, X, method="encdoe")


def test_apply_is_a_value():
    apply = Block(4).apply.with_options(train=True)
    assert jax.tree.leaves(apply) == []
    assert apply == pickle.loads(pickle.dumps(apply)) != Block(4).apply


def test_the_mode_is_fixed_before_a_transform():
    params, apply = Block(4, 0.5).init(KEY)
    with pytest.raises(fnn.ConfigError, match="with_options"):
        jax.jit(apply)(params, X, train=True, key=KEY)
    trained = jax.jit(apply.with_options(train=True))(params, X, key=KEY)
    assert_close(trained, apply(params, X, train=True, key=KEY))
    assert not np.allclose(trained, apply(params, X))


def test_equal_configs_and_new_numbers_compile_once(compilations):
    def run(prob):
        model = fnn.Sequential(
            fnn.Linear(4, 7, initializer=fnn.initializers.Normal()), fnn.Dropout(0.1)
        )
        params, apply = model.init(KEY)
        apply(params, X, train=True, key=KEY, dropout_prob=prob)

    run(0.2)
    first = len(compilations)
    run(0.3)
    assert len(compilations) == first > 0


def test_a_model_built_again_runs_the_new_code():
    factor = 1

    def scale(x):
        return factor * x

    assert fnn.Sequential(fnn.Lambda(scale)).apply({}, 1.0) == 1
    factor = 2
    assert fnn.Sequential(fnn.Lambda(scale)).apply({}, 1.0) == 2


def test_state_comes_out_exactly_when_it_goes_in():
    assert fnn.Relu().apply({}, 1.0, state={}) == (1, {})
    model = fnn.Sequential(a=around(Counter(), lambda m, x: m.inner(m.inner(x))))
    state = model.init_state()
    assert model.apply({}, X, state=state)[1] == {"a": {"inner": {"calls": 2}}}
    assert state == {"a": {"inner": {"calls": 0}}}
    with pytest.raises(fnn.ConfigError, match=r"a/inner \(Counter\): needs its state"):
        model.apply({}, X)


def test_state_keeps_its_shape_and_dtype():
    class Drifts(Counter):
        def forward(self, m, x):
            m.set("calls", m.calls + 0.5)

    with pytest.raises(fnn.ShapeError, match=r"float32\[\] for calls.*int32\[\]"):
        Drifts().apply({}, X, state=Drifts().init_state())


def test_each_use_of_a_key_differs():
    zeros = np.zeros(4, np.float32)
    twice = around(Noise(), lambda m, x: (m.inner(x), m.inner(x)))
    model = fnn.Parallel(a=twice, b=Noise(), c=fnn.Vmap(Noise(), 2))
    (first, second), third, copies = model.apply({}, zeros, key=KEY)
    assert len(np.unique([first, second, third, *copies])) == 20
    np.testing.assert_array_equal(fnn.Parallel(b=Noise()).apply({}, zeros, key=KEY)[0], third)
    with pytest.raises(fnn.ConfigError, match=r"a/inner \(Noise\): needs a key"):
        model.apply({}, zeros)


def test_side_inputs_reach_descendants_and_can_be_overridden():
    def body(m, x):
        return m.inner(x), m.inner(x, shift=5.0), m.inner(x, shift=None)

    model = around(Tower([Shift(), fnn.Remat(Shift())]), body)
    assert model.apply({}, 0.0, shift=1.0) == (2, 10, 0)
    with pytest.raises(fnn.ConfigError, match="Did you mean 'shift'"):
        model.apply({}, 0.0, shfit=1.0)


def test_a_subtree_can_leave_training():
    model = around(fnn.Dropout(1), lambda m, x: (m.inner(x), m.inner(x, train=False)))
    assert model.apply({}, 1.0, train=True, key=KEY) == (0, 1)


def test_a_reserved_side_input_is_refused():
    class Greedy(fnn.Config):
        def forward(self, m, x, train=False):
            return x

    with pytest.raises(fnn.ConfigError, match=r"reserved 'train'; use m\.train"):
        Greedy()


def test_stateless_children_run_inside_a_transform():
    model = around(Block(4), lambda m, x: jax.lax.map(m.inner, x[None])[0])
    params, apply = model.init(KEY)
    assert_close(apply(params, X), Block(4).apply(params["inner"], X))


@pytest.mark.parametrize("child", [Noise(), Counter(), fnn.Remat(Noise())], ids=repr)
@pytest.mark.parametrize("transform", [jax.vmap, jax.jit, jax.checkpoint])
def test_keys_and_state_inside_a_transform_point_to_unbind(child, transform):
    model = around(child, lambda m, x: transform(lambda x: m.inner(x))(x))
    with pytest.raises(fnn.ConfigError, match=r"m\.unbind"):
        model.apply({}, X, key=KEY, state=model.init_state())


def test_unbind_runs_a_stateful_child_in_a_scan():
    def body(m, x):
        apply, params, state = m.unbind("inner")
        (x, state), _ = jax.lax.scan(
            lambda carry, _: (apply(params, carry[0], state=carry[1]), None), (x, state), length=3
        )
        m.set("inner", state)
        return x

    model = around(fnn.Sequential(Counter(), Shift()), body)
    result = model.apply({}, jnp.float32(0), state=model.init_state(), shift=2.0)
    assert result == (6, {"inner": {"0": {"calls": 3}}})


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[:, :3], r"got float32\[2, 3\] as the input, wanted shape \[\.\.\., 4\]"),
        (X.astype(np.int32), r"got int32\[2, 4\] as the input, wanted floats"),
    ],
)
def test_a_wrong_input_names_the_path(x, message):
    params, apply = Tower([fnn.Remat(Block(4))]).init(KEY)
    with pytest.raises(fnn.ShapeError, match=rf"blocks/0/up \(Linear\): {message}"):
        apply(params, x)


def test_another_models_params_are_refused():
    params, apply = fnn.Linear(4, 4).init(KEY)
    with pytest.raises(fnn.ShapeError, match="params holds 'bias', which is no part"):
        fnn.Linear(4, 4, bias=False).apply(params, X)
    with pytest.raises(fnn.ShapeError, match="params has no 'bias'"):
        apply({"weight": params["weight"]}, X)
    with pytest.raises(fnn.ShapeError, match=r"float32\[1\] as 'bias', wanted shape \[4\]"):
        apply(params | {"bias": X[0, :1]}, X)


@pytest.mark.parametrize("bad", [3, -1])
@pytest.mark.parametrize("wrap", [fnn.Sequential, fnn.Remat, lambda layer: fnn.Vmap(layer, 2)])
def test_a_bad_id_raises_or_gives_nan(bad, wrap):
    params, apply = wrap(fnn.Embedding(3, 1)).init(KEY)
    ids = np.array([2, bad], np.int32)
    with pytest.raises(fnn.ShapeError, match=f"got the id {bad}, wanted ids from 0 to 2"):
        apply(params, ids)
    assert np.isnan(jax.jit(apply)(params, ids)).reshape(-1, 2)[0].tolist() == [False, True]


def test_an_id_too_large_for_32_bits_is_not_wrapped():
    params, apply = fnn.Embedding(3, 1).init(KEY)
    with pytest.raises(fnn.ShapeError, match="got the id -1"):
        apply(params, np.array([2**32 - 1], np.uint32))
