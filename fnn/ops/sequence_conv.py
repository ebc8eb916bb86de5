"""Convolution along time that skips padding and keeps packed documents apart."""

import functools

import jax
import jax.numpy as jnp

from fnn.ops.conv import conv
from fnn.ops.numerics import widen
from fnn.ops.windows import Window, taps


def sequence_conv(
    window: Window,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    valid: jax.Array | None,
    starts: jax.Array | None,
    past: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    """Convolves `x [B, T, C]`, and gives the `past` of the next chunk too.

    `valid` and `starts` are `[B, T]`; with either, the window keeps the length. `past` stands in
    for the leading padding: the current document's latest inputs, with zeros before its start.
    """
    [(before, after)], length = window.padding, x.shape[1]
    document = None if starts is None else jnp.cumsum(starts, 1)[..., None]
    if valid is not None:  # moves the padding to the end, as zeros
        order = jnp.sort(jnp.where(valid, 0, length) + jnp.arange(length)[None], 1) % length
        x = _rows(jnp.where(valid[..., None], x, 0), order)
        if document is not None:
            document = jnp.where(
                _rows(valid[..., None], order), _rows(document, order), document[:, -1:]
            )
    if past is not None:
        x, window = (
            jnp.concatenate([past.astype(x.dtype), x], 1),
            window.replace(padding=((0, after),)),
        )
    if document is None:
        y = conv(window, x, weight, bias)
    else:
        around = window.pad(document, [(before, after)])
        theirs = taps(window.replace(padding=((0, 0),)), around)
        seen = [
            jnp.where(d == document, tap, 0) for d, tap in zip(theirs, taps(window, x), strict=True)
        ]
        y = _weigh(window, seen, weight, bias)
        if past is not None:
            x = jnp.where(around == around[:, -1:], x, 0)
    if valid is None:
        return y, None if past is None else x[:, length:]
    counts = jnp.cumsum(valid, 1)
    y = jnp.where(valid[..., None], _rows(y, jnp.maximum(counts - 1, 0)), 0)
    latest = valid.sum(1, keepdims=True) + jnp.arange(before)[None]
    return y, None if past is None else _rows(x, latest)


def _weigh(
    window: Window, seen: list[jax.Array], weight: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """The convolution, from what each of its taps sees."""
    if weight.shape[:2] == (seen[0].shape[-1], 1):  # depthwise, which needs no copy of the taps
        terms = (tap * widen(weight)[None, None, :, 0, i] for i, tap in enumerate(seen))
        return window.add_bias(functools.reduce(jnp.add, terms).astype(weight.dtype), bias)
    # Laid end to end, the windows no longer overlap, so each can hide inputs of its own.
    apart = Window(window.kernel, window.kernel, (1,), ((0, 0),), channels_last=True)
    return conv(apart, jax.lax.collapse(jnp.stack(seen, 2), 1, 3), weight, bias)


def _rows(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, index[..., None], 1, mode="promise_in_bounds")
