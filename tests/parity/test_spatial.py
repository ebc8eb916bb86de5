"""Seeded random spatial layers beside PyTorch. Odd seeds have channels last."""

import itertools
import math

import numpy as np
import pytest

import fnn
from tests.parity import assert_matches, normal, torch

F = torch.nn.functional
LARGE = {1: 3000, 2: 60, 3: 16}  # lengths of an axis at which the tuned paths run


def seeds(count, quick=1):
    params = [pytest.param(n, marks=[pytest.mark.slow] * (n >= quick)) for n in range(count)]
    return pytest.mark.parametrize("seed", params)


def ranks(*values):
    return pytest.mark.parametrize("rank", values)


sizes = pytest.mark.parametrize("large", [False, pytest.param(True, marks=pytest.mark.slow)])


class Drawn:
    """The random fields of one test."""

    def __init__(self, seed, rank, large=False):
        self.rng = np.random.default_rng([seed, rank, large])
        self.rank, self.large, self.last = rank, large, seed % 2 == 1
        self.kernel, self.stride = self.ints(1, 4 if rank < 3 else 3), self.ints(1, 3)
        self.dilation = self.ints(1, 3) if seed % 3 == 0 else (1,) * rank

    def ints(self, low, high):
        """A different number for each axis, where there are enough."""
        repeat = high - low + 1 < self.rank
        return tuple(self.rng.choice(range(low, high + 1), self.rank, repeat).tolist())

    def below(self, limits):
        return tuple(int(self.rng.integers(limit)) for limit in limits)

    def flag(self):
        return bool(self.rng.integers(2))

    def space(self):
        spans = np.multiply(self.dilation, np.subtract(self.kernel, 1)) + 1
        return tuple((spans + self.ints(0, 5) + LARGE[self.rank] * self.large).tolist())

    def layer(self, name, *args, **fields):
        """A 1d layer takes integers where the others take tuples."""

        def field(value):
            return value[0] if isinstance(value, tuple) and len(value) == 1 else value

        cls = getattr(fnn, name.format(self.rank))
        fields = {key: field(value) for key, value in fields.items()}
        return cls(*map(field, args), **fields, channels_last=self.last)

    def image(self, channels, space=None):
        return normal(self.rng, 6 if self.large else 2, channels, *(space or self.space()))

    def check(self, layer, reference, *arrays):
        """`reference` and `arrays` have channels first."""
        if not self.last:
            return assert_matches(layer, reference, *arrays)

        def turned(params, *tensors):
            return reference(params, *(x.movedim(-1, 1) for x in tensors)).movedim(1, -1)

        return assert_matches(layer, turned, *(np.moveaxis(x, 1, -1) for x in arrays))


def padded(x, before, after, value=0.0):
    sides = itertools.chain(*zip(reversed(before), reversed(after), strict=True))
    return F.pad(x, list(sides), value=value)


@seeds(4)
@ranks(1, 2, 3)
@sizes
@pytest.mark.parametrize(
    "grouping", ["dense", pytest.param("groups", marks=pytest.mark.slow), "depthwise"]
)
def test_conv(seed, rank, large, grouping):
    d = Drawn(seed, rank, large)
    channels = 24 if large else 6
    out, groups = {"dense": (5, 1), "groups": (9, 3), "depthwise": (channels, channels)}[grouping]
    before, after = d.ints(0, 3), d.ints(0, 3)
    fields = {"stride": d.stride, "dilation": d.dilation, "groups": groups}
    layer = d.layer(
        "Conv{}d", channels, out, d.kernel, padding=before + after, bias=d.flag(), **fields
    )

    def reference(params, x):
        return getattr(F, f"conv{rank}d")(padded(x, before, after), **params, **fields)

    d.check(layer, reference, d.image(channels))


@seeds(4)
def test_conv_by_winograd(seed):
    d = Drawn(seed, 2)
    (channels, out), before, after = d.ints(48, 140), d.ints(0, 3), d.ints(0, 3)
    layer = d.layer("Conv{}d", channels, out, 3, padding=before + after)
    x = d.image(channels, d.ints(30, 40)) + 3  # a mean, as after a ReLU
    d.check(layer, lambda params, x: F.conv2d(padded(x, before, after), **params), x)


@seeds(4)
@ranks(1, 2, 3)
def test_conv_with_a_weight_larger_than_its_input(seed, rank):
    d = Drawn(seed, rank)
    fields = {"stride": d.stride, "dilation": d.dilation, "padding": d.ints(0, 1)}
    layer = d.layer("Conv{}d", 70, 500, d.kernel, **fields)
    reference = getattr(F, f"conv{rank}d")
    d.check(layer, lambda params, x: reference(x, **params, **fields), d.image(70))


