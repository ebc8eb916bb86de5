"""The graph of every layer, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ir import table
from tests.catalogue import cases, each_case
from tests.ir.proof import HEAVY, prove

pytestmark = pytest.mark.slow


def training_step(case):
    """The output and gradients as a function, and its arguments."""
    inputs, side = case.draw()
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: rng.uniform(-0.5, 0.5, x.shape).astype(x.dtype),
        jax.eval_shape(case.config.init, jax.random.key(0))[0],
    )

    def loss(params, inputs):
        options = {"train": True, "key": jax.random.key(1), "state": case.config.init_state()}
        y, _ = case.config.apply(params, *inputs, **options, **side)
        return sum(jnp.sin(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(y)), y

    def step(*args):
        gradients, y = jax.grad(loss, (0, 1), has_aux=True, allow_int=True)(*args)
        return y, [x for x in jax.tree.leaves(gradients) if x.dtype != jax.dtypes.float0]

    return step, (params, inputs)


def assert_nothing_heavy_is_opaque(graph):
    for step in graph.steps:
        if step.operation.variant == "Opaque" and not step.backward:
            assert not step.operation.name.startswith(HEAVY), step
            assert step.operation.name != "gather" or step.layer != "Embedding", step


@each_case(lambda case: not case.slow and not case.tuned)
def test_every_label_is_right(case):
    step, args = training_step(case)
    assert_nothing_heavy_is_opaque(prove(step, *args))


@each_case(lambda case: case.slow or case.tuned)
def test_variants_and_large_sizes_are_named(case):
    step, args = training_step(case)
    assert_nothing_heavy_is_opaque(fnn.ir.trace(step, *args))


def test_the_catalogue_yields_all_nine_variants():
    missing = set(table.OPERATIONS)
    for case in cases().values():
        step, args = training_step(case)
        if not (missing := missing - {op.variant for op in fnn.ir.trace(step, *args).operations}):
            break
    assert not missing
