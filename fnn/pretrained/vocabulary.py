"""Gathers a checkpoint's tokenizer files into one definition, in the form of tokenizer.json."""

import pathlib
from collections.abc import Mapping
from typing import Any

from fnn.core.errors import CheckpointError
from fnn.pretrained.source import Settings, Source, read_json, read_text

Json = dict[str, Any]

_KINDS = {
    "bert": "Bert",
    "distilbert": "DistilBert",
    "gpt2": "GPT2",
    "llama": "Llama",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_BERT = (None, None, "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]")
_ROBERTA = ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>")
_USUAL_TOKENS: dict[str, tuple[str | None, ...]] = {
    "Bert": _BERT,
    "DistilBert": _BERT,
    "GPT2": ("<|endoftext|>",) * 3,
    "Llama": _ROBERTA[:3],
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def kind(own: Settings, model: Settings) -> str:
    """The name of transformers' tokenizer class, without "Tokenizer" or "Fast"."""
    usual = model.get("tokenizer_class", str, _KINDS.get(model.get("model_type", str, ""), ""))
    return own.get("tokenizer_class", str, usual).removesuffix("Fast").removesuffix("Tokenizer")


def _added(token: str | Mapping[str, Any], special: bool) -> Json:
    given = Settings("an added token", {"content": token} if isinstance(token, str) else token)
    usual = {"special": special, "normalized": not special}
    flags = {flag: given.get(flag, bool, usual.get(flag, False)) for flag in _FLAGS}
    return {"content": given.get("content", str), **flags}


def special_tokens(kind: str, own: Settings, older: Settings) -> dict[str, Json]:
    """Each special token under its role, such as "pad_token", or else under its text."""
    tokens, hint = {}, str | dict[str, Any]
    usual = dict(zip(_ROLES, _USUAL_TOKENS.get(kind, ()), strict=False))
    # Files that list their added tokens in tokenizer_config.json have outgrown the older map.
    first, second = (own, older) if "added_tokens_decoder" in own.values else (older, own)
    for role in _ROLES:
        key = f"{role}_token"
        if token := first.get(key, hint, second.get(key, hint, usual.get(role))):
            tokens[key] = _added(token, special=True)
    key, many = "additional_special_tokens", tuple[str | dict[str, Any], ...]
    extra = [
        _added(token, special=True) for token in first.get(key, many, second.get(key, many, ()))
    ]
    return tokens | {f"{index}": token for index, token in enumerate(extra)}


def definition(
    source: Source,
    files: Mapping[str, pathlib.Path],
    kind: str,
    own: Settings,
    special: Mapping[str, Json],
) -> Json:
    if "tokenizer.json" in files:
        whole = read_json(files["tokenizer.json"])
    else:
        whole = _from_older_files(source, kind, own, special)
    # As in transformers, these settings win over tokenizer.json, which users leave as it was.
    normalizer, splitter = whole.get("normalizer") or {}, whole.get("pre_tokenizer") or {}
    if normalizer.get("type") == "BertNormalizer":
        for key, field in [
            ("do_lower_case", "lowercase"),
            ("strip_accents", "strip_accents"),
            ("tokenize_chinese_chars", "handle_chinese_chars"),
        ]:
            normalizer[field] = own.get(key, bool, normalizer.get(field))
    if splitter.get("type") == "ByteLevel":
        key = "add_prefix_space"
        splitter[key] = own.get(key, bool, splitter.get(key))
    return whole


def _from_older_files(
    source: Source, kind: str, own: Settings, special: Mapping[str, Json]
) -> Json:
    files = source.fetch("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json")
    if kind in ("Bert", "DistilBert") and "vocab.txt" in files:
        lines = read_text(files["vocab.txt"]).removesuffix("\n").split("\n")
        vocab = {token.rstrip(): index for index, token in enumerate(lines)}
        whole = _word_piece(vocab, special["unk_token"]["content"])
    elif kind in ("GPT2", "Roberta") and {"vocab.json", "merges.txt"} <= files.keys():
        own.only(add_bos_token=False, add_eos_token=False)
        vocab, lines = read_json(files["vocab.json"]), read_text(files["merges.txt"]).split("\n")
        whole = _byte_pairs(vocab, [x.split() for x in lines if x and not x.startswith("#version")])
    else:
        raise CheckpointError(
            f"{source.name}: has no tokenizer.json for its tokenizer_class {kind!r}. Without one, "
            "fnn reads only the vocab.txt of 'Bert' and 'DistilBert', and the vocab.json and "
            "merges.txt of 'GPT2' and 'Roberta'. transformers' save_pretrained writes the file"
        )
    older = Settings.read(files, "added_tokens.json")
    added = {text: _added(text, False) | {"id": older.get(text, int)} for text in older.values}
    for token in special.values():
        if (index := added.get(text := token["content"], {}).get("id", vocab.get(text))) is None:
            continue
        added[text] = token | {"id": index}
    for index, token in own.get("added_tokens_decoder", dict[str, dict[str, Any]], {}).items():
        added[token["content"]] = _added(token, False) | {"id": int(index)}

    def marker(role: str) -> list[Any]:
        if (text := special[f"{role}_token"]["content"]) not in added:
            raise CheckpointError(f"{source.name}: the vocabulary lacks the token {text!r}")
        return [text, added[text]["id"]]

    if kind != "GPT2":
        processor = "RobertaProcessing" if kind == "Roberta" else "BertProcessing"
        options = {"trim_offsets": True, "add_prefix_space": False} if kind == "Roberta" else {}
        markers = {"sep": marker("sep"), "cls": marker("cls")}
        whole["post_processor"] = {"type": processor, **markers, **options}
    in_order = sorted(added.values(), key=lambda token: token["id"])
    return {"version": "1.0", "added_tokens": in_order, **whole}


def _word_piece(vocab: Mapping[str, int], unknown: str) -> Json:
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    words = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": {"type": "BertNormalizer", **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": vocab, "unk_token": unknown, **words},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _byte_pairs(vocab: Mapping[str, int], merges: list[list[str]]) -> Json:
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return {"pre_tokenizer": dict(as_bytes), "model": model, "decoder": as_bytes}
