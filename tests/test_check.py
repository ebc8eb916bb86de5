"""`fnn.testing.check` finds the faults that it is for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops.tuning import Tuned
from tests.users import Block, around

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)
LINEAR = fnn.Linear(3, 3)


def test_a_sound_layer_passes():
    fnn.testing.check(Block(3), X)


@pytest.mark.parametrize("x", [X, np.ones_like(X)])
@pytest.mark.parametrize(
    "mix", [lambda x: x - x.mean(0)[None], lambda x: jax.lax.cumsum(x, 0, True)]
)
def test_mixed_examples(mix, x):
    with pytest.raises(AssertionError, match=r"leakage between examples.*mixes_examples=True"):
        fnn.testing.check(around(fnn.Tanh(), lambda m, x: mix(m.inner(x))), x)


def test_mixed_examples_without_a_gradient():
    layer = around(fnn.Tanh(), lambda m, x: x / jax.lax.stop_gradient(x.std()))
    with pytest.raises(AssertionError, match="leakage between examples"):
        fnn.testing.check(layer, X)
    fnn.testing.check(layer, X, mixes_examples=True)


def test_an_unused_parameter():
    layer = around(LINEAR, lambda m, x: x @ m.inner.weight)
    with pytest.raises(AssertionError, match=r"unused parameters: \['inner/bias'\]"):
        fnn.testing.check(layer, X)
    fnn.testing.check(layer, X, unused=["**/bias"])


def test_a_zero_gradient_is_no_unused_parameter():
    fnn.testing.check(around(LINEAR, lambda m, x: x + 0 * m.inner(x)), X)


def test_a_changed_dtype():
    layer = around(LINEAR, lambda m, x: m.inner(x).astype(jnp.float32))
    with pytest.raises(AssertionError, match=r"dtypes: got float32\[4, 3\] from bfloat16"):
        fnn.testing.check(layer, X)
    fnn.testing.check(layer, X, output_dtype="float32")


def test_a_backward_pass_that_breaks_forward_mode():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (double(x), None), lambda _, dy: (2 * dy,))
    with pytest.raises(AssertionError, match="transforms"):
        fnn.testing.check(around(fnn.Tanh(), lambda m, x: double(x)), X)


def test_a_tuned_path_that_differs_from_its_definition():
    if jax.default_backend() != "cpu":
        pytest.skip("only a CPU runs tuned paths")
    op = Tuned(lambda _, x: 2 * x, lambda _, x: (2 * x, []), lambda *args: [2.01 * args[-1]])
    with pytest.raises(AssertionError, match="transforms: gradient"):
        fnn.testing.check(around(fnn.Tanh(), lambda m, x: op(None, x)), X)


def test_positions_mixed_unseen():
    layer, x = around(fnn.Tanh(), lambda m, x: x.cumsum(1)), np.stack([X, -X, X], 1)
    with pytest.raises(AssertionError, match=r"streaming: chunks.*time_axis=None"):
        fnn.testing.check(layer, x)


def test_a_layer_that_does_not_save():
    with pytest.raises(AssertionError, match=r"as a value.*fnn\.register"):
        fnn.testing.check(fnn.Lambda(lambda x: x), X)
