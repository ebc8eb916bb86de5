"""Spatial layers along time: streams, `mask_pad` and `segment_ids`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.testing import assert_close

LENGTH = 12
slow = pytest.mark.slow


def drawn(layer, seed, batch=(5,)):
    """Parameters, `x [..., time, channels]`, padding anywhere, and ids that come back later."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((*batch, LENGTH, layer.channels_in), np.float32)
    pad = rng.random((*batch, LENGTH)) < 0.3
    pad.reshape(-1, LENGTH)[1:2] = True
    ids = (rng.random(pad.shape) < 0.25).cumsum(-1, np.int32) % 2
    side = {"mask_pad": pad, "segment_ids": np.where(pad, 7, ids)}
    return jax.device_get(layer.init(jax.random.key(seed))[0]), x, side


def alone(layer, params, x, mask_pad=None, segment_ids=None):
    """Each document by itself in float64, and zero at padded positions."""
    weight, y = params["weight"].astype(float), np.zeros((*x.shape[:-1], layer.channels_out))
    span = layer.dilation * (layer.kernel_size - 1)
    before = span if layer.padding.kind == "Causal" else span // 2
    for row in np.ndindex(x.shape[:-2]):
        kept = [t for t in range(LENGTH) if mask_pad is None or not mask_pad[row][t]]
        ids = np.zeros(LENGTH) if segment_ids is None else segment_ids[row]
        for _, times in itertools.groupby(kept, ids.__getitem__):
            times = list(times)
            document = np.pad(x[row][times], [(before, span - before), (0, 0)])
            for index, t in enumerate(times):
                seen = document[index : index + span + 1 : layer.dilation].T
                seen = seen.reshape(layer.groups, 1, *weight.shape[1:])
                products = seen * weight.reshape(layer.groups, -1, *weight.shape[1:])
                y[row][t] = products.sum((2, 3)).ravel() + params["bias"]
    return y


def turned(layer, x):
    return x if layer.channels_last else x.mT


def streamed(layer, params, x, sizes, **side):
    """Cuts `x [..., time, channels]` into chunks of these sizes."""
    state, outputs = layer.init_cache(turned(layer, x[..., : sizes[0], :]), max_length=LENGTH), []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        cut = {name: value[..., start:stop] for name, value in side.items()}
        y, state = layer.apply(params, turned(layer, x[..., start:stop, :]), state=state, **cut)
        outputs.append(turned(layer, np.asarray(y)))
    return np.concatenate(outputs, -2)


CAUSAL = [
    fnn.Conv1d(4, 6, 3, dilation=2, groups=2, padding="causal"),
    pytest.param(fnn.Conv1d(3, 3, 4, groups=3, padding="causal", channels_last=True), marks=slow),
    pytest.param(fnn.Conv1d(2, 3, 6, dilation=3, padding="causal", channels_last=True), marks=slow),
]
CENTRED = [
    fnn.Conv1d(2, 3, 4, padding="same", channels_last=True),
    pytest.param(fnn.Conv1d(4, 2, 3, dilation=2, groups=2, padding=2), marks=slow),
]
each_side = pytest.mark.parametrize(
    "names", [(), ("mask_pad",), ("segment_ids",), ("mask_pad", "segment_ids")], ids="+".join
)


def given(x, side, names):
    """The named side inputs, and `x` with NaN at each position that they hide."""
    x = np.where(side["mask_pad"][..., None], np.nan, x) if "mask_pad" in names else x
    return x, {name: side[name] for name in names}


@each_side
@pytest.mark.parametrize("layer", CAUSAL + CENTRED)
def test_each_document_is_convolved_alone(layer, names):
    params, x, side = drawn(layer, 0, (2, 3))
    x, side = given(x, side, names)
    y = turned(layer, np.asarray(layer.apply(params, turned(layer, x), **side)))
    assert_close(y, alone(layer, params, x, **side))


@each_side
@pytest.mark.parametrize("layer", CAUSAL)
@pytest.mark.parametrize("batch", [(5,), pytest.param((), marks=slow)])
def test_any_chunking_equals_the_full_pass(layer, names, batch):
    for seed, sizes in enumerate([[1] * 12, [5, 1, 5, 1], [1, 1, 5, 5]]):
        params, x, side = drawn(layer, seed, batch)
        x, side = given(x, side, names)
        assert_close(streamed(layer, params, x, sizes, **side), alone(layer, params, x, **side))


