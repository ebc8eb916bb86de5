"""Turns texts and conversations into the padded ids that a `TextModel` takes."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fnn.core.errors import CheckpointError, ConfigError, ShapeError, describe
from fnn.core.fields import Size, checked
from fnn.core.files import FilePath
from fnn.extras import library
from fnn.pretrained import chat, vocabulary
from fnn.pretrained.source import Settings, Source, read_text

Batch = dict[str, np.ndarray]
Messages = Sequence[Mapping[str, Any]]
Side = Literal["left", "right"]

ENDLESS = 2**31  # transformers writes a huge number where it knows no limit


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A checkpoint's tokenizer. `special_tokens` maps names such as "mask_token" to their text."""

    definition: str = dataclasses.field(repr=False)  # as in tokenizer.json
    special_tokens: Mapping[str, str]
    max_length: int | None
    gives_types: bool = False
    padding_side: Side = "right"
    truncation_side: Side = "right"
    lower_case: bool = False
    chat_template: str | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def backend(self) -> Any:
        """The tokenizers library's object, which neither pads nor truncates."""
        return _backend(self.definition)

    @functools.cached_property
    def _truncating(self) -> Any:
        rule = {"max_length": self.max_length, "strategy": "LongestFirst", "stride": 0}
        rule["direction"] = self.truncation_side.title()
        return _backend(json.dumps(json.loads(self.definition) | {"truncation": rule}))

    def __call__(
        self,
        texts: str | Sequence[str],
        pairs: str | Sequence[str] | None = None,
        *,
        truncate: bool = False,
        side: Side | None = None,
        multiple: int = 1,
    ) -> Batch:
        """`input_ids`, `attention_mask` and BERT's `token_type_ids`, each int32 `[texts, time]`.

        `pairs` holds a second text for each row. Rows are padded on `side` to a `multiple` of
        tokens, so that fewer lengths compile. One beyond `max_length` is an error, unless
        `truncate` cuts it.
        """
        rows: list[Any] = self._texts(texts)
        if pairs is not None:
            if len(seconds := self._texts(pairs)) != len(rows):
                raise ShapeError(f"got {len(rows)} texts and {len(seconds)} pairs, wanted as many")
            rows = list(zip(rows, seconds, strict=True))
        backend = self._truncating if truncate and self.max_length else self.backend
        return self._padded(backend.encode_batch(rows), side, multiple)

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """The ids of a text of any length. `special` adds such tokens as [CLS] and [SEP]."""
        return list(self.backend.encode(*self._texts([text]), add_special_tokens=special).ids)

    def decode(self, ids: Any, *, special: bool = False) -> str:
        """The text of ids `[time]`. `special` keeps padding and the other special tokens."""
        ids = np.asarray(ids)
        if ids.ndim > 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ShapeError(f"got {describe(ids)}, wanted integer ids [time]: decode each row")
        size = self.backend.get_vocab_size()
        for unknown in ids[(ids < 0) | (ids >= size)].tolist():
            raise ShapeError(f"got the id {unknown}, wanted ids from 0 to {size - 1}")
        return self.backend.decode(ids.ravel().tolist(), skip_special_tokens=not special)

    def chat_text(self, messages: Messages, *, prompt: bool = True, **variables: Any) -> str:
        """`[{"role": "user", "content": "Hi"}, ...]` as the checkpoint's chat template writes it.

        `prompt` opens the assistant's next turn. Other keywords, such as `tools`, go to the
        template.
        """
        if self.chat_template is None:
            raise ConfigError("this checkpoint has no chat template: give the model plain text")
        variables = {**self.special_tokens, "add_generation_prompt": prompt, **variables}
        return chat.render(self.chat_template, messages, variables)

    def chat(self, messages: Messages, *, prompt: bool = True, **variables: Any) -> Batch:
        """The batch of one row that holds `chat_text`, which has its special tokens already."""
        text = self.chat_text(messages, prompt=prompt, **variables)
        return self._padded([self.backend.encode(text, add_special_tokens=False)], None, 1)

    def _texts(self, texts: Any) -> list[str]:
        rows = [texts] if isinstance(texts, str) or not np.iterable(texts) else list(texts)
        for row in rows:
            if not isinstance(row, str):
                raise ShapeError(f"got {describe(row)} as a text, wanted a str")
        return [row.lower() for row in rows] if self.lower_case else rows

    def _padded(self, rows: Sequence[Any], side: Side | None, multiple: int) -> Batch:
        side = self.padding_side if side is None else checked("side", side, Side)
        multiple = checked("multiple", multiple, Size)
        lengths, limit = [len(row.ids) for row in rows], self.max_length or ENDLESS
        if (longest := max(lengths, default=0)) > limit:
            raise ShapeError(
                f"got {longest} tokens in row {lengths.index(longest)}, wanted at most {limit}: "
                "shorten it, or pass truncate=True with plain texts"
            )
        width = min(-(-longest // multiple) * multiple, limit)
        ids, mask, types = np.zeros((3, len(rows), width), np.int32)
        # GPT-2 has no padding token, and under the mask any will do.
        pad = self.special_tokens.get("pad_token", self.special_tokens.get("eos_token", ""))
        ids[:] = self.backend.token_to_id(pad) or 0
        for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            at = index, slice(length) if side == "right" else slice(width - length, width)
            ids[at], mask[at], types[at] = row.ids, 1, row.type_ids
        batch = {"input_ids": ids, "attention_mask": mask}
        return batch | {"token_type_ids": types} if self.gives_types else batch


def _backend(definition: str) -> Any:
    tokenizers = library("tokenizers", "pretrained")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
        # Version 1 has this second step. transformers holds the library below it.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"the tokenizers library refuses the tokenizer: {error}") from error


def _max_length(own: Settings, model: Settings) -> int | None:
    """The tokenizer's limit. Many fine-tunes state none, and then the position table sets it."""
    if 0 < (limit := own.get(own.first_of("model_max_length", "max_len"), float, 0)) < ENDLESS:
        return int(limit)
    rows = model.get(model.first_of("max_position_embeddings", "n_positions"), Size, None)
    kind = model.get("model_type", str, "")
    if rows is None or kind == "llama":  # which has no table, and may be scaled beyond this
        return None
    return rows - 1 - model.get("pad_token_id", int, 1) if kind.endswith("roberta") else rows


def load_tokenizer(name: FilePath, *, revision: str | None = None) -> Tokenizer:
    """The tokenizer of a checkpoint on the Hugging Face hub or in a folder."""
    source = Source(name, revision)
    names = ["config.json", "sentence_bert_config.json", "special_tokens_map.json"]
    files = source.fetch(*names, "tokenizer_config.json", "tokenizer.json", "chat_template.jinja")
    model, sentence, older = (Settings.read(files, name) for name in names)
    own = Settings.read(files, "tokenizer_config.json")
    kind = vocabulary.kind(own, model)
    special = vocabulary.special_tokens(kind, own, older)
    definition = vocabulary.definition(source, files, kind, own, special)
    templates = own.get("chat_template", str | tuple[dict[str, str], ...], None)
    if "chat_template.jinja" in files:
        templates = read_text(files["chat_template.jinja"])
    elif isinstance(templates, tuple):
        templates = {each.get("name"): each.get("template") for each in templates}.get("default")
    tokenizer = Tokenizer(
        json.dumps(definition | {"padding": None, "truncation": None}),
        {name: token["content"] for name, token in special.items() if name.endswith("_token")},
        sentence.get("max_seq_length", Size, _max_length(own, model)),
        gives_types=model.get("model_type", str, kind.lower()) == "bert",
        padding_side=own.get("padding_side", Side, "right"),
        truncation_side=own.get("truncation_side", Side, "right"),
        lower_case=sentence.get("do_lower_case", bool, False),
        chat_template=templates,
    )
    tokenizer.encode("")  # a faulty file fails here, not at first use
    return tokenizer
