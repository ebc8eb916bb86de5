"""Spatial layers: known values, Burn's JSON and bad input."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.testing import assert_close

KU = {"KaimingUniform": {"gain": 0.5773502691896258, "fan_out_only": False}}


def row(values):
    return np.array(values, np.float32).reshape(1, 1, -1)


def traced(layer, *shapes, **side):
    """The output's type, without compiling."""
    params = jax.eval_shape(layer.init, jax.random.key(0))[0]
    arrays = [np.zeros(shape, np.float32) for shape in shapes]
    return jax.eval_shape(layer.apply.with_options(**side), params, *arrays)


def gradient(layer, x):
    return np.asarray(jax.jit(jax.grad(lambda x: layer.apply({}, x).sum()))(x))


@pytest.mark.parametrize(
    ("layer", "kernel", "x", "wanted"),
    [
        (fnn.Conv1d(1, 1, 2, padding="same"), [1, 1], [1, 2, 3, 4], [3, 5, 7, 4]),
        (fnn.Conv1d(1, 1, 3, stride=2, padding=1), [1, 1, 1], [1, 2, 3, 4], [3, 9]),
        (fnn.Conv1d(1, 1, 3, stride=2, padding="same"), [1, 1, 1], [1, 2, 3, 4], [6, 7]),
        (fnn.Conv1d(1, 1, 2, dilation=2, padding="causal"), [10, 1], [1, 2, 3], [1, 2, 13]),
        (fnn.ConvTranspose1d(1, 1, 2, stride=2), [1, 10], [1, 2], [1, 10, 2, 20]),
    ],
)
def test_known_convolutions(layer, kernel, x, wanted):
    assert layer.with_bias(False).apply({"weight": row(kernel)}, row(x)).ravel().tolist() == wanted


@pytest.mark.parametrize(
    ("layer", "x", "wanted"),
    [
        (fnn.AvgPool1d(3, 1, padding=1, count_include_pad=False), [1, 1, 1], [1, 1, 1]),
        (fnn.AvgPool1d(3, 1, padding=1), [3, 3, 3], [2, 3, 2]),
        (fnn.AvgPool1d(2, 1, padding="same"), [2, 4, 6], [3, 5, 3]),
        (fnn.AvgPool1d(2, ceil_mode=True), [2, 4, 6], [3, 6]),
        (fnn.MaxPool1d(3, 1, padding="same"), [-3, -2, -5], [-2, -2, -2]),
        (fnn.MaxPool1d(3, ceil_mode=True), [1, 2], [2]),
        (fnn.MaxPool1d(1, 2, ceil_mode=True), [1, 2, 3, 4], [1, 3]),
        (fnn.AdaptiveAvgPool1d(2), [1, 3, 7], [2, 5]),
        (fnn.Interpolate1d(scale_factor=1.5), [1, 2, 3], [1, 1, 2, 3]),
        (fnn.Interpolate1d(1, mode="linear"), [1, 2, 4], [1]),
        (fnn.Interpolate1d(1, mode="linear", align_corners=False), [1, 2, 4], [2]),
        (fnn.Interpolate1d(3, mode="lanczos"), [5], [5, 5, 5]),
    ],
)
def test_known_pools_and_resizes(layer, x, wanted):
    assert_close(layer.apply({}, row(x)), row(wanted), tolerance=1e-6)


@pytest.mark.parametrize("corners", [False, True])
def test_lanczos_shrinks_without_smoothing(corners):
    x, at = np.random.default_rng(0).standard_normal(11), np.arange(4)
    distance = np.arange(11) - (at * 10 / 3 if corners else (at + 0.5) * 11 / 4 - 0.5)[:, None]
    weights = np.sinc(distance) * np.sinc(distance / 3) * (abs(distance) < 3)
    layer = fnn.Interpolate1d(4, mode="lanczos", align_corners=corners)
    assert_close(layer.apply({}, row(x)), row(weights @ x / weights.sum(1)))


@pytest.mark.parametrize("copies", [1, 2000])
def test_max_pool_gradients(copies):
    def of(layer, values):
        return gradient(layer, np.tile(row(values), (copies, 1, 1)))[-1, 0].tolist()

    assert of(fnn.MaxPool1d(2, 1, dilation=2), [0, 1, 2, 3]) == [0, 0, 1, 1]
    assert of(fnn.MaxPool1d(2), [5, 5, -np.inf, -np.inf]) == [1, 0, 1, 0]


