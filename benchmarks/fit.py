"""`fit` beside a hand-written jitted loop, on a small MLP: `python -m benchmarks.fit`."""

import functools
import statistics
import time

import jax
import numpy as np
import optax

import fnn
from benchmarks import timing

MODEL = fnn.Sequential(
    fnn.Linear(784, 512), fnn.Relu(), fnn.Linear(512, 512), fnn.Relu(), fnn.Linear(512, 10)
)
OPTIMIZER, BATCH = optax.adamw(1e-4), 128
STEPS, ROUNDS = 50, 20


def loss(apply, params, state, batch, key):
    return fnn.CrossEntropy().apply({}, apply(params, batch[0]), batch[1]), (state, {})


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(params, opt_state, batch):
    value, grads = jax.value_and_grad(lambda p: loss(MODEL.apply, p, {}, batch, None)[0])(params)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, value


def compare(data):
    """Seconds a step of each. The hand-written loop takes its turns inside `fit`'s callback."""
    key, ours, theirs, began = jax.random.key(0), [], [], None
    params, _ = MODEL.init(key)
    opt_state = OPTIMIZER.init(params)

    def by_hand(report):
        nonlocal params, opt_state, began
        if began:
            ours.append(time.perf_counter() - began)
        start = time.perf_counter()
        for index in range(report.step - STEPS, report.step):
            params, opt_state, _ = step(params, opt_state, data[index % len(data)])
        jax.block_until_ready(params)
        if began:
            theirs.append(time.perf_counter() - start)
        began = time.perf_counter()

    options = {"steps": STEPS * (ROUNDS + 1), "callback": by_hand, "callback_every": STEPS}
    result = fnn.training.fit(MODEL, OPTIMIZER, loss, data, key=key, **options)
    np.testing.assert_allclose(result.params["4"]["bias"], params["4"]["bias"], atol=1e-3)
    return statistics.median(ours) / STEPS, statistics.median(theirs) / STEPS


def main():
    rng = np.random.default_rng(0)
    images = rng.standard_normal((64, BATCH, 784), np.float32)
    data = list(zip(images, rng.integers(10, size=(64, BATCH), dtype=np.int32), strict=True))
    results = {"NumPy": compare(data), "On the device": compare(jax.device_put(data))}
    print(
        timing.machine(), "\n\n| Batches | fit, ms a step | By hand | Ratio |\n" + "|---" * 4 + "|"
    )
    for name, (ours, theirs) in results.items():
        print(f"| {name} | {1e3 * ours:.3f} | {1e3 * theirs:.3f} | {ours / theirs:.3f} |")


if __name__ == "__main__":
    main()
