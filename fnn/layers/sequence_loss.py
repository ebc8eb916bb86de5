"""Losses for label sequences that are not aligned with the frames of the output."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ShapeError, describe
from fnn.core.fields import Count
from fnn.core.module import Module
from fnn.layers import inputs
from fnn.layers.reduction import kind_of, pair, reduce
from fnn.ops.alignment import ctc, is_impossible, transducer
from fnn.ops.numerics import as_index, nan_unless, widen

__all__ = ["CTC", "RNNT"]


class _Sequences(NamedTuple):
    scores: jax.Array
    labels: jax.Array  # blank past each row's length
    frames: jax.Array
    lengths: jax.Array
    ok: jax.Array


def _read(
    m: Module, blank: int, axes: tuple[str, ...], given: tuple[Any, Any], frames: Any, lengths: Any
) -> _Sequences:
    """Checks scores `[..., *axes]`, which begin with time and end with the classes."""
    scores = inputs.floats(given[0], *axes, name="output")
    labels = as_index(inputs.integers(given[1], "target"))
    batch, (time, *_, classes) = scores.shape[: -len(axes)], scores.shape[-len(axes) :]
    if labels.ndim == 0 or labels.shape[:-1] != batch:
        raise ShapeError(
            f"got {describe(labels)} as the target of {describe(scores)}, wanted [..., labels] and "
            f"[..., {', '.join(axes)}] with the same batch axes, which come first"
        )
    if blank >= classes or time == 0:
        raise ShapeError(f"got {describe(scores)}, wanted a frame and a class for blank={blank}")
    frames, frames_ok = _lengths(m, frames, "input_lengths", batch, time)
    lengths, lengths_ok = _lengths(m, lengths, "target_lengths", batch, labels.shape[-1])
    counted = inputs.last_axis(jnp.arange(labels.shape[-1]), labels) < lengths[..., None]
    ok = ~counted | ((labels >= 0) & (labels < classes) & (labels != blank))
    m.require(ok, f"got the label {{}}, wanted 0 to {classes - 1} without blank={blank}", labels)
    labels = jnp.where(counted & ok, labels, blank)
    return _Sequences(widen(scores), labels, frames, lengths, ok.all(-1) & frames_ok & lengths_ok)


def _lengths(m: Module, given: Any, name: str, batch: Any, most: int) -> tuple[jax.Array, Any]:
    if given is None:
        return jnp.full(batch, most), True
    if (lengths := as_index(inputs.integers(given, name))).shape != batch:
        raise ShapeError(f"got {describe(lengths)} as {name}, wanted shape {list(batch)}")
    ok = (lengths >= 0) & (lengths <= most)
    m.require(ok, f"got {{}} in {name}, wanted 0 to {most}", lengths)
    return jnp.clip(lengths, 0, most), ok


def _infinite_unless_possible(losses: jax.Array) -> jax.Array:
    """As a product, so that the gradient is not finite either."""
    return losses * jnp.where(is_impossible(losses), jnp.inf, 1).astype(losses.dtype)


class CTC(Config):
    """Connectionist temporal classification.

    `apply(params, output, target, input_lengths, target_lengths)` takes logits or log-probabilities
    `[..., time, classes]`, labels `[..., labels]`, and lengths `[...]`, which default to the full
    ones. What lies past a length is ignored. The batch comes first, unlike in PyTorch and Burn.

    A target that cannot fit its frames costs infinity, or 0 with `zero_infinity`. The mean first
    divides each loss by its target's length, as PyTorch's does.
    """

    blank: Count = 0
    zero_infinity: bool = False

    def forward(
        self,
        m: Module,
        output: Any,
        /,
        target: Any = None,
        input_lengths: Any = None,
        target_lengths: Any = None,
        *,
        reduction: Any = "mean",
    ) -> jax.Array:
        axes, given = ("time", "classes"), pair(output, target)
        read = _read(m, self.blank, axes, given, input_lengths, target_lengths)
        losses = ctc(self.blank, read.scores, read.labels, read.frames, read.lengths)
        if self.zero_infinity:
            losses = jnp.where(is_impossible(losses) & read.ok, 0, losses)
        losses = nan_unless(read.ok, _infinite_unless_possible(losses))
        if kind_of(reduction) == "Mean":
            losses /= jnp.maximum(read.lengths, 1)
        return reduce(losses, reduction)


class RNNT(Config):
    """The transducer loss, called as `CTC` is, on a joiner's `[..., time, labels + 1, classes]`.

    With `logits=False` the scores are log-probabilities. The mean is over the examples.
    """

    blank: Count = 0
    logits: bool = True

    def forward(
        self,
        m: Module,
        output: Any,
        /,
        target: Any = None,
        input_lengths: Any = None,
        target_lengths: Any = None,
        *,
        reduction: Any = "mean",
    ) -> jax.Array:
        axes, given = ("time", "labels + 1", "classes"), pair(output, target)
        read = _read(m, self.blank, axes, given, input_lengths, target_lengths)
        inputs.floats(given[0], "time", read.labels.shape[-1] + 1, "classes", name="output")
        losses = transducer(
            self.blank, self.logits, read.scores, read.labels, read.frames, read.lengths
        )
        return reduce(nan_unless(read.ok, _infinite_unless_possible(losses)), reduction)