@pytest.mark.parametrize("copies", [1, 8000])
@pytest.mark.parametrize(
    ("layer", "spoilt"),
    [
        (fnn.MaxPool1d(2), [1]),
        (fnn.AvgPool1d(2), [1]),
        (fnn.AdaptiveAvgPool1d(5), [2, 3]),
        (fnn.Interpolate1d(11, mode="linear"), [5, 6, 7]),
    ],
)
def test_a_nan_reaches_only_the_outputs_that_read_it(layer, spoilt, copies):
    y = layer.apply({}, np.tile(row([0, 1, 2, np.nan, 4, 5]), (copies, 1, 1)))
    assert np.flatnonzero(np.isnan(np.asarray(y)[-1])).tolist() == spoilt


@pytest.mark.parametrize("layer", [fnn.AvgPool1d(1000), fnn.AdaptiveAvgPool1d(1)])
def test_bfloat16_sums_do_not_stall(layer):
    assert layer.apply({}, np.ones((1, 1, 1000), jnp.bfloat16)).item() == 1


def test_deform_conv_moves_taps_down_and_right():
    layer, x = fnn.DeformConv2d(1, 1, 1, bias=False), np.float32([[[1, 2], [3, 4]]])

    def moved(down, right):
        offset = np.ones((2, 2, 2), np.float32) * np.float32([down, right])[:, None, None]
        return np.asarray(layer.apply({"weight": np.ones((1, 1, 1, 1))}, x, offset))[0]

    assert moved(0, 0).tolist() == [[1, 2], [3, 4]]
    assert moved(1, 0).tolist() == [[3, 4], [0, 0]]
    assert moved(0, -0.5).tolist() == [[0.5, 1.5], [1.5, 3.5]]
    assert moved(2.0**32, -1e30).tolist() == [[0, 0], [0, 0]]
    assert np.isnan(moved(np.nan, 0)).all()


@pytest.mark.parametrize(
    ("layer", "shape", "wanted"),
    [
        (fnn.Conv2d(2, 3, (3, 2)), (2, 5, 6), (3, 3, 5)),
        (fnn.Conv2d(2, 3, (3, 2), channels_last=True), (7, 4, 5, 6, 2), (7, 4, 3, 5, 3)),
        (fnn.Conv2d(1, 3, (3, 2)), (5, 6), (3, 3, 5)),
        (fnn.Conv2d(2, 3, 3), (0, 2, 5, 6), (0, 3, 3, 4)),
        (
            fnn.Conv3d(2, 3, 4, stride=(1, 2, 3), dilation=2, padding="same"),
            (2, 5, 5, 7),
            (3, 5, 3, 3),
        ),
        (fnn.MaxPool2d(2), (4, 6), (2, 3)),
        (fnn.AvgPool1d(2, channels_last=True), (6,), (3,)),
        (fnn.Unfold4d(2), (7, 4, 2, 3, 4), (7, 4, 8, 6)),
        (fnn.Fold4d((3, 4), 2), (8, 6), (2, 3, 4)),
        (fnn.Interpolate2d(scale_factor=0.7), (3, 10, 5), (3, 7, 3)),
        (fnn.Interpolate2d().with_output_size(4), (0, 3, 10, 5), (0, 3, 4, 4)),
    ],
)
def test_output_shapes(layer, shape, wanted):
    assert traced(layer, shape).shape == wanted


@pytest.mark.parametrize(
    ("layer", "shape", "fan_in"),
    [
        (fnn.Conv2d(8, 60, (3, 2), groups=2), (60, 4, 3, 2), 24),
        (fnn.ConvTranspose2d(8, 60, (3, 2), groups=2), (8, 30, 3, 2), 180),
        (fnn.DeformConv2d(8, 60, (3, 2), weight_groups=2), (60, 4, 3, 2), 24),
    ],
)
def test_initial_values_follow_the_fan_in(layer, shape, fan_in):
    params = jax.device_get(layer.init(jax.random.key(0))[0])
    assert params["weight"].shape == shape
    for x in params.values():
        assert 0.9 < np.abs(x).max() * fan_in**0.5 <= 1


def conv_struct(rank, **changes):
    """Burn's fields in its order, at its defaults."""
    one, kernel = ([1] * rank, [4, 5, 6][:rank]) if rank > 1 else (1, 4)
    fields = {"channels": [2, 3], "kernel_size": kernel, "stride": one, "dilation": one}
    return (
        fields | (changes or {"groups": 1, "padding": "Valid"}) | {"bias": True, "initializer": KU}
    )


def transposed_struct(rank):
    zero = [0] * rank if rank > 1 else 0
    return conv_struct(rank, groups=1, padding=zero, padding_out=zero)


