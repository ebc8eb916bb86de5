"""cuDNN's attention against the plain definition in float32. Most of it needs an NVIDIA GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops import cudnn_attention
from fnn.testing import assert_close

on_gpu = pytest.mark.skipif(not cudnn_attention.has_kernel(), reason="needs an NVIDIA GPU")
Mask = fnn.AttentionMask
CAUSAL = fnn.Attention(4, Mask.Causal)
ROUNDING = 0.03  # of bfloat16, through two products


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


def agree(transform, layer, x, kernel="auto", **side):
    """Checks a transform of the layer, and tells whether cuDNN took part."""
    fused, plain = (
        jax.jit(transform(functools.partial(attend, layer, name, **side)))
        for name in (kernel, "plain")
    )
    assert_close(fused(x), plain(x), tolerance=ROUNDING)
    return "fmha" in fused.lower(x).as_text()


CASES = {
    "full": (fnn.Attention(4), {}, {}),
    "causal": (CAUSAL, {}, {}),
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


@on_gpu
@pytest.mark.parametrize(("layer", "sizes", "side"), CASES.values(), ids=CASES)
def test_values_and_gradients(layer, sizes, side):
    assert agree(lambda f: lambda x: (f(x), gradient(f)(x)), layer, drawn(**sizes), **side)


@on_gpu
@pytest.mark.parametrize("layer", [fnn.Attention(4), CAUSAL])
def test_a_query_that_sees_no_key_gives_zeros_whatever_the_keys_hold(layer):
    x, mask = drawn(), hidden(256)
    spoiled = (jnp.where(mask[..., None], jnp.nan, a) for a in (x.key, x.value))
    x = x._replace(**dict(zip(("key", "value"), spoiled, strict=True)))
    function = functools.partial(attend, layer, "auto", mask_pad=mask)
    for result in function(x), *gradient(function)(x):
        assert not result[0].any() and jnp.isfinite(result).all()


TRANSFORMS = {
    "jvp": lambda f: lambda x: jax.jvp(f, [x], [x]),
    "second": lambda f: lambda x: jax.jvp(gradient(f), [x], [x]),
    "vmap": lambda f: jax.vmap(gradient(f)),
    "shared keys": lambda f: gradient(
        lambda x: jax.vmap(lambda q: f(fnn.KeyQueryValue(x.key[0], q, x.value[0])))(x.query)
    ),
    "remat": lambda f: gradient(jax.checkpoint(f)),
}


@on_gpu
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(transform):
    assert agree(transform, CAUSAL, drawn())


@on_gpu
def test_the_same_program_exports_and_runs_on_the_cpu():
    function, x = jax.jit(gradient(functools.partial(attend, CAUSAL, "auto"))), drawn()
    assert_close(jax.export.export(function)(x).call(x), function(x), tolerance=ROUNDING)
    assert_close(
        function(jax.device_put(x, jax.devices("cpu")[0])), function(x), tolerance=ROUNDING
    )


@on_gpu
def test_asked_for_by_name_it_takes_short_inputs():
    assert agree(gradient, CAUSAL, drawn(16, 16), "cudnn")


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
