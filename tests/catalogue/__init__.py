"""Every layer, listed once. Each module here holds the `CASES` of one family."""

import dataclasses
import importlib
import pkgutil
from typing import Any

import jax
import numpy as np
import pytest


@dataclasses.dataclass(frozen=True)
class Draw:
    """An array that is drawn when a test needs it, as `sample(rng, shape)`."""

    sample: Any
    shape: tuple[int, ...]


def floats(*shape):
    return Draw(lambda rng, shape: rng.standard_normal(shape, np.float32), shape)


def uniform(low, high, *shape):
    return Draw(lambda rng, shape: rng.uniform(low, high, shape).astype(np.float32), shape)


def integers(high, *shape):
    return Draw(lambda rng, shape: rng.integers(high, size=shape, dtype=np.int32), shape)


def mask(*shape):
    return Draw(lambda rng, shape: rng.random(shape) < 0.3, shape)


class Case:
    """The arguments of `fnn.testing.check`. The batch is a multiple of 4, so that it shards.

    `tuned` says that a CPU runs a tuned path at this size. `slow` leaves the case to CI.
    """

    DECLARATIONS = ("mixes_examples", "output_dtype", "time_axis", "unused")

    def __init__(self, config, *inputs, tuned=False, slow=False, **keywords):
        self.config, self.tuned, self.slow = config, tuned, slow
        self.declared = {k: keywords.pop(k) for k in self.DECLARATIONS if k in keywords}
        self._given = inputs, keywords

    def draw(self):
        """`(inputs, side)`, the same each time."""
        rng = np.random.default_rng(0)
        return jax.tree.map(
            lambda x: x.sample(rng, x.shape) if isinstance(x, Draw) else x, self._given
        )


def cases():
    """All cases by name, such as "basic-Linear-1"."""
    found = {}
    for family in pkgutil.iter_modules(__path__):
        counts = {}
        for case in importlib.import_module(f"{__name__}.{family.name}").CASES:
            title = type(case.config).__name__
            counts[title] = counts.get(title, -1) + 1
            found[f"{family.name}-{title}-{counts[title]}"] = case
    return found


def each_case(keep=lambda case: True):
    """Runs a test of `case` over the catalogue."""
    params = [
        pytest.param(case, id=name, marks=[pytest.mark.slow] * case.slow)
        for name, case in cases().items()
        if keep(case)
    ]
    return pytest.mark.parametrize("case", params)
