import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops.norm import MIN_ELEMENTS
from fnn.testing import assert_close

small_and_large = pytest.mark.parametrize("rows", [1, MIN_ELEMENTS])


def run(layer, x, **keywords):
    """The output and the new state of a training call."""
    return layer.apply(layer.init()[0], x, state=layer.init_state(), train=True, **keywords)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@small_and_large
def test_a_large_mean_loses_no_digits(rows):
    y, _ = run(fnn.LayerNorm(3), np.tile(np.float32([10000, 10001, 10002]), (rows, 1)))
    np.testing.assert_allclose(y[-1], [-1.2247, 0, 1.2247], atol=1e-3)


@small_and_large
def test_rms_norm_divides_by_the_root_mean_square(rows):
    y, _ = run(fnn.RmsNorm(2), np.tile(np.float32([3, 4]), (rows, 1)))
    np.testing.assert_allclose(y[-1], [0.849, 1.131], atol=1e-3)


@pytest.mark.parametrize("channels", [1, MIN_ELEMENTS])
def test_the_running_variance_is_unbiased(channels):
    _, state = run(fnn.BatchNorm(channels), np.tile(np.float32([[0], [2]]), channels))
    np.testing.assert_allclose(state["running_mean"], 0.1, rtol=1e-6)
    np.testing.assert_allclose(state["running_var"], 1.1, rtol=1e-6)


def test_bfloat16_statistics_are_wide():
    x = (normal(MIN_ELEMENTS, 2) + 3).astype(jnp.bfloat16)
    y, state = run(fnn.BatchNorm(2, momentum=1), x)
    assert y.dtype == jnp.bfloat16
    assert_close(state["running_mean"], x.astype(np.float64).mean(0))


def test_padding_changes_nothing_whatever_it_holds():
    layer, x = fnn.BatchNorm(3, channels_last=True), normal(2, 4, 3)
    pad = np.arange(4) >= np.array([[3], [1]])
    spoilt = x.copy()
    spoilt[pad] = np.float32([[np.nan], [np.inf], [3e38], [-7]])

    @jax.jit
    def outcome(x, pad):
        def loss(params, x):
            y, state = layer.apply(params, x, state=layer.init_state(), train=True, mask_pad=pad)
            return jnp.sin(jnp.where(pad[..., None], 0, y)).sum(), state

        return jax.value_and_grad(loss, (0, 1), has_aux=True)(layer.init()[0], x)

    value, (d_params, dx) = outcome(spoilt, pad)
    wanted, (wanted_d_params, wanted_dx) = outcome(x[~pad][None], np.zeros((1, 4), bool))
    assert_close((value, d_params, dx[~pad]), (wanted, wanted_d_params, wanted_dx[0]))
    assert_close(value[1]["running_var"], 0.9 + 0.1 * x[~pad].var(0, ddof=1))
    assert not dx[pad].any()
    (loss, state), _ = outcome(spoilt, np.ones_like(pad))
    assert_close((loss, state), (0.0, layer.init_state()))


def test_an_input_without_positions_ignores_the_mask():
    x = normal(4, 3)
    y, _ = run(fnn.BatchNorm(3), x, mask_pad=np.ones((4, 9), bool))
    assert_close(y, (x - x.mean(0)) / x.std(0))


