"""`fit` without checkpoints: batches, history, callbacks, progress and bad input."""

import collections
import io
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn.training import History, NonFiniteError, progress
from fnn.training.history import Table
from tests import needs
from tests.training import toy
from tests.training.toy import LINE


def descend(params, batches):
    """Plain gradient descent in float64: the losses, and the last weight."""
    weight, bias, losses = np.float64(params["weight"]), np.float64(params["bias"]), []
    for batch in batches:
        error = batch["x"] @ weight + bias - batch["y"]
        losses.append((error**2).mean())
        weight, bias = weight - 0.2 * batch["x"].T @ error / len(error), bias - 0.2 * error.mean()
    return losses, weight


def test_a_run_from_start_to_end(capsys):
    params, reports = LINE.init(jax.random.key(5))[0], []
    epoch = [toy.batch(0), toy.batch(1), toy.batch(2, rows=2)]

    def callback(report):
        reports.append((report.step, report.metrics, report.params))
        return 1  # not True

    options = {"eval_every": 3, "callback": callback, "callback_every": 5, "progress": True}
    result = toy.fit(batches=epoch, params=params, steps=7, eval_batches=epoch[:1], **options)
    losses, weight = descend(params, (epoch * 3)[:7])  # the caller's arrays are still whole
    np.testing.assert_allclose(result.params["weight"], weight, rtol=1e-5)
    train, evaluated = result.history.train, result.history.eval
    np.testing.assert_allclose(train["loss"], losses, rtol=1e-5)
    np.testing.assert_allclose(evaluated["loss"][:2], [losses[3], losses[6]], rtol=1e-5)
    assert (train["step"].tolist(), evaluated["step"].tolist()) == ([*range(7)], [3, 6, 7])
    assert [step for step, _, _ in reports] == [3, 5, 6, 7]
    _, metrics, kept = reports[0]
    assert metrics["loss"] == pytest.approx(np.average(losses[:3], weights=[8, 8, 2]))
    assert metrics["eval/loss"] == evaluated["loss"][0]
    np.testing.assert_allclose(kept["weight"], descend(params, epoch)[1], rtol=1e-5)
    log = capsys.readouterr().err
    assert "step 7/7  loss" in log and "step 3  eval  loss" in log
    assert "\x1b" not in log and "\r" not in log


def test_a_callback_stops_the_run():
    reports = []
    result = toy.fit(
        steps=50, callback=lambda r: reports.append(r) or r.step == 4, callback_every=2
    )
    assert result.step == result.history.train.rows == 4
    with pytest.raises(fnn.ConfigError, match="inside the callback"):
        _ = reports[0].params


def test_an_iterator_that_refills_one_buffer_and_then_runs_out():
    def loader():
        buffer = collections.UserDict(toy.batch(0))
        for step in range(6):
            for name, x in toy.batch(step).items():
                buffer[name][:] = x
            yield buffer

    with pytest.warns(UserWarning, match="ran out at step 6 of 9"):
        result = toy.fit(batches=loader(), steps=9)
    losses, _ = descend(LINE.init(jax.random.key(0))[0], map(toy.batch, range(6)))
    np.testing.assert_allclose(result.history.train["loss"], losses, rtol=1e-5)


@pytest.mark.slow
def test_a_pytorch_loader():
    torch = needs.library("torch")
    whole = toy.batch(0, rows=16)
    rows = [{name: x[row] for name, x in whole.items()} for row in range(16)]
    halves = [{name: x[start : start + 8] for name, x in whole.items()} for start in (0, 8)]
    toy.assert_same(toy.fit(batches=torch.utils.data.DataLoader(rows, 8)), toy.fit(batches=halves))


def test_a_nan_loss_stops_the_run_with_its_step_and_layer():
    model = fnn.Sequential(root=fnn.Lambda(jnp.sqrt), head=LINE)
    once = ({"x": np.full((2, 4), 2.5 - step), "y": np.ones((2, 1))} for step in range(9))
    with pytest.raises(NonFiniteError, match=r"nan at step 3\b.*root \(Lambda\): Sqrt") as caught:
        toy.fit(model, batches=once, steps=9)
    error = caught.value
    assert (error.step, error.batch["x"][0, 0]) == (3, -0.5)
    assert np.isfinite(error.run.params["head"]["weight"]).all()


