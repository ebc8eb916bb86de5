"""What graphs say about plain JAX functions and about models."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnn
from fnn.ir import OperationDescription, trace
from tests.ir.proof import names, opaque, prove


def draw(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def types(model, *shape, dtype="float32"):
    return jax.eval_shape(model.init, jax.random.key(0))[0], jax.ShapeDtypeStruct(shape, dtype)


def with_gradients(fn):
    def both(*args):
        y, pull = jax.vjp(fn, *args)
        return y, pull(jnp.cos(y))

    return both


IDS = np.array([[2, 0, -1], [1, 1, 3]])
NHWC = ("NHWC", "HWIO", "NHWC")


def conv(stride=(1, 1), padding="VALID", **options):
    return lambda x, w: lax.conv_general_dilated(x, w, stride, padding, **options)


def pool(identity, combine, kernel, stride, padding="VALID"):
    return lambda x: lax.reduce_window(x, identity, combine, kernel, stride, padding)


def arithmetic(x):
    y = 2 - jnp.clip(x, -1, 1) / 3 + 1 / (x**2 + 1) - jnp.abs(x) ** 1.5 * lax.rsqrt(jnp.exp(x))
    return jnp.where(x > y, jnp.tanh(y), 0.1) + jnp.where(x.round() != 0, -x, lax.erf(jnp.floor(x)))


def moving(x):
    a, b = jnp.split(jnp.tile(x[1:, ::-1], (2, 1, 1)), [1], 2)
    y = jnp.pad(jnp.concatenate([b, a], 2), [(1, 0), (0, 2), (0, 0)], constant_values=2.5)
    return jnp.stack(jnp.unstack(lax.pad(y, 1.0, [(-1, 1, 0), (0, -1, 0), (0, 0, 0)]), axis=1), -1)


def reducing(x):
    counts = (x.argmax(1) // 2 - x.argmin(1)).astype(bool).sum().astype(x.dtype)
    return x.sum((0, 2)) + x.max((0, 2)) * x.min() + x.mean() * counts


slow = functools.partial(pytest.param, marks=pytest.mark.slow)

# A function, its arguments' shapes, and operations that its graph has with the gradients.
PLAIN = [
    (arithmetic, [(2, 3)], "Clamp Recip MaskWhere MaskFill Round Erf PowfScalar Not"),
    (moving, [(2, 3, 4)], "Slice Flip Cat SliceAssign"),
    (reducing, [(2, 3, 4)], "ArgMax ArgMin SumDim MaxDim Min Sum IntoFloat"),
    (lambda a, b: jnp.einsum("ibjk,kjbl->lbi", a, b), [(2, 3, 4, 5), (5, 4, 3, 2)], "Matmul"),
    (lambda a, b: jnp.outer(a, b) * (a @ b), [(3,), (3,)], "Matmul"),
    (lambda table: table[IDS], [(4, 3)], "Embedding SelectAssign"),
    (lambda x: x[:, IDS], [(2, 4, 3)], "Select SelectAssign"),
    (lambda x: jnp.take(x, IDS + 2, 0, mode="fill", fill_value=7), [(4, 3)], "MaskFill"),
    slow(lambda x: jnp.take(x, IDS + 2, 1, mode="clip"), [(3, 4)], "Clamp Select"),
    (lambda x: jnp.take_along_axis(x, IDS[..., None], 1), [(2, 4, 5)], "Gather Scatter"),
    slow(jax.vmap(lambda x: x[IDS], 2, 1), [(4, 3, 2)], "Select"),
    (
        conv((2, 1), "SAME", dimension_numbers=NHWC),
        [(2, 6, 5, 3), (3, 2, 3, 4)],
        "Conv2d ConvTranspose2d",
    ),
    (conv(feature_group_count=2, rhs_dilation=(1, 2)), [(3, 4, 5, 6), (6, 2, 2, 3)], "Conv2d"),
    slow(
        conv(padding=[(-1, 2), (4, 0)], lhs_dilation=(2, 3)),
        [(2, 2, 4, 3), (3, 2, 3, 2)],
        "ConvTranspose2d",
    ),
    slow(conv((2,), [(-1, 1)]), [(2, 2, 7), (3, 2, 2)], "Conv1d ConvTranspose1d"),
    slow(conv((1, 2, 1), "SAME"), [(1, 2, 3, 4, 3), (2, 2, 2, 2, 1)], "Conv3d ConvTranspose3d"),
    (
        pool(-np.inf, lax.max, (1, 2, 3, 1), (1, 2, 1, 1), "SAME"),
        [(2, 5, 4, 3)],
        "MaxPool2d MaxPool2dWithIndicesBackward",
    ),
    slow(pool(-np.inf, lax.max, (2, 2, 2), (1, 2, 1)), [(3, 4, 3)], "MaxPool2d MaxPool1d"),
    (pool(0.0, lax.add, (1, 3), (1, 1), "SAME"), [(2, 5)], "AvgPool1d"),
]


@pytest.mark.parametrize(("fn", "shapes", "wanted"), PLAIN)
def test_plain_jax_is_named_exactly(fn, shapes, wanted):
    graph = prove(with_gradients(fn), *(draw(*shape) for shape in shapes))
    assert set(wanted.split()) <= set(names(graph))
    assert opaque(graph) <= {"iota", "sign", "rem", "and", "reduce_and"}


# A layer, its input's shape, and the operations of its output and then of its input's gradient.
LAYERS = [
    (fnn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=1), (2, 2, 5, 4), "Conv2d", "ConvTranspose2d"),
    (
        fnn.ConvTranspose1d(2, 4, 3, stride=2, padding=1, groups=2),
        (2, 2, 5),
        "ConvTranspose1d",
        "Conv1d",
    ),
    (fnn.MaxPool2d(2, dilation=(2, 1)), (2, 2, 6, 4), "MaxPool2d", "MaxPool2dWithIndicesBackward"),
    (
        fnn.AvgPool1d(3, 2, padding=1, count_include_pad=False),
        (2, 2, 7),
        "AvgPool1d",
        "AvgPool1dBackward",
    ),
    (fnn.AdaptiveAvgPool2d((2, 3)), (2, 2, 5, 4), "AdaptiveAvgPool2d", "AdaptiveAvgPool2dBackward"),
    (
        fnn.Interpolate2d((7, 3), mode="Cubic", align_corners=True),
        (2, 2, 4, 4),
        "Interpolate",
        "InterpolateBackward",
    ),
]


@pytest.mark.parametrize(("layer", "shape", "forward", "backward"), LAYERS)
def test_a_spatial_layer_is_one_operation(layer, shape, forward, backward):
    params = jax.tree.map(lambda x: draw(*x.shape), types(layer)[0])
    assert backward in names(prove(with_gradients(layer.apply), params, draw(*shape)))
    large = types(layer, 64, 2, *[96] * (len(shape) - 2))
    assert names(trace(layer.apply, *large)) == [forward]
    assert names(trace(jax.vmap(layer.apply, (None, 0)), *large)).count(forward) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (fnn.Conv2d(2, 3, 2, padding="same", channels_last=True), (2, 5, 4, 2)),
        (fnn.MaxPool2d(3, 2, padding=1, ceil_mode=True, channels_last=True), (2, 6, 4, 2)),
        (fnn.AvgPool2d(3, 2, padding=1, ceil_mode=True), (2, 2, 6, 4)),
        (fnn.AvgPool2d(2, 1, padding="same", count_include_pad=False), (2, 2, 3, 4)),
        (fnn.AvgPool2d(2, 1, padding="same"), (2, 2, 3, 4)),
        (fnn.Interpolate2d((7, 3), mode="Linear", align_corners=False), (2, 2, 4, 4)),
        (fnn.Interpolate1d(7, mode="Linear", align_corners=True), (2, 2, 4)),
        (fnn.Interpolate1d(3, mode="Nearest", channels_last=True), (2, 7, 2)),
    ],
)
def test_what_burn_cannot_say_at_once_is_decomposed(layer, shape):
    params = jax.tree.map(lambda x: draw(*x.shape), types(layer)[0])
    graph = prove(with_gradients(layer.apply), params, draw(*shape))
    assert not [s for s in graph.steps if s.operation.variant == "Opaque" and not s.backward]


@pytest.mark.parametrize("batch", [2, 4096])
def test_a_model_reads_the_same_at_any_size(batch):
    model = fnn.Sequential(embed=fnn.Embedding(9, 70), up=fnn.Linear(70, 200), relu=fnn.Relu())
    graph = trace(model.apply, *types(model, batch, 5, dtype="int32"))
    assert [(s.path, s.layer, s.operation.variant, s.operation.name) for s in graph.steps] == [
        ("embed", "Embedding", "Module", "Embedding"),
        ("up", "Linear", "Float", "Matmul"),
        ("up", "Linear", "NumericFloat", "Add"),
        ("relu", "Relu", "NumericFloat", "Clamp"),
    ]


def test_a_graph_leaves_ordinary_calls_alone():
    layer = fnn.Conv2d(4, 4, 3)
    args = types(layer, 64, 4, 16, 16)
    trace(layer.apply, *args)
    ordinary = str(jax.make_jaxpr(layer.apply)(*args))
    assert "fnn_choice" in ordinary and "fnn_record" not in ordinary


def test_a_tuned_op_that_was_traced_earlier_shows_its_definition():
    layer = fnn.Linear(70, 200)
    args = types(layer, 520, 70)
    earlier = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(layer.apply)(*args))
    assert names(trace(earlier, *jax.tree.leaves(args))) == ["Matmul", "Add"]


def test_forward_mode_and_second_derivatives():
    layer = fnn.Sequential(fnn.AvgPool1d(2), fnn.Tanh(), fnn.MaxPool1d(2))
    gradient = jax.grad(lambda x: layer.apply({}, x).sum())
    prove(lambda x: jax.jvp(gradient, (x,), (x,)), draw(1, 2, 8))


def test_statuses():
    graph = trace(lambda x, y: (x * x + y, y), draw(2), draw(2))
    assert [[x.status for x in op.nodes()] for op in graph.operations] == [
        ["ReadOnly", "ReadWrite", "NotInit"],
        ["ReadWrite", "ReadOnly", "NotInit"],
    ]


def test_what_burn_cannot_name_stays_opaque():
    def fn(x, n):
        spectrum = jnp.fft.fft(jnp.sort(x)).real
        return jnp.maximum(spectrum, x)[::2], lax.round(x), n @ n, n & n, lax.rem(n, n + 9)

    graph = prove(fn, draw(4), IDS[0])
    assert opaque(graph) >= {"sort", "fft", "real", "max", "round", "dot_general", "and", "rem"}
    [fft] = [op for op in graph.operations if op.name == "fft"]
    assert fft.outputs[0].dtype == {"Opaque": "complex64"}
    assert OperationDescription.from_json(fft.to_json()) == fft


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.linalg.solve(x, x[0]),
        lambda x: x * jax.random.normal(jax.random.key(0), x.shape),
        lambda x: jax.image.resize(x, (6, 3), "linear"),
        lambda x: lax.top_k(x, 2)[0] + jnp.sort(x, 0)[:, :2].cumsum(0),
        lambda x: jax.ops.segment_sum(x[:3], IDS[0], 2),
        lambda x: x[IDS, IDS] + x.at[IDS[0]].set(1.0)[:2, :3],
        lambda x: jnp.concatenate([x[:0] @ x, x]) + x[IDS[0, :0]].sum(),
        lambda x: jax.hessian(lambda v: jnp.tanh(x @ v)[IDS].sum())(x[0]),
        lambda x: jnp.dot(*[x.astype("bfloat16")] * 2, preferred_element_type="float32"),
        jax.vmap(lambda row: fnn.AdaptiveAvgPool1d(3).apply({}, row[None])),
    ],
)
def test_any_function_replays(fn):
    prove(with_gradients(fn), draw(4, 4))


def test_effects_are_kept_and_dead_code_is_not():
    def fn(x):
        lax.scan(lambda _, row: (None, jax.debug.callback(seen.append, row + 1)), None, x)
        return (jnp.exp(x), -x)[1]

    seen = []
    graph = trace(fn, draw(2))
    assert names(graph) == ["AddScalar", "debug_callback", "scan", "MulScalar"]
    graph.run(np.float32([1, 2]))
    jax.effects_barrier()
    assert seen == [2, 3]


def test_loops_and_branches_replay():
    def fn(x, w):
        carry, ys = lax.scan(lambda c, row: (c @ w + row, c), x[0], x, reverse=True)
        _, grown = lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + w), (0, w))
        return ys, grown, lax.cond(x.sum() > 0, lambda: carry @ w @ w, lambda: carry @ w)

    graph = prove(fn, draw(3, 2), draw(2, 2), jit=False)
    assert graph.flops == (3 + 2) * 2 * 2 * 2 and not graph.is_exact
    assert "at least" in repr(graph)


def test_code_on_a_mesh():
    mesh = jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")[:2])
    model, split = fnn.Sequential(fnn.Embedding(9, 4), fnn.Linear(4, 3)), jax.P("batch")
    with jax.set_mesh(mesh):
        ids = jax.device_put(IDS + 1, split)
        assert names(trace(model.apply, types(model)[0], ids))[:2] == ["Embedding", "Matmul"]
        graph = trace(jax.shard_map(lambda x: x + 1, out_specs=split), ids)
        assert names(graph) == ["shard_map"] and not graph.is_exact
        np.testing.assert_array_equal(graph.run(ids), IDS + 2)


class Odd(fnn.Config):
    def parts(self):
        return {"transpose(jvp(x))": [fnn.Tanh()] * 3, "cell": fnn.Linear(2, 2, bias=False)}

    def forward(self, m, x):
        cell, params, _ = m.unbind("cell")
        x = m["transpose(jvp(x))"][2](x)
        return lax.scan(lambda x, _: (cell(params, x), None), x, length=4)[0]


def test_paths_in_a_graph_and_in_a_profile():
    model = fnn.Sequential(deep=fnn.Repeat(fnn.Repeat(fnn.Remat(Odd()), 3), 2))
    args = types(model, 5, 2)
    steps = [s for s in trace(model.apply, *args).steps if s.operation.variant != "Opaque"]
    assert [(s.path, s.count, s.backward) for s in steps] == [
        ("deep/*/*/transpose(jvp(x))/2", 6, False),
        ("deep/*/*/cell", 24, False),
    ]
    encoder = fnn.TransformerEncoder(4, 4, 1, 3)
    program = jax.jit(encoder.apply).lower(*types(encoder, 5, 4)).compile().as_text()
    assert "layers/2/mha/query/jit(linear)/dot_general" in program


def test_a_hook_sees_each_copy_and_may_replace_outputs():
    model = fnn.Sequential(stack=fnn.Repeat(fnn.Sequential(bias=fnn.Bias(2)), 3))
    params, x, paths = {"stack": {"bias": {"bias": draw(3, 2)}}}, draw(2), []

    def skip_the_second(step, inputs, outputs):
        paths.append(step.path)
        return inputs[:1] if step.iterations == (1,) else None

    graph = trace(model.apply, params, x)
    y = graph.run(params, x, hook=skip_the_second)
    np.testing.assert_allclose(y, x + draw(3, 2)[0] + draw(3, 2)[2], rtol=1e-6)
    assert paths == ["stack/0/bias", "stack/1/bias", "stack/2/bias", "stack"]
    with pytest.raises(fnn.ShapeError, match=r"from the hook for Add, wanted None or .*\[2\]"):
        graph.run(params, x, hook=lambda step, inputs, outputs: [outputs[0][:1]])


def test_bad_arguments():
    graph = trace(lambda x, twice: x * 2 if twice else x, draw(2), twice=True)
    for x, twice in (draw(3), True), (IDS[:, 0], True), (draw(2), False), ([draw(2)], True):
        with pytest.raises(fnn.ShapeError, match="traced"):
            graph.run(x, twice=twice)
    with pytest.raises(fnn.ShapeError, match="only a shape"):
        fnn.ir.first_nonfinite(jnp.exp, jax.ShapeDtypeStruct((2,), "float32"))
    with pytest.raises(fnn.ConfigError, match="wanted a function"):
        trace(fnn.Relu(), draw(2))
    with pytest.raises(fnn.ShapeError, match="sizes that are known"):
        trace(jnp.exp, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32"))


def test_a_graph_prints_and_saves(tmp_path):
    model = fnn.Sequential(**{"[bold]\x1b[2J": fnn.Linear(3, 5)})
    graph = trace(model.apply, *types(model, 4, 3))
    row = str(graph).splitlines()[2].split()
    assert (row[:2], row[-2:]) == (["[bold]\\x1b[2J", "Matmul"], ["120", "188"])
    graph.save(tmp_path / "graph.json")
    steps = json.loads((tmp_path / "graph.json").read_text())["steps"]
    assert tuple(OperationDescription.compose(s["operation"]) for s in steps) == graph.operations
    assert [s["bytes"] for s in steps] == [4 * (12 + 15 + 20), 4 * (20 + 5 + 20)]


B, T, D, F, LAYER_COUNT = 4, 512, 64, 96, 6
ATTENTION = 4 * 2 * B * T * D * D + 2 * 2 * B * T * T * D
ENCODER = LAYER_COUNT * (ATTENTION + 2 * 2 * B * T * D * F)


@pytest.mark.parametrize(
    ("model", "shape", "flops"),
    [
        (fnn.Linear(D, F), (B, T, D), 2 * B * T * D * F),
        (fnn.Conv2d(6, 8, (3, 5), stride=2, groups=2), (B, 6, 33, 21), 2 * B * 8 * 16 * 9 * 3 * 15),
        (fnn.ConvTranspose2d(6, 8, 3, stride=2), (B, 6, 5, 7), 2 * B * 6 * 5 * 7 * 8 * 9),
        (fnn.MultiHeadAttention(D, 4), (B, T, D), ATTENTION),
        (fnn.TransformerEncoder(D, F, 4, LAYER_COUNT, scan=True), (B, T, D), ENCODER),
        (fnn.TransformerEncoder(D, F, 4, 2), (B, T, D), ENCODER // 3),
        (fnn.Vmap(fnn.Linear(D, F), 3), (B, D), 3 * 2 * B * D * F),
    ],
)
def test_flops_equal_their_closed_forms(model, shape, flops):
    params, x = types(model, *shape)
    graph = trace(model.apply, params, x)
    assert graph.flops == fnn.summary(model, x).flops == flops and graph.is_exact
    # Each product has two more in the backward pass, one for each operand.
    both = trace(jax.value_and_grad(lambda *args: model.apply(*args).sum(), (0, 1)), params, x)
    assert sum(s.flops for s in both.steps if not s.backward) == flops
    assert sum(s.flops for s in both.steps if s.backward) == 2 * flops
