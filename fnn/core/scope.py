"""Walks a model during one trace, and hands each layer its arrays, mode and side inputs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import get_opaque_trace_state

from fnn.core import signatures
from fnn.core.errors import ConfigError, Error, ShapeError, describe, suggest
from fnn.core.parts import Path, Tree, flatten, nest

if TYPE_CHECKING:
    from fnn.core.config import Config

STREAM = "stream"  # the key under which a layer's cache sits in the state

_PARTS_HINT = " Its parts are attributes of m, not of self."
_MASKS_HINT = " True hides: for a tokenizer's mask, pass mask_pad=(attention_mask == 0)."
_CALL_HINT = "call apply(params, x) after `params, apply = model.init(key)`. A loss's params are {}"

# While `fnn.ir` or `fnn.summary` traces a model, the object through which layers and marked ops are
# called. It is part of JAX's cache keys, so an observed trace never mixes with an ordinary one.
observer = jax.make_user_context(None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Note:
    """Something that a layer passes up besides its output: a value to capture, or a check."""

    value: Any
    kind: str = dataclasses.field(metadata={"static": True})
    layer: str = dataclasses.field(metadata={"static": True})
    text: str = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Setting:
    """The static facts of a call, which `m.unbind` hands on to the child's own `apply`."""

    path: Path = ()
    named: int = 0  # how much of the path is already open as a `jax.named_scope`
    dtype: Any = None  # set by Precision
    streaming: bool = False
    max_length: int | None = None  # set while `init_cache` runs
    watch: Callable[[list[Note]], Any] | None = None  # set by `fnn.capture`


@dataclasses.dataclass(frozen=True)
class Frame:
    """What the layers under one JAX trace share."""

    seed: jax.Array | None
    side_names: frozenset[str]
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    counts: dict[tuple[Path, str], int] = dataclasses.field(default_factory=dict)
    notes: list[Note] = dataclasses.field(default_factory=list)

    @property
    def is_current(self) -> bool:
        """False inside a transform that a layer's own code has opened."""
        return self.trace is not None and self.trace == get_opaque_trace_state()


@dataclasses.dataclass(frozen=True)
class Scope:
    """One layer's place in a call. `state` is changed in place; it is the call's own copy."""

    config: "Config"
    params: Mapping[str, Any]
    state: Tree | None
    side: Mapping[str, Any]
    train: bool
    setting: Setting
    frame: Frame
    route: tuple[Any, ...] = ()  # the path, with the index of each enclosing Repeat or Vmap

    replace = dataclasses.replace

    @property
    def title(self) -> str:
        name, path = type(self.config).__name__, "/".join(self.setting.path)
        return f"{path} ({name})" if path else name

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Names this layer in an error that no layer inside it has claimed."""
        try:
            yield
        except Error as error:
            error.layer = error.layer or self.title
            raise
        except Exception as error:
            if not any("fnn layer" in note for note in getattr(error, "__notes__", ())):
                missing = getattr(error, "obj", None) is self.config  # an attribute of `self`
                error.add_note(f"Raised in the fnn layer {self.title}." + _PARTS_HINT * missing)
            raise

    def child(self, name: str) -> "Scope":
        """The scope one path segment down. The caller sets its config."""
        params, state = self.params.get(name, {}), self.state
        if state is not None:
            state = state.setdefault(name, {}) if self.setting.max_length else state.get(name, {})
        setting = dataclasses.replace(self.setting, path=(*self.setting.path, name))
        return self.replace(params=params, state=state, setting=setting, route=(*self.route, name))

    def check_names(self, parts: Mapping[str, Any]) -> None:
        """Refuses arrays that belong to another model, which would otherwise go unread."""
        for kind, tree in ("params", self.params), ("state", self.state or {}):
            if not isinstance(tree, Mapping):
                raise ShapeError(f"got {describe(tree)} as {kind}, wanted a dict: {_CALL_HINT}")
            for name in tree.keys() - parts.keys() - {STREAM}:
                raise ShapeError(f"{kind} holds {name!r}, which is no part. {suggest(name, parts)}")

    def overridden(self, keywords: Mapping[str, Any]) -> "Scope":
        """The scope with `train` and side inputs as a caller has set them. None clears one."""
        side = {**self.side, **keywords}
        train = side.pop("train", self.train)
        if not isinstance(train, bool | None):
            raise ConfigError(
                f"got train={describe(train)}, wanted a Python bool. To hand apply to jax.jit or "
                "jax.vmap, fix the mode first: apply.with_options(train=True)"
            )
        known = self.frame.side_names
        for name in side.keys() - known:
            hint = suggest(name.removeprefix("attention_"), known | signatures.RESERVED.keys())
            hint += _MASKS_HINT * ("mask" in name and "mask_pad" in known)
            raise ConfigError(f"no layer takes the keyword {name!r}. {hint}")
        side = {name: value for name, value in side.items() if value is not None}
        return self.replace(side=side, train=bool(train))

    def call(self, method: str, args: tuple[Any, ...]) -> Any:
        path, scope = self.setting.path, self
        if name := "/".join(path[self.setting.named :]):
            scope = self.replace(setting=dataclasses.replace(self.setting, named=len(path)))
        with self.blamed(), jax.named_scope(name) if name else contextlib.nullcontext():
            if observer.value is not None:
                return observer.value.layer(scope, method, args)
            return self.config._call(scope, method, args)

    def count(self, what: str) -> int:
        """How often this layer has asked for `what` before, in this call."""
        if not self.frame.is_current:
            raise ConfigError(
                f"{what} was used inside a JAX transform that a forward opened. Use "
                "`f, params, state = m.unbind(name)` there, and pass key= and state= by hand"
            )
        counts, place = self.frame.counts, (self.setting.path, what)
        counts[place] = counts.get(place, -1) + 1
        return counts[place]

    def show(self, value: Any, *name: str, lost: bool = False) -> None:
        """Offers a value to `fnn.capture`, or tells it that one is out of reach."""
        if self.setting.watch:
            kind, value = ("seen", value) if self.frame.is_current and not lost else ("lost", None)
            self.frame.notes.append(Note(value, kind, "", "/".join((*self.setting.path, *name))))

    def as_function(self, method: str) -> Callable[..., tuple[Any, Any]]:
        """`(params, state, args, index) -> (y, effects)`, fit for any JAX transform.

        Pass the transform's `effects` to `absorb`.
        """
        is_current, counts = self.frame.is_current, dict(self.frame.counts)

        def run(params: Tree, state: Tree | None, args: Any, index: Any = None) -> tuple[Any, Any]:
            trace = get_opaque_trace_state() if is_current else None
            frame = dataclasses.replace(self.frame, trace=trace, counts=dict(counts), notes=[])
            route = self.route if index is None else (*self.route, index)
            state = None if state is None else nest(flatten(state))
            scope = self.replace(params=params, state=state, frame=frame, route=route)
            y = scope.call(method, args)
            self.frame.counts.update(frame.counts)
            return y, (state, frame.notes)

        return run

    def absorb(self, effects: Any) -> None:
        state, notes = effects
        self.frame.notes.extend(notes)
        if self.frame.is_current and self.state is not None:
            merge_into(self.state, state)


def merge_into(tree: Tree, changes: Mapping[str, Any]) -> None:
    """Updates in place, so that the scopes which hold a subtree see the change."""
    for name, value in changes.items():
        if isinstance(value, Mapping):
            merge_into(tree.setdefault(name, {}), value)
        else:
            tree[name] = value
