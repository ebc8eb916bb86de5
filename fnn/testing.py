"""The conformance check, for users' layers and fnn's own."""

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fnn.core.apply import split_static
from fnn.core.config import Config
from fnn.core.errors import describe
from fnn.core.parts import Tree
from fnn.tools import paths, streaming
from fnn.tools.trees import by_path, from_paths

TOLERANCE = 1e-4  # of an array's largest value
_TRAIN, _EVAL = True, False


def check(
    config: Config,
    /,
    *inputs: Any,
    mixes_examples: bool = False,
    output_dtype: DTypeLike | None = None,
    time_axis: int | str | None = "auto",
    unused: Sequence[str] = (),
    **side: Any,
) -> None:
    """Raises `AssertionError` unless the layer keeps fnn's rules on these inputs.

    It must round-trip through JSON and pickle, use every parameter, keep examples apart, follow the
    dtype of its inputs, and give the same values and gradients on every path: under `jit`, `vmap`,
    `jvp`, second derivatives, a batch sharded over up to 4 devices, and as a stream of chunks.

    Inputs are float32 or integers, with a batch of at least 2 on their first axis. Other keywords
    are side inputs, except for these declarations of what is deliberate:

    - `mixes_examples=True`: an example's output depends on others, or has no batch axis.
    - `output_dtype`: the output has this dtype, or one that is wider under wider inputs.
    - `time_axis`: where to cut the inputs into chunks, or None for a layer that is not causal. By
      default it is 1 for floats `[batch, time, features]` and integers `[batch, time]`.
    - `unused`: globs of parameters that this call does not read.

    >>> fnn.testing.check(fnn.Linear(3, 2), jnp.ones((4, 3)))
    """
    title = type(config).__name__
    with jax.default_matmul_precision("highest"):
        with _step(title, "as a value"):
            _check_value(config)
        with _step(title, "init"):
            subject = _Subject.of(config, inputs, side)
        steps: dict[str, Callable[[_Subject], None]] = {
            "unused parameters": functools.partial(_check_used, unused=unused),
            "leakage between examples": (lambda _: None) if mixes_examples else _check_apart,
            "dtypes": functools.partial(_check_dtypes, declared=output_dtype),
            "transforms": _check_transforms,
            "streaming": functools.partial(_check_streaming, time_axis=time_axis),
        }
        for name, run in steps.items():
            with _step(title, name):
                run(subject)


@contextlib.contextmanager
def _step(title: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{title} fails the check of {name}: {error}") from error


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def assert_close(got: Any, wanted: Any, what: str = "result", tolerance: float = TOLERANCE) -> None:
    """Compares two trees of arrays, each within `tolerance` of its largest value.

    An array that should be zero, such as a key bias's gradient, holds only rounding errors. So no
    array is held to less than a hundredth of the largest value in the tree.
    """
    _require(len({*map(jax.tree.structure, (got, wanted))}) == 1, f"{what}: the trees differ")
    got, wanted = jax.tree.map(lambda x: np.asarray(x).astype(np.float64), (got, wanted))
    sizes = [np.abs(x[np.isfinite(x)]).max(initial=0) for x in jax.tree.leaves(wanted)]
    pairs = zip(jax.tree.leaves_with_path(got), jax.tree.leaves(wanted), sizes, strict=True)
    for (path, a), b, size in pairs:
        name, slack = what + jax.tree_util.keystr(path), tolerance * max(size, max(sizes) / 100)
        _require(a.shape == b.shape, f"{name}: got shape {a.shape}, wanted {b.shape}")
        with np.errstate(invalid="ignore"):
            wrong = ~((a == b) | (np.abs(a - b) <= slack))
        _require(not wrong.any(), f"{name}: got {a[wrong][:3]}, wanted {b[wrong][:3]}")


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _floats(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if _is_float(x)]


def _with_floats(tree: Any, new: Sequence[Any]) -> Any:
    supply = iter(new)
    return jax.tree.map(lambda x: next(supply) if _is_float(x) else x, tree)


def _cast(tree: Any, dtype: Any) -> Any:
    return _with_floats(tree, [x.astype(dtype) for x in _floats(tree)])


def _attainable(tolerance: float, tree: Any) -> float:
    """The tolerance, or else what the coarsest float in the tree can meet."""
    return max([tolerance, *(8 * float(jnp.finfo(x.dtype).eps) for x in _floats(tree))])


def _noise(arrays: Sequence[Any], seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(x.shape), x.dtype) for x in arrays]


