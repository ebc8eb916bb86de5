import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn.testing import assert_close
from tests.users import KEY, Block, Counter, around

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)
DOUBLE, SQUARE = fnn.Lambda(lambda x: 2 * x), fnn.Lambda(jnp.square)


def test_joins():
    assert fnn.Sequential(DOUBLE, SQUARE).apply({}, 3.0) == 36
    assert fnn.Parallel(DOUBLE, SQUARE).apply({}, 3.0) == (6, 9)
    assert fnn.Residual(SQUARE).apply({}, 3.0) == 12
    assert fnn.Residual(SQUARE, DOUBLE).apply({}, 3.0) == 15


def test_a_residual_does_not_broadcast():
    params, apply = fnn.Residual(fnn.Linear(4, 1)).init(KEY)
    with pytest.raises(fnn.ShapeError, match="arrays of one shape"):
        apply(params, X)


def test_repeat_equals_a_sequential_in_weights_masks_and_state():
    layer = fnn.Sequential(Block(4, 0.5), fnn.BatchNorm(4))
    results = []
    for model in fnn.Repeat(layer, 3), fnn.Sequential(layer, layer, layer):
        params, apply = model.init(KEY)
        results.append((params, *apply(params, X, train=True, key=KEY, state=model.init_state())))
    params, y, state = results[1]
    stacked = [jax.tree.map(lambda *x: np.stack(x), *tree.values()) for tree in (params, state)]
    assert_close(results[0], (stacked[0], y, stacked[1]))


def test_repeat_refuses_a_layer_that_changes_the_shape():
    params, apply = fnn.Repeat(fnn.Linear(4, 2), 2).init(KEY)
    with pytest.raises(fnn.ShapeError, match="wanted the same as its input"):
        apply(params, X)


def test_vmap_runs_each_copy():
    layer = fnn.Linear(4, 3)
    params, apply = fnn.Vmap(layer, 2).init(KEY)
    weight, bias = np.asarray(params["weight"]), np.asarray(params["bias"])
    assert_close(apply(params, X), X @ weight + bias[:, None])
    own = fnn.Vmap(layer, 2, in_axis=0).apply(params, X)
    assert_close(own, np.einsum("ni,nio->no", X, weight) + bias)


def test_remat_keeps_paths_methods_masks_and_state():
    layer = fnn.Sequential(Block(4, 0.5), Counter())
    params, state = layer.init(KEY)[0], layer.init_state()

    def run(model):
        def loss(params):
            y, new = model.apply(params, X, train=True, key=KEY, state=state)
            return jnp.square(y).sum(), new

        return jax.jit(jax.grad(loss, has_aux=True))(params)

    assert_close(run(fnn.Remat(layer)), run(layer))
    assert fnn.Remat(Block(4)).apply(params["0"], X, method="encode").shape == (2, 8)


def test_precision_casts_inputs_and_parameters_but_not_norms_or_state():
    dtypes = around(fnn.LayerNorm(4), lambda m, x: (x, m.inner.weight))
    inner = fnn.Precision(fnn.Linear(4, 4), "float32")
    body = fnn.Parallel(fnn.Linear(4, 4), inner, fnn.BatchNorm(4), dtypes)
    model = fnn.Precision(body, jnp.bfloat16)
    params, apply = model.init(KEY)
    y, state = apply(params, X, train=True, state=model.init_state())
    assert [x.dtype.itemsize for x in jax.tree.leaves(y)] == [2, 4, 2, 2, 4]
    assert {x.dtype.name for x in jax.tree.leaves((params, state))} == {"float32"}


def test_precision_inside_repeat():
    params, apply = fnn.Repeat(fnn.Precision(fnn.Linear(4, 4), "bfloat16"), 2).init(KEY)
    assert apply(params, X).dtype == jnp.bfloat16


def test_tied_weights_are_one_leaf_with_both_gradients():
    body = fnn.Sequential(
        embed=fnn.Embedding(5, 2), head=fnn.Linear(2, 5, bias=False, layout="Col")
    )
    params, apply = fnn.Tied(body, {"head/weight": "embed/weight"}).init(KEY)
    ids, table = np.array([1, 3]), params["embed"]["weight"]
    gradient = jax.jit(jax.grad(lambda params: apply(params, ids).sum()))(params)
    wanted = jax.jit(jax.grad(lambda table: (table[ids] @ table.T).sum()))(table)
    assert_close(gradient, {"embed": {"weight": wanted}})
    assert len(jax.tree.leaves(optax.apply_updates(params, gradient))) == 1


def test_a_wrong_tie_is_named():
    body = fnn.Sequential(embed=fnn.Embedding(5, 2), head=fnn.Linear(2, 5))
    with pytest.raises(fnn.ConfigError, match='layout="Col"'):
        fnn.Tied(body, {"head/weight": "embed/weight"})
    with pytest.raises(fnn.ConfigError, match="Did you mean 'head/weight'"):
        fnn.Tied(body, {"head/wieght": "embed/weight"})