WINDOW = {"kernel_size": [2, 3], "stride": [1, 1], "dilation": [1, 1], "padding": [0, 0]}
POOL_1D = {"kernel_size": 2, "stride": 2, "padding": "Valid"}
POOL_2D = {"kernel_size": [2, 3], "strides": [2, 3], "padding": "Valid"}
MEAN = {"count_include_pad": True, "ceil_mode": False}
RESIZE = {"output_size": None, "scale_factor": None, "mode": "Nearest", "align_corners": True}
STRUCTS = {
    fnn.Conv1d(2, 3, 4): {"channels_in": 2, "channels_out": 3}
    | {key: value for key, value in conv_struct(1).items() if key != "channels"},
    fnn.Conv2d(2, 3, (4, 5)): conv_struct(2),
    fnn.Conv3d(2, 3, (4, 5, 6)): conv_struct(3),
    fnn.ConvTranspose1d(2, 3, 4): transposed_struct(1),
    fnn.ConvTranspose2d(2, 3, (4, 5)): transposed_struct(2),
    fnn.ConvTranspose3d(2, 3, (4, 5, 6)): transposed_struct(3),
    fnn.DeformConv2d(2, 3, (4, 5)): conv_struct(
        2, weight_groups=1, offset_groups=1, padding="Valid"
    ),
    fnn.Unfold4d((2, 3)): WINDOW,
    fnn.Fold4d((4, 5), (2, 3)): {"output_size": [4, 5]} | WINDOW,
    fnn.MaxPool1d(2): POOL_1D | {"dilation": 1, "ceil_mode": False},
    fnn.MaxPool2d((2, 3)): POOL_2D | {"dilation": [1, 1], "ceil_mode": False},
    fnn.AvgPool1d(2): POOL_1D | MEAN,
    fnn.AvgPool2d((2, 3)): POOL_2D | MEAN,
    fnn.AdaptiveAvgPool1d(2): {"output_size": 2},
    fnn.AdaptiveAvgPool2d((2, 3)): {"output_size": [2, 3]},
    fnn.Interpolate1d(): RESIZE,
    fnn.Interpolate2d(scale_factor=2, mode="cubic"): RESIZE
    | {"scale_factor": [2.0, 2.0], "mode": "Cubic"},
}


@pytest.mark.parametrize("layer", STRUCTS, ids=lambda layer: type(layer).__name__)
def test_burn_json(layer, tmp_path):
    (tmp_path / "layer.json").write_text(json.dumps(STRUCTS[layer]))
    assert type(layer).load(tmp_path / "layer.json") == layer
    written = json.loads(layer.to_json(tagged=False))
    assert list(written.items()) == [*STRUCTS[layer].items(), ("channels_last", False)]


@pytest.mark.parametrize(
    ("padding", "short", "per_side"),
    [
        (fnn.PaddingConfig1d.Same, "Same", "Same"),
        (fnn.PaddingConfig1d.Causal, "Causal", "Causal"),
        (fnn.PaddingConfig1d.Explicit(2), {"Explicit": 2}, {"Explicit": [2, 2]}),
        (fnn.PaddingConfig1d.Explicit(1, 2), {"Explicit": [1, 2]}, {"Explicit": [1, 2]}),
        (fnn.PaddingConfig2d.Valid, "Valid", "Valid"),
        (fnn.PaddingConfig2d.Explicit(1, 2), {"Explicit": [1, 2]}, {"Explicit": [1, 2, 1, 2]}),
        (fnn.PaddingConfig3d.Explicit(1, 2, 3), {"Explicit": [1, 2, 3]}, {"Explicit": [1, 2, 3]}),
    ],
)
def test_padding_json(padding, short, per_side):
    assert (padding.decompose(), padding.decompose(per_side_padding=True)) == (short, per_side)
    assert type(padding).compose(short) == type(padding).compose(per_side) == padding
    assert eval(repr(padding), vars(fnn).copy()) == padding


