"""Greedy decoding beside transformers on PyTorch: `python -m benchmarks.decoding`.

`--peer` names another Python to run transformers in, for a JAX whose own has no PyTorch.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import numpy as np

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPT, NEW = 32, 33


def with_fnn(name):
    import fnn

    model, params, _ = fnn.pretrained.load(name)

    def times(ids):
        steps = fnn.generate_steps(model, params, ids, NEW, stop_tokens=())
        return [time.perf_counter() for _ in steps]

    return times


def with_transformers(name):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    class Clock(list):
        def put(self, tokens):
            self.append(time.perf_counter())

        def end(self):
            del self[0]  # the prompt

    def times(ids):
        ids, clock = torch.from_numpy(ids), Clock()
        options = {"min_new_tokens": NEW, "max_new_tokens": NEW, "pad_token_id": 0}
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
        return clock

    return times


def measure(library, name, batches):
    """For each batch size, seconds to the first token and between later ones, once compiled."""
    times, results = {"fnn": with_fnn, "transformers": with_transformers}[library](name), []
    for batch in batches:
        ids = np.random.default_rng(0).integers(1000, 30000, (batch, PROMPT))
        if library == "fnn" or not results:
            times(ids)
        start, stamps = time.perf_counter(), times(ids)
        results.append([stamps[0] - start, statistics.median(np.diff(stamps))])
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=" ".join(MODELS))
    parser.add_argument("--batches", nargs="*", type=int, default=range(1, 9))
    parser.add_argument("--peer", default=sys.executable)
    parser.add_argument("--only", help="measure one library, and print JSON")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure(args.only, MODELS[args.models[0]], args.batches)))
        return
    print("| Model | Batch | Tokens a second | Speed-up | First token, ms |\n" + "|---" * 5 + "|")
    for model in args.models:
        command = [
            "-m",
            "benchmarks.decoding",
            model,
            "--batches",
            *map(str, args.batches),
            "--only",
        ]
        ours, theirs = (
            json.loads(subprocess.check_output([python, *command, library]))
            for python, library in ((sys.executable, "fnn"), (args.peer, "transformers"))
        )
        for batch, *pair in zip(args.batches, ours, theirs, strict=True):
            firsts, steps = np.transpose(pair)
            rates, waits = ("{:.0f} / {:.0f}".format(*x) for x in (batch / steps, 1e3 * firsts))
            print(f"| {model} | {batch} | {rates} | {steps[1] / steps[0]:.2f}x | {waits} |")


if __name__ == "__main__":
    main()
