"""The metrics of a run."""

import array
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fnn import extras

_POINTS = 200  # in a plotted training curve


class Table(Mapping[str, np.ndarray]):
    """Columns of numbers by name. A row that lacks a name holds NaN there."""

    def __init__(self, columns: Mapping[str, np.ndarray] | None = None) -> None:
        self._columns = {
            name: array.array("d", np.asarray(values, np.float64).tobytes())
            for name, values in (columns or {}).items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        return np.array(self._columns[name], np.int64 if name == "step" else np.float64)

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"Table({self.rows} rows of {list(self)})"

    @property
    def rows(self) -> int:
        return len(self._columns.get("loss", ()))

    def append(self, row: Mapping[str, Any]) -> None:
        for name in sorted(row.keys() - self._columns.keys()):
            self._columns[name] = array.array("d", [np.nan]) * self.rows
        for name, column in self._columns.items():
            column.append(float(row.get(name, np.nan)))

    def means(self, start: int = 0, stop: int | None = None) -> dict[str, float]:
        """Each metric's weighted mean over these rows. "weight" is their total weight."""
        window = {name: np.array(x[start:stop]) for name, x in self._columns.items()}
        weights = window.pop("weight")
        counted, total = weights != 0, weights.sum()
        with np.errstate(invalid="ignore"):
            means = {name: x[counted] @ weights[counted] / total for name, x in window.items()}
        means = {"loss": means["loss"]} | means | {"weight": total}
        return {name: float(mean) for name, mean in means.items() if name != "step"}


@dataclasses.dataclass(frozen=True, eq=False)
class History:
    """`train` has a row for each step, and `eval` one for each evaluation.

    Each maps "step", "loss", "weight" and the names of the loss's metrics to NumPy arrays. The row
    of step `n` was measured after `n` updates.
    """

    train: Table = dataclasses.field(default_factory=Table)
    eval: Table = dataclasses.field(default_factory=Table)

    def plot(self) -> Any:
        """A matplotlib figure with a panel for each metric, to show in a notebook or to save."""
        pyplot = extras.library("matplotlib.pyplot", "plots")
        others = {*self.train, *self.eval} - {"step", "weight", "loss"}
        names = ["loss", *sorted(others)]
        figure = pyplot.figure(figsize=(4 * len(names), 3), layout="constrained")
        stride = max(1, self.train.rows // _POINTS)
        starts = np.arange(0, self.train.rows, stride)
        means = [self.train.means(start, start + stride) for start in starts.tolist()]
        middles = (starts + np.minimum(starts + stride, self.train.rows) - 1) / 2
        for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
            axes.plot(middles, [row.get(name, np.nan) for row in means], label="train")
            if name in self.eval:
                axes.plot(self.eval["step"], self.eval[name], "o-", label="eval")
            axes.set_title(name, parse_math=False)
            axes.set_xlabel("step")
            axes.legend()
        pyplot.close(figure)  # or a notebook would show it twice
        return figure
