"""Every operation of Burn 0.15's `OperationDescription`, with its fields in JSON order.

A field's kind is one of the words below, `[kind]` for a list, a tuple of kinds for a list of fixed
length, a dict for a struct, or a `OneOf` for an enum.
"""

from typing import Any

TENSOR, OPTIONAL = "a tensor", "a tensor or null"
SIZE, SCALAR, FLAG = "an integer of at least 0", "a number", "true or false"

Struct = dict[str, Any]


class OneOf(dict[str, Any]):
    """An enum: the kind of each member's payload, or None if it has none."""


def _fields(names: str, **kinds: Any) -> Struct:
    """Fields are tensors, unless `kinds` says otherwise."""
    return {name: kinds.get(name, TENSOR) for name in names.split()}


def _rows(rows: dict[str, Struct]) -> dict[str, Struct]:
    return {name: fields for names, fields in rows.items() for name in names.split()}


_UNARY, _BINARY = _fields("input out"), _fields("lhs rhs out")
_WITH_SCALAR = _fields("lhs rhs out", rhs=SCALAR)
_RANGES = [{"start": SIZE, "end": SIZE}]
_RANDOM = _fields(
    "out distribution",
    distribution=OneOf(Default=None, Bernoulli=SCALAR, Uniform=(SCALAR,) * 2, Normal=(SCALAR,) * 2),
)
_QUANTIZED = _fields(
    "tensor qparams scheme",
    qparams=_fields("scale offset", offset=OPTIONAL),
    scheme=OneOf(PerTensorAffine=OneOf(QInt8=None), PerTensorSymmetric=OneOf(QInt8=None)),
)

_BASE = {
    "ToDevice": _fields("tensor"),
    "Empty": _fields("out"),
    "Reshape Cast": _UNARY,
    "SwapDims": _fields("input out dim1 dim2", dim1=SIZE, dim2=SIZE),
    "Permute Flip": _fields("input out axes", axes=[SIZE]),
    "Expand": _fields("input out shape", shape=[SIZE]),
    "Slice": _fields("tensor ranges out", ranges=_RANGES),
    "SliceAssign": _fields("tensor ranges value out", ranges=_RANGES),
    "Equal": _BINARY,
    "RepeatDim": _fields("tensor dim times out", dim=SIZE, times=SIZE),
    "Cat": _fields("tensors dim out", tensors=[TENSOR], dim=SIZE),
}
_NUMERIC = {
    "Add Sub Mul Div Powf Greater GreaterEqual Lower LowerEqual": _BINARY,
    "AddScalar SubScalar MulScalar DivScalar RemScalar": _WITH_SCALAR,
    "EqualElem GreaterElem GreaterEqualElem LowerElem LowerEqualElem": _WITH_SCALAR,
    "MeanDim SumDim ProdDim MaxDim MinDim ArgMax ArgMin": _fields("lhs rhs out", rhs=SIZE),
    "Abs Mean Sum Prod Max Min": _UNARY,
    "Ones Zeros": _fields("out"),
    "Full": _fields("out value", value=SCALAR),
    "Gather Select": _fields("tensor dim indices out", dim=SIZE),
    "Scatter SelectAssign": _fields("tensor dim indices value out", dim=SIZE),
    "MaskWhere": _fields("tensor mask value out"),
    "MaskFill": _fields("tensor mask value out", value=SCALAR),
    "MaxDimWithIndices MinDimWithIndices": _fields("tensor dim out out_indices", dim=SIZE),
    "Clamp": _fields("tensor min max out", min=SCALAR, max=SCALAR),
    "IntRandom": _RANDOM,
}
_FLOAT = {
    "Exp Log Log1p Erf Sqrt Cos Sin Tanh Round Floor Ceil Recip IntoInt": _UNARY,
    "PowfScalar": _WITH_SCALAR,
    "Matmul": _BINARY,
    "Random": _RANDOM,
    "Quantize": _QUANTIZED | _fields("out"),
    "Dequantize": _fields("qtensor out", qtensor=_QUANTIZED),
}


