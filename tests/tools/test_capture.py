import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.testing import assert_close
from tests.users import KEY, Block, Counter, Tower, around

X = np.random.default_rng(0).standard_normal((2, 4), np.float32)


def test_outputs_and_emitted_values():
    params, apply = (model := Tower([Block(4)], fnn.Linear(4, 1))).init(KEY)
    up = jax.device_get(params["blocks"]["0"]["up"])
    y, seen = fnn.capture(model, ["**/up", "**/activity"])(params, X)
    hidden = X @ up["weight"] + up["bias"]
    assert_close(y, apply(params, X))
    assert_close(seen, {"blocks/0/up": hidden, "blocks/0/activity": np.mean(np.tanh(hidden) ** 2)})
    assert set(fnn.capture(model, fnn.Linear)(params, X)[1]) == {
        "blocks/0/up",
        "blocks/0/down",
        "head",
    }


def test_it_sees_inside_repeat_and_remat_and_differentiates():
    scanned = fnn.Sequential(body=fnn.Repeat(fnn.Remat(Block(4, 0.5)), 3))
    params, _ = scanned.init(KEY)

    def penalty(params, model, where):
        _, seen = fnn.capture(model, [where, "**/activity"])(params, X, train=True, key=KEY)
        return sum(jnp.sum(x) for x in seen.values()), seen

    gradient = jax.jit(jax.grad(penalty, has_aux=True), static_argnums=2)
    stacked, seen = gradient(params, scanned, "body")
    plain, plain_params, _ = fnn.unroll(scanned, params)
    wanted, each = gradient(plain_params, plain, "body/*")
    assert_close(fnn.unroll(scanned, stacked)[1], wanted)
    assert_close(seen["body"], np.stack([each[f"body/{i}"] for i in range(3)]))
    assert seen["body/activity"].shape == (3,)


def test_two_calls_give_a_list_and_state_passes_through():
    model = around(Counter(), lambda m, x: m.inner(2 * m.inner(x)))
    result = fnn.capture(model, "inner")({}, 1.0, state=model.init_state())
    assert result == ((2, {"inner": {"calls": 2}}), {"inner": [1, 2]})


def test_a_bad_value_still_raises():
    params, _ = (model := fnn.Sequential(fnn.Embedding(3, 2))).init(KEY)
    with pytest.raises(fnn.ShapeError, match="got the id 7"):
        fnn.capture(model, "0")(params, np.array([7]))


def test_a_glob_that_matches_nothing():
    with pytest.raises(fnn.ConfigError, match="The nearest paths are 'activity'"):
        fnn.capture(Block(4), "activty")(Block(4).init(KEY)[0], X)


@pytest.mark.parametrize(
    "body", [lambda m, x: jax.vmap(m.inner)(x), lambda m, x: m.unbind("inner")[0]({}, x)]
)
def test_what_is_out_of_reach_is_not_left_out_silently(body):
    model = around(fnn.Remat(fnn.Sequential(fnn.Relu())), body)
    with pytest.raises(fnn.ConfigError, match="cannot capture 'inner/0'"):
        fnn.capture(model, fnn.Relu)({}, X)
