import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812

import fnn
from benchmarks.layers import Case
from fnn.layers.spatial import as_tuple


def with_bias(y, params):
    return y + params["bias"].reshape(-1, *[1] * (y.ndim - 2))


def conv(name, layer, sizes):
    kernel, stride = as_tuple(layer.kernel_size), as_tuple(layer.stride)
    left = kernel[0] - 1 if layer.padding.kind == "Causal" else 0
    padding = [0] if left else [k // 2 for k in kernel]
    sides = [(left + n, n) for n in padding]
    convolve = getattr(F, f"conv{len(kernel)}d")

    def stock(params, x, key=None):
        y = jax.lax.conv_general_dilated(
            x, params["weight"], stride, sides, feature_group_count=layer.groups
        )
        return with_bias(y, params)

    def pytorch(params, x):
        x = F.pad(x, [left, 0]) if left else x
        return convolve(x, **params, stride=stride, padding=padding, groups=layer.groups)

    return Case(name, layer, stock, pytorch, sizes)


def conv_transpose(name, layer, sizes):
    kernel, stride, padding = map(as_tuple, (layer.kernel_size, layer.stride, layer.padding))
    sides = [(k - 1 - n,) * 2 for k, n in zip(kernel, padding, strict=True)]
    space, convolve = "DHW"[-len(kernel) :], getattr(F, f"conv_transpose{len(kernel)}d")
    numbers = f"NC{space}", f"OI{space}", f"NC{space}"

    def stock(params, x, key=None):
        y = jax.lax.conv_transpose(x, params["weight"], stride, sides, None, numbers, True)
        return with_bias(y, params)

    def pytorch(params, x):
        return convolve(x, **params, stride=stride, padding=padding)

    return Case(name, layer, stock, pytorch, sizes)


def pool(name, layer, sizes):
    kernel, stride = as_tuple(layer.kernel_size), as_tuple(layer.stride)
    window = (1, 1, *kernel), (1, 1, *stride), "VALID"

    def stock(params, x, key=None):
        if name.startswith("Max"):
            return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, *window)
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, *window) / math.prod(kernel)

    return Case(name, layer, stock, getattr(torch.nn, type(layer).__name__)(kernel, stride), sizes)