@dataclasses.dataclass(frozen=True)
class _Subject:
    """A layer with its arrays. `given` is what is differentiated: params, inputs, side inputs."""

    config: Config
    static: dict[str, Any]
    given: tuple[Tree, Any, Tree]
    state: Tree

    @classmethod
    def of(cls, config: Config, inputs: Any, side: Tree) -> "_Subject":
        key = jax.random.key(0)
        params, state = jax.device_get((config.init(key)[0], config.init_state(key)))
        assert_close(jax.jit(config.init)(key)[0], params, "params under jit", tolerance=1e-6)
        # Moved off their initial values, where a zero or a one could hide a fault.
        pairs = zip(_floats(params), _noise(_floats(params), 0), strict=True)
        params = _with_floats(params, [x + n * np.float32(x.std() or 1) / 10 for x, n in pairs])
        static, side = split_static(side)
        inputs, side = jax.device_get(jax.tree.map(jnp.asarray, (inputs, side)))
        return cls(config, dict(static), (params, inputs, side), state)

    @property
    def batch(self) -> int:
        shapes = [x.shape for x in jax.tree.leaves(self.given[1])]
        return shapes[0][0] if shapes and shapes[0] else 0

    def is_batched(self, x: Any) -> bool:
        return x.shape[:1] == (self.batch,)

    def run(self, train: bool, given: Any, state: Tree | None = None) -> Any:
        """The output and the new state."""
        (params, inputs, side), state = given, self.state if state is None else state
        options = {"train": train, "key": jax.random.key(1), "state": state} | self.static
        return self.config.apply(params, *inputs, **side, **options)

    def pull(self, given: Any, cotangents: list[Any]) -> Tree:
        """A training call, with the gradients of its float outputs."""

        def outputs(floats: list[Any]) -> Any:
            y, state = self.run(_TRAIN, _with_floats(given, floats))
            return _floats(y), (y, state)

        _, back, (y, state) = jax.vjp(outputs, _floats(given), has_aux=True)
        blank = jax.tree.map(lambda x: x if _is_float(x) else np.int32(0), given)
        return {"output": y, "state": state, "gradient": _with_floats(blank, back(cotangents)[0])}

    @functools.cached_property
    def jitted_pull(self) -> Callable[..., Tree]:
        return jax.jit(self.pull)

    @functools.cached_property
    def cotangents(self) -> list[np.ndarray]:
        return _noise(
            _floats(jax.eval_shape(functools.partial(self.run, _TRAIN), self.given)[0]), 1
        )

    @functools.cached_property
    def result(self) -> Tree:
        result = jax.device_get(self.jitted_pull(self.given, self.cotangents))
        for path, x in jax.tree.leaves_with_path(result):
            _require(not np.isnan(x).any(), f"{jax.tree_util.keystr(path)} holds NaN")
        return result


def _check_value(config: Config) -> None:
    copies = {"JSON": Config.load_binary(config.to_json().encode()), "replace": config.replace()}
    if "<locals>" not in config.to_json():  # Python cannot pickle a class defined in a function
        copies["pickle"] = pickle.loads(pickle.dumps(config))
    for way, copy in copies.items():
        _require(copy == config and hash(copy) == hash(config), f"{way} gives {copy!r}")


def _check_used(subject: _Subject, unused: Sequence[str]) -> None:
    params, gradients = by_path(subject.given[0]), by_path(subject.result["gradient"][0])
    idle = []
    for name in params.keys() - paths.choose(params, unused, below=True):
        # A zero gradient can be right: see whether a NaN gets through.
        if not gradients[name].any():
            spoilt = params | {name: np.full_like(params[name], np.nan)}
            given = from_paths(spoilt), *subject.given[1:]
            result = subject.jitted_pull(given, subject.cotangents)
            if not any(np.isnan(x).any() for x in _floats((result["output"], result["state"]))):
                idle.append(name)
    _require(not idle, f"{sorted(idle)} reach no output. If that is meant, pass unused=[...]")


def _check_apart(subject: _Subject) -> None:
    hint = "If that is meant, pass mixes_examples=True"
    _require(subject.batch >= 2, "wanted a batch of at least 2 on the first axis of the inputs")
    outputs = jax.tree.leaves(subject.result["output"])
    _require(all(map(subject.is_batched, outputs)), f"an output has no batch axis. {hint}")
    params, inputs, side = subject.given
    for changed, source in (0, 1), (subject.batch - 1, 0):
        others = np.arange(subject.batch) != changed
        order = np.where(others, np.arange(subject.batch), source)
        swapped = jax.tree.map(lambda x, at=order: x[at] if subject.is_batched(x) else x, inputs)
        alone = [np.where(others, 0, dy.T).T.astype(dy.dtype) for dy in subject.cotangents]
        result = jax.device_get(subject.jitted_pull((params, swapped, side), alone))
        pairs = zip(jax.tree.leaves(result["output"]), outputs, strict=True)
        same = all(np.array_equal(a[others], b[others]) for a, b in pairs)
        gradients = [x for x in _floats(result["gradient"][1]) if subject.is_batched(x)]
        leaks = not same or any(x[others].any() for x in gradients)
        _require(not leaks, f"one example changes the output of another. {hint}")


