"""Initial values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import initializers as init
from fnn.testing import assert_close
from tests.users import KEY, Block

FAN_IN, FAN_OUT = 200, 300
# Each initializer's mean, standard deviation, and bound if it has one.
MOMENTS = {
    init.Zeros(): (0, 0, 0),
    init.Ones(): (1, 0, 0),
    init.Constant(-2): (-2, 0, 0),
    init.Uniform(1, 3): (2, 1 / math.sqrt(3), 1),
    init.Normal(1, 2): (1, 2, None),
    init.KaimingUniform(2): (0, 2 / math.sqrt(FAN_IN), 2 * math.sqrt(3 / FAN_IN)),
    init.KaimingNormal(2, fan_out_only=True): (0, 2 / math.sqrt(FAN_OUT), None),
    init.XavierUniform(2): (0, 2 * math.sqrt(2 / 500), 2 * math.sqrt(6 / 500)),
    init.XavierNormal(2): (0, 2 * math.sqrt(2 / 500), None),
    init.Orthogonal(2): (0, 2 / math.sqrt(FAN_OUT), None),
}


@pytest.mark.parametrize("initializer", MOMENTS, ids=repr)
def test_distribution(initializer):
    mean, std, bound = MOMENTS[initializer]
    weight = np.asarray(fnn.Linear(FAN_IN, FAN_OUT, initializer=initializer).init(KEY)[0]["weight"])
    assert abs(weight.mean() - mean) <= 0.02 * std
    assert abs(weight.std() - std) <= 0.02 * std
    reach = np.abs(weight - mean).max()
    assert reach > 3.5 * std if bound is None else 0.99 * bound <= reach <= 1.0001 * bound
    assert init.Initializer.compose(initializer.decompose()) == initializer


def test_orthogonal_has_orthonormal_rows_and_a_zero_bias():
    params, _ = fnn.Linear(FAN_IN, FAN_OUT, initializer=init.Orthogonal(2)).init(KEY)
    weight = np.asarray(params["weight"])
    np.testing.assert_allclose(weight @ weight.T, 4 * np.eye(FAN_IN), atol=1e-4)
    assert not np.any(params["bias"])


def test_a_missing_fan_or_key_is_named():
    with pytest.raises(fnn.ConfigError, match="needs a fan_in"):
        fnn.Embedding(2, 2, initializer=init.KaimingNormal())
    with pytest.raises(fnn.ConfigError, match="up/weight is drawn at random"):
        Block(2).init()
    with pytest.raises(fnn.ConfigError, match="wanted one key"):
        Block(2).init(0)
    assert fnn.Relu().init()[0] == {}


def test_values_are_the_same_however_init_runs():
    model = fnn.Sequential(Block(4), fnn.Repeat(Block(4), 2))
    params, apply = model.init(KEY)
    jitted, jitted_apply = jax.jit(model.init)(KEY)
    assert jitted_apply == apply == model.apply
    assert_close(jitted, params, tolerance=0)
    assert_close(model.init(jax.random.PRNGKey(0))[0], params, tolerance=0)
    mapped, _ = jax.vmap(model.init)(jnp.stack([jax.random.key(1), KEY]))
    assert_close(jax.tree.map(lambda x: x[1], mapped), params, tolerance=0)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
    last_axis = jax.tree.map(
        lambda x: jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 1), "x")), params
    )
    assert_close(
        jax.jit(lambda key: model.init(key)[0], out_shardings=last_axis)(KEY), params, tolerance=0
    )
    halves = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    assert_close(model.init(KEY, dtype=jnp.bfloat16)[0], halves, tolerance=0)
    assert jax.eval_shape(model.init, KEY)[0]["1"]["gain"].shape == (2, 4)


def test_adding_a_named_layer_changes_no_other():
    one = fnn.Sequential(a=Block(4)).init(KEY)[0]
    two = fnn.Sequential(new=Block(4), a=Block(4)).init(KEY)[0]
    assert_close(two["a"], one["a"], tolerance=0)
    assert not np.allclose(two["new"]["up"]["weight"], two["a"]["up"]["weight"])


def test_paths_that_join_to_one_text_get_different_keys():
    layer = fnn.Linear(4, 8)
    params, _ = fnn.Sequential(ab=fnn.Sequential(c=layer), a=fnn.Sequential(bc=layer)).init(KEY)
    assert not np.allclose(params["ab"]["c"]["weight"], params["a"]["bc"]["weight"])


def test_layout_does_not_change_the_draw():
    row, column = (fnn.Linear(4, 8, layout=layout).init(KEY)[0] for layout in ("Row", "Col"))
    np.testing.assert_array_equal(row["weight"], column["weight"].T)