def test_strided_same_padding_from_burn_warns():
    struct = conv_struct(2) | {"stride": [2, 1], "padding": "Same"}
    with pytest.warns(UserWarning, match="Burn 0.20"):
        layer = fnn.Conv2d.compose(struct)
    assert fnn.Config.compose(layer.decompose()) == layer  # fnn's own file does not warn


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fnn.Conv2d(4, 6, 3, groups=4), "4 and 6 channels, wanted multiples of groups=4"),
        (lambda: fnn.Conv2d(1, 1, (3, 3, 3)), "kernel_size: got .* wanted 2 items"),
        (lambda: fnn.Conv1d(1, 1, 3, stride=0), "stride: got 0"),
        (lambda: fnn.Conv2d(1, 1, 3, padding="causal"), 'wanted "same", "valid", the amounts'),
        (lambda: fnn.Conv2d(1, 1, 3, padding=(1, 2, 3)), "one per axis or one per side"),
        (lambda: fnn.Conv2d(1, 1, 3, padding=-1), "padding: got -1"),
        (lambda: fnn.Conv3d(1, 1, 3, padding=fnn.PaddingConfig2d.Same), "or a PaddingConfig3d"),
        (lambda: fnn.Conv2d.compose({"channels": [1], "kernel_size": 3}), r"one \[in, out\]"),
        (lambda: fnn.PaddingConfig2d("Causal"), "got the kind 'Causal'"),
        (
            lambda: fnn.ConvTranspose2d(1, 1, 3, stride=(2, 1), padding_out=1),
            "less than the stride",
        ),
        (lambda: fnn.ConvTranspose1d(1, 1, 3, padding="same"), "padding: got 'same'"),
        (lambda: fnn.DeformConv2d(4, 4, 3, offset_groups=3), "multiple of offset_groups=3"),
        (lambda: fnn.MaxPool2d(2, padding=2), "less than the window's span"),
        (lambda: fnn.AvgPool1d(2, padding="causal"), "only Conv1d"),
        (lambda: fnn.AdaptiveAvgPool2d((0, 1)), "output_size: got 0"),
        (lambda: fnn.Interpolate1d(4, scale_factor=2), "got both"),
        (lambda: fnn.Interpolate2d(scale_factor=(1, -1)), "above 0"),
        (lambda: fnn.Interpolate2d(4, mode="bilinear"), "wanted 'Nearest' or 'Linear'"),
        (lambda: fnn.Fold4d(2, 3), "output_size: .* room for a window"),
        (lambda: traced(fnn.Interpolate1d(), (1, 4)), "got neither"),
    ],
)
def test_bad_fields(build, message):
    with pytest.raises(fnn.ConfigError, match=message):
        build()


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (
            fnn.Conv2d(3, 1, 1),
            [(2, 5, 5, 3)],
            r"\[\.\.\., 3, height, width\]; or use channels_last=True",
        ),
        (
            fnn.Conv1d(3, 1, 1, channels_last=True),
            [(5,)],
            r"float32\[5\], wanted \[\.\.\., length, 3\]",
        ),
        (
            fnn.Conv2d(1, 1, 3, dilation=2),
            [(1, 4, 9)],
            r"\[4, 9\], wanted room for a window of \[5, 5\]",
        ),
        (fnn.MaxPool2d(3), [(1, 2, 9)], "room for a window"),
        (fnn.AdaptiveAvgPool1d(1), [(2, 3, 0)], "at least one position"),
        (fnn.ConvTranspose1d(1, 1, 2, padding=2), [(1, 3)], "leaves an output"),
        (fnn.Unfold4d(2), [(4, 4)], "channels, height, width"),
        (fnn.Fold4d(3, 2), [(4, 5)], r"channels \* 4, 4\]"),
        (fnn.Fold4d(3, 2), [(6, 4)], r"columns of channels \* 4"),
        (fnn.Interpolate1d(scale_factor=0.1), [(1, 4)], "wanted from 1 to"),
        (fnn.Interpolate1d(scale_factor=1e308), [(1, 4)], "wanted from 1 to"),
        (fnn.DeformConv2d(1, 1, 2), [(1, 3, 3)], "got no offset"),
        (fnn.DeformConv2d(1, 1, 2), [(1, 3, 3), (8, 3, 3)], r"offset, wanted shape \[8, 2, 2\]"),
        (
            fnn.DeformConv2d(1, 1, 2),
            [(1, 3, 3), (8, 2, 2), (8, 2, 2)],
            r"mask, wanted shape \[4, 2, 2\]",
        ),
    ],
)
def test_bad_shapes(layer, shapes, message):
    with pytest.raises(fnn.ShapeError, match=f"^{type(layer).__name__}: .*{message}"):
        traced(layer, *shapes)


def test_integers_are_refused_by_path():
    with pytest.raises(fnn.ShapeError, match=r"pool \(MaxPool2d\): got uint8.*wanted floats"):
        fnn.Sequential(pool=fnn.MaxPool2d(2)).apply({}, np.zeros((1, 4, 4), np.uint8))
