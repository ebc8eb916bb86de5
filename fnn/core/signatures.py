"""Reads a layer's methods to learn which side inputs they name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fnn.core.errors import ConfigError
from fnn.core.fields import memoised

# Keywords of `apply` itself, and how a layer gets at each.
RESERVED = {"train": "m.train", "key": "m.rng()", "state": "fnn.State", "method": "another name"}

Method = Callable[..., Any]
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@memoised
def _inputs(method: Method) -> inspect.Signature:
    """The signature without `self` and `m`."""
    signature = inspect.signature(method)
    return signature.replace(parameters=list(signature.parameters.values())[2:])


def _named(method: Method) -> dict[str, inspect.Parameter]:
    """The inputs that a keyword can fill."""
    return {name: p for name, p in _inputs(method).parameters.items() if p.kind in _NAMED}


@memoised
def methods(cls: type) -> dict[str, Method]:
    """The methods that run with arrays: `forward`, and those whose first parameter is `m`."""
    public = {n: f for n, f in inspect.getmembers(cls, inspect.isfunction) if not n.startswith("_")}
    first = {name: list(inspect.signature(f).parameters)[1:2] for name, f in public.items()}
    return {name: f for name, f in public.items() if name == "forward" or first[name] == ["m"]}


@memoised
def side_names(cls: type) -> frozenset[str]:
    for title, method in methods(cls).items():
        for name, parameter in _named(method).items():
            # A required input may be called key or state: it can only be passed by position.
            required = parameter.kind == _NAMED[0] and parameter.default is parameter.empty
            if name in RESERVED and not (required and name in ("key", "state")):
                raise ConfigError(f"{title} names the reserved {name!r}; use {RESERVED[name]}")
    return frozenset().union(*map(_named, methods(cls).values()))


def keywords_for(method: Method, args: Sequence[Any], side: Mapping[str, Any]) -> dict[str, Any]:
    """The side inputs that `method` names and `args` do not fill."""
    signature, named = _inputs(method), _named(method)
    try:
        filled = signature.bind_partial(*args).arguments
        keywords = {name: side[name] for name in named if name in side and name not in filled}
        signature.bind(*args, **keywords)
    except TypeError as error:
        wanted = f"{method.__name__}({', '.join(inspect.signature(method).parameters)})"
        hint = "Inputs come after self and m, and key=, state= and masks go by keyword"
        raise ConfigError(f"got {len(args)} input(s) for {wanted}: {error}. {hint}") from None
    return keywords
