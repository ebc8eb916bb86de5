"""Burn's operations in NumPy, computed from an operation's JSON and its input arrays alone."""

import functools
import itertools
import math
import operator
import re

import jax.numpy as jnp
import numpy as np

DTYPES = {"BF16": jnp.bfloat16, "Bool": bool} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


def evaluate(data, arrays):
    """The outputs of the operation `data`, where `arrays` has its inputs by id."""
    [(variant, body)] = data.items()
    [(name, fields)] = (body[1] if isinstance(body, list) else body).items()
    if name in ("Zeros", "Ones", "Full"):
        out, value = fields if name == "Full" else (fields, name == "Ones")
        return [np.full(out["shape"], load(value, arrays)).astype(DTYPES[out["dtype"]])]
    made = [x for x in fields.values() if isinstance(x, dict) and x.get("status") == "NotInit"]
    given = {key: load(x, arrays) for key, x in fields.items() if not any(x is y for y in made)}
    if variant == "Module":
        function = MODULES[re.sub(r"\dd", "", name)]
        assert not (rank := re.search(r"(\d)d", name)) or given["x"].ndim == int(rank[1]) + 2
        options = given.pop("options", {})
        results = function(**given, **options)
    elif name == "Reshape":
        results = given["input"].reshape(made[0]["shape"])
    else:
        with np.errstate(all="ignore"):
            results = OTHERS[name](*given.values())
    results = results if isinstance(results, list) else [results]
    return [np.asanyarray(y).astype(DTYPES[x["dtype"]]) for y, x in zip(results, made, strict=True)]


def load(value, arrays):
    if isinstance(value, list):
        return [load(item, arrays) for item in value]
    if isinstance(value, dict) and "id" in value:
        x = arrays[value["id"]["value"]]
        assert (list(x.shape), x.dtype) == (value["shape"], np.dtype(DTYPES[value["dtype"]]))
        return x.astype(np.float64) if "F" in value["dtype"] else x
    return float(value) if value in ("NaN", "Infinity", "-Infinity") else value


def divide(a, b):
    is_integer = np.issubdtype(a.dtype, np.integer)
    return np.sign(a) * np.sign(b) * (abs(a) // abs(b)) if is_integer else a / b


def compare(function):
    """A scalar is compared as the float32 that it stands for."""
    return lambda a, b: function(a, np.float32(b) if isinstance(b, float) else b)


def cut(ranges):
    return tuple(slice(r["start"], r["end"]) for r in ranges)


def assign(x, ranges, value):
    x = x.copy()
    x[cut(ranges)] = value
    return x


def add_at(x, index, value):
    x = x.copy()
    np.add.at(x, index, value)
    return x


def scatter(x, dim, indices, value):
    index = list(np.indices(indices.shape))
    index[dim] = indices
    return add_at(x, tuple(index), value)


ARITHMETIC = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": divide,
    "Powf": np.power,
}
COMPARISONS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Lower": operator.lt,
    "LowerEqual": operator.le,
}
REDUCTIONS = {"Sum": np.sum, "Prod": np.prod, "Max": np.max, "Min": np.min}
OTHERS = {
    **ARITHMETIC,
    **{f"{name}Scalar": function for name, function in ARITHMETIC.items()},
    **COMPARISONS,
    **{f"{name}Elem": compare(function) for name, function in COMPARISONS.items()},
    **REDUCTIONS,
    **{f"{name}Dim": functools.partial(f, keepdims=True) for name, f in REDUCTIONS.items()},
    **{n.title(): getattr(np, n) for n in ("abs", "exp", "log", "sqrt", "cos", "sin", "tanh")},
    **{n.title(): getattr(np, n) for n in ("round", "floor", "ceil", "matmul", "flip")},
    **dict.fromkeys(("Cast", "IntoFloat", "IntoInt"), np.asarray),
    "Log1p": np.log1p,
    "Erf": np.vectorize(math.erf),
    "Recip": np.reciprocal,
    "Not": np.logical_not,
    "ArgMax": functools.partial(np.argmax, keepdims=True),
    "ArgMin": functools.partial(np.argmin, keepdims=True),
    "SwapDims": np.swapaxes,
    "Permute": np.transpose,
    "Expand": np.broadcast_to,
    "Slice": lambda x, ranges: x[cut(ranges)],
    "SliceAssign": assign,
    "RepeatDim": lambda x, dim, times: np.concatenate([x] * times, dim),
    "Cat": np.concatenate,
    "Clamp": np.clip,
    "MaskWhere": lambda x, mask, value: np.where(mask, value, x),
    "MaskFill": lambda x, mask, value: np.where(mask, value, x),
    "Select": lambda x, dim, indices: np.take(x, indices, dim),
    "Gather": lambda x, dim, indices: np.take_along_axis(x, indices, dim),
    "SelectAssign": lambda x, dim, indices, value: add_at(
        x, (slice(None),) * dim + (indices,), value
    ),
    "Scatter": scatter,
}