def test_padding_and_other_documents_reach_no_gradient():
    layer = fnn.Conv1d(1, 1, 3, padding="causal", channels_last=True)
    params = {"weight": np.float32([[[100, 10, 1]]]), "bias": np.zeros(1, np.float32)}
    x = np.float32([[2], [3], [np.nan], [5]])
    side = {"mask_pad": np.isnan(x[:, 0]), "segment_ids": np.array([0, 1, 9, 1])}
    last = jax.jit(jax.grad(lambda *args: layer.apply(*args, **side)[-1, 0], (0, 1)))
    d_params, dx = last(params, x)
    assert d_params["weight"].ravel().tolist() == [0, 3, 5]
    assert dx.ravel().tolist() == [0, 10, 0, 1]


def test_a_strided_stream_takes_whole_strides():
    layer = fnn.Conv1d(2, 3, 5, stride=2, padding="causal", channels_last=True)
    params, x, _ = drawn(layer, 0)
    assert_close(streamed(layer, params, x, [2, 4, 2, 4]), alone(layer, params, x)[:, ::2])
    with pytest.raises(
        fnn.ConfigError, match="chunk of 3 positions, wanted a multiple of stride=2"
    ):
        streamed(layer, params, x, [2, 3])


def test_a_stream_refuses_chunks_that_its_cache_cannot_hold():
    layer = fnn.Conv1d(2, 3, 3, padding="causal", channels_last=True)
    params, x, _ = drawn(layer, 0)
    with pytest.raises(fnn.ShapeError, match=r"chunk float32\[1, 12, 2\], but init_cache made"):
        layer.apply(params, x[:1], state=layer.init_cache(x, max_length=20))
    narrow = layer.init_cache(x.astype(jnp.bfloat16), max_length=20, dtype=jnp.bfloat16)
    with pytest.raises(fnn.ShapeError, match="init_cache made bfloat16"):
        layer.apply(params, x, state=narrow)


MIXING = [
    fnn.Conv1d(4, 4, 3),
    fnn.Conv1d(4, 4, 3, stride=2, padding="same"),
    fnn.ConvTranspose1d(4, 4, 2),
    fnn.MaxPool1d(3, 1, padding=1),
    fnn.AvgPool1d(2),
    fnn.AdaptiveAvgPool1d(2),
    fnn.Interpolate1d(4),
]
PLANAR = [
    fnn.Conv1d(4, 4, 3, padding="same"),
    fnn.Conv2d(4, 4, 2),
    fnn.Conv3d(1, 4, 2),
    fnn.ConvTranspose2d(4, 4, 1, stride=2),
    fnn.MaxPool2d(2),
    fnn.AvgPool2d(2),
    fnn.AdaptiveAvgPool2d(1),
    fnn.Interpolate2d(2),
    fnn.Unfold4d(1),
    fnn.Fold4d(3, 2),
    fnn.Sequential(fnn.Parallel(fnn.Relu(), fnn.Conv2d(4, 2, 1)), fnn.DeformConv2d(4, 4, 1)),
]


@pytest.mark.parametrize("layer", MIXING + PLANAR)
def test_a_layer_that_looks_ahead_refuses_to_stream(layer):
    with pytest.raises(fnn.ConfigError, match=r"ahead.* \(\w+d\): cannot stream"):
        fnn.Sequential(ahead=layer).init_cache(np.zeros((4, 4, 4), np.float32), max_length=8)


@pytest.mark.parametrize("layer", [*MIXING, fnn.Conv1d(4, 4, 3, stride=2, padding="causal")])
@pytest.mark.parametrize(("name", "dtype"), [("mask_pad", bool), ("segment_ids", np.int32)])
def test_a_layer_that_cannot_follow_a_side_input_refuses_it(layer, name, dtype):
    params = jax.eval_shape(layer.init, jax.random.key(0))[0]
    apply = layer.apply.with_options(**{name: np.zeros((2, 6), dtype)})
    with pytest.raises(fnn.ShapeError, match=f"got {name}, but .* {name}=None"):
        jax.eval_shape(apply, params, np.zeros((2, 4, 6), np.float32))


def test_a_mask_of_another_length_is_refused():
    layer = fnn.Conv1d(2, 3, 3, padding="same", channels_last=True)
    params, x, side = drawn(layer, 0)
    with pytest.raises(fnn.ShapeError, match=r"bool\[5, 6\] as mask_pad, wanted shape \[5, 12\]"):
        layer.apply(params, x, mask_pad=side["mask_pad"][:, :6])


def test_global_average_leaves_padding_out():
    x = np.float32([[[1, np.nan, 5]], [[np.nan] * 3]])
    y = fnn.AdaptiveAvgPool1d(1).apply({}, x, mask_pad=np.isnan(x[:, 0]))
    assert_close(y, np.float32([[[3]], [[0]]]), tolerance=1e-6)
