"""Reads a layer's methods to learn which side inputs they name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fnn.core.errors import ConfigError
from fnn.core.fields import memoised

# Keywords of `apply` itself, and how a layer gets at each.
RESERVED = {"train": "m.train", "key": "m.rng()", "state": "fnn.State", "method": "another name"}

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@memoised
def _inputs(method: Callable[..., Any]) -> inspect.Signature:
    """The signature without `self` and `m`."""
    signature = inspect.signature(method)
    return signature.replace(parameters=list(signature.parameters.values())[2:])


@memoised
def methods(cls: type) -> dict[str, Callable[..., Any]]:
    """The methods that run with arrays: `forward`, and those whose first parameter is `m`."""
    found: dict[str, Callable[..., Any]] = {}
    for name, member in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_"):
            first = list(inspect.signature(member).parameters)[1:2]
            if name == "forward" or first == ["m"]:
                found[name] = member
    return found


@memoised
def side_names(cls: type) -> frozenset[str]:
    names = set()
    for title, method in methods(cls).items():
        for name, parameter in _inputs(method).parameters.items():
            if parameter.kind not in _NAMED:
                continue
            # A required input may be called key or state: it can only be passed by position.
            required = parameter.kind == _NAMED[0] and parameter.default is parameter.empty
            if name in RESERVED and not (required and name in ("key", "state")):
                raise ConfigError(f"{title} names the reserved {name!r}; use {RESERVED[name]}")
            names.add(name)
    return frozenset(names)


def keywords_for(
    method: Callable[..., Any], args: Sequence[Any], side: Mapping[str, Any]
) -> dict[str, Any]:
    """The side inputs that `method` names and `args` do not fill."""
    signature = _inputs(method)
    try:
        filled = signature.bind_partial(*args).arguments
        named = [name for name, p in signature.parameters.items() if p.kind in _NAMED]
        keywords = {name: side[name] for name in named if name in side and name not in filled}
        signature.bind(*args, **keywords)
    except TypeError as error:
        wanted = f"{method.__name__}(self, m, {', '.join(signature.parameters)})"
        raise ConfigError(f"got {len(args)} input(s) for {wanted}: {error}") from None
    return keywords
