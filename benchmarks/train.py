"""Eight workloads beside Flax, Equinox and PyTorch: `python -m benchmarks.train [workload ...]`."""

import argparse
import dataclasses
import statistics

import numpy as np

from benchmarks import runs, timing, workloads

PEERS = {"JAX peers": ("Flax", "Equinox"), "PyTorch": ("PyTorch",)}
INFERENCE_LENGTH = 128  # at most; 32 rows of gpt's full logits would take 2 GB


def speed_up(results, peers, field="seconds"):
    """The best of the peers over fnn, or None if none of them ran."""
    best = min((getattr(results[name], field) for name in peers if name in results), default=None)
    return best and best / getattr(results["fnn"], field)


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def each(results, field, unit):
    values = [getattr(result, field) for result in results.values()]
    return " / ".join(f"{float(f'{x * unit:.3g}'):g}" for x in values if x is not None)


def ratio(value):
    return f"{value:.2f}x" if value else ""


def table(cases, mode, libraries):
    """Prints each case's row as it is measured, then the geometric means."""
    columns = [(peers, "seconds") for peers in PEERS.values()] + [
        (PEERS["JAX peers"], "first_seconds")
    ]
    titles = ["Step, ms", "First step, s", "Peak, MB", "Temporaries, MB"]
    row("Workload", *(f"On {name}" for name in PEERS), "First step, on JAX peers", *titles)
    row(*["---"] * 8)
    measured = {}
    for name, w in cases.items():
        results = measured[name] = runs.compare(w, mode, libraries)
        cells = map(each, [results] * 4, runs.Result._fields, [1e3, 1, 1e-6, 1e-6])
        row(name, *(ratio(speed_up(results, *column)) for column in columns), *cells)
    ratios = [[speed_up(results, *column) for results in measured.values()] for column in columns]
    means = [ratio(all(values) and statistics.geometric_mean(values)) for values in ratios]
    row("Geometric mean", *means, *[""] * 4)
    return measured


def chart(measured, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 3), layout="constrained")
    peers = [name for name in next(iter(measured.values())) if name != "fnn"]
    places, width = np.arange(len(measured)), 0.8 / len(peers)
    for index, peer in enumerate(peers):
        heights = [speed_up(results, [peer]) for results in measured.values()]
        bars = axes.bar(places - 0.4 + (index + 0.5) * width, heights, width, label=peer)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xticks=places, xticklabels=measured, ylabel="Their step time over fnn's")
    axes.set_title(timing.machine(), fontsize=9)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def for_inference(w, batch):
    lengths = {"length": min(w.length, INFERENCE_LENGTH)} if hasattr(w, "length") else {}
    return dataclasses.replace(w, batch=batch, **lengths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=" ".join(workloads.LISTED))
    parser.add_argument("--long", action="store_true", help="long bfloat16 transformers, for a GPU")
    parser.add_argument("--seed", type=int, help="draw other sizes from this seed")
    parser.add_argument("--scale", type=int, default=1, help="multiply the batch by this")
    parser.add_argument("--inference", action="store_true", help="forward only, at batch 1 and 32")
    parser.add_argument(
        "--peers", nargs="*", default=runs.INSTALLED[1:], choices=runs.INSTALLED[1:]
    )
    parser.add_argument("--chart", help="where to save a chart")
    args = parser.parse_args()
    sizes = workloads.LISTED if args.seed is None else workloads.drawn(args.seed)
    if args.long:
        sizes, args.peers = workloads.LONG, ["Flax"]
    cases = {
        n: dataclasses.replace(sizes[n], batch=sizes[n].batch * args.scale)
        for n in args.names or sizes
    }
    if args.inference:
        cases = {f"{n}, {b}": for_inference(w, b) for n, w in cases.items() for b in (1, 32)}
    libraries = ["fnn", *args.peers]
    print(f"{timing.machine()}. Each cell: {' / '.join(libraries)}\n")
    measured = table(cases, "inference" if args.inference else "training", libraries)
    if args.seed is not None:
        print("", *(f"{name}: {w}" for name, w in cases.items()), sep="\n")
    if args.chart:
        chart(measured, args.chart)


if __name__ == "__main__":
    main()