def _spatial(rank: int, names: str, **kinds: Any) -> Struct:
    """Fields whose sizes have one entry for each spatial axis. Rank 0 stands for a bare size."""
    sizes = ("kernel_size", "stride", "padding", "padding_out", "dilation", "output_size")
    each = dict.fromkeys(sizes, (SIZE,) * rank or SIZE)
    counts = dict.fromkeys(("groups", "weight_groups", "offset_groups"), SIZE)
    optional = dict.fromkeys(("bias", "mask", "bias_grad", "mask_grad"), OPTIONAL)
    return _fields(names, **each, **counts, **optional, count_include_pad=FLAG, **kinds)


_AVERAGE = "kernel_size stride padding count_include_pad out"
_MAXIMUM = "kernel_size stride padding dilation out"
_POOLS = {
    "AvgPool{}d": f"x {_AVERAGE}",
    "AvgPool{}dBackward": f"x grad {_AVERAGE}",
    "AdaptiveAvgPool{}d": "x output_size out",
    "AdaptiveAvgPool{}dBackward": "x grad out",
    "MaxPool{}d": f"x {_MAXIMUM}",
    "MaxPool{}dWithIndices": f"x {_MAXIMUM} out_indices",
    "MaxPool{}dWithIndicesBackward": f"x grad indices {_MAXIMUM}",
}
_CONVOLUTIONS = {
    "Conv{}d": "stride padding dilation groups",
    "ConvTranspose{}d": "stride padding padding_out dilation groups",
}
_DEFORMABLE = _spatial(2, "stride padding dilation weight_groups offset_groups")
_MODE = {"mode": OneOf(Nearest=None, Bilinear=None, Bicubic=None)}
_MODULE = {
    "Embedding": _fields("weights indices out"),
    "EmbeddingBackward": _fields("weights out_grad indices out"),
    **{
        name.format(n): _spatial(n, "x weight bias options out", options=_spatial(n, options))
        for name, options in _CONVOLUTIONS.items()
        for n in (1, 2, 3)
    },
    "DeformableConv2d": _spatial(2, "x offset weight mask bias options out", options=_DEFORMABLE),
    "DeformableConv2dBackward": _spatial(
        2,
        "x offset weight mask bias out_grad options "
        "input_grad offset_grad weight_grad mask_grad bias_grad",
        options=_DEFORMABLE,
    ),
    **{name.format(1): _spatial(0, fields) for name, fields in _POOLS.items()},
    **{name.format(2): _spatial(2, fields) for name, fields in _POOLS.items()},
    "Interpolate": _spatial(2, "x output_size options out", options=_MODE),
    "InterpolateBackward": _spatial(2, "x grad output_size options out", options=_MODE),
}

OPERATIONS: dict[str, dict[str, Struct]] = {
    "BaseFloat": _rows(_BASE),
    "BaseInt": _rows(_BASE),
    "BaseBool": _rows(_BASE),
    "NumericFloat": _rows(_NUMERIC),
    "NumericInt": _rows(_NUMERIC),
    "Bool": _rows({"IntoFloat IntoInt Not": _UNARY}),
    "Int": _rows({"IntoFloat": _UNARY}),
    "Float": _rows(_FLOAT),
    "Module": _MODULE,
}

# A JAX primitive that Burn cannot name: the variant "Opaque", under the primitive's own name.
OPAQUE = _fields("inputs outputs", inputs=[TENSOR], outputs=[TENSOR])

WITH_DTYPE = ("NumericFloat", "NumericInt", "Float")  # their JSON is [dtype, operation]

OUTPUTS = frozenset(
    {"out", "out_indices", "outputs"}
    | {f"{name}_grad" for name in ("input", "offset", "weight", "mask", "bias")}
)

# Where `nodes()` does not follow the order of the fields.
NODE_ORDER = {
    **dict.fromkeys(("MaxDimWithIndices", "MinDimWithIndices"), ("tensor", "out_indices", "out")),
    **{
        name: ("x", "out", "indices", "grad") if "indices" in fields else ("x", "out", "grad")
        for name, fields in _MODULE.items()
        if "grad" in fields
    },
}

DTYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (64, 32, 16)},
    "bfloat16": "BF16",
    **{f"int{bits}": f"I{bits}" for bits in (64, 32, 16, 8)},
    **{f"uint{bits}": f"U{bits}" for bits in (64, 32, 8)},
    "bool": "Bool",
}
STATUSES = OneOf(NotInit=None, ReadOnly=None, ReadWrite=None)
