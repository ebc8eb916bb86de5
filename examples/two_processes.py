"""Trains a fully sharded model across two processes of this machine, and resumes it in one.

python examples/two_processes.py runs/two --processes 2 --steps 20
python examples/two_processes.py runs/two --processes 1 --steps 40
"""

import argparse
import multiprocessing
import signal
import socket
import sys

import jax
import numpy as np
import optax

import fnn

BATCH, DEVICES = 32, 2  # the rows of all processes together; the devices of each

MODEL = fnn.Sequential(
    fnn.Linear(8, 64, bias=False),
    fnn.BatchNorm(64),
    fnn.Relu(),
    fnn.Dropout(0.1),
    fnn.Linear(64, 1),
)


def loss(apply, params, state, batch, key):
    y, state = apply(params, batch["x"], state=state, key=key)
    return fnn.Mse().apply({}, y, batch["y"]), (state, {})


def batches(step):
    """This process's part of the step's batch."""
    x = np.random.default_rng(step).standard_normal((BATCH, 8), np.float32)
    x = np.split(x, jax.process_count())[jax.process_index()]
    return {"x": x, "y": np.abs(x).mean(-1, keepdims=True)}


def train(options, address=None, index=0):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    if address:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        # On a cluster, jax.distributed.initialize() finds all of these by itself.
        jax.distributed.initialize(
            address,
            options.processes,
            index,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    result = fnn.training.fit(
        MODEL,
        optax.adamw(1e-2),
        loss,
        batches,
        key=jax.random.key(0),
        steps=options.steps,
        mesh=jax.make_mesh((jax.device_count(),), ("data",)),
        rules=fnn.fully_sharded("data"),
        checkpoints=options.folder,
    )
    if index == 0:
        last = result.history.train["loss"][-1]
        print(f"Loss after {result.step} steps, on {jax.device_count()} devices: {last:.6f}")


def launch(options):
    """Stands in for a cluster's scheduler: starts each process, and waits for them all."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    spawn = multiprocessing.get_context("spawn").Process
    processes = [spawn(target=train, args=(options, address, i)) for i in range(options.processes)]
    for process in processes:
        process.start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches them too, and they save
    signal.signal(signal.SIGTERM, lambda *_: processes[0].terminate())
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where the checkpoints go")
    parser.add_argument("--processes", type=int, choices=[1, 2], default=2)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    (train if options.processes == 1 else launch)(options)
