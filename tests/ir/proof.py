"""Proves a graph: its replay equals the function, and each label equals the NumPy evaluator."""

import json

import jax
import jax.numpy as jnp
import numpy as np

import fnn
from fnn.ir import OperationDescription
from tests.ir.evaluator import evaluate

HEAVY = ("dot_general", "conv_general", "reduce_window_max", "reduce_window_sum", "fnn_")


def names(graph):
    return [op.name for op in graph.operations]


def opaque(graph):
    return {op.name for op in graph.operations if op.variant == "Opaque"}


def assert_statuses_follow_last_use(graph):
    """Within a loop, a tensor that the loop carries on is never free."""
    made, free = {x.id for x in graph.inputs + graph.constants}, set()
    for op in graph.operations:
        for x in op.inputs:
            assert x.id not in free and x.status != "NotInit"
            free |= {x.id} if x.status == "ReadWrite" else set()
        assert all(x.status == "NotInit" and x.id not in made for x in op.outputs)
        made |= {x.id for x in op.outputs}
    kept = {x.id for x in graph.outputs}
    assert not kept & free
    if not opaque(graph) & {"scan", "while", "cond"}:
        assert {x.id for op in graph.operations for x in op.inputs} == free | kept & {
            x.id for op in graph.operations for x in op.inputs
        }


def assert_close(got, wanted, message, coarse=False):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), message
    if not jnp.issubdtype(got.dtype, jnp.floating):
        return np.testing.assert_array_equal(got, wanted, message)
    tolerance = 0.03 if coarse or got.dtype.itemsize == 2 else 1e-4
    known = ~np.ma.getmaskarray(wanted)
    got, wanted = (np.asarray(x, np.float64)[known] for x in (got, wanted))
    scale = abs(wanted[np.isfinite(wanted)]).max(initial=1)
    np.testing.assert_allclose(got, wanted, tolerance, tolerance * scale, err_msg=message)


def prove(fn, *args, jit=True):
    """Gives the graph. `jit` compiles the replay as one program, which a while or cond forbids."""
    graph, steps = fnn.ir.trace(fn, *args), []
    assert_statuses_follow_last_use(graph)

    def replay(*args):
        seen = []

        def hook(step, inputs, outputs):
            if step.operation.variant != "Opaque":
                steps.append(step)
                seen.append((inputs, outputs))

        return graph.run(*args, hook=hook), fn(*args), seen

    got, wanted, seen = jax.device_get((jax.jit(replay) if jit else replay)(*args))
    coarse = any(x.dtype == "BF16" for op in graph.operations for x in op.nodes())
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert_close(*pair, "the replay's result", coarse)
    for step, (inputs, outputs) in zip(steps, seen, strict=True):
        op = step.operation
        data = json.loads(json.dumps(op.decompose(), allow_nan=False))
        assert OperationDescription.compose(data) == op
        arrays = {x.id: array for x, array in zip(op.inputs, inputs, strict=True)}
        for pair in zip(outputs, evaluate(data, arrays), strict=True):
            assert_close(*pair, f"{step.path}: {op}", coarse)
    return graph
