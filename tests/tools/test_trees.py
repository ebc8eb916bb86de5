import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.testing import assert_close
from fnn.tools.trees import by_path
from tests.users import KEY

BODY = fnn.Sequential(up=fnn.Linear(2, 3), norm=fnn.BatchNorm(3))
MODEL = fnn.Sequential(body=BODY, head=fnn.Linear(3, 5))
TREE = {"a": {"w": 0, "b": 1, "ab": {"w": 2}}, "[a]": {"w": 3}, "w": 4}


@pytest.mark.parametrize(
    ("where", "wanted"),
    [
        ("w", [4]),
        ("a", [0, 1, 2]),
        ("*/w", [0, 3]),
        ("**/w", [0, 2, 3, 4]),
        ("a/**/w", [0, 2]),
        ("a/*b", [1, 2]),
        ("[a]", [3]),
        ("!a", [3, 4]),
        (["a", "!**/w", "w"], [1, 4]),
        (lambda path, leaf: leaf > 2, [3, 4]),
        ([], []),
    ],
)
def test_the_path_language(where, wanted):
    chosen, rest = fnn.split(TREE, where)
    assert sorted(jax.tree.leaves(chosen)) == wanted
    assert fnn.select(TREE, where) == jax.tree.map(wanted.__contains__, TREE)
    assert fnn.merge(chosen, rest) == TREE


def test_a_glob_that_matches_nothing_suggests_paths():
    params, _ = jax.eval_shape(MODEL.init, KEY)
    with pytest.raises(fnn.ConfigError, match="The nearest paths are 'head/bias'"):
        fnn.select(params, ["body", "haed/bias"])
    with pytest.raises(fnn.ConfigError, match="matches nothing"):
        fnn.select({"a" * 200: 0}, "*a" * 40 + "b/" + "**/" * 100)


@pytest.mark.parametrize("other", [{"a": {"w": 9}}, {"a": 9}, {"w": {"x": 9}}])
def test_merge_refuses_an_overlap(other):
    with pytest.raises(fnn.ConfigError, match="more than one of the trees"):
        fnn.merge(TREE, other)


def test_transfer_moves_draws_and_drops():
    old = fnn.Sequential(up=fnn.Linear(2, 3), bn=fnn.BatchNorm(3), head=fnn.Linear(3, 9))
    params, state = old.init(jax.random.key(1))[0], {"bn": {"running_mean": np.ones(3)}}
    state["bn"]["running_var"] = np.full(3, 2.0)
    rename = {"": "body", "bn": "body/norm"}
    got = fnn.transfer(MODEL, params, state, key=KEY, rename=rename, fresh="head", drop=["head/**"])
    body = {"up": params["up"], "norm": params["bn"]}
    wanted = {"body": body, "head": MODEL.init(KEY)[0]["head"]}, {"body": {"norm": state["bn"]}}
    assert_close(got, wanted, tolerance=0)


def test_fresh_arrays_take_the_dtype_of_the_rest():
    params, _ = MODEL.init(KEY, dtype=jnp.bfloat16)
    new, _ = fnn.transfer(MODEL, params, MODEL.init_state(), key=KEY, fresh="head")
    assert {x.dtype.name for x in by_path(new).values()} == {"bfloat16"}


def test_transfer_lists_every_fault_at_once():
    params, _ = MODEL.init(KEY)
    params["head"] = {"weight": np.zeros((3, 9), np.float32), "gain": np.zeros(1, np.float32)}
    with pytest.raises(fnn.CheckpointError) as caught:
        fnn.transfer(MODEL, params)
    assert str(caught.value).split("\n  ")[1:] == [
        "missing from params: head/bias [5]",
        "misshapen in params: head/weight float32[3, 9], wanted [3, 5]",
        "extra in params: head/gain float32[1]",
        "missing from state: body/norm/running_mean [3]",
        "missing from state: body/norm/running_var [3]",
    ]


def test_a_wrong_rename_is_refused():
    params, _ = MODEL.init(KEY)
    with pytest.raises(fnn.ConfigError, match="no path starts with 'hed'"):
        fnn.transfer(MODEL, params, rename={"hed": "head"})
    with pytest.raises(fnn.CheckpointError, match="sends both"):
        fnn.transfer(MODEL, params, rename={"body/up": "head"})
