"""`Step`: the update, accumulation, freezing and evaluation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn.training import Step
from tests.training import toy
from tests.training.toy import LINE, NET

KEY = jax.random.key(0)


def close(got, wanted):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6), got, wanted)


def test_steps_equal_a_loop_written_by_hand():
    optimizer = optax.adam(0.01)

    @jax.jit
    def by_hand(params, state, opt_state, batch, index):
        apply, key = NET.apply.with_options(train=True), jax.random.fold_in(KEY, index)
        grads, (state, _) = jax.grad(toy.loss, 1, has_aux=True)(apply, params, state, batch, key)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), state, opt_state

    step, params = Step(NET, optimizer, toy.loss), NET.init(KEY)[0]
    run, wanted = step.start(KEY), (params, NET.init_state(), optimizer.init(params))
    for index in range(3):
        run, metrics = step(run, toy.batch(index))
        wanted = by_hand(*wanted, toy.batch(index), index)
    close((run.params, run.state, run.opt_state), wanted)
    assert (run.step, metrics["weight"], set(metrics)) == (3, 8, {"loss", "weight", "bias"})


@pytest.mark.parametrize("backend", ["cpu", "gpu"])  # one branches, and the other selects
def test_a_loss_that_is_not_finite_halts_the_run_and_keeps_its_arrays(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    step = Step(NET, optax.adam(0.01), toy.loss)
    run, _ = step(step.start(KEY), toy.batch(0))
    before = jax.tree.map(np.array, (run.params, run.state, run.opt_state))
    for batch in toy.batch(1) | {"y": np.full((8, 1), np.nan, np.float32)}, toy.batch(2):
        run, metrics = step(run, batch)
        assert run.halted and run.step == 1 and np.isnan(metrics["loss"])
        jax.tree.map(np.testing.assert_array_equal, (run.params, run.state, run.opt_state), before)


def padded_loss(apply, params, state, batch, key):
    error = jnp.where(batch["real"], apply(params, batch["x"])[..., 0] - batch["y"], 0)
    count = batch["real"].sum()
    return batch["gain"] * (error**2).sum() / count, (state, {"weight": count})


@pytest.mark.parametrize("accumulate", [1, 3])
def test_accumulated_gradients_equal_the_whole_batchs_on_uneven_rows(accumulate):
    rng = np.random.default_rng(0)
    real = np.arange(5) < np.array([5, 1, 0, 4, 2, 0])[:, None]  # the third part is all padding
    x, y = rng.standard_normal((6, 5, 4), np.float32), rng.standard_normal((6, 5), np.float32)
    step = Step(LINE, optax.sgd(1.0), padded_loss, accumulate=accumulate)
    before = jax.device_get(LINE.init(KEY)[0])
    run, metrics = step(step.start(KEY), {"x": x, "y": y, "real": real, "gain": 0.5})
    error = (x[real].astype(float) @ before["weight"] + before["bias"])[:, 0] - y[real]
    close(before["weight"] - run.params["weight"], (error @ x[real])[:, None] / 12)
    close(metrics, {"loss": (error**2).mean() / 2, "weight": 12})


@pytest.mark.slow
def test_each_part_of_a_batch_has_its_own_key_and_the_state_of_the_one_before():
    def loss(apply, params, state, batch, key):
        value, (state, _) = toy.loss(apply, params, state, batch, key)
        draw = jax.random.uniform(key)
        return value, (state, {"draw": draw, "square": draw**2})

    step = Step(fnn.BatchNorm(4, momentum=0.5), optax.sgd(0.1), loss, accumulate=2)
    x = toy.batch(0)["x"]
    run, metrics = step(step.start(KEY), {"x": x, "y": x})
    close(run.state["running_mean"], x[::2].mean(0) / 4 + x[1::2].mean(0) / 2)
    assert metrics["square"] - metrics["draw"] ** 2 > 1e-6


@pytest.mark.slow
def test_bfloat16_gradients_are_summed_in_float32():
    def loss(apply, params, state, batch, key):
        return (params["bias"] * batch).mean(), (state, {})

    step = Step(LINE, optax.sgd(1.0), loss, accumulate=1024)
    params = jax.tree.map(jnp.zeros_like, LINE.init(KEY, dtype=jnp.bfloat16)[0])
    run, _ = step(step.start(KEY, params), jnp.ones(1024, jnp.bfloat16))
    assert (run.params["bias"].dtype, run.params["bias"][0]) == (jnp.bfloat16, -1)


def test_frozen_parameters_escape_weight_decay_and_have_no_optimizer_state():
    step = Step(LINE, optax.adamw(0.1, weight_decay=0.5), toy.loss, trainable="bias")
    params = LINE.init(KEY)[0]
    run, _ = step(step.start(KEY, params), toy.batch(0))
    np.testing.assert_array_equal(run.params["weight"], LINE.init(KEY)[0]["weight"])
    assert run.params["bias"] != params["bias"]
    assert set(run.opt_state[0].mu) == {"bias"}


def test_evaluation_weights_batches_and_ignores_train_true():
    def loss(apply, params, state, batch, key):
        return toy.loss(apply.with_options(train=True), params, state, batch, key)

    step = Step(fnn.Sequential(LINE, fnn.Dropout(0.5)), optax.sgd(0.1), loss)
    run, whole = step.start(KEY), toy.batch(0)
    parts = [{name: x[rows] for name, x in whole.items()} for rows in (slice(7), slice(7, 8))]
    line = jax.device_get(run.params["0"])
    error = whole["x"] @ line["weight"] + line["bias"] - whole["y"]
    close(step.evaluate(run, parts), {"loss": (error**2).mean(), "bias": error.mean(), "weight": 8})


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.inject_hyperparams(optax.adam)(0.01),
        optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.sgd(0.1)),
        optax.chain(optax.adam(0.01), optax.contrib.reduce_on_plateau()),
        optax.contrib.schedule_free_adamw(0.01),
        optax.MultiSteps(optax.sgd(0.1), 2),
        optax.partition(
            {"a": optax.adam(0.01), "b": optax.adafactor(0.01)}, {"weight": "a", "bias": "b"}
        ),
    ],
    ids=["hyperparams", "noise", "plateau", "schedule_free", "multi_steps", "partition"],
)
def test_optimizers_of_every_kind_train_and_resume(optimizer, tmp_path):
    params = LINE.init(KEY)[0]
    toy.fit(LINE, optimizer, params=params, steps=3, checkpoints=tmp_path)
    resumed = toy.fit(LINE, optimizer, params=params, steps=6, checkpoints=tmp_path)
    whole = toy.fit(LINE, optimizer, params=params, steps=6)
    np.testing.assert_array_equal(resumed.params["weight"], whole.params["weight"])
    assert (whole.params["weight"] != params["weight"]).all()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda y: y.mean(), r"wanted \(loss, \(state, metrics\)\)"),
        (lambda y: (y, ({}, {})), r"float32\[8, 1\] as 'loss', wanted one number"),
        (lambda y: (y.mean(), ({}, {"y": y})), "as 'y', wanted one number"),
        (lambda y: (y.mean(), ({}, {"step": 1})), "a name other than"),
        (lambda y: (y.mean(), ({"accuracy": y.mean()}, {})), "a state of shapes"),
    ],
)
def test_a_loss_of_the_wrong_form_is_refused(result, message):
    step = Step(LINE, optax.sgd(0.1), lambda apply, params, _, x, key: result(apply(params, x)))
    with pytest.raises((fnn.ConfigError, fnn.ShapeError), match=message):
        step.lower(step.shapes(KEY), toy.batch(0)["x"])


def test_a_batch_that_cannot_be_split_is_refused():
    step = Step(LINE, optax.sgd(0.1), toy.loss, accumulate=3)
    with pytest.raises(fnn.ShapeError, match=r"float32\[8, 4\].*multiple of 3"):
        step(step.shapes(KEY), toy.batch(0))
