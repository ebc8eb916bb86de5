"""Each family, head and option gives what transformers gives, on tiny random models."""

import jax
import numpy as np
import pytest

import fnn
from tests import needs
from tests.pretrained import reference

pytestmark = pytest.mark.slow

HEADS = [
    "Model",
    "ForMaskedLM",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
]
ENCODERS = [
    *[(family, head, {}) for family in ("Bert", "DistilBert", "Roberta") for head in HEADS],
    ("Bert", "ForMaskedLM", {"tie_word_embeddings": False, "hidden_act": "relu"}),
    ("Bert", "ForSequenceClassification", {"num_labels": 1, "layer_norm_eps": 0.1}),
    ("DistilBert", "ForMaskedLM", {"sinusoidal_pos_embds": True, "activation": "silu"}),
    ("XLMRoberta", "ForMaskedLM", {"pad_token_id": 3, "hidden_act": "gelu_new"}),
]


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **values}}


SHORTER = {"factor": 4.0, "original_max_position_embeddings": 8}
DECODERS = [
    ("GPT2", "LMHeadModel", {}),
    ("GPT2", "LMHeadModel", {"tie_word_embeddings": False, "n_inner": 20}),
    ("GPT2", "Model", {"activation_function": "relu", "layer_norm_epsilon": 0.1}),
    ("Llama", "ForCausalLM", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    ("Llama", "ForCausalLM", {"head_dim": 6, "attention_bias": True, "mlp_bias": True}),
    ("Llama", "Model", rope("linear", factor=3.0)),
    ("Llama", "Model", rope("dynamic", factor=3.0)),
    ("Llama", "Model", rope("llama3", low_freq_factor=0.2, high_freq_factor=1.0, **SHORTER)),
    ("Llama", "Model", rope("yarn", beta_fast=2.0, beta_slow=0.1, **SHORTER)),
    ("Llama", "Model", rope("yarn", mscale=2.0, mscale_all_dim=1.0, truncate=False, **SHORTER)),
]
VISION = [
    ("ViT", "ForImageClassification", {"num_labels": 3}),
    ("ViT", "Model", {"qkv_bias": False, "image_size": [8, 13], "patch_size": [2, 4]}),
    ("ResNet", "ForImageClassification", {"num_labels": 3}),
    ("ResNet", "Model", {"layer_type": "basic", "hidden_act": "silu"}),
    ("ResNet", "Model", {"downsample_in_first_stage": True, "downsample_in_bottleneck": True}),
]


def assert_matches(got, wanted):
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, atol=2e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(("family", "head", "options"), ENCODERS)
def test_encoders_match_at_every_position(family, head, options, tmp_path):
    theirs = reference.write(tmp_path, family, head, **options)
    model, params, _ = fnn.pretrained.load(tmp_path)
    batch = reference.tokens(theirs.config)
    assert_matches(model.apply(params, **batch), reference.output(theirs, batch))


@pytest.mark.parametrize(("family", "head", "options"), DECODERS)
def test_decoders_match_at_every_token(family, head, options, tmp_path):
    theirs = reference.write(tmp_path, family, head, **options)
    model, params, _ = fnn.pretrained.load(tmp_path)
    batch = reference.tokens(theirs.config, "left")
    seen = batch["attention_mask"] == 1
    got = np.asarray(model.apply(params, batch))
    assert_matches(got[seen], reference.output(theirs, batch)[seen])


@pytest.mark.parametrize(("family", "head", "options"), VISION)
def test_image_models_match(family, head, options, tmp_path):
    theirs = reference.write(tmp_path, family, head, **options)
    model, params, state = fnn.pretrained.load(tmp_path)
    size = np.broadcast_to(getattr(theirs.config, "image_size", (19, 24)), 2)
    batch = {"pixel_values": np.random.default_rng(0).standard_normal((2, 3, *size), np.float32)}
    assert_matches(model.apply(params, **batch, state=state)[0], reference.output(theirs, batch))


@pytest.mark.parametrize(("family", "head", "options"), [DECODERS[1], DECODERS[3]])
def test_greedy_generation_matches(family, head, options, tmp_path):
    theirs = reference.write(tmp_path, family, head, **options)
    model, params, _ = fnn.pretrained.load(tmp_path)
    ids, mask = (batch := reference.tokens(theirs.config, "left")).values()
    got = fnn.generate(model, params, ids, 16, attention_mask=mask, stop_tokens=())
    np.testing.assert_array_equal(got, reference.greedy(theirs, batch, 16))


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_padding_on_the_left_changes_no_class(family, tmp_path):
    theirs = reference.write(tmp_path, family, "ForSequenceClassification")
    model, params, _ = fnn.pretrained.load(tmp_path)
    batch = reference.tokens(theirs.config)
    shifts = (batch["attention_mask"] == 0).sum(1)
    moved = {name: np.stack([*map(np.roll, x, shifts)]) for name, x in batch.items()}
    assert_matches(model.apply(params, **moved), reference.output(theirs, batch))


def test_a_pretraining_checkpoint_gives_its_masked_lm_or_its_encoder(tmp_path):
    reference.write(tmp_path, "Bert", "ForPreTraining")
    for head, name in (True, "BertForMaskedLM"), (False, "BertModel"):
        theirs = getattr(needs.library("transformers"), name).from_pretrained(tmp_path)
        model, params, _ = fnn.pretrained.load(tmp_path, head=head)
        batch = reference.tokens(theirs.config)
        assert_matches(model.apply(params, **batch), reference.output(theirs, batch))


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
def test_half_precision_shards_load_exactly(stored, tmp_path):
    torch = needs.library("torch")
    theirs = reference.write(tmp_path / "whole", "Llama", "ForCausalLM").to(getattr(torch, stored))
    theirs.save_pretrained(tmp_path / "shards", max_shard_size="4KB")
    theirs.float().save_pretrained(tmp_path / "widened")
    assert len([*(tmp_path / "shards").glob("*.safetensors")]) > 2
    wanted = fnn.pretrained.load(tmp_path / "widened")[1]
    for dtype in "float32", stored:
        params = fnn.pretrained.load(tmp_path / "shards", dtype=dtype)[1]
        assert {x.dtype.name for x in jax.tree.leaves(params)} == {dtype}
        jax.tree.map(np.testing.assert_array_equal, jax.tree.map(np.float32, params), wanted)


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta"])
@pytest.mark.parametrize("head", HEADS[2:])
def test_training_drops_what_transformers_drops(family, head, tmp_path, monkeypatch):
    """Both libraries' dropout is made a plain multiplication, so that they can be compared."""
    rates = {
        "hidden_dropout_prob": 0.1,
        "classifier_dropout": 0.3,
        "dropout": 0.4,
        "qa_dropout": 0.5,
    }
    rates |= {"attention_probs_dropout_prob": 0.0, "attention_dropout": 0.0}
    theirs = reference.write(tmp_path, family, head, num_hidden_layers=1, **rates)
    monkeypatch.setattr(needs.library("torch").nn.Dropout, "forward", lambda d, x: x * (1 - d.p))
    model, params, _ = fnn.pretrained.load(tmp_path)
    model = fnn.rewrite(model, fnn.Dropout, lambda d: fnn.Lambda(lambda x: x * (1 - d.prob)))
    batch = reference.tokens(theirs.config)
    assert_matches(model.apply(params, **batch), reference.output(theirs, batch))
