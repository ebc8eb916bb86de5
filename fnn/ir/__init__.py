"""What a function computes, as Burn's operation records: with costs, replay and a hunt for NaN."""

from fnn.ir.graph import Graph, Step, trace
from fnn.ir.nonfinite import Finding, first_nonfinite
from fnn.ir.records import OperationDescription, TensorDescription

__all__ = [
    "Finding",
    "Graph",
    "OperationDescription",
    "Step",
    "TensorDescription",
    "first_nonfinite",
    "trace",
]
