"""Folds low-rank adapters into their weights."""

import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import CheckpointError
from fnn.core.parts import Tree
from fnn.layers.lora import Lora
from fnn.layers.wrappers import Tied
from fnn.ops.numerics import widen
from fnn.tools.paths import join
from fnn.tools.surgery import layers, rewrite
from fnn.tools.trees import by_path, declared, from_paths, misfits

__all__ = ["merge_lora"]


def merge_lora(model: Config, params: Tree) -> tuple[Config, Tree]:
    """The same function, with a `Linear` for each `Lora`. A tied weight that changes is untied."""
    arrays = by_path(params)
    if faults := misfits(arrays, declared(model), "params"):
        raise CheckpointError("\n  ".join(["wanted the adapters merged with the rest", *faults]))
    adapted = {path: x for path, x in layers(model).items() if isinstance(x, Lora)}
    tied = {path: x for path, x in layers(model, (Tied,)).items() if isinstance(x, Tied)}
    for path, layer in tied.items():  # outer ties first, as inner ones may read their aliases
        arrays |= {join(path, a): arrays[join(path, s)] for a, s in layer.ties.items()}
    if tied:
        model = rewrite(model, Tied, _without_adapted_ties)
    for path, lora in adapted.items():
        down, up = (widen(arrays[join(path, name)]) for name in ("lora_a", "lora_b"))
        change = lora.scale * jnp.matmul(down, up, precision="highest")
        change = change.mT if lora.linear.layout == "Col" else change
        weight = arrays[join(path, "weight")]
        arrays[join(path, "weight")] = (widen(weight) + change).astype(weight.dtype)
    model = rewrite(model, Lora, lambda lora: lora.linear)
    return model, from_paths({path: arrays[path] for path in declared(model)})


def _without_adapted_ties(tied: Tied) -> Config:
    adapted = [path for path, x in layers(tied).items() if isinstance(x, Lora)]
    changed = {join(path, name) for path in adapted for name in ("weight", "lora_a", "lora_b")}
    kept = {alias: source for alias, source in tied.ties.items() if not {alias, source} & changed}
    return tied.with_ties(kept) if kept else tied.layer
