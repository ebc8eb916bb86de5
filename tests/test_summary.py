"""fnn.summary."""

import html.parser

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from tests.catalogue import each_case


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def figures(row):
    return row.parameters, row.bytes, row.flops


def test_each_layer_has_its_figures():
    model = fnn.Sequential(
        conv=fnn.Conv2d(3, 8, 3), norm=fnn.BatchNorm(8), flat=fnn.Flatten(), head=fnn.Linear(128, 5)
    )
    found = fnn.summary(model, np.zeros((2, 3, 6, 6), np.float32), train=True)
    assert {row.path: (row.layer, row.output.shape, *figures(row)) for row in found.rows()} == {
        "": ("Sequential", (2, 5), 885, 4 * 901, 13824 + 2560),
        "conv": ("Conv2d", (2, 8, 4, 4), 224, 4 * 224, 2 * 256 * 27),
        "norm": ("BatchNorm", (2, 8, 4, 4), 16, 4 * 32, 0),
        "flat": ("Flatten", (2, 128), 0, 0, 0),
        "head": ("Linear", (2, 5), 645, 4 * 645, 2 * 10 * 128),
    }
    assert repr(found).splitlines()[-1].split() == (
        ["head", "Linear", "float32[2,", "5]", "645", "2.58", "kB", "2.56", "k"]
    )


def test_tied_weights_count_once():
    model = fnn.Sequential(embed=fnn.Embedding(7, 3), head=fnn.Linear(3, 7, layout="Col"))
    tied, ids = fnn.Tied(model, {"head/weight": "embed/weight"}), np.zeros(5, np.int32)
    found = fnn.summary(tied, ids, dtype="bfloat16")
    assert (figures(found), figures(found["head"])) == ((28, 56, 210), (7, 14, 210))
    assert found.output.dtype == jnp.bfloat16


@pytest.mark.parametrize("scan", [False, True])
def test_seventy_billion_parameters_allocate_nothing(scan):
    d, f, n, t = 8192, 36864, 80, 4096
    model, before = fnn.TransformerEncoder(d, f, 64, n, scan=scan), len(jax.live_arrays())
    found = fnn.summary(model, floats(1, t, d), mask_pad=jax.ShapeDtypeStruct((1, t), bool))
    parameters = n * (4 * d * d + 2 * d * f + 9 * d + f)
    assert figures(found) == (
        parameters,
        4 * parameters,
        n * t * (8 * d * d + 4 * d * f + 4 * t * d),
    )
    assert len(jax.live_arrays()) <= before
    assert len(repr(found).splitlines()) < 25


class Counted(fnn.Config):
    def forward(self, m, x):
        TRACES.append(x.shape)
        return x


TRACES = []


def test_equal_layers_are_traced_once_for_each_type():
    block = fnn.Sequential(Counted(), fnn.Linear(4, 4))
    model = fnn.Sequential(*[block] * 50, fnn.Flatten(), block)
    found = fnn.summary(model, floats(2, 1, 4))
    assert TRACES == [(2, 1, 4), (2, 4)]
    assert (found["49/0"].output.shape, found["51/0"].output.shape) == ((2, 1, 4), (2, 4))
    assert [line.split()[0] for line in repr(found).splitlines()[3::3]][:2] == ["0..49", "50"]


class Gated(fnn.Config):
    def forward(self, m, x, how, scale):
        return {"y": x * scale if how == "scale" else x, "note": how}


class Busy(fnn.Config):
    """Calls its children in every way there is."""

    def parts(self):
        linear = fnn.Linear(4, 4, bias=False)
        deep = fnn.Sequential(inner=linear)
        return dict.fromkeys(["twice", "cell", "spare", "0"], linear) | {
            "deep": deep,
            "gate": Gated(),
        }

    def forward(self, m, x):
        cell, params, _ = m.unbind("cell")
        x = jax.lax.scan(lambda x, _: (cell(params, x), None), m.twice(m.twice(x)), length=5)[0]
        gated = m.gate(m.deep.inner(x), "scale", 2)
        assert gated["note"] == "scale"
        stranger = fnn.Sequential(fnn.Linear(4, 1, bias=False))
        return stranger.apply({"0": {"weight": jnp.ones((4, 1))}}, gated["y"])


def test_users_layers():
    for _ in range(2):  # the second time, JAX's caches answer
        found = fnn.summary(Busy(), floats(4))
        flops = {row.path: row.flops for row in found.rows() if row.flops}
        assert flops == {"": 8 * 32 + 8, "twice": 64, "cell": 160, "deep": 32, "deep/inner": 32}
    assert found["spare"].output is None and found["spare"].parameters == 16


def test_a_while_loop_makes_the_flops_a_lower_bound():
    power = fnn.Lambda(lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ x, x))
    found = fnn.summary(fnn.Sequential(power, fnn.Relu()), floats(2, 2))
    assert [row.is_exact for row in found.rows()] == [False, False, True]
    assert "16+" in repr(found)


def test_names_stay_text():
    names = ["<script>alert(1)<", "[bold]red", "\x1b[2J"]
    found = fnn.summary(fnn.Sequential(**dict.fromkeys(names, fnn.Relu())), floats(2))
    shown, tags, texts = [*names[:2], "\\x1b[2J"], set(), []
    assert [line.split()[0] for line in str(found).splitlines()[3:]] == shown
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(found._repr_html_())
    assert tags == {"style", "div", "span", "details", "summary"} and set(shown) <= set(texts)


def test_bad_input():
    model = fnn.Sequential(fnn.Linear(3, 3), fnn.Linear(3, 2), fnn.Linear(3, 3))
    with pytest.raises(fnn.ShapeError, match=r"^2 \(Linear\): got float32\[2\]"):
        fnn.summary(model, floats(3))
    with pytest.raises(fnn.ConfigError, match="no layer takes the keyword 'mask_pad'"):
        fnn.summary(model, floats(3), mask_pad=np.zeros(3, bool))
    with pytest.raises(fnn.ConfigError, match=r"wanted an fnn\.Config"):
        fnn.summary(model.apply, floats(3))
    with pytest.raises(fnn.ConfigError, match=r"has no layer 'hed'\. Did you mean 'head'"):
        fnn.summary(fnn.Sequential(head=fnn.Relu()), floats(3))["hed"]


@pytest.mark.slow
@each_case(lambda case: not case.slow)
def test_it_agrees_with_init_and_trace(case):
    (inputs, side), model = case.draw(), case.config
    params = jax.eval_shape(model.init, jax.random.key(0))[0]
    found = fnn.summary(model, *inputs, **side)
    graph = fnn.ir.trace(model.apply, params, *inputs, state=model.init_state(), **side)
    assert found.parameters == sum(x.size for x in jax.tree.leaves(params))
    assert found.flops == graph.flops
    shapes = [x.shape for x in jax.tree.leaves(found.output)]
    assert shapes == [x.shape for x in graph.outputs[: len(shapes)]]
