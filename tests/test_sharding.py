import functools
import json
import math
import pathlib
import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import fnn
from fnn.core import parts
from fnn.testing import assert_close
from fnn.tools.trees import by_path
from tests.catalogue import each_case
from tests.test_catalogue import by_batch, training_step
from tests.test_checkpoint import drawn
from tests.users import KEY, Block

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def mesh_of(kind=EXPLICIT, **sizes):
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(sizes)
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=devices)


def specs(model, *rules):
    found = by_path(fnn.shardings(model, mesh_of(data=2, model=2), *rules))
    return {path: tuple(s.spec) for path, s in found.items() if any(s.spec)}


def test_later_globs_win_and_the_rest_is_replicated():
    rules = {"**/weight": P("data"), "up/weight": P(None, ("data", "model"))}
    assert specs(Block(4), rules) == {
        "up/weight": (None, ("data", "model")),
        "down/weight": ("data", None),
    }
    assert specs(Block(4)) == {}


def test_fully_sharded_takes_the_first_free_axis_that_divides():
    model = fnn.Sequential(fnn.Linear(3, 4), fnn.Repeat(fnn.Linear(4, 4), 2), fnn.Linear(4, 3))
    assert specs(
        model, {"1/weight": P("model"), "2/weight": P("data")}, fnn.fully_sharded("data")
    ) == {
        "0/weight": (None, "data"),
        "0/bias": ("data",),
        "1/weight": (None, "model", "data"),
        "1/bias": (None, "data"),
        "2/weight": ("data", None),
    }


@pytest.mark.parametrize("scan", [False, True])
def test_tensor_parallel_splits_heads_and_hidden_units(scan):
    model = fnn.TransformerEncoder(8, 16, 2, 1, scan=scan)
    wanted = {"mha/output/weight": ("model", None), "pwff/linear_outer/weight": ("model", None)}
    for name in "mha/query", "mha/key", "mha/value", "pwff/linear_inner":
        wanted |= {f"{name}/weight": (None, "model"), f"{name}/bias": ("model",)}
    prefix = "layers/" if scan else "layers/0/"
    wanted = {prefix + path: (None,) * scan + spec for path, spec in wanted.items()}
    assert specs(model, fnn.tensor_parallel("model")) == wanted


def test_tensor_parallel_knows_gates_layouts_and_adapters():
    model = fnn.Sequential(fnn.SwiGlu(4, 8, layout="Col"), fnn.Lora(fnn.Linear(8, 4), 2))
    paths = "0/linear_inner/weight", "0/linear_outer/weight", "1/weight"
    assert specs(model, fnn.tensor_parallel("model")) == dict.fromkeys(paths, ("model", None))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"**/weight": P("data")}, r"up/weight: .* does not divide the shape \[3, 6\].*2 devices"),
        ({"**/wieght": P()}, "matches nothing"),
        ({"up/bias": P("modle")}, r"up/bias: the mesh has no axis 'modle'\. Did you mean 'model'"),
        ({"up/bias": P(None, "data")}, "up/bias: .* too many entries"),
        ({"up/weight": P("data", "data")}, "up/weight: .* twice"),
        ({"up/bias": "data"}, "up/bias: got 'data', wanted a PartitionSpec"),
        (P("data"), "as a rule"),
        (fnn.fully_sharded("fsdp"), "no axis 'fsdp'"),
        (fnn.tensor_parallel("model"), "found no attention"),
    ],
)
def test_a_bad_rule_names_the_parameter(rule, message):
    with pytest.raises(fnn.ConfigError, match=message):
        specs(Block(3), rule)


def test_a_head_is_never_split():
    model = fnn.TransformerEncoder(8, 8, 2, 1, n_heads_kv=1)
    with pytest.raises(fnn.ConfigError, match="layers/0/mha/key/weight has 1 heads"):
        specs(model, fnn.tensor_parallel("model"))


def assert_drawn_in_shards(model, mesh):
    placed = fnn.shardings(model, mesh, fnn.fully_sharded("data"))
    wanted = jax.device_get(model.init(KEY)[0])
    outside = model.init(KEY, shardings=placed)[0]
    with jax.set_mesh(mesh):
        inside = model.init(jax.random.key(0), shardings=placed)[0]
    for params in outside, inside:
        jax.tree.map(np.testing.assert_array_equal, params, wanted)
        assert jax.tree.map(lambda x: x.sharding, params) == placed