@seeds(6)
@ranks(2, 3)
@pytest.mark.slow
def test_large_conv_at_stride_one(seed, rank):
    """Here the weight's gradient shifts the output's gradient along the last axis."""
    d = Drawn(seed, rank, large=True)
    d.kernel, before, after = (*d.kernel[:-1], 3), d.ints(0, 4), d.ints(0, 4)
    layer = d.layer("Conv{}d", 12, 5, d.kernel, padding=before + after, dilation=d.dilation)
    conv = getattr(F, f"conv{rank}d")
    d.check(
        layer, lambda p, x: conv(padded(x, before, after), **p, dilation=d.dilation), d.image(12)
    )


@seeds(2)
@ranks(1, 2, 3)
@pytest.mark.slow
def test_large_pointwise_conv(seed, rank):
    d, conv = Drawn(seed, rank, large=True), getattr(F, f"conv{rank}d")
    d.check(d.layer("Conv{}d", 7, 5, 1), lambda p, x: conv(x, **p), d.image(7))


@seeds(4)
@ranks(1, 2)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding(seed, rank):
    d = Drawn(seed, rank)
    layer = d.layer("Conv{}d", 2, 3, d.kernel, dilation=d.dilation, padding="same")
    conv = getattr(F, f"conv{rank}d")
    d.check(layer, lambda p, x: conv(x, **p, padding="same", dilation=d.dilation), d.image(2))


@seeds(4)
def test_causal_padding(seed):
    d = Drawn(seed, 1)
    fields = {"stride": d.stride, "dilation": d.dilation}
    layer, left = d.layer("Conv1d", 2, 3, 4, padding="causal", **fields), 3 * d.dilation[0]
    d.check(layer, lambda p, x: F.conv1d(F.pad(x, [left, 0]), **p, **fields), d.image(2))


@seeds(6)
@ranks(1, 2, 3)
@sizes
def test_conv_transpose(seed, rank, large):
    d = Drawn(seed, rank, large)
    extra = d.below(np.maximum(d.stride, d.dilation))
    fields = {"stride": d.stride, "dilation": d.dilation, "groups": 3 if seed in (0, 5) else 1}
    fields["padding"] = d.ints(0, 3)
    layer = d.layer("ConvTranspose{}d", 6, 9, d.kernel, padding_out=extra, bias=d.flag(), **fields)

    def reference(params, x):
        return getattr(F, f"conv_transpose{rank}d")(x, **params, output_padding=extra, **fields)

    d.check(layer, reference, d.image(6, d.space() if large else d.ints(7, 9)))


