"""The pooling and normalisation that sentence-transformers puts after an encoder."""

import pathlib
from typing import Any

from fnn.core.config import Config
from fnn.core.errors import ConfigError, describe
from fnn.layers.backbones import L2Normalize, SequencePool
from fnn.layers.containers import Parallel, Sequential
from fnn.layers.shape import Cat
from fnn.pretrained.source import Settings, Source, read_json

# A mode's name, with its flag in older files and ours. Flagged modes are joined in this order.
MODES: dict[str, tuple[str, Any]] = {
    "cls": ("cls_token", "First"),
    "max": ("max_tokens", "Max"),
    "mean": ("mean_tokens", "Mean"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "MeanSqrt"),
    "weightedmean": ("weightedmean_tokens", "Weighted"),
    "lasttoken": ("lasttoken", "Last"),
}


def sentence_head(source: Source, modules: pathlib.Path) -> Config | None:
    """The layers that `modules.json` lists after the encoder, if any."""
    parts: dict[str, Config] = {}
    for entry in read_json(modules, list):
        module = Settings(str(modules), entry if isinstance(entry, dict) else {})
        package, _, kind = module.get("type", str).rpartition(".")
        known = "Transformer", "Pooling", "Normalize"
        if package.split(".")[0] != "sentence_transformers" or kind not in known:
            module.refuse("type", "sentence-transformers' " + ", ".join(known))
        if kind == "Pooling":
            name = f"{module.get('path', str)}/config.json"
            if not (files := source.fetch(name)):
                raise ConfigError(f"{modules} names {describe(name)}, which is missing")
            parts["pool"] = _pool(Settings.read(files, name))
        elif kind == "Normalize":
            parts["normalize"] = L2Normalize()
    return Sequential(**parts) if parts else None


def _pool(s: Settings) -> Config:
    flagged = [
        n for n, (flag, _) in MODES.items() if s.get(f"pooling_mode_{flag}", bool, n == "mean")
    ]
    names = s.get("pooling_mode", str | tuple[str, ...], flagged)
    names = [names] if isinstance(names, str) else names
    if not names or set(names) - MODES.keys():
        s.refuse("pooling_mode", "one or more of " + ", ".join(map(repr, MODES)))
    pools = [SequencePool(MODES[name][1]) for name in names]
    return pools[0] if len(pools) == 1 else Sequential(Parallel(*pools), Cat(-1))
