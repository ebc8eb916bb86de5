"""Operation records and their JSON."""

import copy
import dataclasses
import itertools
import json
import math
import pickle

import pytest

import fnn
from fnn.ir import OperationDescription, TensorDescription, table

NINE = "BaseFloat BaseInt BaseBool NumericFloat NumericInt Bool Int Float Module"


def tensor(number, status="ReadOnly", dtype="F32"):
    return {"id": {"value": number}, "shape": [2, 3], "status": status, "dtype": dtype}


A, B, C, D, OUT = *map(tensor, range(4)), tensor(9, "NotInit")
POOL = {"kernel_size": 2, "stride": 2, "padding": 0}
QUANTIZED = {
    "tensor": A,
    "qparams": {"scale": B, "offset": None},
    "scheme": {"PerTensorSymmetric": "QInt8"},
}
DEFORMABLE = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1]}
DEFORMABLE |= {"weight_groups": 1, "offset_groups": 1}
TRANSPOSED = {"stride": [2], "padding": [1], "padding_out": [1], "dilation": [1], "groups": 1}


def module(name, **fields):
    return {"Module": {name: fields}}


def numeric(name, payload):
    return {"NumericFloat": ["F32", {name: payload}]}


ADD = numeric("AddScalar", {"lhs": A, "rhs": 1.0, "out": OUT})

# Burn's JSON, and the ids of its nodes().
EXAMPLES = [
    ({"BaseFloat": {"Reshape": {"input": A, "out": OUT}}}, [0, 9]),
    (ADD, [0, 9]),
    ({"Bool": {"Not": {"input": A, "out": OUT}}}, [0, 9]),
    ({"Float": ["F32", {"Matmul": {"lhs": A, "rhs": A, "out": OUT}}]}, [0, 0, 9]),
    (module("Embedding", weights=A, indices=B, out=OUT), [0, 1, 9]),
    ({"BaseInt": {"Empty": OUT}}, [9]),
    ({"BaseBool": {"Cat": {"tensors": [A, B], "dim": 1, "out": OUT}}}, [0, 1, 9]),
    ({"BaseInt": {"Slice": {"tensor": A, "ranges": [{"start": 0, "end": 2}], "out": OUT}}}, [0, 9]),
    ({"NumericInt": ["I64", {"Full": [OUT, 7]}]}, [9]),
    (numeric("Ones", OUT), [9]),
    (
        numeric("MaxDimWithIndices", {"tensor": A, "dim": 0, "out": OUT, "out_indices": B}),
        [0, 1, 9],
    ),
    (numeric("MaskFill", {"tensor": A, "mask": B, "value": "-Infinity", "out": OUT}), [0, 1, 9]),
    ({"Float": ["F32", {"Random": {"out": OUT, "distribution": "Default"}}]}, [9]),
    ({"Float": ["F16", {"Random": {"out": OUT, "distribution": {"Normal": [0.0, 1.0]}}}]}, [9]),
    ({"Float": ["F32", {"Quantize": QUANTIZED | {"out": OUT}}]}, [0, 1, 9]),
    ({"Float": ["F32", {"Dequantize": {"qtensor": QUANTIZED, "out": OUT}}]}, [0, 1, 9]),
    ({"BaseFloat": {"ToDevice": tensor(0, dtype={"QFloat": {"Int8": {"scale": 0.5}}})}}, [0]),
    (module("ConvTranspose1d", x=A, weight=B, bias=None, options=TRANSPOSED, out=OUT), [0, 1, 9]),
    (module("AvgPool1dBackward", x=A, grad=B, **POOL, count_include_pad=True, out=OUT), [0, 9, 1]),
    (
        module("MaxPool1dWithIndicesBackward", x=A, grad=B, indices=C, **POOL, dilation=1, out=OUT),
        [0, 9, 2, 1],
    ),
    (
        module(
            "InterpolateBackward",
            x=A,
            grad=B,
            output_size=[4, 4],
            options={"mode": "Bicubic"},
            out=OUT,
        ),
        [0, 9, 1],
    ),
    (
        module(
            "DeformableConv2d",
            x=A,
            offset=B,
            weight=C,
            mask=None,
            bias=D,
            options=DEFORMABLE,
            out=OUT,
        ),
        [0, 1, 2, 3, 9],
    ),
]


