"""Tokenizers, chat templates and image processors, from files as checkpoints hold them."""

import json

import numpy as np
import pytest

import fnn
from fnn.pretrained import load_image_processor, load_tokenizer
from tests import needs

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "##s", "sat", "Cat", "cafe"]
PIECES = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>", *"Ġacts", "at", "Ġc", "Ġcat"]
BYTE_PAIRS = {
    "vocab.json": {piece: index for index, piece in enumerate(PIECES)},
    "merges.txt": "#version: 0.2\na t\nĠ c\nĠc at\n",
}
MESSAGES = [{"role": "user", "content": " <é> "}, {"role": "assistant", "content": "a cat"}]
TEMPLATE = """{{ cls_token }}
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
    {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
    {% if loop.index == 2 %}{% break %}{% endif %}
{% endfor %}
{% if add_generation_prompt and tools is none %}{{ mood }}:{% endif %}
"""


def write(folder, files):
    for name, data in files.items():
        (folder / name).write_text(data if isinstance(data, str) else json.dumps(data), "utf-8")
    return folder


def bert(folder, **settings):
    needs.library("tokenizers")
    files = {"config.json": {"model_type": "bert"}, "tokenizer_config.json": settings}
    return write(folder, files | {"vocab.txt": "\n".join(WORDS) + "\n"})


def test_a_vocabulary_saved_on_windows_pads_pairs_and_truncates(tmp_path):
    bert(tmp_path, model_max_length=7)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS), "utf-8-sig", newline="\r\n")
    tokenizer = load_tokenizer(tmp_path)
    batch = tokenizer(["Cats", "Café"], ["sat", "[MASK]"], side="left", multiple=4)
    assert {name: x.tolist() for name, x in batch.items()} == {
        "input_ids": [[0, 2, 6, 7, 3, 8, 3], [0, 0, 2, 10, 3, 4, 3]],
        "attention_mask": [[0, 1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1, 1]],
        "token_type_ids": [[0, 0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 1, 1]],
    }
    assert tokenizer.decode(batch["input_ids"][0]) == "cats sat"
    assert tokenizer("a " * 9, truncate=True)["input_ids"].tolist() == [[2, 5, 5, 5, 5, 5, 3]]
    assert tokenizer.encode("a " * 9, special=False) == [5] * 9
    for call, message in [
        (lambda: tokenizer(["a", "a " * 9]), "11 tokens in row 1, wanted at most 7"),
        (lambda: tokenizer(["a", None]), "got None as a text"),
        (lambda: tokenizer(["a"], ["a", "a"]), "1 texts and 2 pairs"),
        (lambda: tokenizer("a", side="top"), "side: got 'top'"),
        (lambda: tokenizer.decode([5, 11]), "got the id 11"),
        (lambda: tokenizer.decode([[5]]), "decode each row"),
        (lambda: tokenizer.chat(MESSAGES), "no chat template"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("kind", "settings", "limit"),
    [("bert", {"max_len": 6}, 6), ("bert", {"model_max_length": 1e30}, 9), ("roberta", {}, 7)],
)
def test_the_limit_may_be_spelt_the_old_way_or_left_to_the_model(kind, settings, limit, tmp_path):
    config = {"model_type": kind, "max_position_embeddings": 9}
    write(bert(tmp_path, **settings), {"config.json": config, **BYTE_PAIRS})
    assert load_tokenizer(tmp_path)("a " * 20, truncate=True)["input_ids"].shape == (1, limit)


def test_a_vocabulary_of_another_tokenizer_is_refused(tmp_path):
    with pytest.raises(fnn.CheckpointError, match=r"has no tokenizer\.json"):
        load_tokenizer(bert(tmp_path, tokenizer_class="BertJapaneseTokenizer"))


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", MESSAGES, "unsafe"),
        ("{{ messages.pop() }}", MESSAGES, "unsafe"),
        ("{% if %}", MESSAGES, "the chat template failed"),
        (TEMPLATE, [{"role": "tool", "content": ""}], "refuses: 'no tools'"),
        (TEMPLATE, [{"role": "user", "text": "a"}], "wanted messages such as"),
    ],
    ids=["reaches out", "changes the messages", "broken", "refuses", "misspelt key"],
)
def test_a_chat_that_cannot_be_written_is_refused(template, messages, message, tmp_path):
    needs.library("jinja2")
    with pytest.raises(fnn.ConfigError, match=message):
        load_tokenizer(bert(tmp_path, chat_template=template)).chat(messages)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", {"do_lower_case": False, "truncation_side": "left"}),
        ("bert", {"strip_accents": False, "added_tokens_decoder": {"11": {"content": "s a"}}}),
        ("roberta", {"add_prefix_space": True}),
        ("gpt2", {"pad_token": "<pad>", "padding_side": "left"}),
    ],
)
def test_tokenizers_match_transformers_from_old_files_and_new(kind, settings, tmp_path):
    bert(tmp_path, model_max_length=12, **settings)
    write(tmp_path, {"config.json": {"model_type": kind}, **BYTE_PAIRS})
    theirs = needs.library("transformers").AutoTokenizer.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path / "new")
    texts = ["cats a cat", "Cat [MASK] Café" if kind == "bert" else "a<pad>", "cat sat " * 9 + "a"]
    for folder in tmp_path, tmp_path / "new":
        for rows in (texts,), (texts, texts[::-1]):
            wanted = theirs(*rows, padding=True, truncation=True, return_tensors="np")
            np.testing.assert_equal(load_tokenizer(folder)(*rows, truncate=True), dict(wanted))


