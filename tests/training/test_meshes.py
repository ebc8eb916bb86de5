"""`fit` on a mesh. A check that needs more devices runs this file as a script."""

import math
import re
import sys

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import fnn
from benchmarks import large_model
from tests.training import toy

slow = pytest.mark.slow

MODEL = fnn.Sequential(
    embed=fnn.Embedding(24, 32),
    body=fnn.TransformerEncoder(32, 64, 4, 1, dropout=0.2, mask=fnn.AttentionMask.Causal),
    norm=fnn.BatchNorm(32, channels_last=True),
    head=fnn.Linear(32, 24),
)


def mesh_of(kind=AxisType.Explicit, **sizes):
    if (count := math.prod(sizes.values())) > jax.device_count():
        pytest.skip(f"needs {count} devices")
    return jax.make_mesh((*sizes.values(),), (*sizes,), (kind,) * len(sizes))


def tokens(step):
    return np.random.default_rng(step).integers(24, size=(16, 7))


def loss(apply, params, state, ids, key):
    logits, state = apply(params, ids[:, :-1], state=state, key=key)
    return fnn.CrossEntropy().apply({}, logits, ids[:, 1:]), (state, {})


def share(tree):
    """The largest fraction of a tree's bytes that one device holds."""
    leaves = jax.tree.leaves(tree)
    held = sum(max(shard.data.nbytes for shard in x.addressable_shards) for x in leaves)
    return held / sum(x.nbytes for x in leaves)


def check_strategies():
    jax.config.update("jax_num_cpu_devices", 8)
    optimizer = optax.sgd(0.1, momentum=0.9)
    alone = toy.fit(MODEL, optimizer, loss, tokens)
    for kind in AxisType.Explicit, AxisType.Auto:
        line, grid = mesh_of(kind, data=8), mesh_of(kind, data=2, model=4)
        for name, mesh, rules, least, most in [
            ("data parallel", line, None, 1, 1),
            ("fully sharded", line, fnn.fully_sharded("data"), 1 / 8, 1.1 / 8),
            ("tensor parallel", grid, fnn.tensor_parallel("model"), 1 / 4, 1 / 2),
        ]:
            result = toy.fit(MODEL, optimizer, loss, tokens, mesh=mesh, rules=rules)
            losses = result.history.train["loss"], alone.history.train["loss"]
            np.testing.assert_allclose(*losses, rtol=1e-5)
            for got, wanted in zip(*map(jax.tree.leaves, (result.state, alone.state)), strict=True):
                np.testing.assert_allclose(got, wanted, atol=1e-5)
            assert least <= share(result.params) == share(result.opt_state) <= most, name
            print(kind.name, name, f"holds {share(result.params):.3f}")
    step = fnn.training.Step(MODEL, optimizer, loss, mesh=mesh_of(data=8), accumulate=2)
    program = step.lower(step.shapes(jax.random.key(0)), tokens(0)).compile().as_text()
    assert "all-reduce" in program and not re.search("all-gather|all-to-all", program)


@slow
def test_three_strategies_match_one_device_on_eight():
    assert toy.finish(toy.python(__file__, "check_strategies")).count("holds") == 6


@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=slow)])
def test_data_parallel_steps_gather_nothing(kind):
    step = fnn.training.Step(toy.NET, optax.adam(0.01), toy.loss, mesh=mesh_of(kind, data=4))
    program = step.lower(step.shapes(jax.random.key(0)), toy.batch(0)).compile().as_text()
    assert "all-reduce" in program and "all-gather" not in program


@slow
def test_a_run_moves_from_mesh_to_mesh(tmp_path):
    def fit(steps, **options):
        options |= {"accumulate": 2, "eval_batches": [toy.batch(99)], "trainable": "!norm/bias"}
        return toy.fit(toy.NET, optax.adam(0.01), steps=steps, **options)

    fit(2, checkpoints=tmp_path, mesh=mesh_of(data=4), rules=fnn.fully_sharded("data"))
    fit(4, checkpoints=tmp_path)
    grid, rules = mesh_of(AxisType.Auto, data=2, model=2), {"up/weight": jax.P(None, "model")}
    moved, alone = fit(6, checkpoints=tmp_path, mesh=grid, rules=rules), fit(6)
    assert share(moved.params["up"]) == share(moved.opt_state[0].mu["up"]) == 1 / 2
    np.testing.assert_allclose(moved.history.train["loss"], alone.history.train["loss"], rtol=1e-5)
    np.testing.assert_allclose(
        moved.history.eval["loss"][-1], alone.history.eval["loss"], rtol=1e-5
    )


@pytest.mark.parametrize("ambient", [False, pytest.param(True, marks=slow)])
def test_sharded_params_stay_as_they_lie(ambient):
    mesh = mesh_of(data=4)
    model = fnn.Repeat(fnn.Linear(4, 4), 2)
    places = fnn.shardings(model, mesh, {"weight": jax.P("data")})
    params, _ = model.init(jax.random.key(0), shardings=places)
    with jax.set_mesh(mesh if ambient else None):
        result = toy.fit(model, optax.adam(0.01), params=params)
    assert share(result.params["weight"]) == share(result.opt_state[0].nu["weight"]) == 1 / 4
    assert result.params["weight"].sharding == places["weight"]
    assert not any(x.is_deleted() for x in jax.tree.leaves(params))


@slow
def test_a_nan_on_a_mesh_is_traced_to_its_layer():
    model = fnn.Sequential(head=toy.LINE, root=fnn.Lambda(jax.numpy.sqrt))
    with pytest.raises(fnn.training.NonFiniteError, match=r"step 0\b.*root \(Lambda\)"):
        toy.fit(model, mesh=mesh_of(data=4), rules=fnn.fully_sharded("data"), accumulate=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": {"bias": jax.P("data")}}, "bias"),
        ({"batch_axes": "dta"}, "no axis 'dta'. Did you mean 'data'"),
        ({"accumulate": 4}, "multiple of 16"),
    ],
)
def test_what_does_not_fit_the_mesh_is_refused(options, message):
    with pytest.raises((fnn.ConfigError, fnn.ShapeError), match=message):
        step = fnn.training.Step(
            toy.LINE, optax.sgd(0.1), toy.loss, mesh=mesh_of(data=4), **options
        )
        step.lower(step.shapes(jax.random.key(0)), toy.batch(0))


def check_large_model():
    jax.config.update("jax_num_cpu_devices", 64)

    def loss(apply, params, state, ids, key):
        return apply(params, ids), (state, {})

    model, rules = fnn.Precision(large_model.LanguageModel(), "bfloat16"), fnn.fully_sharded("data")
    step = fnn.training.Step(model, optax.adamw(3e-4), loss, mesh=mesh_of(data=64), rules=rules)
    run, ids = step.shapes(jax.random.key(0)), jax.ShapeDtypeStruct((64, 2049), np.int32)
    memory = step.lower(run, ids).compile().memory_analysis()
    even = 3 * 4 * sum(x.size for x in jax.tree.leaves(run.params)) / 64  # with AdamW's moments
    assert 1.2e9 < even <= memory.argument_size_in_bytes < 1.01 * even
    print(memory.argument_size_in_bytes / 2**30, "GiB held,", memory.temp_size_in_bytes / 2**30)


@slow
def test_the_step_of_a_large_model_compiles_for_64_devices_from_shapes():
    assert "GiB held" in toy.finish(toy.python(__file__, "check_large_model"))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