@pytest.mark.parametrize("padded", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", ["vmap", "shard_map"])
def test_statistics_span_a_named_axis(way, padded):
    layer, x = fnn.BatchNorm(3, axis_name="data"), normal(4, 3, 5)
    pad = np.arange(5) >= np.array([[5], [0], [2], [4]]) if padded else None

    def synchronised(x, pad):
        if way == "vmap":
            mapped = jax.vmap(
                lambda x, pad: run(layer, x, mask_pad=pad), out_axes=(0, None), axis_name="data"
            )
            y, state = mapped(*jax.tree.map(lambda a: a[:, None], (x, pad)))
            return y[:, 0], state
        return jax.shard_map(
            lambda x, pad: run(layer, x, mask_pad=pad),
            mesh=jax.sharding.Mesh(jax.devices("cpu"), ("data",)),
            in_specs=jax.P("data"),
            out_specs=(jax.P("data"), jax.P()),
        )(x, pad)

    def outcome(function):
        loss = lambda x: (jnp.sin((out := function(x, pad))[0]).sum(), out)  # noqa: E731
        return jax.jit(jax.grad(loss, has_aux=True))(x)

    whole = outcome(lambda x, pad: run(fnn.BatchNorm(3), x, mask_pad=pad))
    assert_close(outcome(synchronised), whole)


def test_only_training_needs_the_named_axis():
    layer, x = fnn.BatchNorm(3, axis_name="data"), normal(4, 3)
    assert_close(layer.apply(layer.init()[0], x, state=layer.init_state())[0], x)
    with pytest.raises(fnn.ConfigError, match="BatchNorm: got axis_name='data'"):
        run(layer, x)


@pytest.mark.parametrize(
    "layer", [fnn.GroupNorm(1, 3, channels_last=True), fnn.InstanceNorm(3, channels_last=True)]
)
def test_statistics_over_time_refuse_to_stream(layer):
    with pytest.raises(fnn.ConfigError, match=f"{type(layer).__name__}: cannot stream"):
        layer.init_cache(normal(2, 1, 3), max_length=4)


def test_gaussian_noise():
    x, apply = np.full((200, 500), 2, np.float32), fnn.GaussianNoise(0.5).apply
    assert (apply({}, x) == x).all()
    first, second = (np.asarray(apply({}, x, train=True, key=jax.random.key(n))) for n in (0, 1))
    unit = (first - 2) / 0.5
    np.testing.assert_allclose([(unit**n).mean() for n in (1, 2)], [0, 1], atol=0.02)
    np.testing.assert_allclose((unit**4).mean(), 3, atol=0.15)
    for a, b in (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.015
    with pytest.raises(fnn.ConfigError, match="GaussianNoise: needs a key"):
        apply({}, x, train=True)


@pytest.mark.parametrize(
    ("layer", "variant", "struct"),
    [
        (fnn.BatchNorm(3), "Batch", {"num_features": 3, "epsilon": 1e-5, "momentum": 0.1}),
        (
            fnn.GroupNorm(2, 6),
            "Group",
            {"num_groups": 2, "num_channels": 6, "epsilon": 1e-5, "affine": True},
        ),
        (fnn.InstanceNorm(3), "Instance", {"num_channels": 3, "epsilon": 1e-5, "affine": True}),
        (fnn.LayerNorm(3), "Layer", {"d_model": 3, "epsilon": 1e-5, "bias": True}),
        (fnn.RmsNorm(3), "Rms", {"d_model": 3, "epsilon": 1e-5}),
        (
            fnn.LocalResponseNorm(5),
            "LocalResponseNorm",
            {"size": 5, "alpha": 0.0001, "beta": 0.75, "k": 1.0},
        ),
        (fnn.GaussianNoise(0.5), "GaussianNoise", {"std": 0.5}),
    ],
)
def test_burns_structs_and_enum_load(layer, variant, struct, tmp_path):
    (path := tmp_path / "layer.json").write_text(json.dumps(struct))
    assert type(layer).load(path) == layer
    assert fnn.Config.compose({variant: struct}) == type(layer).compose({variant: struct}) == layer
    assert list(layer.decompose(tagged=False).items())[: len(struct)] == list(struct.items())


@pytest.mark.parametrize(
    ("layer", "shape", "side", "message"),
    [
        (fnn.LayerNorm(3), (2, 1), {}, r"LayerNorm: got float32\[2, 1\].*\[..., 3\]"),
        (fnn.RmsNorm(3), (), {}, r"RmsNorm: got float32\[\]"),
        (fnn.BatchNorm(3), (3,), {}, r"wanted \[batch, 3, ...\]"),
        (fnn.BatchNorm(3), (2, 5, 3), {}, "channels_last=True"),
        (fnn.BatchNorm(3), (1, 3), {}, "at least two values"),
        (fnn.BatchNorm(3), (2, 3, 5), {"mask_pad": np.ones((2, 3), bool)}, "mask_pad=None"),
        (fnn.BatchNorm(3), (2, 3, 5), {"mask_pad": np.ones(5, bool)}, r"wanted \[2, 5\]"),
        (fnn.BatchNorm(3), (2, 3, 5), {"mask_pad": np.ones((2, 5), int)}, "attention_mask == 0"),
        (fnn.GroupNorm(2, 4, channels_last=True), (2, 4, 5), {}, "channels_last=False"),
        (fnn.InstanceNorm(3), (2, 3), {}, "at least two values"),
        (fnn.LocalResponseNorm(3), (4,), {}, r"\[batch, channels, ...\]"),
    ],
)
def test_bad_input(layer, shape, side, message):
    with pytest.raises(fnn.ShapeError, match=message):
        jax.eval_shape(lambda x: run(layer, x, **side), np.ones(shape, np.float32))


def test_groups_must_divide_the_channels():
    with pytest.raises(fnn.ConfigError, match="num_channels=5, wanted a multiple of num_groups=2"):
        fnn.GroupNorm(2, 5)