def windows(space, kernel, stride, padding, dilation=1):
    """The padding for `np.pad`, and the slices of the padded array that each tap sees."""
    kernel, stride, padding, dilation = (
        np.broadcast_to(x, len(space)) for x in (kernel, stride, padding, dilation)
    )
    counts = (space + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    slices = {
        tap: (..., *map(slice, tap * dilation, tap * dilation + (counts - 1) * stride + 1, stride))
        for tap in np.ndindex(*kernel)
    }
    return [(0, 0), (0, 0), *((p, p) for p in padding)], slices


def with_bias(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def grouped(x, weight, groups, spec):
    x = x.reshape(len(x), groups, -1, *x.shape[2:])
    y = np.einsum(spec, x, weight.reshape(groups, -1, weight.shape[1]))
    return y.reshape(len(y), -1, *y.shape[3:])


def conv(x, weight, bias, stride, padding, dilation, groups):
    pads, taps = windows(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    x, spec = np.pad(x, pads), "ngc...,goc->ngo..."
    terms = (grouped(x[at], weight[..., *tap], groups, spec) for tap, at in taps.items())
    return with_bias(sum(terms), bias)


def conv_transpose(x, weight, bias, stride, padding, padding_out, dilation, groups):
    spans = np.multiply(dilation, np.subtract(weight.shape[2:], 1)) + 1
    space = np.multiply(np.subtract(x.shape[2:], 1), stride) + spans + padding_out
    y = np.zeros((len(x), weight.shape[1] * groups, *space))
    for tap in np.ndindex(weight.shape[2:]):
        starts = np.multiply(tap, dilation)
        at = map(slice, starts, starts + np.multiply(x.shape[2:], stride) - stride + 1, stride)
        y[..., *at] += grouped(x, weight[..., *tap], groups, "ngc...,gco->ngo...")
    return with_bias(y[..., *map(slice, padding, space - padding)], bias)


def deformable(
    x, offset, weight, mask, bias, stride, padding, dilation, weight_groups, offset_groups
):
    """Complex offsets are allowed, for the backward pass."""
    batch, channels, height, width = x.shape
    space, total = offset.shape[2:], 0
    offset = offset.reshape(batch, offset_groups, -1, 2, *space).repeat(
        channels // offset_groups, 1
    )
    mask = (
        np.ones_like(offset[:, :, :, 0])
        if mask is None
        else (mask.reshape(batch, offset_groups, -1, *space).repeat(channels // offset_groups, 1))
    )
    n, c, *grid = np.indices((batch, channels, *space))
    for t, tap in enumerate(np.ndindex(weight.shape[2:])):
        row, column = (
            grid[a] * stride[a] - padding[a] + tap[a] * dilation[a] + offset[:, :, t, a]
            for a in (0, 1)
        )
        read = 0
        for down, right in itertools.product((0, 1), repeat=2):
            i, j = np.floor(row.real).astype(int) + down, np.floor(column.real).astype(int) + right
            share = (1 + (row - i) * (2 * down - 1)) * (1 + (column - j) * (2 * right - 1))
            inside = (i >= 0) & (i < height) & (j >= 0) & (j < width)
            read = read + x[n, c, i % height, j % width] * share * inside
        spec = "ngc...,goc->ngo..."
        total = total + grouped(read * mask[:, :, t], weight[..., *tap], weight_groups, spec)
    return with_bias(total, bias)


def deformable_backward(out_grad, mask_grad=None, bias_grad=None, **given):
    """A few elements of each gradient, by the complex step. The others are masked."""
    gradients = []
    for name in ("x", "offset", "weight", "mask", "bias"):
        if (x := given[name]) is not None:
            gradient = np.ma.masked_all(x.shape)
            for at in np.random.default_rng(0).integers(x.size, size=6):
                step = 1e-20j * (np.arange(x.size) == at).reshape(x.shape)
                gradient[np.unravel_index(at, x.shape)] = (
                    deformable(**given | {name: x + step}) * out_grad
                ).sum().imag * 1e20
            gradients.append(gradient)
    return gradients


def max_pool(x, kernel_size, stride, padding, dilation):
    pads, taps = windows(x.shape[2:], kernel_size, stride, padding, dilation)
    places = np.broadcast_to(np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:]), x.shape)
    x, places = np.pad(x, pads, constant_values=-np.inf), np.pad(places, pads)
    values, places = (np.stack([a[at] for at in taps.values()]) for a in (x, places))
    return [values.max(0), np.take_along_axis(places, values.argmax(0)[None], 0)[0]]


def max_pool_backward(x, grad, indices, **_):
    planes, indices, grad = (
        a.reshape(*a.shape[:2], -1) for a in (np.zeros(x.shape), indices, grad)
    )
    return scatter(planes, 2, indices, grad).reshape(x.shape)


# The rest are linear along each axis: a matrix [outputs, inputs] for each.


def averaging(x, kernel_size, stride, padding, count_include_pad):
    for n, k, s, p in np.broadcast(x.shape[2:], kernel_size, stride, padding):
        starts = np.arange(-p, n + p - k + 1, s)[:, None]
        inside = (starts <= np.arange(n)) & (np.arange(n) < starts + k)
        yield inside / (k if count_include_pad else inside.sum(1, keepdims=True))


def adaptive(x, output_size):
    for n, m in np.broadcast(x.shape[2:], output_size):
        at = np.arange(m)[:, None]
        inside = (np.floor(at * n / m) <= np.arange(n)) & (np.arange(n) < np.ceil((at + 1) * n / m))
        yield inside / inside.sum(1, keepdims=True)


def keys_kernel(d):
    return 1.25 * d**3 - 2.25 * d**2 + 1 if d <= 1 else -0.75 * (d**3 - 5 * d**2 + 8 * d - 4)


def resizing(x, output_size, mode):
    for n, m in zip(x.shape[2:], output_size, strict=True):
        matrix = np.zeros((m, n))
        for i in range(m):
            centre = i * n // m if mode == "Nearest" else i * (n - 1) / max(m - 1, 1)
            reach, kernel = (2, keys_kernel) if mode == "Bicubic" else (1, lambda d: 1 - d)
            for j in range(int(centre) + 1 - reach, int(centre) + 1 + reach):
                matrix[i, np.clip(j, 0, n - 1)] += kernel(abs(j - centre))
        yield matrix


def along_axes(matrices, x, grad=None, **fields):
    if matrices is adaptive and grad is not None:
        fields = {"output_size": grad.shape[2:]}
    y = x if grad is None else grad
    for matrix in matrices(x, **fields):
        y = np.tensordot(y, matrix, (2, 1 if grad is None else 0))
    return y


MODULES = {
    "Embedding": lambda weights, indices: weights[indices],
    "EmbeddingBackward": lambda weights, out_grad, indices: add_at(0 * weights, indices, out_grad),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DeformableConv": deformable,
    "DeformableConvBackward": deformable_backward,
    "MaxPool": lambda **fields: max_pool(**fields)[0],
    "MaxPoolWithIndices": max_pool,
    "MaxPoolWithIndicesBackward": max_pool_backward,
    **{
        name + direction: functools.partial(along_axes, matrices)
        for name, matrices in [
            ("AvgPool", averaging),
            ("AdaptiveAvgPool", adaptive),
            ("Interpolate", resizing),
        ]
        for direction in ("", "Backward")
    },
}