@pytest.mark.parametrize(("data", "ids"), EXAMPLES)
def test_burns_json_is_read_and_written_in_its_order(data, ids):
    op = OperationDescription.from_json(json.dumps(data))
    assert op.to_json() == json.dumps(data, indent=2)
    assert [x.id for x in op.nodes()] == ids


def test_the_table_has_burns_variants_and_counts():
    counts = {variant: len(names) for variant, names in table.OPERATIONS.items()}
    assert counts == dict(zip(NINE.split(), [13, 13, 13, 45, 45, 3, 1, 18, 26], strict=True))


def sample(kind, ids):
    if isinstance(kind, table.OneOf):
        tag, payload = list(kind.items())[-1]
        return tag if payload is None else {tag: sample(payload, ids)}
    if isinstance(kind, dict):
        return {name: sample(inner, ids) for name, inner in kind.items()}
    if not isinstance(kind, str):
        return [sample(inner, ids) for inner in kind]
    if kind in (table.TENSOR, table.OPTIONAL):
        return TensorDescription(next(ids), (2, 3), "ReadOnly", "F32")
    return True if kind == table.FLAG else 2


@pytest.mark.parametrize("variant", NINE.split())
def test_every_operation_round_trips(variant):
    for name, kinds in table.OPERATIONS[variant].items():
        ids = itertools.count()
        op = getattr(OperationDescription, variant)(name, **sample(kinds, ids))
        back = OperationDescription.from_json(op.to_json())
        assert (back, hash(back), back.variant, back.name) == (op, hash(op), variant, name)
        assert sorted(x.id for x in op.nodes()) == list(range(next(ids)))
        assert pickle.loads(pickle.dumps(op)) == copy.deepcopy(op) == eval(repr(op), vars(fnn.ir))


def test_the_hash_skips_scalars_and_equality_does_not():
    one = OperationDescription.compose(ADD)
    two, nan = (type(one)("AddScalar", **{**one.fields, "rhs": x}) for x in (2, math.nan))
    assert hash(one) == hash(two) and one != two
    assert OperationDescription.from_json(nan.to_json()) == nan
    assert isinstance(one, OperationDescription.NumericFloat)


def test_records_are_immutable():
    op = OperationDescription.compose(ADD)
    for change in lambda: setattr(op, "name", "Add"), lambda: setattr(op.lhs, "id", 1):
        with pytest.raises(dataclasses.FrozenInstanceError):
            change()
    with pytest.raises(TypeError):
        op.fields["rhs"] = 2
    assert TensorDescription.from_json(op.lhs.to_json()) == op.lhs


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"Modul": {}}, "unknown variant 'Modul'. Did you mean 'Module'"),
        ({"Bool": {"Nott": {}}}, "Bool has no operation 'Nott'. Did you mean 'Not'"),
        ({"Bool": {"Not": {"input": A}}}, "Bool.Not needs the field 'out'"),
        ({"Bool": {"Not": {"input": A, "out": OUT, "dtype": 1}}}, "has no field 'dtype'"),
        ({"Bool": {"Not": {"input": {"id": {"value": 1}}, "out": OUT}}}, "input needs .*'shape'"),
        ({"Bool": {"Not": {"input": tensor(0, "Read"), "out": OUT}}}, "input.status: got 'Read'"),
        ({"Bool": {"Not": {"input": tensor(-1), "out": OUT}}}, "got -1, wanted an integer"),
        ({"Float": {"Exp": {"input": A, "out": OUT}}}, "Float: got .*, wanted a list of 2"),
        ({"Float": ["F8", {"Exp": {"input": A, "out": OUT}}]}, "got 'F8'"),
        ({"NumericInt": ["I32", {"Full": [OUT, 0.5]}]}, "value: got 0.5, wanted an integer"),
        (numeric("Full", [OUT, 10**400]), "wanted a number"),
        (module("AdaptiveAvgPool2d", x=A, output_size=[1], out=OUT), "wanted a list of 2"),
        ("Exp", "got 'Exp', wanted"),
    ],
)
def test_bad_json_says_what_is_wrong(data, message):
    with pytest.raises(fnn.ConfigError, match=message):
        OperationDescription.from_json(json.dumps(data))
