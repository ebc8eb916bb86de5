"""Files that every later release must open, and the names and shapes that checkpoints rely on."""

import pathlib
import re

from fnn.core.parts import Param, State
from tests.catalogue import cases

FOLDER = pathlib.Path(__file__).parent
PINS = FOLDER / "parameters.txt"


def arrays_of(config):
    kinds = {"params": Param, "state": State}
    return sorted(
        f"{name}/{'/'.join(leaf.path)} {list(leaf.shape)}"
        for name, kind in kinds.items()
        for leaf in config._leaves(kind)
    )


def catalogued():
    """The arrays of each small catalogue layer that has any, by its constructor call."""
    configs = (case.config for case in cases().values() if not case.slow)
    return {_on_one_line(repr(c)): arrays for c in configs if (arrays := arrays_of(c))}


def _on_one_line(source):
    source = re.sub(r"(?<=[({])\n *|,\n *(?=[)}])", "", source)
    return re.sub(r"\n *", " ", source)
