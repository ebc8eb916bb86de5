"""How every benchmark here measures."""

import concurrent.futures
import math
import multiprocessing
import os
import pathlib
import re
import statistics
import sys
import time

import jax

# Several processes take turns on one GPU, so none may claim most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def median_seconds(call, budget=1.0, least=3):
    """The median time of `call()` over about `budget` seconds, after a warm-up."""
    jax.block_until_ready(call())
    times, end = [], time.perf_counter() + budget
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(calls, rounds=5, budget=0.2):
    """Median seconds of each call. They take turns, so that a noisy machine slows all alike."""
    times = [[median_seconds(call, budget) for call in calls] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def resident(kind="VmHWM"):
    """Bytes of this process in memory, at their peak or, with "VmRSS", now. NaN except on Linux.

    `ru_maxrss` would not do: a new process starts with its parent's.
    """
    if sys.platform != "linux":
        return math.nan
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", status)[1])


def new_process():
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def machine():
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores"
