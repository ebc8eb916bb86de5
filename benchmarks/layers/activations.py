import functools

import jax
import jax.numpy as jnp
import torch
from torch import nn

import fnn
from benchmarks.layers import Case

SIZES = [(70, 256), (8192, 256)]


def pointwise(layer, stock, pytorch):
    return Case(repr(layer), layer, lambda params, x, key: stock(x), pytorch, SIZES)


def shrink(amount):
    return lambda x: jnp.where(jnp.abs(x) > 0.5, x - jnp.sign(x) * amount, 0)


def prelu(params, x, key):
    return jnp.where(x >= 0, x, params["weight"] * x)


def swiglu(silu):
    def gated(params, x, key=None):
        return silu(x @ params["linear_inner"]["weight"]) * (x @ params["linear_outer"]["weight"])

    return gated


CASES = [
    pointwise(fnn.Celu(), jax.nn.celu, nn.CELU()),
    pointwise(fnn.Elu(), jax.nn.elu, nn.ELU()),
    pointwise(fnn.Gelu(), functools.partial(jax.nn.gelu, approximate=False), nn.GELU()),
    pointwise(fnn.Gelu(approximate=True), jax.nn.gelu, nn.GELU("tanh")),
    pointwise(fnn.GLU(), jax.nn.glu, nn.GLU()),
    pointwise(fnn.HardShrink(), lambda x: jnp.where(jnp.abs(x) > 0.5, x, 0), nn.Hardshrink()),
    pointwise(fnn.HardSigmoid(1 / 6), jax.nn.hard_sigmoid, nn.Hardsigmoid()),
    pointwise(fnn.HardSwish(), jax.nn.hard_swish, nn.Hardswish()),
    pointwise(fnn.LeakyRelu(), jax.nn.leaky_relu, nn.LeakyReLU()),
    pointwise(fnn.Relu(), jax.nn.relu, nn.ReLU()),
    pointwise(fnn.Selu(), jax.nn.selu, nn.SELU()),
    pointwise(fnn.Shrink(bias=0.25), shrink(0.25), None),
    pointwise(fnn.Sigmoid(), jax.nn.sigmoid, nn.Sigmoid()),
    pointwise(fnn.Silu(), jax.nn.silu, nn.SiLU()),
    pointwise(fnn.SoftShrink(), shrink(0.5), nn.Softshrink()),
    pointwise(fnn.Softplus(), jax.nn.softplus, nn.Softplus()),
    pointwise(fnn.Softsign(), jax.nn.soft_sign, nn.Softsign()),
    pointwise(fnn.Tanh(), jnp.tanh, nn.Tanh()),
    pointwise(fnn.ThresholdedRelu(), lambda x: jnp.where(x > 1, x, 0), nn.Threshold(1, 0)),
    Case("PRelu", fnn.PRelu(256), prelu, nn.PReLU(256), SIZES),
    Case(
        "SwiGlu",
        fnn.SwiGlu(256, 512),
        swiglu(jax.nn.silu),
        swiglu(torch.nn.functional.silu),
        [(70, 256), (2048, 256)],
    ),
]
