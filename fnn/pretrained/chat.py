"""Runs a chat template in Jinja's sandbox, with the names that transformers gives it."""

import datetime
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from fnn.core.errors import ConfigError, describe
from fnn.extras import library


def render(template: str, messages: Any, variables: Mapping[str, Any]) -> str:
    if not isinstance(messages, list | tuple) or not messages or not all(map(_is_turn, messages)):
        raise ConfigError(
            f"got {describe(messages)}, wanted messages such as "
            "[{'role': 'user', 'content': 'Hello'}]"
        )
    jinja2 = library("jinja2", "pretrained")
    try:
        return _compiled(template).render(
            {"messages": messages, "tools": None, "documents": None, **variables}
        )
    except (jinja2.TemplateError, TypeError, OverflowError) as error:
        raise ConfigError(f"the chat template failed: {error}") from error


def _is_turn(message: Any) -> bool:
    # A template would write a misspelt key as nothing.
    keys = message.keys() if isinstance(message, Mapping) else set()
    return "role" in keys and ("content" in keys or "tool_calls" in keys)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    def raise_exception(message: str) -> NoReturn:
        raise ConfigError(f"the chat template refuses: {message!r}")

    sandbox = library("jinja2.sandbox", "pretrained").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # These tags mark the assistant's words for training. A `with` block writes them as they are.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template))
