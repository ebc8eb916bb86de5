"""Each layer beside stock JAX and PyTorch: `python -m benchmarks.layers [word ...]`."""

import argparse
import importlib
import pkgutil

import jax

from benchmarks import layers, timing


def cases(words):
    for family in pkgutil.iter_modules(layers.__path__):
        if family.name != "__main__":
            for case in importlib.import_module(f"benchmarks.layers.{family.name}").CASES:
                if any(word == family.name or word in case.name for word in words):
                    yield case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="a family, or part of a case's name")
    words = parser.parse_args().words
    print(timing.machine(), end="\n\n")
    print("| Layer | Input | fnn, ms | Speed-up on stock JAX | On PyTorch |\n" + "|---" * 5 + "|")
    for case in cases(words):
        for inputs in map(layers.draw, case.sizes):
            ours, *peers = layers.compare(case, inputs)
            ratios = [f"{seconds / ours:.2f}x" for seconds in peers] + [""] * (2 - len(peers))
            shape = "x".join(map(str, jax.tree.leaves(inputs)[0].shape))
            print(
                f"| {case.name} | {shape} | {1e3 * ours:.3g} | {' | '.join(ratios)} |", flush=True
            )


if __name__ == "__main__":
    main()