@pytest.mark.parametrize("kind", [EXPLICIT, slow(AUTO)])
def test_init_draws_the_same_values_in_shards(kind):
    assert_drawn_in_shards(fnn.Repeat(fnn.Linear(4, 8, bias=False), 2), mesh_of(kind, data=4))


@pytest.mark.slow
def test_init_of_every_kind_of_parameter_on_a_mixed_mesh():
    model = fnn.Sequential(
        fnn.Embedding(2048, 260),
        fnn.Linear(4, 6, layout="Col", initializer=fnn.initializers.Orthogonal()),
        fnn.LayerNorm(6),
    )
    assert_drawn_in_shards(model, mesh_of((EXPLICIT, AUTO), model=2, data=2))


@pytest.mark.parametrize("kind", [EXPLICIT, slow(AUTO)])
def test_init_needs_no_room_for_a_whole_array(kind):
    model, mesh = fnn.Repeat(fnn.Linear(1024, 1024, bias=False), 4), mesh_of(kind, data=4)
    placed = fnn.shardings(model, mesh, fnn.fully_sharded("data"))
    with jax.set_mesh(mesh):
        init = jax.jit(functools.partial(model.init, shardings=placed))
        memory = init.lower(KEY).compile().memory_analysis()
    whole = 4 * 1024 * 1024 * 4
    assert memory.output_size_in_bytes == whole // 4
    assert memory.temp_size_in_bytes < whole


def test_state_and_bad_shardings():
    mesh = mesh_of(data=4)
    state = fnn.BatchNorm(3).init_state(shardings=(whole := jax.NamedSharding(mesh, P())))
    assert {x.sharding for x in jax.tree.leaves(state)} == {whole}
    with pytest.raises(fnn.ConfigError, match="does not divide weight"):
        fnn.Linear(3, 4).init(KEY, shardings=jax.NamedSharding(mesh, P("data")))
    with pytest.raises(fnn.ConfigError, match="for weight, wanted a jax Sharding"):
        fnn.Linear(4, 4).init(KEY, shardings=P("data"))


def test_optimizer_state_lies_as_its_parameters_do():
    model = fnn.Sequential(a=fnn.Linear(256, 256), b=fnn.Sequential(a=fnn.Linear(256, 256)))
    placed = fnn.shardings(model, mesh_of(data=4), {"a/weight": P("data"), "b/**": P()})
    params = jax.device_put(drawn(model), placed)
    adam = fnn.shardings_like(jax.eval_shape(optax.adam(0.1).init, params), params)[0]
    assert (adam.mu, adam.nu, adam.count.spec) == (placed, placed, P())
    factored = fnn.shardings_like(jax.eval_shape(optax.adafactor().init, params), params)[0]
    assert factored.v_row["a"]["weight"].spec == P()
    with pytest.raises(fnn.ConfigError, match="lie on one mesh"):
        fnn.shardings_like({}, {"weight": np.ones(1)})


def language_model(scan):
    rotary, causal = fnn.Rotary(6, 4), fnn.AttentionMask.Causal
    body = fnn.TransformerEncoder(
        16, 24, 4, 1 + scan, mask=causal, rotary=rotary, n_heads_kv=2, scan=scan
    )
    head = fnn.Linear(16, 20, layout="Col")
    model = fnn.Sequential(
        embed=fnn.Embedding(20, 16),
        norm=fnn.BatchNorm(16, channels_last=True),
        body=body,
        head=head,
    )
    return fnn.Tied(model, {"head/weight": "embed/weight"})


@functools.cache
def on_one_device(scan):
    """A training step with dropout and BatchNorm on, its arguments, and its result."""
    model, rng = language_model(scan), np.random.default_rng(0)

    def loss(params, state, ids, mask_pad):
        options = {"train": True, "key": jax.random.key(1), "mask_pad": mask_pad}
        logits, state = model.apply(params, ids[:, :-1], state=state, **options)
        return fnn.CrossEntropy().apply({}, logits, ids[:, 1:]), state

    params = jax.tree.map(lambda x: x / 3, drawn(model))
    batch = rng.integers(20, size=(8, 7), dtype=np.int32), np.arange(6) > rng.integers(2, 6, (8, 1))
    step, state = (
        jax.jit(jax.value_and_grad(loss, has_aux=True)),
        jax.device_get(model.init_state()),
    )
    return step, params, state, batch, jax.device_get(step(params, state, *batch))


