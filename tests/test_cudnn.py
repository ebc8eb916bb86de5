"""cuDNN's attention against the plain definition in float32.

Without an NVIDIA GPU, JAX's own attention stands in for the kernel. That tests the masks, padding
and lengths that fnn hands over, but not cuDNN.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops import cudnn_attention
from fnn.testing import assert_close

Mask = fnn.AttentionMask
CAUSAL = fnn.Attention(4, Mask.Causal)
ROUNDING = 0.03  # of bfloat16, through two products


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    if cudnn_attention.has_kernel():
        return
    stock = jax.nn.dot_product_attention

    def stand_in(*arrays, implementation, **options):
        assert all(x.ndim == 4 and x.shape[1] % 2 == 0 for x in arrays)
        return stock(*(x.astype(jnp.float32) for x in arrays), **options).astype(arrays[0].dtype)

    monkeypatch.setattr(cudnn_attention, "has_kernel", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)


def drawn(queries=256, keys=256, groups=4, dtype=jnp.bfloat16, batch=(3,)):
    rng = np.random.default_rng(0)
    sizes = (keys, 32 * groups), (queries, 128), (keys, 32 * groups)
    return fnn.KeyQueryValue(*(jnp.asarray(rng.normal(size=batch + s), dtype) for s in sizes))


def hidden(*shape):
    """A third is hidden, and all of the first example."""
    mask = np.random.default_rng(1).random((3, *shape)) < 0.3
    mask[0] = True
    return mask


def attend(layer, kernel, x, **side):
    if kernel == "plain":
        x = jax.tree.map(lambda x: x.astype(jnp.float32), x)
    return layer.apply({}, x, attention_kernel=kernel, **side).astype(jnp.float32)


def gradient(function):
    return jax.grad(lambda x: jnp.sin(function(x)).sum())


def assert_agrees(transform, layer, x, **side):
    fused, plain = (
        jax.jit(transform(functools.partial(attend, layer, name, **side)))
        for name in ("cudnn", "plain")
    )
    assert_close(fused(x), plain(x), tolerance=ROUNDING)


CASES = {
    "full": (fnn.Attention(4), {}, {}),
    "causal": (CAUSAL, {}, {}),
    "short": (CAUSAL, {"queries": 16, "keys": 16}, {}),
    "float16": (CAUSAL, {"dtype": jnp.float16}, {}),
    "odd": (CAUSAL, {"queries": 193, "keys": 193}, {}),
    "odd, full": (fnn.Attention(4), {"queries": 131, "keys": 259}, {}),
    "no batch": (CAUSAL, {"batch": ()}, {}),
    "grouped": (CAUSAL.with_heads_kv(2), {"groups": 2}, {}),
    "more keys": (CAUSAL, {"queries": 131, "keys": 259}, {}),
    "window": (fnn.Attention(4, Mask.Window(5)), {}, {}),
    "own key": (fnn.Attention(4, Mask.Window(0)), {}, {}),
    "power": (fnn.Attention(4, Mask.Power(8, 16)), {}, {}),
    "padded": (fnn.Attention(4), {"queries": 131, "keys": 259}, {"mask_pad": hidden(259)}),
    "causal, padded": (CAUSAL, {}, {"mask_pad": hidden(256)}),
    "pairs": (fnn.Attention(4), {}, {"mask_attn": hidden(256, 256)}),
    "pairs per head": (CAUSAL, {"batch": (2, 3)}, {"mask_attn": hidden(4, 256, 256)[None]}),
    "documents": (CAUSAL, {}, {"segment_ids": np.arange(256) // 50}),
}


@pytest.mark.parametrize(("layer", "sizes", "side"), CASES.values(), ids=CASES)
def test_values_and_gradients(layer, sizes, side):
    assert_agrees(lambda f: lambda x: (f(x), gradient(f)(x)), layer, drawn(**sizes), **side)


@pytest.mark.parametrize("layer", [fnn.Attention(4), CAUSAL])
def test_a_query_that_sees_no_key_gives_zeros_whatever_the_keys_hold(layer):
    x, mask = drawn(), hidden(256)
    spoiled = (jnp.where(mask[..., None], jnp.nan, a) for a in (x.key, x.value))
    x = x._replace(**dict(zip(("key", "value"), spoiled, strict=True)))
    function = functools.partial(attend, layer, "cudnn", mask_pad=mask)
    for result in function(x), *gradient(function)(x):
        assert not result[0].any() and jnp.isfinite(result).all()


def test_remat():
    assert_agrees(lambda f: gradient(jax.checkpoint(f)), CAUSAL, drawn())


def test_the_plain_kernel_is_the_definition():
    x = drawn(dtype=jnp.float32)
    assert "fnn_choice" not in str(jax.make_jaxpr(functools.partial(attend, CAUSAL, "plain"))(x))
    assert_close(attend(CAUSAL, "auto", x), attend(CAUSAL, "plain", x))


@pytest.mark.parametrize(
    ("kernel", "dtype", "side", "message"),
    [
        ("flash", jnp.bfloat16, {}, "wanted one of .'auto', 'cudnn', 'plain'."),
        ("cudnn", jnp.float32, {}, "needs bfloat16 or float16"),
        ("cudnn", jnp.bfloat16, {"train": True, "key": jax.random.key(0)}, "no attention dropout"),
    ],
)
def test_a_kernel_that_cannot_run_says_why(kernel, dtype, side, message):
    with pytest.raises(fnn.ConfigError, match=message):
        attend(CAUSAL, kernel, drawn(dtype=dtype), **side)
