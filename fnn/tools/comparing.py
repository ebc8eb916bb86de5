"""Tells configs apart."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fnn.core.config import Config, Edited, Wrapper, children
from fnn.core.value import typed
from fnn.layers.containers import Parallel, Sequential
from fnn.tools import paths
from fnn.tools.surgery import unedited

__all__ = ["Difference", "diff", "fingerprint"]


class Difference(NamedTuple):
    """A field that differs. Without a `field`, the whole layer does, and None is an absent one."""

    path: str
    field: str | None
    a: Any
    b: Any


def diff(a: Config, b: Config) -> list[Difference]:
    """Where two models differ. Children that only follow their parent's fields are not listed.

    >>> fnn.diff(fnn.Sequential(head=fnn.Linear(8, 10)), fnn.Sequential(head=fnn.Linear(8, 3)))
    [Difference(path='head', field='d_output', a=10, b=3)]
    """
    return list(_differences(a, b, ""))


def _differences(a: Any, b: Any, path: str) -> Iterator[Difference]:
    if a == b:
        return
    base_a, base_b = unedited(a), unedited(b)
    if type(base_a) is not type(base_b):
        yield Difference(path, None, a, b)
        return
    inside_a, inside_b = children(a), children(b)
    names = list(inside_a | inside_b)
    own = {name for x in (a, b) if isinstance(x, Edited) for name in x.children}
    for field, x in base_a._values().items():
        y, held = getattr(base_b, field), [n for n in names if f"{n}/".startswith(f"{field}/")]
        if isinstance(base_a, Wrapper) and field == "layer":
            yield from _differences(x, y, path)
        elif isinstance(base_a, Sequential | Parallel) and field in ("layers", "names"):
            own.update(names)
            orders = [
                [n for n in p if n in q] for p, q in ((inside_a, inside_b), (inside_b, inside_a))
            ]
            if field == "names" and orders[0] != orders[1]:
                yield Difference(path, field, x, y)
        elif typed(x) == typed(y):
            continue
        elif _holds(x, y, held, inside_a, inside_b):
            own.update(held)
        else:
            yield Difference(path, field, x, y)
    for name in filter(own.__contains__, names):
        yield from _differences(inside_a.get(name), inside_b.get(name), paths.join(path, name))


def _holds(x: Any, y: Any, held: list[str], a: dict[str, Config], b: dict[str, Config]) -> bool:
    """Whether a field's two values are just the children `held`, and differ in those."""

    def members(value: Any) -> list[Any]:
        items = value.values() if hasattr(value, "values") else value
        return [] if value is None else list(items) if isinstance(items, Iterable) else [value]

    same = [set(members(v)) == {p[n] for n in held if n in p} for v, p in ((x, a), (y, b))]
    return all(same) and any(a.get(name) != b.get(name) for name in held)


def fingerprint(config: Config) -> str:
    """64 hexadecimal digits that are equal for equal configs in every process: the JSON's SHA-256.

    It covers fields and class names, not the code of a user's class.
    """
    return hashlib.sha256(json.dumps(config.decompose(), sort_keys=True).encode()).hexdigest()
