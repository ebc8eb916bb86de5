"""Training: `fit`, and the `Step` that it loops over."""

from fnn.training.history import History
from fnn.training.loop import Result, fit
from fnn.training.nonfinite import NonFiniteError
from fnn.training.step import Run, Step

__all__ = ["History", "NonFiniteError", "Result", "Run", "Step", "fit"]
