"""Each tuned layer, forward and backward, beside stock JAX: `python -m benchmarks.layers`."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnn
from benchmarks import timing

CAUSAL = fnn.AttentionMask.Causal


def stock_attention(heads):
    def attend(params, x, key):
        k, q, v = (a.reshape(*a.shape[:-1], heads, -1) for a in x)
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x[0].shape)

    return attend


def stock_pool(size, stride):
    window, strides = (1, 1, size, size), (1, 1, stride, stride)
    return lambda params, x, key: jax.lax.reduce_window(
        x, -jnp.inf, jax.lax.max, window, strides, "VALID"
    )


def stock_conv(groups=1):
    return lambda params, x, key: jax.lax.conv_general_dilated(
        x, params["weight"], (1, 1), "SAME", feature_group_count=groups
    )


def stock_unfold(params, x, key):
    return jax.lax.collapse(jax.lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "VALID"), 2)


def stock_dropout(params, x, key):
    return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)


def stock_layer_norm(params, x, key):
    return jax.nn.standardize(x) * params["weight"] + params["bias"]


def stock_cross_entropy(params, x, key):
    return optax.softmax_cross_entropy_with_integer_labels(x, labels(x)).mean()


def labels(x):
    return jnp.arange(len(x)) % x.shape[1]


def conv(channels, groups=1):
    return fnn.Conv2d(channels, channels, 3, padding=1, groups=groups, bias=False)


# Each case: fnn's layer, the stock function, and a small and a large input shape.
CASES = {
    "causal attention, 8 heads": (
        fnn.Attention(8, CAUSAL, dropout=0),
        stock_attention(8),
        [(2, 50, 128), (4, 512, 512), (1, 3000, 256)],
    ),
    "max pool 2x2": (fnn.MaxPool2d(2), stock_pool(2, 2), [(4, 8, 14, 14), (32, 64, 56, 56)]),
    "max pool 3x3/2": (fnn.MaxPool2d(3, 2), stock_pool(3, 2), [(4, 8, 15, 15), (32, 64, 56, 56)]),
    "depthwise 3x3": (conv(144, 144), stock_conv(144), [(2, 144, 7, 7), (32, 144, 28, 28)]),
    "conv 3x3": (conv(64), stock_conv(), [(2, 64, 7, 7), (32, 64, 32, 32)]),
    "unfold 3x3": (fnn.Unfold4d(3), stock_unfold, [(2, 4, 9, 9), (16, 32, 32, 32)]),
    "dropout": (fnn.Dropout(0.1), stock_dropout, [(32, 100), (2048, 1024)]),
    "linear": (
        fnn.Linear(256, 1024),
        lambda params, x, key: x @ params["weight"] + params["bias"],
        [(2, 60, 256), (8, 256, 256)],
    ),
    "layer norm": (fnn.LayerNorm(256), stock_layer_norm, [(3, 100, 256), (8, 1024, 256)]),
    "gelu": (fnn.Gelu(), lambda params, x, key: jax.nn.gelu(x, False), [(70, 1000), (2048, 1024)]),
    "cross-entropy": (
        fnn.Sequential(fnn.Lambda(lambda x: (x, labels(x))), fnn.CrossEntropy()),
        stock_cross_entropy,
        [(300, 1000), (2048, 16384)],
    ),
}


def forward_and_backward(function, params, x, key):
    @jax.jit
    def run(params, x, dy):
        y, pull = jax.vjp(lambda params, x: function(params, x, key), params, x)
        return y, pull(dy)

    y = jax.jit(function)(params, x, key)
    return functools.partial(run, params, x, jnp.cos(y))


def compare(layer, stock, shape):
    """Seconds for fnn and for stock JAX."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    x = [jnp.asarray(rng.standard_normal(shape, np.float32)) for _ in range(3)]
    x = fnn.KeyQueryValue(*x) if isinstance(layer, fnn.Attention) else x[0]
    params, apply = layer.init(key)
    functions = [lambda params, x, key: apply(params, x, train=True, key=key), stock]
    return timing.in_turns([forward_and_backward(f, params, x, key) for f in functions], 3, 0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="run the cases that hold one")
    words = parser.parse_args().words
    print(timing.machine(), "\n\n| Layer | Input | fnn, ms | Stock JAX, ms | Speed-up |")
    print("|---" * 5 + "|")
    for name, (layer, stock, shapes) in CASES.items():
        for shape in shapes if any(word in name for word in words) else ():
            ours, theirs = compare(layer, stock, shape)
            cells = f"{1e3 * ours:.3g} | {1e3 * theirs:.4g} | {theirs / ours:.1f}x"
            print(f"| {name} | {'x'.join(map(str, shape))} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
