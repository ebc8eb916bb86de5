"""How the ops marked with `fnn.ops.naming.operation` read as Burn's Module operations.

A row of `MARKED` takes the unmarked op, its options and its arrays, and computes the same result
through `record`. Burn's operations have channels first and even padding, and its pools have at most
two axes, so a row moves, pads and splits until they are exact. Otherwise it just calls the op.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnn.ir.recording import Function, record
from fnn.ops.windows import Window

Axes = Sequence[int]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(op: Function, options: Any, *arrays: Any) -> jax.Array:
    return op(options, *arrays)


def _channels_first(row: Function) -> Function:
    """Gives a row its images with channels first. Weights are the same in either layout."""

    def moved(op: Function, options: Any, x: jax.Array, *rest: Any) -> jax.Array:
        window = getattr(options, "window", options)
        if not window.channels_last:
            return row(op, options, x, *rest)
        first = dataclasses.replace(window, channels_last=False)
        options = first if window is options else dataclasses.replace(options, window=first)
        arrays = [x, *rest]
        for index in (0, 1, 3) if row is _deform_conv else (0,):  # x, offset and mask
            if arrays[index] is not None:
                arrays[index] = jnp.moveaxis(arrays[index], -1, 1)
        return jnp.moveaxis(row(op, options, *arrays), 1, -1)

    return moved


def _evened(window: Window, x: jax.Array, fill: float = 0) -> tuple[Window, jax.Array]:
    """A window with equal padding on both sides, and `x` padded by what that leaves over."""
    even = window.replace(padding=tuple((max(before, 0),) * 2 for before, _ in window.padding))
    if min(window.padding)[0] >= 0 and even.output_space(x.shape) == window.output_space(x.shape):
        return even, x
    shared = [max(min(sides), 0) for sides in window.padding]
    rest = [(a - n, b - n) for (a, b), n in zip(window.padding, shared, strict=True)]
    return window.replace(padding=tuple((n, n) for n in shared)), window.pad(x, rest, fill)


def _geometry(window: Window) -> dict[str, Any]:
    padding = tuple(before for before, _ in window.padding)
    return {"stride": window.stride, "padding": padding, "dilation": window.dilation}


def _lookup(op: Function, options: None, table: jax.Array, ids: jax.Array) -> jax.Array:
    return embedding(lambda weights, indices: _run(op, options, weights, indices), table, ids)


def embedding(look_up: Function, table: jax.Array, ids: jax.Array) -> jax.Array:
    def backward(weights: Any, out_grad: Any, indices: Any) -> Any:
        return jax.vjp(lambda weights: look_up(weights, indices), weights)[1](out_grad)

    def pull(grad: Any, weights: Any, indices: Any) -> Any:
        fields = {"weights": weights, "out_grad": grad, "indices": indices}
        return {"weights": record("EmbeddingBackward", backward, **fields)}

    return record("Embedding", look_up, pull=pull, weights=table, indices=jnp.asarray(ids))


def _convolution(
    name: str, op: Function, options: Any, described: Any, x: Any, weight: Any, bias: Any
) -> jax.Array:
    def run(x: Any, weight: Any, bias: Any = None) -> jax.Array:
        return _run(op, options, x, weight, bias)

    return record(f"{name}{x.ndim - 2}d", run, x=x, weight=weight, bias=bias, options=described)


def _conv(op: Function, window: Window, x: Any, weight: Any, bias: Any) -> jax.Array:
    window, x = _evened(window, x)
    described = _geometry(window) | {"groups": x.shape[1] // weight.shape[1]}
    return _convolution("Conv", op, window, described, x, weight, bias)


def _conv_transpose(op: Function, options: Any, x: Any, weight: Any, bias: Any) -> jax.Array:
    window = options.exact
    extra = tuple(before - after for before, after in window.padding)
    limits = map(max, window.stride, window.dilation)
    if min(window.padding)[0] < 0 or not all(map(lambda n, most: 0 <= n < most, extra, limits)):
        # The whole output, cut to size.
        whole = window.replace(padding=((0, 0),) * window.rank)
        options = dataclasses.replace(options, window=whole, padding_out=(0,) * window.rank)
        y = _conv_transpose(op, options, x, weight, None)
        return window.add_bias(window.pad(y, [(-a, -b) for a, b in window.padding]), bias)
    described = _geometry(window) | {"padding_out": extra, "groups": options.groups}
    return _convolution("ConvTranspose", op, options, described, x, weight, bias)


def _deform_conv(op: Function, window: Window, x: Any, *rest: Any) -> jax.Array:
    window, x = _evened(window, x)
    names = ("x", "offset", "weight", "mask", "bias")
    given = dict(zip(names, (x, *rest), strict=True))
    options = _geometry(window) | {
        "weight_groups": x.shape[1] // given["weight"].shape[1],
        "offset_groups": given["offset"].shape[1] // (2 * window.size),
    }

    def run(**arrays: Any) -> jax.Array:
        return _run(op, window, *map(arrays.get, names))

    def backward(out_grad: Any, **arrays: Any) -> list[jax.Array]:
        [gradients] = jax.vjp(lambda arrays: run(**arrays), arrays)[1](out_grad)
        return [gradients[name] for name in arrays]

    def pull(grad: Any, **arrays: Any) -> Any:
        outputs = ["input_grad" if name == "x" else f"{name}_grad" for name in arrays]
        fields = {"outputs": outputs, **arrays, "out_grad": grad, "options": options}
        gradients = record("DeformableConv2dBackward", backward, **fields)
        return dict(zip(arrays, gradients, strict=True))

    return record("DeformableConv2d", run, pull=pull, **given, options=options)


def _separably(pool: Callable[[jax.Array, Axes], jax.Array], x: jax.Array, axes: Axes) -> jax.Array:
    """Pools the spatial `axes` with `pool(x, axes)`, which takes one or two, last ones first."""
    if len(axes) <= 2:
        return pool(x, axes)
    y = _separably(pool, lax.collapse(x, 1, 3), axes[1:])
    y = jnp.moveaxis(y.reshape(*x.shape[:3], *y.shape[2:]), 2, -1)
    pooled = pool(lax.collapse(y, 1, -1), axes[:1])
    return jnp.moveaxis(pooled.reshape(*y.shape[:-1], pooled.shape[-1]), -1, 2)


def along(window: Window, axes: Axes) -> Window:
    """The window on some of its axes."""
    parts = window.kernel, window.stride, window.dilation, window.padding
    chosen: list[Any] = [tuple(part[axis] for axis in axes) for part in parts]
    return Window(*chosen)


def _pool_sizes(window: Window) -> dict[str, Any]:
    sizes = {"kernel_size": window.kernel} | _geometry(window)
    return {name: size[0] if window.rank == 1 else size for name, size in sizes.items()}


def _linear(name: str, op: Function, options: Any, x: jax.Array, /, **fields: Any) -> jax.Array:
    """An operation whose backward pass is `name + "Backward"`, of `x` and `grad`."""

    def run(x: Any) -> jax.Array:
        return _run(op, options, x)

    def backward(x: Any, grad: Any) -> Any:
        return jax.vjp(run, x)[1](grad)

    def pull(grad: Any, x: Any) -> Any:
        return {"x": record(f"{name}Backward", backward, x=x, grad=grad, **fields)}

    return record(name, run, pull=pull, x=x, **fields)


def _winners(window: Window, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each window's maximum, and the place in its plane of the first element that has it."""
    plane, outside = x.shape[2:], jnp.iinfo(jnp.int32).max
    places = jnp.broadcast_to(jnp.arange(math.prod(plane), dtype="int32").reshape(plane), x.shape)

    def better(a: Any, b: Any) -> Any:
        wins = (a[0] > b[0]) | jnp.isnan(a[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])

    return lax.reduce_window(
        (x, places),
        (jnp.array(-jnp.inf, x.dtype), jnp.int32(outside)),
        better,
        window.around(window.kernel, 1, 1),
        window.around(window.stride, 1, 1),
        window.around(window.padding, (0, 0), (0, 0)),
        window_dilation=window.around(window.dilation, 1, 1),
    )


