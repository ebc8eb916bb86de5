"""Two processes on this machine's loopback. Run as a script, this file is one of them."""

import os
import re
import signal
import socket
import sys

import jax
import numpy as np
import optax
import pytest

import fnn
from tests import needs
from tests.training import toy

pytestmark = pytest.mark.slow


def test_the_example_trains_in_two_processes_and_resumes_in_one(tmp_path):
    needs.library("orbax.checkpoint")

    def example(name, processes, steps):
        options = tmp_path / name, "--processes", processes, "--steps", steps
        return toy.finish(toy.python("examples/two_processes.py", *options))

    assert "Loss after 5 steps, on 4 devices" in example("moved", 2, 5)
    assert os.listdir(tmp_path / "moved") == ["step-00000005.orbax"]
    moved, alone = example("moved", 1, 10), example("alone", 1, 10)
    assert "Resuming from step 5" in moved
    got, wanted = (float(re.search(r"2 devices: (\S+)", text)[1]) for text in (moved, alone))
    assert got == pytest.approx(wanted, rel=1e-4)


class Counting:
    """A loader whose state differs from process to process."""

    def __init__(self, signal_at=None):
        self.at, self.signal_at = 10**6 * jax.process_index(), signal_at

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        if self.at == self.signal_at:
            signal.raise_signal(signal.SIGINT)
        return toy.batch(self.at)

    def get_state(self):
        return self.at

    def set_state(self, state):
        self.at = state


def half(step):
    return {name: np.split(x, 2)[jax.process_index()] for name, x in toy.batch(step).items()}


def one_of_two(folder, address, index):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    local = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, int(index), **local)
    placed = {"mesh": jax.make_mesh((2,), ("data",)), "rules": fnn.fully_sharded("data")}
    optimizer = optax.adam(0.01)
    with pytest.raises(fnn.ConfigError, match="need mesh="):
        toy.fit()
    with pytest.raises(fnn.ConfigError, match="same rows to several processes"):
        toy.fit(batch_axes=(), **placed)

    # This run began in one process, and will end in one.
    options = {"checkpoints": f"{folder}/moved", "save_every": 1, "keep": 2}
    toy.fit(toy.NET, optimizer, batches=half, steps=6, eval_batches=[half(9)], **options, **placed)

    # Only the second process is interrupted. Both save, leave, and find their own place again.
    options = {"checkpoints": f"{folder}/stopped", **placed}
    with pytest.raises(KeyboardInterrupt):
        toy.fit(batches=Counting(signal_at=10**6 + 3), steps=99, **options)
    assert os.listdir(options["checkpoints"]) == ["step-00000004.orbax"]
    resumed = toy.fit(batches=Counting(), steps=7, **options)
    whole = toy.fit(batches=Counting(), steps=7, **placed)
    np.testing.assert_array_equal(resumed.history.train["loss"], whole.history.train["loss"])


def test_two_processes_take_over_a_run_and_stop_together(tmp_path):
    needs.library("orbax.checkpoint")

    def fit(steps, **options):
        return toy.fit(toy.NET, optax.adam(0.01), steps=steps, **options)

    fit(2, checkpoints=tmp_path / "moved")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    first, second = (toy.python(__file__, tmp_path, address, index) for index in range(2))
    try:
        assert "Resuming from step 2" in toy.finish(first)
        assert "Resuming" not in toy.finish(second)
    finally:
        second.kill()
    assert sorted(os.listdir(tmp_path / "moved")) == ["step-00000005.orbax", "step-00000006.orbax"]
    moved, alone = fit(8, checkpoints=tmp_path / "moved"), fit(8)
    np.testing.assert_allclose(moved.history.train["loss"], alone.history.train["loss"], rtol=1e-4)
    with pytest.raises(fnn.CheckpointError, match="state of 2 loader"):
        toy.fit(batches=Counting(), steps=9, checkpoints=tmp_path / "stopped")


if __name__ == "__main__":
    one_of_two(*sys.argv[1:])
