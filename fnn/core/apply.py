"""`apply`: a model as a pure, jitted function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core import keys
from fnn.core.errors import ShapeError, describe
from fnn.core.parts import Param, Tree, flatten, nest
from fnn.core.scope import STREAM, Frame, Note, Scope, Setting

if TYPE_CHECKING:
    from fnn.core.config import Config

_STATIC = frozenset({bool, str, type(None)})
_TOP = Setting()


@jax.tree_util.register_pytree_node_class
class Apply:
    """`apply(params, *inputs, train=False, key=None, state=None, method="forward", **side)`.

    Returns the output, or `(output, state)` if `state=` was passed. Other keywords are side inputs:
    each reaches every layer that names it.
    """

    __name__ = "apply"

    def __init__(
        self, config: "Config", options: Mapping[str, Any] | None = None, setting: Setting = _TOP
    ) -> None:
        self._config, self._options, self._setting = config, dict(options or {}), setting
        self._programs = config._programs.setdefault(setting, {})

    def __call__(self, params: Mapping[str, Any], /, *inputs: Any, **keywords: Any) -> Any:
        if keywords or self._options:
            static, traced = split_static(self._options | keywords if self._options else keywords)
            result = (self._programs.get(static) or self._jit(static))(params, *inputs, **traced)
        else:
            result = (self._programs.get(()) or self._jit(()))(params, *inputs)
        return result.unwrap() if type(result) is _Checked else result

    def _jit(self, static: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
        config, setting = self._config, self._setting

        def apply(params: Tree, /, *inputs: Any, **traced: Any) -> Any:
            return _run(config, setting, params, inputs, {**dict(static), **traced})

        return self._programs.setdefault(static, jax.jit(apply))

    def with_options(self, **options: Any) -> "Apply":
        """An `apply` with some keywords fixed, such as `train=True`, for `jax.jit` or `vmap`."""
        return Apply(self._config, self._options | options, self._setting)

    def tree_flatten(self) -> tuple[Any, Any]:
        static, traced = split_static(self._options)
        return (traced,), (self._config, frozenset(static), self._setting)

    @classmethod
    def tree_unflatten(cls, fixed: Any, children: Any) -> "Apply":
        config, static, setting = fixed
        return cls(config, dict(sorted(static)) | children[0], setting)

    def _identity(self) -> Any:
        (traced,), fixed = self.tree_flatten()
        return fixed, frozenset((name, id(value)) for name, value in traced.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Apply) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        return Apply, (self._config, self._options, self._setting)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={describe(value)}" for name, value in self._options.items())
        return f"{self._config!r}.apply" + (f".with_options({options})" if options else "")


@functools.lru_cache(maxsize=256)
def shared_programs(config: "Config") -> dict[Setting, Any]:
    """The jitted functions of all configs equal to this one."""
    return {}


def split_static(keywords: Mapping[str, Any]) -> tuple[tuple[tuple[str, Any], ...], Tree]:
    """The keywords that are part of a compilation, and those that are traced."""
    static, traced = [], {}
    for name, value in keywords.items():
        if type(value) in _STATIC:
            static.append((name, value))
        else:
            traced[name] = value
    return tuple(static), traced


def _run(config: "Config", setting: Setting, params: Tree, inputs: Any, side: Tree) -> Any:
    key, state = side.pop("key", None), side.pop("state", None)
    method = side.pop("method", None) or "forward"
    own_state = state
    if isinstance(state, Mapping):
        own_state = jax.tree.map(lambda leaf: leaf, dict(state))
        if any(STREAM in path for path, _ in flatten(state)):
            setting = dataclasses.replace(setting, streaming=True)
    frame = Frame(None if key is None else keys.seed(key), config._side_names)
    scope = Scope(config, params, own_state, {}, False, setting, frame)
    with scope.blamed():
        y = scope.overridden(side).call(method, inputs)
    if setting.max_length and own_state is not None:
        own_state = nest(flatten(own_state))  # without the dicts of layers that keep nothing
    result = y if state is None else (y, own_state)
    result = (result, setting.watch(frame.notes)) if setting.watch else result
    checks = [note for note in frame.notes if note.kind not in ("seen", "lost")]
    return _Checked.of(result, checks) if checks else result


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Checked:
    """A result with the outcome of its checks, packed so that one small transfer reads it."""

    result: Any
    report: jax.Array  # [index of the first failed check or -1, the offending value's bits]
    checks: tuple[Note, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, result: Any, checks: list[Note]) -> "_Checked":
        first, bits = jnp.int32(-1), jnp.int32(0)
        for index, (failed, offender) in reversed([*enumerate(note.value for note in checks)]):
            # Repeat and Vmap have stacked these; a check that passed holds the least int32.
            first = jnp.where(failed.any(), index, first)
            bits = jnp.where(failed.any(), offender.max(), bits)
        blank = tuple(dataclasses.replace(note, value=None) for note in checks)
        return cls(result, jnp.stack([first, bits]), blank)

    def unwrap(self) -> Any:
        if isinstance(self.report, jax.core.Tracer):
            return self.result
        first, bits = np.asarray(self.report).tolist()
        if first < 0 or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self.result)):
            return self.result
        check = self.checks[first]
        error = ShapeError(check.text.replace("{}", str(np.int32(bits).view(check.kind))))
        error.layer = check.layer
        raise error


def init_cache(
    config: "Config", inputs: Any, max_length: int, state: Tree, dtype: Any, side: Tree
) -> Tree:
    """Traces the model on zeros, keeps the caches that its layers ask for, and drops the rest."""
    static, traced = split_static(side)
    kept = [(path, value) for path, value in flatten(state) if STREAM not in path]
    arrays, structure = jax.tree.flatten((inputs, nest(kept), traced))
    types = tuple((np.shape(x), jnp.result_type(x)) for x in arrays)
    setting = Setting(streaming=True, max_length=max_length)

    def build() -> Tree:
        inputs, state, traced = jax.tree.unflatten(structure, [jnp.zeros(*t) for t in types])
        params = nest((leaf.path, jnp.zeros(leaf.shape, dtype)) for leaf in config._leaves(Param))
        out = _run(config, setting, params, inputs, {**dict(static), **traced, "state": state})
        _, state = out.result if type(out) is _Checked else out
        return nest((path, value) for path, value in flatten(state) if STREAM in path)

    builders = config._programs.setdefault(setting, {})
    caches = builders.setdefault((structure, types, static, jnp.dtype(dtype)), jax.jit(build))()
    return nest([*kept, *flatten(caches)])
