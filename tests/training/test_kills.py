"""A run in a process of its own, ended by signals. This file is also that process."""

import os
import random
import signal
import sys
import threading
import time

import jax
import numpy as np
import optax
import pytest

import fnn
from tests.training import toy

pytestmark = pytest.mark.slow
STEPS, KILLS = 400, 20


def train(folder, source, end, seed):
    """Trains, and is killed a few steps on: after a random delay, or within a save."""
    rng, steps_run = random.Random(seed), 0
    fatal_step = rng.randint(1, 6)

    def kill(*_):
        os.kill(os.getpid(), signal.SIGTERM if end == "terminate" else signal.SIGKILL)

    def callback(report):
        nonlocal steps_run
        steps_run += 1
        if end == "saving" and steps_run == fatal_step:
            setattr(os, rng.choice(["fsync", "replace"]), kill)
        elif end != "never" and steps_run == fatal_step:
            threading.Timer(rng.uniform(0, 0.02), kill).start()
        elif end != "never" and steps_run == STEPS // KILLS - 1:
            kill()  # or a quick machine could finish the run before its last kill

    batches = toy.batch if source == "function" else toy.Shuffled()
    options = {"steps": STEPS, "checkpoints": folder, "save_every": 3, "callback_every": 1}
    toy.fit(toy.NET, optax.adam(0.01), batches=batches, callback=callback, **options)


def save_a_large_file(folder):
    fnn.save_arrays(f"{folder}/large", {"weight": np.ones(100_000_000, np.float32)})


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    cache = tmp_path_factory.mktemp("compiled")
    return lambda *arguments: toy.python(__file__, *arguments, cache=cache)


def assert_ends_as_one_run_does(start, folder, source):
    assert "Resuming from step" in toy.finish(start(folder / "killed", source, "never", 0))
    toy.finish(start(folder / "whole", source, "never", 0))
    last = f"step-{STEPS:08}.safetensors"
    killed, whole = (fnn.load_arrays(folder / name / last) for name in ("killed", "whole"))
    jax.tree.map(np.testing.assert_array_equal, killed, whole)
    assert sorted(os.listdir(folder / "killed")) == sorted(os.listdir(folder / "whole"))


@pytest.mark.parametrize("source", ["function", "iterable"])
def test_a_run_killed_at_random_moments_ends_bit_for_bit(start, tmp_path, source):
    drafts = set()
    for index in range(KILLS):
        end = "saving" if index % 3 == 1 else "any"
        toy.finish(start(tmp_path / "killed", source, end, f"{source}{index}"), -signal.SIGKILL)
        drafts.update((tmp_path / "killed").glob(".*.tmp"))
    assert len(drafts) >= 5  # each is a save that was cut short
    assert_ends_as_one_run_does(start, tmp_path, source)


def test_a_kill_while_the_file_is_written_leaves_nothing_behind_for_good(start, tmp_path):
    def files():
        return [name for _, _, names in os.walk(tmp_path) for name in names]

    process = start(tmp_path)
    while process.poll() is None and len(files()) < 2:  # our draft, and safetensors' own
        time.sleep(0.001)
    process.kill()
    toy.finish(process, -signal.SIGKILL)
    toy.fit(checkpoints=tmp_path)
    assert os.listdir(tmp_path) == ["step-00000004.safetensors"]


def test_sigterm_saves_before_leaving(start, tmp_path):
    output = toy.finish(start(tmp_path / "killed", "function", "terminate", 0), -signal.SIGTERM)
    newest = max((tmp_path / "killed").iterdir())
    assert f"Stopped at step {int(newest.stem.removeprefix('step-'))}," in output
    assert_ends_as_one_run_does(start, tmp_path, "function")


if __name__ == "__main__":
    (train if sys.argv[2:] else save_a_large_file)(*sys.argv[1:])
