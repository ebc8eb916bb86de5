import collections
import json
import os
import pickle
import struct
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy

import fnn
from fnn.tensor_file import TensorFile
from tests.users import KEY, Block, Counter

MODEL = fnn.Sequential(body=Block(4), count=Counter(), head=fnn.Linear(4, 8))


def drawn(model, dtype=np.float32):
    """Random NumPy parameters, which need no compiling."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, KEY)[0]
    return jax.tree.map(lambda x: rng.standard_normal(x.shape).astype(dtype), shapes)


PARAMS, STATE = drawn(MODEL), {"count": {"calls": np.array(7, np.int32)}}


def bits(tree):
    def of(x):
        if not hasattr(x, "dtype"):
            return repr(x)
        data = jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        return x.dtype, x.shape, np.asarray(data).tobytes()

    return jax.tree.structure(tree), [of(x) for x in jax.tree.leaves(tree)]


@pytest.fixture
def path(tmp_path):
    fnn.save(path := tmp_path / "model.safetensors", MODEL, PARAMS, STATE, extra={"step": 3})
    return path


def edit_header(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["fnn"]) | changes
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(path), path, {"fnn": json.dumps(header)}
    )


def test_loads_without_a_template(path):
    model, params, state = fnn.load(path)
    assert model == MODEL == fnn.load_config(path)
    assert bits((params, state)) == bits((PARAMS, STATE))
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves((params, state)))


def test_other_readers_open_the_file(path):
    arrays = safetensors.numpy.load_file(path)
    assert bits(arrays["params/body/up/weight"]) == bits(PARAMS["body"]["up"]["weight"])
    assert arrays["state/count/calls"] == 7


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_narrow_floats_keep_their_bits(path, dtype):
    fnn.save(path, MODEL, params := drawn(MODEL, jnp.dtype(dtype)), STATE)
    assert bits(fnn.load(path)[1]) == bits(fnn.load_arrays(path)["params"]) == bits(params)


def test_float64_is_never_narrowed(path):
    fnn.save(path, MODEL, params := drawn(MODEL, np.float64), STATE)
    with pytest.raises(fnn.CheckpointError, match=r"float64.*x64"):
        fnn.load(path)
    with jax.enable_x64():
        assert bits(fnn.load(path)[1]) == bits(params)


@pytest.mark.parametrize(
    "lay",
    [
        np.asfortranarray,
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: np.repeat(x, 2, -1)[..., ::2],
        lambda x: x.astype(">f4"),
    ],
    ids=["by columns", "reversed", "strided", "big-endian"],
)
def test_any_memory_order(path, lay):
    fnn.save(path, MODEL, jax.tree.map(lay, PARAMS), STATE)
    assert bits(fnn.load(path)[1]) == bits(PARAMS)


def test_tied_weights_stay_one_leaf(path):
    head = fnn.Linear(4, 6, bias=False, layout="Col")
    model = fnn.Tied(
        fnn.Sequential(embed=fnn.Embedding(6, 4), head=head), {"head/weight": "embed/weight"}
    )
    fnn.save(path, model, drawn(model))
    model, params, _ = fnn.load(path)
    [table] = map(np.asarray, jax.tree.leaves(params))
    np.testing.assert_allclose(model.apply(params, np.arange(6)), table @ table.T, rtol=1e-5)


def test_names_hold_any_text(tmp_path):
    names = ['a.b "c"\\', "名前 😀", "%2F", "\n", "0"]
    model = fnn.Sequential(**dict.fromkeys(names, fnn.Bias(2)))
    extra = {"a/b": {"c": np.ones(1)}, "a": {"b/c": np.zeros(1), "": np.ones(2), "\udcff": 1}}
    fnn.save(path := tmp_path / "módel %s [1]\n", model, params := drawn(model), extra=extra)
    assert bits(fnn.load(str(path))) == bits((model, params, {}))
    assert bits({name: fnn.load_extra(path, name) for name in extra}) == bits(extra)


def test_plain_extras_need_no_template(path):
    tree = {
        "keys": [KEY, jax.random.split(jax.random.key(1, impl="rbg"), 2), jax.random.PRNGKey(2)],
        "values": (1, 2**100, 0.1, -0.0, float("inf"), float("nan"), True, "é", b"\0\xff", None),
        "numpy": [np.float64(0.1), np.arange(3), np.zeros((0, 2)), np.array([1j]), np.array(True)],
        "jax": [jnp.asarray(1.5), jax.device_put(np.arange(3).astype(jnp.int4))],
        "empty": [{}, [], (), b""],
        "by number": {2: "b", 1: "a"},
    }
    fnn.save(path, MODEL, PARAMS, STATE, extra={"tree": tree, "none": None})
    got = fnn.load_extra(path, "tree")
    assert bits(got) == bits(tree) == bits(fnn.load_extra(path, "tree", like=tree))
    assert jax.tree.map(type, got) == jax.tree.map(type, tree)
    assert list(got) == list(tree)
    assert [x.weak_type for x in got["jax"]] == [True, False]
    assert fnn.load_extra(path, "none") is None
    with pytest.raises(fnn.CheckpointError, match=r"no extra 'trees'\. Did you mean 'tree'"):
        fnn.load_extra(path, "trees")


def test_optimizer_state_comes_back_as_the_same_tree(path):
    adam = optax.inject_hyperparams(optax.adamw, ("mu_dtype",))(0.1, mu_dtype=jnp.bfloat16)
    parts = optax.partition({True: adam, False: optax.sgd(0.1)}, fnn.select(PARAMS, "body"))
    optimizer = optax.MultiSteps(optax.chain(optax.add_noise(0.1, 0.5, KEY), parts), 2)
    like, rng = jax.eval_shape(optimizer.init, PARAMS), np.random.default_rng(0)

    def fill(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return KEY if is_key else jax.device_put(np.asarray(rng.random(x.shape) * 9, x.dtype))

    fnn.save(path, MODEL, PARAMS, STATE, extra={"opt": (opt := jax.tree.map(fill, like))})
    assert bits(fnn.load_extra(path, "opt", like=like)) == bits(opt)
    with pytest.raises(fnn.CheckpointError, match="is a MultiStepsState: pass"):
        fnn.load_extra(path, "opt")


def test_an_extra_of_another_structure_is_refused(path):
    old, new = (collections.namedtuple(name, "mu nu") for name in ("Old", "New"))
    one = np.ones(1, np.float32)
    fnn.save(path, MODEL, PARAMS, STATE, extra={"opt": old({"a": one, "b": one}, one)})
    with pytest.raises(fnn.CheckpointError) as caught:
        fnn.load_extra(path, "opt", like=new({"a": np.ones(1, np.int8), "c": one}, one))
    assert str(caught.value).split("\n  ")[1:] == [
        "missing: extra/opt/mu/c float32[1]",
        "extra: extra/opt/mu/b float32[1]",
        "differs: extra/opt Old, wanted New",
        "differs: extra/opt/mu/a float32[1], wanted int8[1]",
    ]


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (object(), "extra/x/0: got <object"),
        (np.array(["text"]), "wanted numbers"),
        (jax.ShapeDtypeStruct((1,), np.float32), "ShapeDtypeStruct"),
        (collections.OrderedDict({0: 1, "0": 2}), "spelt alike"),
    ],
)
def test_what_would_not_come_back_is_not_saved(path, leaf, message):
    with pytest.raises(fnn.CheckpointError, match=message):
        fnn.save(path, MODEL, PARAMS, STATE, extra={"x": [leaf]})
    assert fnn.load_extra(path, "step") == 3


def test_bad_arguments(path):
    with pytest.raises(fnn.CheckpointError, match=r"state too\n  missing from state: count/calls"):
        fnn.save(path, MODEL, PARAMS)
    with pytest.raises(fnn.ConfigError, match="as the model"):
        fnn.save(path, PARAMS, MODEL)
    with pytest.raises(fnn.ConfigError, match=r"fnn\.register"):
        fnn.save(path, fnn.Lambda(lambda x: x), {})
    with pytest.raises(fnn.ConfigError, match="dict of trees by name"):
        fnn.save(path, MODEL, PARAMS, STATE, extra=(1, 2))
    (donated := jax.device_put(np.ones(2))).delete()
    with pytest.raises(fnn.CheckpointError, match="params/bias: it was deleted or donated"):
        fnn.save(path, fnn.Bias(2), {"bias": donated})


def test_one_error_lists_all_that_does_not_fit(path):
    other = fnn.Sequential(body=Block(4), head=fnn.Linear(4, 9, bias=False), tail=fnn.Bias(9))
    with pytest.raises(fnn.CheckpointError) as caught:
        fnn.load(path, model=other)
    assert sorted(str(caught.value).split("\n  ")[1:]) == [
        "extra in params: head/bias float32[8]",
        "extra in state: count/calls int32[]",
        "misshapen in params: head/weight float32[4, 8], wanted [4, 9]",
        "missing from params: tail/bias [9]",
    ]


def test_a_class_that_is_gone(path):
    edit_header(path, config={"this.Gone": {}})
    with pytest.raises(fnn.CheckpointError, match=r"(?s)this\.Gone.*load_arrays"):
        fnn.load(path)
    assert "this" not in sys.modules
    assert bits(fnn.load(path, model=MODEL)[1]) == bits(PARAMS)
    assert bits(fnn.load_arrays(path)) == bits({"params": PARAMS, "state": STATE, "extra": {}})


def test_a_config_that_declares_a_billion_arrays_is_refused(path):
    model = fnn.Linear(1, 1).decompose()
    for _ in range(3):
        model = {"tests.test_checkpoint.Copies": {"layer": model, "n": 1000}}
    edit_header(path, config=model)
    with pytest.raises(fnn.CheckpointError, match="missing from params"):
        fnn.load(path)


class Copies(fnn.Config):
    layer: fnn.Config
    n: int

    def parts(self):
        return {"copies": [self.layer] * self.n}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "truncated: it has only 0 bytes"),
        (lambda data: data[:100], "truncated: its header alone"),
        (lambda data: data[:-1], "truncated or padded"),
        (lambda data: struct.pack("<Q", 2**62) + data[8:], "header claims .* over the limit"),
        (lambda data: data.replace(b"[4,8]", b"[9,9]"), "header is damaged"),
        (lambda data: data.replace(b"types", b"typos"), "header is damaged"),
        (lambda data: data.replace(b'format\\":1', b'format\\":2'), "format 2.*upgrade fnn"),
        (lambda data: pickle.dumps(PARAMS), "it is a pickle"),
        (lambda data: b"PK\x03\x04" + bytes(50), "zip archive"),
        (lambda data: MODEL.to_json().encode(), r"JSON; fnn\.Config\.load"),
        (lambda data: b"<html>Not found</html>", "not a safetensors file"),
        (lambda data: safetensors.numpy.save({"w": np.ones(1)}), r"fnn\.save did not write it"),
    ],
)
def test_a_bad_file_names_itself_and_the_cause(path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    for load in fnn.load, fnn.load_arrays, fnn.load_config:
        with pytest.raises(fnn.CheckpointError, match=rf"model\.safetensors: .*{message}"):
            load(path)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(fnn.CheckpointError, match="No such file"):
        fnn.load(tmp_path / "absent")
    with pytest.raises(fnn.CheckpointError, match="cannot read the file"):
        fnn.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"absent.model"):
        fnn.save(tmp_path / "absent" / "model", MODEL, PARAMS, STATE)


def test_a_full_disk_leaves_the_last_checkpoint_whole(path):
    resource, before = pytest.importorskip("resource"), path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*model\.safetensors"):
            fnn.save(path, MODEL, PARAMS, STATE, extra={"large": np.ones(2**20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_a_save_flushes_the_file_before_it_replaces_the_old_one(path, monkeypatch):
    flushed, old = [], path.stat().st_ino
    path.chmod(0o640)
    monkeypatch.setattr(
        os, "fsync", lambda fd: flushed.append((os.fstat(fd).st_ino, path.stat().st_ino))
    )
    fnn.save(path, MODEL, PARAMS, STATE)
    new = path.stat().st_ino
    assert flushed == [(new, old), (path.parent.stat().st_ino, new)]
    assert path.stat().st_mode & 0o777 == 0o640


def test_what_is_loaded_or_open_outlives_the_file(path):
    params, arrays = fnn.load(path)[1], fnn.load_arrays(path)["params"]
    with TensorFile(path) as file:
        fnn.save(path, MODEL, jax.tree.map(np.zeros_like, PARAMS), STATE)
        assert bits(file.read("params/head/bias")) == bits(PARAMS["head"]["bias"])
    with TensorFile(path) as file:
        path.write_bytes(b"")
        with pytest.raises(fnn.CheckpointError, match="cannot read the array"):
            file.read("params/head/bias")
    assert bits(params) == bits(arrays) == bits(PARAMS)


def test_saves_from_one_mesh_and_loads_onto_another(path):
    devices = jax.devices("cpu")
    four, two = (jax.make_mesh((n,), ("x",), devices=devices[:n]) for n in (4, 2))
    params = jax.device_put(PARAMS, jax.NamedSharding(four, jax.P("x")))
    fnn.save(path, MODEL, params, STATE, extra={"mu": params})
    split, whole = (jax.NamedSharding(two, spec) for spec in (jax.P("x"), jax.P()))
    _, params, state = fnn.load(path, shardings={"body": split, "head": whole})
    assert bits((params, state)) == bits((PARAMS, STATE))
    assert params["body"]["up"]["weight"].sharding == split
    assert params["head"]["weight"].sharding == state["count"]["calls"].sharding == whole
    mu = fnn.load_extra(path, "mu", like=params)
    assert jax.tree.map(lambda x: x.sharding, mu) == jax.tree.map(lambda x: x.sharding, params)
    with pytest.raises(fnn.ConfigError, match="for head/weight"):
        fnn.load(path, shardings={"body": split})
    three = jax.NamedSharding(jax.make_mesh((3,), ("x",), devices=devices[:3]), jax.P("x"))
    with pytest.raises(fnn.ConfigError, match="does not divide body/up/weight"):
        fnn.load(path, shardings=three)
