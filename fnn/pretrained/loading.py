"""`load`: from a checkpoint's config to a model, and from its weights to that model's arrays."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fnn.core.config import Config
from fnn.core.errors import CheckpointError, ConfigError
from fnn.core.fields import Count
from fnn.core.files import FilePath
from fnn.core.parts import Leaf, Param, State, Tree, allocate, nest
from fnn.layers.backbones import TextModel
from fnn.layers.linear import Linear
from fnn.layers.wrappers import Tied
from fnn.pretrained import bert, distilbert, gpt2, llama, resnet, vit
from fnn.pretrained.family import Family, Slice
from fnn.pretrained.sentences import sentence_head
from fnn.pretrained.source import Settings, Source
from fnn.pretrained.weights import FLOATS, Tensor, aligned_empty, list_tensors
from fnn.tools.surgery import layers
from fnn.tools.trees import declared

FAMILIES = {
    "bert": bert.BERT,
    "distilbert": distilbert.DISTILBERT,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "resnet": resnet.RESNET,
    "roberta": bert.ROBERTA,
    "vit": vit.VIT,
    "xlm-roberta": bert.ROBERTA,
}


def load(
    name: FilePath,
    *,
    revision: str | None = None,
    dtype: DTypeLike = jnp.float32,
    head: bool = True,
) -> tuple[Any, Tree, Tree]:
    """`(model, params, state)` of a checkpoint on the Hugging Face hub or in a folder.

    The model is a `TextModel` or an `ImageModel`, inside a `Tied` if its head shares the
    embedding. It has the head that `config.json` names; `head=False` leaves that out, and the
    model then gives hidden states. The arrays have `dtype`, whatever the file stores.
    """
    allocate([], None, dtype)  # refuses a dtype that `init` would
    source = Source(name, revision)
    files = source.fetch("config.json", "generation_config.json", "modules.json")
    if "config.json" not in files:
        raise CheckpointError(f"{source.name}: has no config.json")
    settings = Settings.read(files, "config.json")
    family = settings.choice("model_type", FAMILIES)
    settings.only(quantization_config=None, pruned_heads={})
    pooling = head and "modules.json" in files and sentence_head(source, files["modules.json"])
    has_head = head and not pooling
    model = family.build(settings, _head(settings, family) if has_head else "Model")
    if isinstance(model, TextModel):
        model = model.with_stop_tokens(_stop_tokens(settings, files))
    if pooling:
        model = model.with_head(pooling)

    tensors = list_tensors(source, family.prefix)
    tied = settings.get("tie_word_embeddings", bool, family.tied_by_default)
    spare = set() if has_head else _head_tensors(family, tensors)
    if tied:
        model, tensors = _tie(model, family, tensors)
    params, state = ([*_plan(model, family, kind)] for kind in (Param, State))
    _check(source, family, params + state, {n: t for n, t in tensors.items() if n not in spare})
    return model, _read(params, tensors, dtype), _read(state, tensors, dtype)


def _head(settings: Settings, family: Family) -> str:
    heads = {prefix + head: head for prefix in family.classes for head in family.heads}
    [architecture, *_] = settings.get("architectures", tuple[str, ...], ()) or [next(iter(heads))]
    if architecture not in heads:
        known = ", ".join(family.classes[0] + head for head in family.heads)
        raise ConfigError(
            f"{settings.title}: architectures: got {architecture!r}, but fnn supports only "
            f"{known}. Pass head=False for the model under the head"
        )
    return heads[architecture]


def _stop_tokens(settings: Settings, files: Mapping[str, Any]) -> tuple[int, ...]:
    hint = Count | tuple[Count, ...]
    generation = Settings.read(files, "generation_config.json")
    stop = generation.get("eos_token_id", hint, None)
    stop = settings.get("eos_token_id", hint, ()) if stop is None else stop
    return (stop,) if isinstance(stop, int) else stop


def _stored_as(family: Family, path: str) -> tuple[list[str], Slice]:
    """The names under which the array at a path may be stored, and its part of that tensor."""
    number = r"(?<=/)\d+(?=/)"
    pattern, suffix = re.sub(number, "{}", path), ""
    if pattern not in family.names:
        pattern, leaf = pattern.rsplit("/", 1)
        suffix = f".{leaf}"
    entry = family.names[pattern]
    entry = entry if isinstance(entry, Slice) else Slice(entry, 0, 1)
    names = entry.name.format(*re.findall(number, path)).split("|")
    return [name + suffix for name in names], entry


def _head_tensors(family: Family, tensors: Iterable[str]) -> set[str]:
    """The names that belong to any head of the family."""
    heads = [path for path in family.names if path.startswith("head")]
    paths = [f"{head}/{leaf}" for head in heads for leaf in ("weight", "bias")]
    return {name for path in paths for name in _stored_as(family, path)[0]}.intersection(tensors)


def _tie(
    model: Config, family: Family, tensors: Mapping[str, Tensor]
) -> tuple[Config, dict[str, Tensor]]:
    """A file holds a tied weight under either name or both. Two that differ stay apart."""
    tensors, paths = dict(tensors), declared(model)
    for alias, origin in family.ties.items():
        copy_name, name = (_stored_as(family, path)[0][0] for path in (alias, origin))
        if copy := tensors.get(copy_name):
            if name in tensors and alias in paths and not tensors[name].equals(copy):
                continue
            tensors.setdefault(name, tensors.pop(copy_name))
        if alias in paths:
            model = Tied(model, {alias: origin})
    return model, tensors


class _Wanted(NamedTuple):
    """An array of the model, and how the checkpoint holds it."""

    leaf: Leaf
    names: list[str]
    columns: Slice
    turned: bool

    def find(self, tensors: Mapping[str, Tensor]) -> Tensor | None:
        return next((tensors[name] for name in self.names if name in tensors), None)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        *rows, width = self.leaf.shape[::-1] if self.turned else self.leaf.shape
        return (*rows, width * self.columns.of)


def _plan(model: Config, family: Family, kind: Any) -> Iterable[_Wanted]:
    owners = layers(model)
    for leaf in model._leaves(kind):
        owner = owners["/".join(leaf.path[:-1])]
        turned = family.turned and isinstance(owner, Linear) and owner.layout == "Row"
        yield _Wanted(leaf, *_stored_as(family, "/".join(leaf.path)), turned)


def _check(
    source: Source, family: Family, plan: list[_Wanted], tensors: Mapping[str, Tensor]
) -> None:
    """Reports all that is missing, misshapen or extra, before any array is read."""
    faults = []
    for wanted in plan:
        shape = wanted.stored_shape
        if (tensor := wanted.find(tensors)) is None:
            faults.append(f"{wanted.names[0]!r} is missing")
        # ViT's class token and positions are stored with batch axes of size 1.
        elif tensor.shape != (1,) * (len(tensor.shape) - len(shape)) + shape:
            faults.append(f"{tensor.name!r} has shape {list(tensor.shape)}, wanted {list(shape)}")
        elif tensor.dtype not in FLOATS:
            faults.append(f"{tensor.name!r} is {tensor.dtype}, wanted {' or '.join(FLOATS)}")
    for name in sorted(tensors.keys() - {name for wanted in plan for name in wanted.names}):
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in family.leftovers):
            faults.append(f"{tensors[name].name!r} is no part of the model")
    if faults := list(dict.fromkeys(faults)):
        listed = "; ".join(faults[:8]) + f"; and {len(faults) - 8} more" * (len(faults) > 8)
        raise CheckpointError(f"{source.name}: the weights do not fit config.json: {listed}")


def _read(plan: list[_Wanted], tensors: Mapping[str, Tensor], dtype: DTypeLike) -> Tree:
    def array(wanted: _Wanted) -> jax.Array:
        tensor, width = wanted.find(tensors), wanted.stored_shape[-1] // wanted.columns.of
        assert tensor is not None
        result = aligned_empty(wanted.leaf.shape, np.dtype(dtype))
        stored = result.T if wanted.turned else result
        stored = np.expand_dims(stored, tuple(range(len(tensor.shape) - stored.ndim)))
        start = wanted.columns.part * width
        for rows, values in tensor.chunks():
            stored[rows if stored.ndim > 1 else ...] = values[..., start : start + width]
        return jax.device_put(result, may_alias=True)

    return nest((wanted.leaf.path, array(wanted)) for wanted in plan)
