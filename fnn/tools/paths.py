"""The path language: which parts of a model a `where` argument means.

A glob's segments are split by `/`. `*` stands for any text within a segment, and the segment `**`
for any number of segments, none included. In a list of globs, one that starts with `!` takes its
matches away from those before it. `where` may also be a layer's class, or a function of
`(path, part)`.
"""

import difflib
import fnmatch
import glob
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fnn.core.config import Config
from fnn.core.errors import ConfigError, describe

Where = str | type | Callable[[str, Any], Any] | Sequence[str | type]


def matches(pattern: str, path: str, *, below: bool = False) -> bool:
    """Whether a glob names `path` or, with `below`, anything that holds it."""
    names = path.split("/") if path else []
    reached = {0}  # how many of the names the glob so far can have used
    for segment in filter(None, pattern.split("/")):
        if segment == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            literal = "*".join(map(glob.escape, segment.split("*")))
            fit = (n for n in reached if n < len(names) and fnmatch.fnmatchcase(names[n], literal))
            reached = {n + 1 for n in fit}
        if not reached:
            return False
    return below or len(names) in reached


def choose(parts: Mapping[str, Any], where: Where, *, below: bool = False) -> list[str]:
    """The paths among `parts` that `where` means, in order. A glob that matches nothing raises."""
    chosen = set(parts) if any(map(_is_negated, terms(where)[:1])) else set()
    for term in terms(where):
        found = _find(parts, term[1:] if _is_negated(term) else term, below)
        chosen = chosen - found if _is_negated(term) else chosen | found
    return [path for path in parts if path in chosen]


def terms(where: Where) -> list[Any]:
    return list(where) if isinstance(where, list | tuple) else [where]


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def _is_negated(term: Any) -> bool:
    return isinstance(term, str) and term.startswith("!")


def _find(parts: Mapping[str, Any], term: Any, below: bool) -> set[str]:
    if isinstance(term, str):
        found = {path for path in parts if matches(term, path, below=below)}
    elif isinstance(term, type):
        found = {path for path, part in parts.items() if isinstance(part, term)}
    elif callable(term) and not isinstance(term, Config):
        found = {path for path, part in parts.items() if term(path, part)}
    else:
        raise ConfigError(f"got {describe(term)}, wanted a glob such as '**/bias', or a list")
    if not found:
        name = repr(term) if isinstance(term, str) else getattr(term, "__name__", repr(term))
        near = nearest(term, list(parts)) if isinstance(term, str) else []
        hint = f" The nearest paths are {', '.join(map(repr, near))}." if near else ""
        raise ConfigError(f"{name} matches nothing.{hint}")
    return found


def nearest(pattern: str, paths: Sequence[str], count: int = 3) -> list[str]:
    """The paths that the author of a glob most likely meant."""
    words = [word for word in pattern[:200].replace("*", "").split("/") if word]
    names = {name for path in paths for name in path.split("/")}
    alike = [
        {name: difflib.SequenceMatcher(None, w, name).ratio() for name in names} for w in words
    ]

    def score(path: str) -> tuple[float, int]:
        return -sum(max(ratios[name] for name in path.split("/")) for ratios in alike), len(path)

    return sorted(filter(None, paths), key=score)[:count]
