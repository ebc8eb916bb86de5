"""Loading from a folder, and refusing one that is wrong. These need no other library."""

import json
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import fnn
from fnn.pretrained import load, weights

GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "eos_token_id": 4}
GPT2 |= {"vocab_size": 7, "n_embd": 4, "n_head": 1, "n_layer": 1, "n_inner": 6, "n_positions": 5}
LLAMA = {"model_type": "llama"}
BERT = {"model_type": "bert", "architectures": ["BertForTokenClassification"]}


def gpt2_weights():
    matrices = {"c_attn": (4, 12), "c_proj": (4, 4)}, {"c_fc": (4, 6), "c_proj": (6, 4)}
    shapes = {"wte.weight": (7, 4), "wpe.weight": (5, 4)}
    for block, sizes in zip(["attn", "mlp"], matrices, strict=True):
        for name, size in sizes.items():
            shapes |= {f"h.0.{block}.{name}.weight": size, f"h.0.{block}.{name}.bias": size[1:]}
    for norm in "h.0.ln_1", "h.0.ln_2", "ln_f":
        shapes |= {f"{norm}.weight": (4,), f"{norm}.bias": (4,)}
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


WEIGHTS = gpt2_weights()


def gpt2_by_hand(ids):
    w = {name: x.astype(np.float64) for name, x in WEIGHTS.items()}

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"h.0.{name}.weight"] + w[f"h.0.{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    query, key, value = np.split(linear(norm(x, "h.0.ln_1"), "attn.c_attn"), 3, -1)
    shares = np.tril(np.exp(query @ key.T / 2))
    x = x + linear(shares / shares.sum(-1, keepdims=True) @ value, "attn.c_proj")
    h = linear(norm(x, "h.0.ln_2"), "mlp.c_fc")
    h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
    return norm(x + linear(h, "mlp.c_proj"), "ln_f") @ w["wte.weight"].T


@pytest.fixture
def folder(tmp_path):
    def write(config=GPT2, tensors=WEIGHTS, files=None):
        for name, data in {"config.json": config, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(json.dumps(data))
        if tensors:
            save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path

    return write


def test_gpt2_gives_the_logits_of_its_formulas(folder):
    model, params, state = load(folder())
    batch = {"input_ids": np.array([[0, 3, 1, 6]]), "attention_mask": np.array([[0, 1, 1, 1]])}
    logits = model.apply(params, **batch)
    np.testing.assert_allclose(logits[0, 1:], gpt2_by_hand([3, 1, 6]), atol=1e-4)
    assert state == {} and "head" not in params and model.layer.stop_tokens == (4,)
    with pytest.raises(fnn.ShapeError, match="got 2 in attention_mask"):
        model.apply(params, **batch | {"attention_mask": np.array([[2, 1, 1, 1]])})
    with pytest.raises(fnn.ShapeError, match="got 6 tokens, wanted at most max_length=5"):
        jax.eval_shape(model.apply, params, np.zeros((1, 6), int))
    with pytest.raises(fnn.ConfigError, match="both attention_mask and mask_pad"):
        model.apply(params, **batch, mask_pad=batch["attention_mask"] == 0)


def renamed(rename):
    return {rename(name): x for name, x in WEIGHTS.items()}


@pytest.mark.parametrize(
    "tensors",
    [
        renamed(lambda name: f"transformer.{name}"),
        renamed(lambda name: name.replace("f.weight", "f.gamma").replace("f.bias", "f.beta")),
        renamed(lambda name: name.replace("wte", "lm_head")),
        WEIGHTS | {"lm_head.weight": WEIGHTS["wte.weight"].copy()},
        WEIGHTS | {"h.0.attn.bias": np.ones((1, 1, 5, 5), bool)},
    ],
    ids=["prefix", "gamma", "tied under the head's name", "tied and stored twice", "buffer"],
)
def test_other_spellings_give_the_same_model(tensors, folder, monkeypatch):
    wanted = load(folder())
    monkeypatch.setattr(weights, "CHUNK", 9)
    config = GPT2 | {"auto_map": {"AutoModel": "custom.Model"}, "my_notes": [{"a": None}]}
    jax.tree.map(np.testing.assert_array_equal, load(folder(config, tensors)), wanted)


def test_a_head_that_differs_from_the_embedding_is_not_tied(folder):
    head = -WEIGHTS["wte.weight"]
    path = folder(tensors=WEIGHTS | {"lm_head.weight": head})
    np.testing.assert_array_equal(load(path)[1]["head"]["weight"], head)
    model, params, _ = load(path, head=False)
    assert model.head is None and "head" not in params


def test_stop_tokens_come_from_the_generation_config_first(folder):
    path = folder(files={"generation_config.json": {"eos_token_id": [0, 2]}})
    assert load(path)[0].layer.stop_tokens == (0, 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_is_read(encoding, folder):
    wanted = load(path := folder())[0]
    text = json.dumps(GPT2 | {"n_embd": 4.0}, indent=2)
    (path / "config.json").write_text(text, encoding, newline="\r\n")
    assert load(path)[0] == wanted


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "model_type: got 't5'.*'bert', 'distilbert', 'gpt2', 'llama'"),
        ({}, "model_type: got None"),
        ([], "wanted a JSON dict"),
        (GPT2 | {"architectures": ["GPT2DoubleHeadsModel"]}, "architectures.*GPT2LMHeadModel"),
        (GPT2 | {"activation_function": "mish"}, "activation_function: got 'mish'"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2 | {"n_layer": "1"}, "n_layer: got '1', wanted int"),
        (GPT2 | {"n_layer": 10**9}, "n_layer.*at most 10000"),
        (GPT2 | {"quantization_config": {"bits": 4}}, "quantization_config"),
        (LLAMA | {"rope_scaling": {"type": "longrope"}}, "rope_scaling: type: got 'longrope'"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "rope_scaling: factor: got None"),
        (LLAMA | {"head_dim": 2**30}, "head_dim"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act"),
        (BERT | {"is_decoder": True}, "is_decoder"),
        (BERT | {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        (BERT | {"id2label": {"1": "a", "2": "b"}}, "id2label.*each id from 0 to 1"),
    ],
)
def test_an_unsupported_config_is_refused_by_key(config, message, folder):
    with pytest.raises(fnn.ConfigError, match=message):
        load(folder(config))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (renamed(lambda name: name.replace("wpe", "wqe")), "'wpe.weight' is missing; 'wqe"),
        (WEIGHTS | {"h.1.ln_1.bias": np.ones(4)}, "'h.1.ln_1.bias' is no part of the model"),
        (WEIGHTS | {"h.0.mlp.c_fc.weight": np.ones((6, 4))}, r"shape \[6, 4\], wanted \[4, 6\]"),
        (WEIGHTS | {"ln_f.bias": np.ones(4, np.int8)}, "'ln_f.bias' is I8"),
        (WEIGHTS | {"transformer.ln_f.bias": np.ones(4)}, "'ln_f.bias' twice"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tensors, message, folder):
    with pytest.raises(fnn.CheckpointError, match=message):
        load(folder(tensors=tensors))


def test_missing_and_broken_files_are_refused(folder, tmp_path):
    def refused(message, path=tmp_path):
        with pytest.raises(fnn.CheckpointError, match=message):
            load(path)

    refused("wanted a folder or a hub name", str(tmp_path / "absent"))
    refused("has no config.json")
    (folder(tensors=None) / "pytorch_model.bin").write_bytes(b"not read")
    refused("does not read pickles")
    for shard, message in ("a.safetensors", "which is missing"), ("../a", "wanted one inside"):
        folder(tensors=None, files={weights.INDEX: {"weight_map": {"wte.weight": shard}}})
        refused(message)
    file = folder() / weights.SINGLE
    file.write_bytes(file.read_bytes()[:-8])
    refused("truncated")
    file.write_text("version https://git-lfs.github.com/spec/v1")
    refused("git lfs pull")
    with pytest.raises(fnn.ConfigError, match="wanted a float"):
        load(tmp_path, dtype="int8")


def modules(*kinds):
    return [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]


@pytest.mark.parametrize(
    ("pooling", "wanted"),
    [
        ({"pooling_mode": "lasttoken"}, fnn.SequencePool("Last")),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True},
            fnn.Sequential(
                fnn.Parallel(fnn.SequencePool("First"), fnn.SequencePool()), fnn.Cat(-1)
            ),
        ),
    ],
)
def test_sentence_transformers_modules_replace_the_head(pooling, wanted, folder):
    listed = modules("Transformer", "Pooling", "Normalize")
    path = folder(files={"modules.json": listed, "Pooling/config.json": pooling})
    assert load(path)[0].head == fnn.Sequential(pool=wanted, normalize=fnn.L2Normalize())
    with pytest.raises(fnn.ConfigError, match="Dense"):
        load(folder(files={"modules.json": modules("Transformer", "Pooling", "Dense")}))


def test_each_pool_skips_padding():
    x = np.array([[np.nan, -1, -6, np.inf, -2], [1, 2, 3, 4, 5]], np.float32)[..., None]
    padding = np.array([[1, 0, 0, 1, 0], [1, 1, 1, 1, 1]], bool)
    wanted = {
        "First": -1,
        "Last": -2,
        "Max": -1,
        "Mean": -3,
        "MeanSqrt": -(27**0.5),
        "Weighted": -19 / 6,
    }
    pools = fnn.Parallel(*map(fnn.SequencePool, wanted))
    got = np.array(pools.apply({}, x, mask_pad=padding))[..., 0]
    np.testing.assert_allclose(got, [[value, 0] for value in wanted.values()], rtol=1e-6)


def test_mixed_precision_reaches_pixels_that_come_by_keyword():
    model = fnn.Precision(fnn.ImageModel(fnn.Tanh(), fnn.Tanh()), "bfloat16")
    pixels = np.ones((1, 2, 2), np.float32)
    assert jax.eval_shape(model.apply, {}, pixel_values=pixels).dtype == "bfloat16"


@pytest.mark.slow
def test_a_saved_model_reopens_without_this_package_and_nothing_imports_torch(folder):
    model, params, state = load(path := folder())
    fnn.save(path / "saved.safetensors", model, params, state)
    script = """if True:
        import sys, fnn, numpy
        model, params, _ = fnn.load("saved.safetensors")
        assert "fnn.pretrained" not in sys.modules
        assert fnn.pretrained.load(".")[0] == model
        assert not {"torch", "transformers"} & sys.modules.keys()
        print(model.apply(params, numpy.array([3, 1, 6])).tolist())
    """
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(fnn.__file__).parents[1])}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=path, env=environment)
    np.testing.assert_allclose(json.loads(output), gpt2_by_hand([3, 1, 6]), atol=1e-4)
