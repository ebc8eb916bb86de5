"""The checks that every layer must pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops import tuning
from fnn.testing import assert_close
from tests.catalogue import cases, each_case


def test_every_layer_is_listed():
    classes = [value for value in vars(fnn).values() if isinstance(value, type)]
    layers = {cls for cls in classes if issubclass(cls, fnn.Config)} - {fnn.Config}
    assert layers - {type(case.config) for case in cases().values() if not case.slow} == set()


@each_case()
def test_conformance(case):
    inputs, side = case.draw()
    fnn.testing.check(case.config, *inputs, **case.declared, **side)


@each_case()
def test_repr_evaluates_back(case):
    assert eval(repr(case.config), dict(vars(fnn))) == case.config


def training_step(case):
    """A jitted forward and backward pass of `(params, inputs, side)`, and those arguments."""
    inputs, side = case.draw()
    static = {name: value for name, value in side.items() if isinstance(value, bool | str)}
    side = {name: np.asarray(value) for name, value in side.items() if name not in static}
    params, apply = case.config.init(jax.random.key(0))
    state = jax.device_get(case.config.init_state())

    def loss(params, inputs, side):
        options = {"train": True, "key": jax.random.key(1), "state": state}
        y, _ = apply(params, *inputs, **options, **side, **static)
        return sum(jnp.sin(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(y)), y

    def step(*args):
        gradients, y = jax.grad(loss, (0, 1), has_aux=True, allow_int=True)(*args)
        return y, [x for x in jax.tree.leaves(gradients) if x.dtype != jax.dtypes.float0]

    return jax.jit(step), (jax.device_get(params), inputs, side)


@each_case()
def test_only_a_cpu_gets_cpu_code(case):
    step, args = training_step(case)
    for platform in "cpu", "cuda", "tpu":
        text = jax.export.export(step, platforms=[platform])(*args).mlir_module()
        assert (tuning.SCOPE in text) == (case.tuned and platform == "cpu"), platform
        assert platform == "cpu" or "optimization_barrier" not in text or "remat" in text


def by_batch(args, batched, other):
    """The arguments of `training_step`, with one function on batched arrays and one on the rest."""
    params, inputs, side = args
    size = jax.tree.leaves(inputs)[0].shape[:1]
    rest = jax.tree.map(lambda x: (batched if x.shape[:1] == size else other)(x), (inputs, side))
    return jax.tree.map(other, params), *rest


@pytest.mark.slow
@each_case()
def test_a_batch_shards_over_explicit_axes(case):
    step, args = training_step(case)
    wanted = step(*args)
    with jax.set_mesh(jax.make_mesh((4,), ("batch",), devices=jax.devices("cpu"))):
        split, whole = (lambda x, s=s: jax.device_put(x, s) for s in (jax.P("batch"), jax.P()))
        got = step(*by_batch(args, split, whole))
    coarse = any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(wanted))
    assert_close(got, wanted, tolerance=0.05 if coarse else 1e-4)


@pytest.mark.slow
@each_case()
def test_exports_with_a_symbolic_batch(case):
    step, args = training_step(case)
    [batch] = jax.export.symbolic_shape("batch", constraints=["batch >= 2"])
    types = by_batch(
        args, lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), lambda x: x
    )
    exported = jax.export.export(step)(*types)
    assert jax.tree.leaves(jax.eval_shape(exported.call, *args)) == jax.tree.leaves(
        jax.eval_shape(step, *args)
    )