def _route(x: jax.Array, grad: jax.Array, indices: jax.Array) -> jax.Array:
    planes, places, values = (lax.collapse(a, 2) for a in (jnp.zeros_like(x), indices, grad))
    add = jax.vmap(jax.vmap(lambda plane, at, values: plane.at[at].add(values)))
    return add(planes, places, values).reshape(x.shape)


def _max_pool(op: Function, whole: Window, x: jax.Array) -> jax.Array:
    def pool(x: jax.Array, axes: Axes) -> jax.Array:
        window, x = _evened(along(whole, axes), x, -jnp.inf)
        name, sizes = f"MaxPool{window.rank}d", _pool_sizes(window)

        def find(x: Any) -> Any:
            return _winners(window, lax.stop_gradient(x))

        def pull(grad: Any, x: Any) -> Any:
            _, at = record(f"{name}WithIndices", find, outputs=("out", "out_indices"), x=x, **sizes)
            backward = f"{name}WithIndicesBackward"
            return {"x": record(backward, _route, x=x, grad=grad, indices=at, **sizes)}

        return record(name, lambda x: _run(op, window, x), pull=pull, x=x, **sizes)

    return _separably(pool, x, range(whole.rank))


def _avg_pool(op: Function, options: Any, x: jax.Array) -> jax.Array:
    counted = options.count_include_pad

    def pool(x: jax.Array, axes: Axes) -> jax.Array:
        window, x = _evened(along(options.window, axes), x)
        part = dataclasses.replace(options, window=window, overhang=(0,) * window.rank)
        sizes = _pool_sizes(window) | {"count_include_pad": counted}
        return _linear(f"AvgPool{window.rank}d", op, part, x, **sizes)

    if any(options.overhang) if counted else _evened(options.window, x)[1] is not x:
        return op(options, x)  # Burn would divide by other counts
    return _separably(pool, x, range(options.window.rank))