STRATEGIES = {
    "data": (4, []),
    "fully sharded": (4, [fnn.fully_sharded("data")]),
    "tensor": (2, [fnn.tensor_parallel("model")]),
    "both": (2, [fnn.tensor_parallel("model"), fnn.fully_sharded("data")]),
    "vocabulary": (2, [{"embed/weight": P("model", "data")}]),
}


@pytest.mark.parametrize(
    ("strategy", "kind", "scan"),
    [("both", EXPLICIT, True), slow("vocabulary", EXPLICIT, True)]
    + [slow(name, kind, False) for name in list(STRATEGIES)[:3] for kind in (EXPLICIT, AUTO)]
    + [slow("both", AUTO, True)],
)
def test_a_sharded_step_equals_the_step_on_one_device(strategy, kind, scan):
    step, params, state, batch, wanted = on_one_device(scan)
    size, rules = STRATEGIES[strategy]
    mesh = mesh_of(kind, data=size, model=4 // size)
    placed = fnn.shardings(language_model(scan), mesh, *rules)
    with jax.set_mesh(mesh):
        args = jax.device_put((params, state, *batch), (placed, P(), P("data"), P("data")))
        compiled = step.lower(*args).compile()
        got = compiled(*args)
    assert_close(got, wanted, tolerance=1e-4)
    if strategy in ("data", "tensor"):  # neither moves a parameter or an activation
        assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    if kind == EXPLICIT:
        assert jax.tree.map(lambda x: x.sharding, got[1]) == placed


def test_a_users_layer_runs_fully_sharded_without_a_current_mesh():
    model, mesh = Block(4), mesh_of(data=4)
    rng, params = np.random.default_rng(0), drawn(model)
    wanted = model.apply(params, x := rng.standard_normal((8, 4), np.float32))
    params = jax.device_put(params, fnn.shardings(model, mesh, fnn.fully_sharded("data")))
    for batch in x, jax.device_put(x, jax.NamedSharding(mesh, P("data"))):
        assert_close(model.apply(params, batch), wanted)


@pytest.mark.slow
@each_case(lambda case: not case.slow and any(case.config._leaves(parts.Param)))
def test_every_layer_traces_fully_sharded(case):
    step, args = training_step(case)
    with jax.set_mesh(mesh := mesh_of(data=2)):
        placed = fnn.shardings(case.config, mesh, fnn.fully_sharded("data"))
        split, whole = (lambda x, s=s: jax.device_put(x, s) for s in (P("data"), P()))
        params, *rest = by_batch(args, split, whole)
        gradients = jax.eval_shape(step, jax.device_put(params, placed), *rest)[1]
    wanted = [s.spec for s in jax.tree.leaves(placed)]
    assert [x.sharding.spec for x in gradients[: len(wanted)]] == wanted


@pytest.mark.slow
def test_generates_from_shards_on_automatic_axes():
    body = fnn.TransformerEncoder(8, 8, 2, 1, mask=fnn.AttentionMask.Causal, norm_first=True)
    model = fnn.Sequential(fnn.Embedding(20, 8), body, fnn.Linear(8, 20))
    params, ids = drawn(model), np.array([[1], [2]])
    wanted = fnn.generate(model, params, ids, max_new_tokens=4)
    rules = fnn.tensor_parallel("model"), fnn.fully_sharded("data")
    params = jax.device_put(params, fnn.shardings(model, mesh_of(AUTO, data=2, model=2), *rules))
    np.testing.assert_array_equal(fnn.generate(model, params, ids, max_new_tokens=4), wanted)


@pytest.mark.slow
def test_seven_billion_parameters_compile_for_64_devices():
    command = sys.executable, "-m", "benchmarks.large_model", "--json", "--axes", "explicit"
    output = subprocess.check_output(command, cwd=pathlib.Path(__file__).parents[1])
    rows = [json.loads(line) for line in output.splitlines()]
    assert len(rows) == 2
    for row in rows:
        assert 6.7e9 < row["parameters"] < 7e9
        even_share = row["parameters"] * 4 * 3 / 64  # float32, with Adam's two moments
        assert even_share <= row["held"] < 1.15 * even_share
        assert row["temporary"] < row["parameters"] * 2  # no room for one whole bfloat16 copy
