"""The mechanism behind every tuned path, on a toy op whose two paths can be told apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnn.ops.tuning import Tuned
from fnn.testing import assert_close

X, W = np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 2), np.float32([2, 3])
MESH = jax.sharding.Mesh(jax.devices("cpu"), ("batch",))


def plain(_, x, w):
    return jnp.sin(x) * w[None]


def toy(mark):
    """`plain`, with `mark` added to the tuned output and to the tuned gradients."""

    def backward(_, arrays, y, saved, dy):
        x, w = arrays
        return [dy * saved[0] * w[None] + mark, (dy * jnp.sin(x)).sum(0) + mark]

    op = Tuned(plain, lambda _, x, w: (plain(_, x, w) + mark, [jnp.cos(x)]), backward, inexact=2)
    return lambda x, w: op(None, x, w)


def gradient(f):
    return jax.grad(lambda x, w: jnp.square(f(x, w)).sum(), (0, 1))


def shard_mapped(f):
    return jax.shard_map(f, mesh=MESH, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch"))


TRANSFORMS = {
    "grad": gradient,
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "hessian": lambda f: jax.hessian(lambda x, w: jnp.square(f(x, w)).sum(), (0, 1)),
    "third derivative": lambda f: gradient(
        lambda *a: gradient(lambda *b: gradient(f)(*b)[0])(*a)[0]
    ),
    "grad of jvp": lambda f: gradient(lambda x, w: jax.jvp(f, (x, w), (x, w))[1]),
    "grad of vmap": lambda f: gradient(
        lambda x, w: jax.vmap(f, (1, None))(jnp.stack([x, -x], 1), w)
    ),
    "vmap of grad": lambda f: lambda x, w: jax.vmap(gradient(f), (None, 0))(x, jnp.stack([w, -w])),
    "remat": lambda f: gradient(jax.checkpoint(f)),
    "scan": lambda f: gradient(
        lambda x, w: jax.lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0]
    ),
    "shard_map": lambda f: gradient(shard_mapped(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_transform_works(name):
    got, wanted = (jax.jit(TRANSFORMS[name](f))(X, W) for f in (toy(0), lambda *a: plain(None, *a)))
    assert_close(got, wanted)


def test_eager_calls_work():
    assert_close(gradient(toy(0))(X, W)[1], 2 * (np.sin(X) ** 2).sum(0) * W)


def test_one_cpu_device_runs_the_tuned_path_and_a_partitioned_program_does_not():
    def both(x, w):
        y, pull = jax.vjp(toy(100), x, w)
        return y.max() > 50, pull(x)[1].max() > 50

    assert jax.jit(both)(*jax.device_put((X, W), jax.devices("cpu")[0])) == (True, True)
    shardings = jax.NamedSharding(MESH, jax.P("batch")), jax.NamedSharding(MESH, jax.P())
    assert jax.jit(both, in_shardings=shardings)(X, W) == (False, False)


def test_jaxlib_reduces_tall_arrays_rightly():
    """jaxlib 0.10.2 gets thousands of these rows wrong, so pyproject.toml excludes it."""
    rng = np.random.default_rng(0)
    w, rows = rng.standard_normal((3, 3), np.float32), rng.standard_normal((40_000, 3), np.float32)
    got = jax.jit(jax.vmap(lambda v: ((w @ v) ** 2).sum()))(rows)
    assert_close(got, ((rows @ w.T) ** 2).sum(1))