def deformed(x, offset, mask, weight, bias, stride, padding, dilation):
    """Each tap as one `grid_sample` and one pointwise convolution."""
    (batch, channels, height, width), kernel = x.shape, weight.shape[2:]
    offset = offset.unflatten(1, (-1, *kernel, 2))
    groups, space = offset.shape[1], offset.shape[-2:]
    mask, total = mask.unflatten(1, (groups, *kernel)), bias[:, None, None]
    rows, columns = torch.meshgrid(*map(torch.arange, space), indexing="ij")
    for i, j in itertools.product(*map(range, kernel)):
        down = rows * stride[0] - padding[0] + i * dilation[0] + offset[:, :, i, j, 0]
        right = columns * stride[1] - padding[1] + j * dilation[1] + offset[:, :, i, j, 1]
        grid = torch.stack([(2 * right + 1) / width - 1, (2 * down + 1) / height - 1], -1)
        planes = x.reshape(batch * groups, -1, height, width)
        read = F.grid_sample(planes, grid.flatten(0, 1), align_corners=False)
        read = (read * mask[:, :, i, j].flatten(0, 1)[:, None]).reshape(batch, channels, *space)
        tap = weight[:, :, i, j, None, None]
        total = total + F.conv2d(read, tap, groups=channels // weight.shape[1])
    return total


@seeds(4)
@sizes
def test_deform_conv(seed, large):
    d = Drawn(seed, 2, large)
    fields = {"stride": d.stride, "padding": d.ints(0, 2), "dilation": d.dilation}
    weight_groups, offset_groups = [(2, 3), (1, 1), (3, 1), (1, 2)][seed]
    groups = {"weight_groups": weight_groups, "offset_groups": offset_groups}
    channels = 24 if large else 6
    layer = d.layer("DeformConv2d", channels, 12, d.kernel, **groups, **fields)
    x = d.image(channels)
    space = F.conv2d(torch.tensor(x), torch.zeros(1, channels, *d.kernel), **fields).shape[2:]
    taps = offset_groups * math.prod(d.kernel)
    arrays = [x, 2 * d.image(2 * taps, space), d.image(taps, space)][: 2 if seed == 1 else 3]

    def reference(params, x, offset, mask=None):
        mask = torch.ones_like(offset[:, :taps]) if mask is None else mask
        return deformed(x, offset, mask, **params, **fields)

    d.check(layer, reference, *arrays)


@seeds(6)
@ranks(1, 2)
@sizes
def test_max_pool(seed, rank, large):
    d = Drawn(seed, rank, large)
    fields = {"stride": d.stride, "dilation": d.dilation, "ceil_mode": seed % 4 < 2}
    fields["padding"] = d.below(k // 2 + 1 for k in d.kernel)
    pool = getattr(F, f"max_pool{rank}d")
    x = d.image(3).round()  # full of ties, of which the first gets the gradient
    d.check(d.layer("MaxPool{}d", d.kernel, **fields), lambda _, x: pool(x, d.kernel, **fields), x)


@seeds(8)
@ranks(1, 2)
@sizes
def test_avg_pool(seed, rank, large):
    d = Drawn(seed, rank, large)
    fields = {"stride": d.stride, "ceil_mode": seed % 4 < 2, "count_include_pad": seed < 4}
    fields["padding"] = tuple(k // 2 for k in d.kernel)
    layer, pool = d.layer("AvgPool{}d", d.kernel, **fields), getattr(F, f"avg_pool{rank}d")
    d.check(layer, lambda _, x: pool(x, d.kernel, **fields), d.image(3))


@seeds(4)
@ranks(1, 2)
@sizes
def test_adaptive_avg_pool(seed, rank, large):
    d = Drawn(seed, rank, large)
    size = (1,) * rank if seed == 2 else d.ints(2, 9)
    space = tuple(n * (LARGE[rank] // n if large else 2) for n in size) if seed == 3 else None
    layer, pool = d.layer("AdaptiveAvgPool{}d", size), getattr(F, f"adaptive_avg_pool{rank}d")
    d.check(layer, lambda _, x: pool(x, size), d.image(3, space))


def resized(x, size, mode, **fields):
    """PyTorch has the cubic and Lanczos modes for two axes only."""
    if len(size) == 1:
        return resized(x[:, :, None], (1, *size), mode, **fields)[:, :, 0]
    return F.interpolate(x, size, mode=mode, **fields)


@seeds(4)
@ranks(1, 2)
@sizes
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_interpolate(seed, rank, large, mode):
    d = Drawn(seed, rank, large)
    x, corners = d.image(3), seed < 2
    factors = d.rng.choice([0.5, 1.25, 2, 2.75, 3], rank, replace=False)
    size = tuple(max(int(n * f), 1) for n, f in zip(x.shape[2:], factors, strict=True))
    layer = d.layer("Interpolate{}d", size, mode=mode, align_corners=corners)
    if mode == "nearest":
        d.check(layer, lambda _, x: resized(x, size, mode), x)
    else:
        d.check(layer, lambda _, x: resized(x, size, f"bi{mode}", align_corners=corners), x)


@seeds(2)
@ranks(1, 2)
def test_lanczos_enlarges(seed, rank):
    """PyTorch's always smooths, which changes nothing when the size grows."""
    d = Drawn(seed, rank)
    x, size = d.image(3, d.ints(2, 9)), d.ints(10, 20)
    layer = d.layer("Interpolate{}d", size, mode="lanczos", align_corners=False)
    d.check(layer, lambda _, x: resized(x, size, "lanczos", antialias=True), x)


@seeds(5)
@sizes
def test_unfold_and_fold(seed, large):
    d = Drawn(seed, 2, large)
    if seed == 4:  # too many taps for the tuned path
        d.kernel = (9, 8)
    fields = {"stride": d.stride, "dilation": d.dilation, "padding": d.ints(0, 3)}
    x = d.image(3)
    d.check(
        d.layer("Unfold4d", d.kernel, **fields), lambda _, x: F.unfold(x, d.kernel, **fields), x
    )
    columns = normal(d.rng, *F.unfold(torch.tensor(x), d.kernel, **fields).shape)
    layer = d.layer("Fold4d", x.shape[2:], d.kernel, **fields)
    d.check(layer, lambda _, c: F.fold(c, x.shape[2:], d.kernel, **fields), columns)
