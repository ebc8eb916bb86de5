"""The hunt for the first NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ir import first_nonfinite

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
PADDING = np.array([[False, False, True], [True, True, True]])


def encoder(**options):
    model = fnn.TransformerEncoder(4, 4, 2, 4, mask=fnn.AttentionMask.Causal, **options)
    rng, types = np.random.default_rng(1), jax.eval_shape(model.init, jax.random.key(0))[0]
    params = jax.tree.map(lambda x: rng.uniform(-1, 1, x.shape).astype(x.dtype), types)
    return params, lambda params, x: (model.apply(params, x, mask_pad=PADDING) ** 2).sum()


def test_a_healthy_causal_padded_encoder_has_no_finding():
    params, loss = encoder(scan=True)
    assert first_nonfinite(jax.value_and_grad(loss), params, X) is None
    assert first_nonfinite(jax.grad(loss), params, np.where(PADDING[..., None], np.nan, X)) is None


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
def test_a_nan_planted_in_the_third_block(transform):
    params, loss = encoder(scan=True)
    params["layers"]["pwff"]["linear_inner"]["weight"][2, 1, 1] = np.nan
    assert str(first_nonfinite(transform(loss), params, X)) == (
        "layers/2/pwff/linear_inner (Linear): Matmul read NaN from "
        "layers/pwff/linear_inner/weight of argument 0, at step 2"
    )


@pytest.mark.parametrize("scan", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_nan_that_arises_only_in_a_gradient(scan):
    params, loss = encoder(scan=scan, activation=fnn.Lambda(lambda x: jnp.sqrt(x * x)))
    if scan:
        inner = {k: x[1] for k, x in params["layers"]["pwff"]["linear_inner"].items()}
    else:
        inner = params["layers"]["1"]["pwff"]["linear_inner"]
    inner["weight"][:, 0] = inner["bias"][0] = 0
    assert first_nonfinite(loss, params, X) is None
    found = first_nonfinite(jax.grad(loss), params, X)
    assert (found.path, found.layer, found.backward) == ("layers/1/pwff/activation", "Lambda", True)
    assert (found.kind, found.operation.name, found.argument) == ("inf", "Div", None)


def test_an_overflow_beside_a_mask_is_found():
    params, loss = encoder(scan=True)
    for name in "query", "key":
        params["layers"]["mha"][name]["bias"][3] = 1e30
    found = first_nonfinite(loss, params, X)
    assert (found.path, found.kind, found.operation.name) == (
        "layers/3/mha/attention",
        "inf",
        "Matmul",
    )


def test_an_id_out_of_range_is_found():
    model = fnn.Sequential(embed=fnn.Embedding(3, 4))
    found = first_nonfinite(model.apply, {"embed": {"weight": X[0]}}, np.array([1, 3]))
    assert (found.path, found.operation.name) == ("embed", "Embedding")


V, HIDDEN = np.float32([-1, 0, 2]), np.array([True, False, False])


def masked(x):
    return jnp.where(HIDDEN, -jnp.inf, x)


@pytest.mark.parametrize(
    ("fn", "wanted"),
    [
        (masked, None),
        (lambda x: jax.nn.softmax(masked(x)), None),
        (lambda x: jax.nn.softmax(x + jnp.log(1.0 * ~HIDDEN)), None),
        (lambda x: x + np.float32([-np.inf, 0, 0]), None),
        (lambda x: jnp.where(x > 0, jnp.log(x), 0), None),
        (lambda x: jax.nn.softplus(x * 200), None),
        (lambda x: jnp.where(x > 0, jnp.sqrt(x), jnp.log(x)), "Log"),
        (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0) / x, "Div"),
        (jax.grad(lambda x: jnp.where(x > 1, jnp.sqrt(x - 1), 0).sum()), "Sqrt"),
        (lambda x: jnp.exp(masked(x) * 100), "Exp"),
        (lambda x: masked(x) * 0, "MulScalar"),
        (lambda x: masked(x).sum(), "Sum"),
        (lambda x: jnp.where(HIDDEN, jnp.nan, x) + 1, "MaskFill"),
        (lambda x: x / jnp.exp(x * 100).sum(), "Exp"),
        (lambda x: jnp.log(1 / jnp.exp(x * 100).sum() + x - 3), "Log"),
        (lambda x: (x * 1e5).astype(jnp.float16), "Cast"),
    ],
)
def test_what_counts_as_a_finding(fn, wanted):
    found = first_nonfinite(fn, V)
    assert (found and found.operation.name) == wanted


def test_an_arguments_mask_is_blamed_only_for_the_harm_that_it_does():
    def attend(x, mask):
        return jnp.exp(x + mask) / jnp.exp(x + mask).sum()

    assert first_nonfinite(attend, V, masked(V)) is None
    assert first_nonfinite(attend, V * 100, masked(V)).operation.name == "Exp"
    found = first_nonfinite(lambda x, mask: (x + mask) * 0, V, masked(V))
    assert (found.operation.name, found.argument) == ("Add", "argument 1")


def test_arguments():
    assert first_nonfinite(lambda x: x + np.float32([np.inf, 0, 0]), V).argument == "a constant"
    assert (
        first_nonfinite(jax.grad(lambda x, ids: x[ids].sum(), (0, 1), allow_int=True), V, 1) is None
    )
    assert first_nonfinite(jnp.add, V, masked(V)) is None
    assert str(first_nonfinite(lambda x: x, x=V * np.nan)) == "argument x holds NaN"
    assert first_nonfinite(jnp.add, V, -masked(V)).argument == "argument 1"
