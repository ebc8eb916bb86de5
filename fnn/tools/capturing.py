"""Reads what the layers inside a model give and emit."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from fnn.core.apply import Apply
from fnn.core.config import Config
from fnn.core.errors import ConfigError
from fnn.core.scope import Note, Setting
from fnn.tools import paths
from fnn.tools.paths import Where
from fnn.tools.surgery import layers

__all__ = ["capture"]


def capture(model: Config, where: Where) -> Apply:
    """An `apply` that gives `(result, seen)`, where `seen` maps paths to layers' outputs.

    A value of `m.emit(name, value)` has the path of its layer, then `name`. Below a `Repeat` or a
    `Vmap` values are stacked, as the parameters are. A path that gives several values in one call
    holds a list. `seen` is differentiable, and what is not named costs nothing.

    >>> model = fnn.Sequential(up=fnn.Linear(2, 5), act=fnn.Relu(), down=fnn.Linear(5, 1))
    >>> params, _ = model.init(jax.random.key(0))
    >>> y, seen = fnn.capture(model, "act")(params, jnp.ones((3, 2)))
    >>> seen["act"].shape
    (3, 5)
    """
    known, globs = layers(model), []
    for term in paths.terms(where):  # as text, so that equal captures share compiled code
        globs += [term] if isinstance(term, str) else paths.choose(known, term)
    return Apply(model, setting=Setting(watch=_Watch(model, tuple(globs))))


@dataclasses.dataclass(frozen=True)
class _Watch:
    model: Config
    globs: tuple[str, ...]

    def __call__(self, notes: Sequence[Note]) -> dict[str, Any]:
        values: dict[str, list[Any]] = {path: [] for path in layers(self.model)}
        for note in notes:
            if note.kind in ("seen", "lost"):
                values.setdefault(note.text, []).append(note.value)
        chosen = paths.choose(values, self.globs)
        for lost in {note.text for note in notes if note.kind == "lost"}:
            for path in (p for p in chosen if f"{p}/".startswith(f"{lost}/")):
                raise ConfigError(
                    f"cannot capture {path!r}: it runs through m.unbind, or inside a JAX transform "
                    f"that a forward opened. Leave it out with '!{lost}/**'"
                )
        return {p: values[p][0] if len(values[p]) == 1 else values[p] for p in chosen if values[p]}
