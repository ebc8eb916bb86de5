"""Real checkpoints give what transformers gives, from the same texts and pictures."""

import numpy as np
import pytest

import fnn
from tests import needs
from tests.pretrained import reference
from tests.test_examples import run

pytestmark = pytest.mark.hub

TEXTS = [
    "The capital of France is",
    "Señor Müller's café, near 東京, charged $1,234.50 for two coffees!  I won't go back.",
    "A quiet, funny and moving film about the sea",
]
CONTEXTS = ["Paris is the capital of France.", "He paid for two coffees.", "It is a film."]
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def theirs(name):
    transformers = needs.library("transformers")
    [architecture] = transformers.AutoConfig.from_pretrained(name).architectures
    return getattr(transformers, architecture).from_pretrained(name, dtype="float32")


def tokenized(name, *texts, side="right"):
    """Our batch, once it is known to equal theirs."""
    other = needs.library("transformers").AutoTokenizer.from_pretrained(name, padding_side=side)
    other.pad_token = other.pad_token or other.eos_token
    wanted = other(*texts, padding=True, return_tensors="np")
    batch = (tokenizer := fnn.pretrained.load_tokenizer(name))(*texts, side=side)
    assert {"input_ids", "attention_mask"} <= batch.keys() <= wanted.keys()
    np.testing.assert_equal(batch, {key: wanted[key] for key in batch})
    for row in batch["input_ids"]:
        assert tokenizer.decode(row) == other.decode(row, skip_special_tokens=True)
    return batch


def assert_matches(got, wanted):
    assert got.shape == wanted.shape
    print(f"largest difference: {np.abs(got - wanted).max():.1e}")
    np.testing.assert_allclose(got, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("google-bert/bert-base-uncased", CONTEXTS),
        ("FacebookAI/roberta-base", CONTEXTS),
        (SENTIMENT, None),
        ("distilbert/distilbert-base-cased-distilled-squad", CONTEXTS),
    ],
)
def test_encoders(name, pairs):
    model, params, _ = fnn.pretrained.load(name)
    logits = model.apply(params, **(batch := tokenized(name, TEXTS, pairs)))
    assert_matches(logits, reference.output(theirs(name), batch))
    if name == SENTIMENT:
        assert [model.labels[i] for i in logits[1:].argmax(-1)] == ["NEGATIVE", "POSITIVE"]


def test_sentence_embeddings():
    model, params, _ = fnn.pretrained.load(MINILM)
    batch = tokenized(MINILM, TEXTS)
    sums = np.einsum("btd,bt->bd", reference.output(theirs(MINILM), batch), batch["attention_mask"])
    assert_matches(model.apply(params, batch), sums / np.linalg.norm(sums, axis=1, keepdims=True))


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_language_models(name):
    (model, params, _), other = fnn.pretrained.load(name), theirs(name)
    ids, mask = (batch := tokenized(name, TEXTS, side="left")).values()
    logits = np.asarray(model.apply(params, **batch))
    assert_matches(logits[mask == 1], reference.output(other, batch)[mask == 1])
    assert model.layer.stop_tokens == (other.generation_config.eos_token_id,)
    tokens = fnn.generate(model, params, ids, 64, attention_mask=mask, stop_tokens=())
    np.testing.assert_array_equal(tokens, reference.greedy(other, batch, 64))


def test_the_chat_template():
    other = needs.library("transformers").AutoTokenizer.from_pretrained(SMOL)
    roles = "user", "assistant", "user"
    messages = [{"role": role, "content": text} for role, text in zip(roles, TEXTS, strict=True)]
    wanted = other.apply_chat_template(messages, add_generation_prompt=True, return_tensors="np")
    np.testing.assert_equal(fnn.pretrained.load_tokenizer(SMOL).chat(messages), dict(wanted))


@pytest.mark.parametrize(
    ("name", "processor"),
    [("google/vit-base-patch16-224", "ViT"), ("microsoft/resnet-50", "ConvNext")],
)
def test_image_classifiers(name, processor):
    with needs.library("matplotlib.cbook").get_sample_data("grace_hopper.jpg") as file:
        portrait = needs.library("PIL.Image").open(file).copy()
    pictures = [portrait, portrait.crop((0, 30, 501, 330)).convert("L").convert("RGB")]
    other = getattr(needs.library("transformers"), f"{processor}ImageProcessorPil")
    wanted = other.from_pretrained(name)(pictures, return_tensors="np")
    batch = fnn.pretrained.load_image_processor(name)(pictures)
    np.testing.assert_allclose(batch["pixel_values"], wanted["pixel_values"], atol=1e-6)
    model, params, state = fnn.pretrained.load(name)
    logits, _ = model.apply(params, **batch, state=state)
    assert_matches(logits, reference.output(theirs(name), wanted))
    assert "military uniform" in [model.labels[i] for i in np.argsort(logits[0])[-3:]]


def test_the_example_ranks_by_meaning_and_not_by_words():
    best, *others = run("rank_documents.py", "How do plants get energy?").splitlines()
    assert "Leaves turn sunlight" in best and "steel plant" in "".join(others)


def test_a_cached_model_loads_offline_by_branch_or_commit(monkeypatch):
    hub = needs.library("huggingface_hub")
    model, commit = fnn.pretrained.load(MINILM)[0], hub.model_info(MINILM).sha
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    assert (
        fnn.pretrained.load(MINILM)[0] == fnn.pretrained.load(MINILM, revision=commit)[0] == model
    )
    with pytest.raises(OSError, match=r"(?i)offline|disabled"):
        fnn.pretrained.load(MINILM, revision="no-such-branch")