def adaptive(name, layer, sizes):
    def stock(params, x, key=None):
        for axis, size in enumerate(as_tuple(layer.output_size), 2):
            n = x.shape[axis]
            if n % size == 0:
                x = x.reshape(*x.shape[:axis], size, -1, *x.shape[axis + 1 :]).mean(axis + 1)
            else:
                bins = [(i * n // size, -(-(i + 1) * n // size)) for i in range(size)]
                x = jnp.stack(
                    [jax.lax.slice_in_dim(x, *b, axis=axis).mean(axis) for b in bins], axis
                )
        return x

    return Case(
        name, layer, stock, getattr(torch.nn, type(layer).__name__)(layer.output_size), sizes
    )


def doubling(rank, mode, stock_mode, torch_mode, sizes):
    layer = getattr(fnn, f"Interpolate{rank}d")(scale_factor=2, mode=mode, align_corners=False)

    def stock(params, x, key=None):
        return jax.image.resize(x, (*x.shape[:2], *(2 * n for n in x.shape[2:])), stock_mode)

    def pytorch(params, x):
        return F.interpolate(x, scale_factor=2, mode=torch_mode, antialias=mode == "lanczos")

    return Case(f"Interpolate{rank}d {mode}", layer, stock, pytorch, sizes)


def patches(params, x, key=None):
    return jax.lax.collapse(jax.lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "VALID"), 2)


def fold(batch, channels, side):
    image = jax.ShapeDtypeStruct((batch, channels, side, side), jnp.float32)

    def stock(params, x, key=None):
        return jax.linear_transpose(functools.partial(patches, {}), image)(x)[0]

    sizes = [(batch, channels * 9, (side - 2) ** 2)]
    return Case("Fold4d 3x3", fnn.Fold4d(side, 3), stock, torch.nn.Fold(side, 3), sizes)


def tap_places(side):
    """`[taps, (down, right), side, side]` for a padded 3x3 kernel."""
    taps = np.indices((3, 3)).reshape(2, 9).T[..., None, None]
    return (taps + np.indices((side, side)) - 1).astype(np.float32)


def stock_deform(params, x, offset, key=None):
    places = offset.reshape(len(x), 9, 2, *x.shape[2:]) + tap_places(x.shape[2])

    def read(plane, places):
        return jax.scipy.ndimage.map_coordinates(plane, [places[:, 0], places[:, 1]], order=1)

    columns = jax.vmap(jax.vmap(read, (0, None)))(x, places)
    y = jnp.einsum("bcthw,oct->bohw", columns, jax.lax.collapse(params["weight"], 2))
    return with_bias(y, params)


def torch_deform(params, x, offset):
    """PyTorch has this layer only in torchvision, so it is built from `grid_sample`."""
    side = x.shape[2]
    places = offset.unflatten(1, (9, 2)) + torch.tensor(tap_places(side), device=x.device)
    grid = ((2 * places + 1) / side - 1).flip(2).movedim(2, -1).flatten(1, 2)
    columns = F.grid_sample(x, grid, align_corners=False).reshape(len(x), -1, side, side)
    return F.conv2d(columns, params["weight"].flatten(1)[..., None, None], params["bias"])


def deform_inputs(batch, side):
    return lambda rng: [rng.standard_normal((batch, n, side, side), np.float32) for n in (32, 18)]


SIGNALS = [(2, 64, 50), (16, 64, 2048)]
IMAGES = [(2, 64, 7, 7), (32, 64, 32, 32)]
MAPS = [(4, 8, 15, 15), (32, 64, 56, 56)]
COARSE = [(2, 8, 7, 7), (16, 64, 32, 32)]

CASES = [
    conv("Conv1d 5", fnn.Conv1d(64, 64, 5, padding=2), SIGNALS),
    conv("Conv1d causal depthwise 4", fnn.Conv1d(64, 64, 4, groups=64, padding="causal"), SIGNALS),
    conv("Conv2d 1x1", fnn.Conv2d(64, 128, 1), IMAGES),
    conv("Conv2d 3x3", fnn.Conv2d(64, 64, 3, padding=1), IMAGES),
    conv("Conv2d 3x3/2", fnn.Conv2d(64, 128, 3, stride=2, padding=1), IMAGES),
    conv(
        "Conv2d stem 7x7/2",
        fnn.Conv2d(3, 64, 7, stride=2, padding=3),
        [(2, 3, 32, 32), (8, 3, 224, 224)],
    ),
    conv(
        "Conv2d depthwise 3x3",
        fnn.Conv2d(144, 144, 3, padding=1, groups=144),
        [(2, 144, 7, 7), (32, 144, 28, 28)],
    ),
    conv("Conv3d 3x3x3", fnn.Conv3d(16, 32, 3, padding=1), [(2, 16, 4, 6, 6), (4, 16, 16, 24, 24)]),
    conv_transpose(
        "ConvTranspose1d 8/4", fnn.ConvTranspose1d(64, 32, 8, stride=4, padding=2), SIGNALS
    ),
    conv_transpose(
        "ConvTranspose2d 4x4/2",
        fnn.ConvTranspose2d(64, 32, 4, stride=2, padding=1),
        [(2, 64, 7, 7), (16, 64, 32, 32)],
    ),
    conv_transpose(
        "ConvTranspose3d 2x2x2/2",
        fnn.ConvTranspose3d(32, 16, 2, stride=2),
        [(2, 32, 3, 4, 4), (4, 32, 8, 16, 16)],
    ),
    Case(
        "DeformConv2d 3x3",
        fnn.DeformConv2d(32, 32, 3, padding=1),
        stock_deform,
        torch_deform,
        [deform_inputs(2, 7), deform_inputs(8, 32)],
    ),
    pool("MaxPool1d 2", fnn.MaxPool1d(2), SIGNALS),
    pool("MaxPool2d 2x2", fnn.MaxPool2d(2), MAPS),
    pool("MaxPool2d 3x3/2", fnn.MaxPool2d(3, 2), MAPS),
    pool("AvgPool1d 2", fnn.AvgPool1d(2), SIGNALS),
    pool("AvgPool2d 2x2", fnn.AvgPool2d(2), MAPS),
    pool("AvgPool2d 3x3/2", fnn.AvgPool2d(3, 2), MAPS),
    adaptive("AdaptiveAvgPool1d 10", fnn.AdaptiveAvgPool1d(10), SIGNALS),
    adaptive("AdaptiveAvgPool2d 1x1", fnn.AdaptiveAvgPool2d(1), IMAGES),
    adaptive("AdaptiveAvgPool2d 7x7", fnn.AdaptiveAvgPool2d(7), MAPS),
    doubling(1, "linear", "linear", "linear", [(2, 64, 50), (16, 64, 1024)]),
    doubling(2, "nearest", "nearest", "nearest", COARSE),
    doubling(2, "linear", "linear", "bilinear", COARSE),
    doubling(2, "cubic", "cubic", "bicubic", COARSE),
    doubling(2, "lanczos", "lanczos3", "lanczos", COARSE),
    Case(
        "Unfold4d 3x3",
        fnn.Unfold4d(3),
        patches,
        torch.nn.Unfold(3),
        [(2, 4, 9, 9), (16, 32, 32, 32)],
    ),
    fold(2, 4, 9),
    fold(16, 32, 32),
]
