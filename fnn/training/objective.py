"""A user's loss function: its checked result, and its gradient over the parts of a batch."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.apply import Apply
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.parts import Tree
from fnn.ops.numerics import widen

Metrics = dict[str, jax.Array]
Loss = Callable[[Apply, Tree, Tree, Any, jax.Array], tuple[Any, tuple[Tree, Mapping[str, Any]]]]

# `(state, batch, key) -> (gradients, (state, metrics))`
Gradient = Callable[[Tree, Any, jax.Array], tuple[Tree, tuple[Tree, Metrics]]]


def measure(
    loss: Loss, apply: Apply, params: Tree, state: Tree, batch: Any, key: jax.Array
) -> tuple[jax.Array, tuple[Tree, Metrics]]:
    """What `loss` gives, with "loss" and "weight" among the metrics and all of them floats."""
    match result := loss(apply, params, state, batch, key):
        case (value, (Mapping() as new_state, Mapping() as own)):
            pass
        case _:
            got = jax.tree.map(describe, result)
            raise ConfigError(f"the loss gave {got}, wanted (loss, (state, metrics)), two dicts")
    if (got := jax.tree.map(jnp.shape, new_state)) != (wanted := jax.tree.map(jnp.shape, state)):
        raise ShapeError(f"the loss gave a state of shapes {got}, wanted those it got: {wanted}")
    for name in own:
        if not isinstance(name, str) or name in ("loss", "step"):
            raise ConfigError(f"got the metric {name!r}, wanted a name other than 'loss' or 'step'")
    metrics = {"loss": value, **own, "weight": own["weight"] if "weight" in own else _rows(batch)}
    metrics = {name: _number(name, x) for name, x in metrics.items()}
    return metrics["loss"], (retyped(new_state, state), metrics)


def retyped(new: Any, old: Any) -> Any:
    """`new` in the dtypes of `old`, so that every step and every checkpoint has the same types."""
    return jax.tree.map(
        lambda x, y: x if getattr(x, "dtype", None) == y.dtype else jnp.asarray(x, y.dtype),
        new,
        old,
    )


def accumulated(gradient: Gradient, count: int, place: Callable[[Tree], Tree]) -> Gradient:
    """`gradient`, as a weighted mean over `count` parts of the batch. `place` shards a total."""

    def whole(state: Tree, batch: Any, key: jax.Array) -> tuple[Tree, tuple[Tree, Metrics]]:
        parts = jax.tree.map(lambda x: _deal(x, count), batch), jax.random.split(key, count)
        grads, (_, metrics) = jax.eval_shape(gradient, state, *jax.tree.map(lambda x: x[0], parts))

        def add(carry: Any, part: Any) -> tuple[Any, jax.Array]:
            state, totals = carry
            grads, (state, metrics) = gradient(state, *part)
            weight = metrics["weight"]

            def plus(total: jax.Array, x: jax.Array) -> jax.Array:
                # The mean over a part that is all padding may be 0 / 0.
                return total + jnp.where(weight == 0, 0, weight * x).astype(total.dtype)

            grads, metrics = jax.tree.map(plus, totals, (grads, metrics))
            return (state, (place(grads), metrics)), weight

        zeros = jax.tree.map(lambda x: widen(jnp.zeros_like(x)), (grads, metrics))
        (state, totals), weights = jax.lax.scan(add, (state, zeros), parts)
        weight = weights.sum()
        means = jax.tree.map(lambda x: x / jnp.where(weight == 0, 1, weight), totals)
        grads, metrics = retyped(means, (grads, metrics))
        return grads, (state, metrics | {"weight": weight})

    return gradient if count == 1 else whole


def _deal(x: jax.Array, count: int) -> jax.Array:
    """Part `i` gets rows `i, i + count, ...`, so that each device keeps the rows that it has."""
    if x.ndim == 0:
        return jnp.broadcast_to(x, (count,))
    return x.reshape(x.shape[0] // count, count, *x.shape[1:]).swapaxes(0, 1)


def _rows(batch: Any) -> int:
    sizes = {x.shape[0] for x in jax.tree.leaves(batch) if x.ndim}
    if len(sizes) > 1:
        raise ShapeError(
            f"got the batch {jax.tree.map(describe, batch)}, wanted one size on the first axes, "
            "or else a 'weight' among the loss's metrics"
        )
    return max(sizes, default=1)


def _number(name: str, value: Any) -> jax.Array:
    if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
        raise ShapeError(f"the loss gave {describe(value)} as {name!r}, wanted one number: a mean")
    return jnp.asarray(value).astype(jnp.promote_types(jnp.result_type(value), jnp.float32))
