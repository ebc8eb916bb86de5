import jax
import jax.numpy as jnp
import torch

import fnn
from benchmarks.layers import Case

ROWS = [(3, 20, 256), (3, 100, 256), (8, 1024, 256)]
FIRST = [(4, 64, 7, 7), (8, 64, 14, 14), (32, 64, 32, 32)]
LAST = [(batch, *space, channels) for batch, channels, *space in FIRST]


def layer_norm(params, x, key):
    return jax.nn.standardize(x) * params["weight"] + params["bias"]


def rms_norm(params, x, key):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) * params["weight"]


def affine(params, x, last):
    weight, bias = (params[n] if last else params[n][:, None, None] for n in ("weight", "bias"))
    return x * weight + bias


def over(axes, last):
    return lambda params, x, key: affine(params, jax.nn.standardize(x, axes), last)


def over_groups(last):
    def group_norm(params, x, key):
        groups = x.reshape(len(x), -1, 8, 8) if last else x.reshape(len(x), 8, -1)
        unit = jax.nn.standardize(groups, (1, 3) if last else 2)
        return affine(params, unit.reshape(x.shape), last)

    return group_norm


def local_response(params, x, key):
    total = jax.lax.reduce_window(x * x, 0.0, jax.lax.add, (1, 5, 1, 1), (1, 1, 1, 1), "SAME")
    return x / (1 + 1e-4 / 5 * total) ** 0.75


class ChannelsLast(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


def in_both_layouts(layer, stock, pytorch):
    name, last = type(layer).__name__, layer.replace(channels_last=True)
    return [
        Case(name, layer, stock(False), pytorch, FIRST),
        Case(f"{name}, channels last", last, stock(True), ChannelsLast(pytorch), LAST),
    ]


CASES = [
    Case("LayerNorm", fnn.LayerNorm(256), layer_norm, torch.nn.LayerNorm(256), ROWS),
    Case("RmsNorm", fnn.RmsNorm(256), rms_norm, torch.nn.RMSNorm(256), ROWS),
    *in_both_layouts(
        fnn.BatchNorm(64),
        lambda last: over((0, 1, 2) if last else (0, 2, 3), last),
        torch.nn.BatchNorm2d(64),
    ),
    *in_both_layouts(fnn.GroupNorm(8, 64), over_groups, torch.nn.GroupNorm(8, 64)),
    *in_both_layouts(
        fnn.InstanceNorm(64),
        lambda last: over((1, 2) if last else (2, 3), last),
        torch.nn.InstanceNorm2d(64, affine=True),
    ),
    Case(
        "LocalResponseNorm",
        fnn.LocalResponseNorm(5),
        local_response,
        torch.nn.LocalResponseNorm(5),
        FIRST[::2],
    ),
    Case(
        "GaussianNoise",
        fnn.GaussianNoise(0.1),
        lambda params, x, key: x + 0.1 * jax.random.normal(key, x.shape),
        lambda params, x: x + 0.1 * torch.randn_like(x),
        ROWS[::2],
    ),
]