@pytest.mark.slow
def test_chat_templates_match_transformers_wherever_they_are_stored(tmp_path):
    named = [{"name": "tool_use", "template": "?"}, {"name": "default", "template": TEMPLATE}]
    bert(tmp_path, chat_template=named)
    theirs = needs.library("transformers").AutoTokenizer.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path / "new")
    options = {"add_generation_prompt": True, "mood": "a"}
    for tokenizer in map(load_tokenizer, [tmp_path, tmp_path / "new"]):
        text = theirs.apply_chat_template(MESSAGES * 2, tokenize=False, **options)
        assert tokenizer.chat_text(MESSAGES * 2, mood="a") == text
        ids = theirs.apply_chat_template(MESSAGES, **options)["input_ids"]
        assert tokenizer.chat(MESSAGES, mood="a")["input_ids"].tolist() == [ids]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 9, "width": 14}, "resample": 3, "do_normalize": False}),
        ("ViT", {"size": 12, "do_rescale": False, "image_mean": 100, "image_std": [50, 60, 70]}),
        ("ViT", {"size": {"shortest_edge": 11}, "do_center_crop": True, "crop_size": 8}),
        ("ViT", {"do_resize": False, "do_center_crop": True, "crop_size": 22}),
        ("ConvNext", {"size": 10, "crop_pct": 0.7}),
        ("ConvNext", {}),
    ],
)
def test_image_processors_match_transformers(kind, settings, tmp_path):
    settings = {"image_processor_type": f"{kind}ImageProcessor", **settings}
    write(tmp_path, {"preprocessor_config.json": settings})
    theirs = getattr(needs.library("transformers"), f"{kind}ImageProcessorPil")
    rng = np.random.default_rng(0)
    pictures = [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in [(17, 30), (41, 23)]]
    wanted = theirs.from_pretrained(tmp_path)(pictures, return_tensors="np")["pixel_values"]
    got = load_image_processor(tmp_path)(pictures)["pixel_values"]
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_pictures_are_normalised_and_wrong_ones_refused(tmp_path):
    pillow = needs.library("PIL.Image")
    write(tmp_path, {"config.json": {"model_type": "vit"}, "preprocessor_config.json": {"size": 2}})
    processor = load_image_processor(tmp_path)
    pixels = processor([pillow.new("RGBA", (5, 3), (255, 0, 51, 255)), pillow.new("L", (1, 1))])
    np.testing.assert_allclose(pixels["pixel_values"][..., 0, 0], [[1, -1, -0.6], [-1] * 3], 1e-6)
    for wrong in np.ones((5, 5, 3)), np.ones((3, 5, 5), np.uint8), pillow.new("I", (2, 2)), "a", []:
        with pytest.raises(fnn.ShapeError):
            processor(wrong)
    write(tmp_path, {"preprocessor_config.json": {"image_processor_type": "CLIPImageProcessor"}})
    with pytest.raises(fnn.ConfigError, match="image_processor_type"):
        load_image_processor(tmp_path)