def _adaptive_avg_pool(op: Function, options: Any, x: jax.Array) -> jax.Array:
    def pool(x: jax.Array, axes: Axes) -> jax.Array:
        size = tuple(options.output_size[axis] for axis in axes)
        name, part = f"AdaptiveAvgPool{len(size)}d", dataclasses.replace(options, output_size=size)
        return _linear(name, op, part, x, output_size=size if len(size) > 1 else size[0])

    return _separably(pool, x, range(options.rank))


def _interpolate(op: Function, options: Any, x: jax.Array) -> jax.Array:
    aligned = {"Linear": "Bilinear", "Cubic": "Bicubic"} if options.align_corners else {}
    if (mode := ({"Nearest": "Nearest"} | aligned).get(options.mode)) is None:
        return op(options, x)  # Burn's smooth modes align the corners

    def resize(x: jax.Array, axes: Axes) -> jax.Array:
        size = (1, *(options.output_size[axis] for axis in axes))[-2:]
        plane = x if len(axes) == 2 else x[:, :, None]
        part = dataclasses.replace(options, output_size=size)
        y = _linear("Interpolate", op, part, plane, output_size=size, options={"mode": mode})
        return y if len(axes) == 2 else y.squeeze(2)

    return _separably(resize, x, range(options.rank))


MARKED: dict[str, Function] = {
    "lookup": _lookup,
    "conv": _channels_first(_conv),
    "conv_transpose": _channels_first(_conv_transpose),
    "deform_conv": _channels_first(_deform_conv),
    "max_pool": _channels_first(_max_pool),
    "avg_pool": _channels_first(_avg_pool),
    "adaptive_avg_pool": _channels_first(_adaptive_avg_pool),
    "interpolate": _channels_first(_interpolate),
}