@pytest.mark.parametrize("save_every", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_nan_gradient_is_traced_to_its_layer_by_a_replay(save_every, tmp_path):
    length = fnn.Lambda(fnn.register(lambda x: jnp.sqrt(x * x), "length"))
    model = fnn.Sequential(up=fnn.Linear(4, 1, bias=False), length=length)
    epoch = [toy.batch(step) for step in range(9)]
    epoch[5]["x"][0] = 0  # the loss is finite there, and its gradient is not
    options = {"checkpoints": tmp_path, "save_every": save_every} if save_every else {}
    with pytest.raises(NonFiniteError, match=r"step 6\b.*length \(Lambda\).*backward") as caught:
        toy.fit(model, batches=epoch, steps=9, **options)
    assert caught.value.parameters == ["up/weight"]


@pytest.mark.slow
def test_a_nan_in_the_data_is_named():
    def batches(step):
        return toy.batch(step) | ({"y": np.full((8, 1), np.nan)} if step == 3 else {})

    with pytest.raises(NonFiniteError, match=r"step 3\b.*y of argument batch"):
        toy.fit(batches=batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps"),
        ({"steps": 1e3 + 0.5}, "steps"),
        ({"accumulate": 0}, "accumulate"),
        ({"save_every": 0}, "save_every"),
        ({"checkpoints": "gs://bucket/run"}, "local or mounted folder"),
        ({"checkpoints": True}, "local or mounted folder"),
        ({"keep": 0}, "keep"),
        ({"key": 0}, "wanted one key"),
        ({"model": LINE.apply}, "wanted an fnn.Config"),
        ({"optimizer": optax.adam}, "wanted an optimizer"),
        ({"batches": toy.batch(0)}, "wanted a function of the step or an iterable"),
        ({"batches": (np.ones((2, 4)), np.ones(2))}, "put it in a list"),
        ({"batches": lambda: toy.batch(0)}, r"a function of \(step\)"),
        ({"callback": lambda step, metrics: None}, r"a function of \(report\)"),
        ({"loss": fnn.Mse()}, r"a function of \(apply, params, state, batch, key\)"),
        ({"eval_batches": np.ones((2, 4))}, "wanted a list of batches"),
        ({"batches": []}, "batches is empty"),
        ({"batches": [{"text": "abc"}]}, "wanted only arrays"),
        ({"eval_batches": iter([])}, "more than once"),
        ({"trainable": "wieght"}, "matches nothing.*'weight'"),
        ({"trainable": []}, "nothing to train"),
        ({"params": {"weight": np.ones((4, 1))}}, "missing from params: bias"),
        ({"params": {"weight": np.ones((4, 1)), "bias": np.full(1, np.inf)}}, "not finite.*bias"),
        ({"rules": {"weight": jax.P("data")}}, "need mesh="),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        toy.fit(**options)


def recorded(name, rows=3):
    columns = {"step": np.arange(rows), "loss": np.full(rows, 0.5), "weight": np.ones(rows)}
    return History(Table(columns | {name: np.arange(rows)}))


def show(history):
    shown = progress.Progress(6, True)
    with shown.running(0):
        shown.update(history)


def test_a_terminal_gets_a_bar_and_a_name_stays_text(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    show(recorded("[red]\x1b[2J"))
    assert "━" in terminal.getvalue()
    assert r"step 3/6  loss 0.5  [red]\x1b[2J 1" in terminal.getvalue()


def test_a_notebook_gets_one_display_and_a_name_stays_text(monkeypatch):
    display, updates = needs.library("IPython.display"), []
    handle = types.SimpleNamespace(update=lambda data, raw: updates.append(data["text/html"]))
    monkeypatch.setattr(display, "display", lambda *_, **__: handle)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    show(recorded("<b>"))
    text = '<span style="white-space: pre-wrap">step 3/6  loss 0.5  &lt;b&gt; 1</span>'
    assert updates == [f'<progress value="3" max="6"></progress> {text}']


@pytest.mark.slow
def test_a_history_plots_itself():
    needs.library("matplotlib")
    history = recorded(r"$\oops$", rows=1000)
    history.eval.append({"step": 1000, "loss": 0.25, "weight": 1})
    figure = history.plot()
    figure.savefig(io.BytesIO())
    loss, other = figure.axes
    assert loss.lines[1].get_xydata().tolist() == [[1000, 0.25]]
    np.testing.assert_array_equal(*other.lines[0].get_data())  # the metric is the step itself
