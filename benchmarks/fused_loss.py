"""`LinearCrossEntropy` beside the unfused pair: `python -m benchmarks.fused_loss`."""

import argparse
import functools

import jax
import optax

import fnn
from benchmarks import timing


def stock(params, x, labels):
    logits = x @ params["weight"] + params["bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--classes", type=int, default=50000)
    parser.add_argument("--d-input", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    keys = jax.random.split(jax.random.key(0), 3)
    params, fused = fnn.LinearCrossEntropy(args.d_input, args.classes).init(keys[0])
    x = jax.random.normal(keys[1], (args.tokens, args.d_input))
    labels = jax.random.randint(keys[2], (args.tokens,), 0, args.classes)

    def unfused(params, x, labels):
        logits = fnn.Linear(args.d_input, args.classes).apply(params, x)
        return fnn.CrossEntropy().apply({}, logits, labels)

    print(timing.machine(), f"\n{args.tokens} tokens of {args.d_input}, {args.classes} classes\n")
    print("| Forward and backward | Seconds | Temporaries, MB |\n" + "|---" * 3 + "|")
    losses = {"LinearCrossEntropy": fused, "Linear, CrossEntropy": unfused, "Stock JAX": stock}
    for name, loss in losses.items():
        step = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(params, x, labels).compile()
        seconds = timing.median_seconds(functools.partial(step, params, x, labels), 0, args.repeats)
        megabytes = step.memory_analysis().temp_size_in_bytes / 1e6
        print(f"| {name} | {seconds:.2f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
