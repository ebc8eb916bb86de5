import jax
import numpy as np
import pytest

import fnn
from fnn.ops.norm import MIN_ELEMENTS
from fnn.testing import assert_close
from tests.parity import assert_matches, normal, random_params, torch

F = torch.nn.functional

# Even seeds are small, and odd ones pass the switch to the tuned path.
each_seed = pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))]
)


def draw(seed, least_rank=2, group=1):
    """An input with channels first, whose mean is not 0; a generator; and `channels_last`."""
    rng = np.random.default_rng(seed)
    shape = rng.permutation(np.arange(2, 8))[: rng.integers(least_rank, 6)]
    shape[1] *= group
    if seed % 2:
        shape[rng.choice([0, *range(2, len(shape))])] *= MIN_ELEMENTS // shape.prod() + 1
    return 3 + 2 * normal(rng, *shape), rng, seed % 4 >= 2


def assert_matches_in_layout(layer, reference, x, **side):
    if not layer.channels_last:
        return assert_matches(layer, reference, x, **side)

    def turned(params, x):
        return reference(params, x.movedim(-1, 1)).movedim(1, -1)

    return assert_matches(layer, turned, np.moveaxis(x, 1, -1), **side)


@each_seed
def test_layer_norm(seed):
    x, rng, no_bias = draw(seed)
    layer = fnn.LayerNorm(x.shape[-1], rng.uniform(0, 0.1), bias=not no_bias)
    assert_matches(layer, lambda p, x: F.layer_norm(x, x.shape[-1:], **p, eps=layer.epsilon), x)


@each_seed
def test_rms_norm(seed):
    x, rng, _ = draw(seed)
    layer = fnn.RmsNorm(x.shape[-1], rng.uniform(0, 0.1))
    assert_matches(layer, lambda p, x: F.rms_norm(x, x.shape[-1:], **p, eps=layer.epsilon), x)


@each_seed
@pytest.mark.parametrize("train", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_batch_norm(seed, train):
    x, rng, last = draw(seed)
    layer = fnn.BatchNorm(x.shape[1], rng.uniform(0, 0.1), rng.uniform(), channels_last=last)
    state = {
        "running_mean": normal(rng, x.shape[1]),
        "running_var": np.exp(normal(rng, x.shape[1])),
    }
    running = {name: torch.tensor(value).double() for name, value in state.items()}

    def reference(params, x):
        options = {"training": train, "momentum": layer.momentum, "eps": layer.epsilon}
        return F.batch_norm(x, **running, **params, **options)

    assert_matches_in_layout(layer, reference, x, state=state, train=train)
    x = np.moveaxis(x, 1, -1) if last else x
    _, new = layer.apply(random_params(layer, rng), x, state=state, train=train)
    assert_close(new, jax.tree.map(torch.Tensor.numpy, running))


@pytest.mark.parametrize("last", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_batch_norm_is_that_of_the_unpadded_positions(last):
    rng = np.random.default_rng(0)
    x, pad = normal(rng, 4, 3, 7), rng.random((4, 7)) < 0.4
    layer = fnn.BatchNorm(3, channels_last=last)

    def reference(params, x):
        variance, mean = torch.var_mean(x.movedim(1, -1)[~pad], 0, correction=0)
        unit = (x - mean[:, None]) / (variance[:, None] + 1e-5).sqrt()
        return unit * params["weight"][:, None] + params["bias"][:, None]

    assert_matches_in_layout(
        layer, reference, x, state=layer.init_state(), train=True, mask_pad=pad
    )


@each_seed
def test_group_norm(seed):
    x, rng, last = draw(seed, group=(group := 3 + seed % 3))
    layer = fnn.GroupNorm(
        x.shape[1] // group, x.shape[1], rng.uniform(0, 0.1), affine=seed < 6, channels_last=last
    )
    assert_matches_in_layout(
        layer, lambda p, x: F.group_norm(x, layer.num_groups, **p, eps=layer.epsilon), x
    )


@each_seed
def test_instance_norm(seed):
    x, rng, last = draw(seed, least_rank=3)
    layer = fnn.InstanceNorm(x.shape[1], rng.uniform(0, 0.1), affine=seed < 6, channels_last=last)
    assert_matches_in_layout(layer, lambda p, x: F.instance_norm(x, **p, eps=layer.epsilon), x)


@each_seed
def test_local_response_norm(seed):
    x, rng, last = draw(seed, least_rank=3)
    fields = [4, 3, 1, 2, 5, 20][seed % 6], *rng.uniform(0.3, 2, 3)
    layer = fnn.LocalResponseNorm(*fields, channels_last=last)
    assert_matches_in_layout(layer, lambda _, x: F.local_response_norm(x, *fields), x)
