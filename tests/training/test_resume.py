"""`fit` with checkpoints, within one process."""

import errno
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn.training import NonFiniteError
from tests import needs
from tests.training import toy
from tests.training.toy import LINE, NET

slow = pytest.mark.slow


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_longer_run_goes_on_bit_for_bit(tmp_path, capsys):
    def fit(steps, **options):
        return toy.fit(NET, optax.adam(0.01), batches=toy.Shuffled(), steps=steps, **options)

    options = {"checkpoints": tmp_path, "save_every": 2, "keep": 2}
    fit(7, **options)
    assert names(tmp_path) == ["step-00000006.safetensors", "step-00000007.safetensors"]
    whole = fit(12)
    toy.assert_same(fit(12, **options), whole)
    assert "Resuming from step 7" in capsys.readouterr().err
    toy.assert_same(fit(12, **options), whole)
    assert "No steps are left" in capsys.readouterr().err
    model, params, state = fnn.load(tmp_path / "step-00000012.safetensors")
    assert model == NET
    jax.tree.map(np.testing.assert_array_equal, (params, state), (whole.params, whole.state))


class WithStateDict:
    """PyTorch's protocol: the loader has the state, and its next iterator starts from it."""

    def __init__(self):
        self.at, self.drawn = 0, 0

    def __iter__(self):
        while self.at < 3:
            self.at, self.drawn = self.at + 1, self.drawn + 1
            yield toy.batch(self.at)
        self.at = 0

    def state_dict(self):
        return {"workers": {0: (self.at, 2**100)}}

    def load_state_dict(self, state):
        self.at, large = state["workers"][0]
        assert large == 2**100


class WithGetState:
    """Grain's protocol: the iterator has the state."""

    def __init__(self):
        self.at, self.drawn = 0, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at, self.drawn = self.at + 1, self.drawn + 1
        return toy.batch(self.at)

    def get_state(self):
        return bytes([self.at])

    def set_state(self, state):
        [self.at] = state


class WithTensor(WithStateDict):
    def state_dict(self):
        return {"at": needs.library("torch").tensor([self.at])}

    def load_state_dict(self, state):
        assert needs.library("torch").is_tensor(state["at"])
        self.at = state["at"].item()


@pytest.mark.parametrize(
    "loader",
    [WithStateDict, pytest.param(WithGetState, marks=slow), pytest.param(WithTensor, marks=slow)],
)
def test_a_loader_with_state_is_restored_and_not_replayed(loader, tmp_path):
    toy.fit(batches=loader(), steps=5, checkpoints=tmp_path)
    resumed = toy.fit(batches=(second := loader()), steps=8, checkpoints=tmp_path)
    toy.assert_same(resumed, toy.fit(batches=loader(), steps=8))
    assert second.drawn == 3
    with pytest.raises(fnn.CheckpointError, match="holds a loader's state"):
        toy.fit(steps=9, checkpoints=tmp_path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    toy.fit(LINE, optax.adam(0.01), checkpoints=(folder := tmp_path_factory.mktemp("run")))
    return folder


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": LINE.w_scale(2)}, "model"),
        ({"key": jax.random.key(1)}, "key"),
        ({"trainable": "bias"}, "trainable set"),
        ({"optimizer": optax.sgd(0.01)}, "optimizer structure"),
        ({"optimizer": optax.adamw(0.01)}, "optimizer structure"),
        ({"params": LINE.init(jax.random.key(0), dtype=jnp.bfloat16)[0]}, "type of parameter"),
    ],
)
def test_the_folder_of_another_run_is_refused_and_left_alone(saved, change, cause):
    before = {path: path.read_bytes() for path in saved.iterdir()}
    with pytest.raises(fnn.CheckpointError, match=f"another {cause}"):
        toy.fit(**{"optimizer": optax.adam(0.01), "steps": 8, "checkpoints": saved} | change)
    assert {path: path.read_bytes() for path in saved.iterdir()} == before


def test_an_iterator_too_short_to_skip_is_refused(saved):
    with pytest.raises(fnn.ConfigError, match="ran out before the 4"):
        toy.fit(LINE, optax.adam(0.01), batches=iter([0]), steps=8, checkpoints=saved)


def test_a_file_that_is_no_whole_checkpoint_of_a_run_is_refused(saved, tmp_path):
    path = tmp_path / "step-00000004.safetensors"
    path.write_bytes((saved / path.name).read_bytes()[:-9])
    with pytest.raises(fnn.CheckpointError, match=path.name):
        toy.fit(LINE, optax.adam(0.01), checkpoints=tmp_path)
    fnn.save(path, LINE, LINE.init(jax.random.key(0))[0])
    with pytest.raises(fnn.CheckpointError, match=path.name):
        toy.fit(LINE, optax.adam(0.01), checkpoints=tmp_path)


def test_a_model_that_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    model = fnn.Sequential(LINE, fnn.Lambda(lambda x: x))
    with pytest.raises(fnn.ConfigError, match="cannot save"):
        toy.fit(model, batches=lambda step: pytest.fail("it began"), checkpoints=tmp_path)


@pytest.mark.parametrize("fault", [{"eval_batches": []}, {"callback": lambda report: int("x")}])
def test_a_failing_evaluation_or_callback_loses_no_step(tmp_path, fault):
    with pytest.raises(ValueError, match=r"no batches|invalid literal"):
        toy.fit(checkpoints=tmp_path, **fault)
    assert names(tmp_path) == ["step-00000004.safetensors"]


@slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    toy.fit(steps=2, checkpoints=tmp_path, keep=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        toy.fit(checkpoints=tmp_path, keep=1)
    assert names(tmp_path) == ["step-00000002.safetensors"]
    toy.assert_same(toy.fit(checkpoints=tmp_path), toy.fit())


@pytest.mark.parametrize("save_every", [1, pytest.param(2, marks=slow)])
def test_a_nan_parameter_is_never_saved(tmp_path, save_every):
    optimizer = optax.sgd(lambda count: jnp.where(count == 2, jnp.nan, 0.1))
    with pytest.raises(NonFiniteError, match=r"step 3\b.*not finite.*step 2.*bias, weight"):
        toy.fit(LINE, optimizer, checkpoints=tmp_path, save_every=save_every)
    assert names(tmp_path)[-1] == "step-00000002.safetensors"


@pytest.mark.parametrize("loader_dies", [False, pytest.param(True, marks=slow)])
def test_ctrl_c_saves_before_leaving(tmp_path, loader_dies):
    def batches(step):
        if step == 2:
            signal.raise_signal(signal.SIGINT)
            assert not loader_dies
        return toy.batch(step)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            toy.fit(batches=batches, steps=99, checkpoints=tmp_path)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert names(tmp_path) == [f"step-0000000{3 - loader_dies}.safetensors"]