def _check_dtypes(subject: _Subject, declared: DTypeLike | None) -> None:
    reference = subject.run(_EVAL, subject.given)[0]
    for dtype, tolerance in (jnp.float32, 0), (jnp.bfloat16, 0.1), (jnp.float64, TOLERANCE):
        with jax.enable_x64(True) if dtype == jnp.float64 else contextlib.nullcontext():
            given, state = _cast((subject.given, subject.state), dtype)
            y = subject.run(_EVAL, given, state)[0]
            trained = jax.eval_shape(functools.partial(subject.run, _TRAIN), given, state)[0]
            allowed = (
                [dtype] if declared is None else [declared, jnp.promote_types(dtype, declared)]
            )
        for x in _floats((y, trained)):
            got = f"got {describe(x)} from {dtype.dtype} inputs and parameters"
            _require(x.dtype in allowed, f"{got}. If that is meant, pass output_dtype=")
        assert_close(
            _floats(y), _floats(reference), f"{dtype.dtype}", _attainable(tolerance, reference)
        )


def _check_transforms(subject: _Subject) -> None:
    directions = _noise(_floats(subject.given), 2)

    def first(given: Any) -> Tree:
        return subject.pull(given, subject.cotangents)

    def along(given: Any) -> Any:
        """The derivative of the outputs and the gradients along `directions`, in forward mode."""
        moved = lambda floats: first(_with_floats(given, floats))  # noqa: E731
        result, change = jax.jvp(moved, [_floats(given)], [directions])
        return result, _floats(change["output"]), _floats(change["gradient"])

    def derived(given: Any) -> Any:
        def slope(floats: list[Any]) -> Any:
            gradients = _floats(first(_with_floats(given, floats))["gradient"])
            return sum(map(jnp.sum, map(jnp.multiply, gradients, directions)), jnp.float32(0))

        twice = jax.tree.map(lambda x: jnp.stack([x, x]), given[1:])
        mapped = jax.vmap(lambda rest: first((given[0], *rest)))(twice)
        return along(given)[1:], jax.grad(slope)(_floats(given)), mapped

    # On a mesh every op runs its plain definition, so this is the reference for the tuned paths.
    count = max(n for n in (1, 2, 4) if n <= jax.local_device_count() and subject.batch % n == 0)
    mesh = jax.sharding.Mesh(jax.local_devices()[:count], ("batch",))

    def place(x: Any, may_split: bool = True) -> jax.Array:
        spec = jax.P("batch") if may_split and subject.is_batched(x) else jax.P()
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    params = jax.tree.map(lambda x: place(x, may_split=False), subject.given[0])
    sharded = params, *jax.tree.map(place, subject.given[1:])
    result, push, curvature = jax.device_get(jax.jit(along)(sharded))
    (own_push, own_curvature), reverse, mapped = jax.device_get(jax.jit(derived)(subject.given))
    close = functools.partial(assert_close, tolerance=_attainable(TOLERANCE, result["output"]))
    for name, wanted in result.items():
        close(subject.result[name], wanted, f"{name}, against a batch on {count} device(s)")
        close(jax.tree.map(lambda x: x[1], mapped[name]), wanted, f"{name} under vmap")
    close(own_push, push, "jvp")
    # Second derivatives are often zero, so their rounding errors are judged beside the gradients.
    scale = _floats(result["gradient"])
    close((own_curvature, scale), (curvature, scale), "jvp of grad")
    close((reverse, scale), (curvature, scale), "grad of grad")


def _check_streaming(subject: _Subject, time_axis: int | str | None) -> None:
    params, inputs, side = subject.given
    axis = streaming.usual_time_axis(inputs) if isinstance(time_axis, str) else time_axis
    if axis is None:
        return
    try:
        both = streaming.both_passes(
            subject.config, params, subject.state, inputs, side | subject.static, axis
        )
        if both is not None:
            assert_close(*both, "chunks, against the full pass", _attainable(TOLERANCE, both[0]))
    except (AssertionError, ValueError, TypeError) as error:
        hint = "If the layer is not meant to be causal along this axis, pass time_axis=None"
        raise AssertionError(f"{error}. {hint}") from error
