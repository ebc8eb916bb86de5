"""Checks a prompt and the model that will read it, and cuts the prompt into chunks."""

from typing import Any

import jax
import numpy as np

from fnn.core.config import Config, is_all_ours
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.parts import Tree
from fnn.core.storable import is_ours
from fnn.layers import inputs
from fnn.layers.cache import Cache
from fnn.layers.wrappers import Precision
from fnn.tools import streaming
from fnn.tools.surgery import layers

MAX_CHUNK, EVEN_CHUNK = 512, 64
_PROBE = 5  # tokens


def checked(ids: Any, mask_pad: Any, attention_mask: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ids `[batch, time]` and their padding, with each row's padding moved to its left."""
    if isinstance(ids, jax.core.Tracer):
        raise ConfigError("got a traced prompt: call generate outside jit, as it compiles itself")
    given, ids = ids, np.asarray(ids)
    if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise ShapeError(
            f"got {describe(given)} as the prompt, wanted integers [batch, time], such as a "
            "tokenizer's batch['input_ids']"
        )
    if attention_mask is not None:
        if mask_pad is not None or not np.isin(attention_mask, (0, 1)).all():
            raise ShapeError("wanted either mask_pad, or an attention_mask of zeros and ones")
        mask_pad = np.asarray(attention_mask) == 0
    padding = np.zeros(ids.shape, bool)
    if mask_pad is not None:
        padding |= np.asarray(
            inputs.mask(np.asarray(mask_pad), "mask_pad", ids.shape[:1], ids.shape[1:])
        )
    if padding.all(1).any():
        raise ShapeError(f"row {padding.all(1).argmax()} of the prompt holds only padding")
    order = np.argsort(~padding, axis=1, kind="stable")[:, padding.sum(1).min() :]
    ids, padding = (np.take_along_axis(x, order, 1) for x in (ids, padding))
    # A tokenizer's pad id may lie outside the model's table.
    return np.where(padding, ids[:, -1:], ids).clip(-1, 2**31 - 1).astype(np.int32), padding


def require_room(model: Config, prompt: int, new: int) -> None:
    """Refuses a text longer than a position layer allows. The last new token is never read."""
    for path, layer in layers(model).items():
        for field in ("max_sequence_length", "max_sequence_size") * is_ours(type(layer)):
            if prompt + new - 1 > (limit := layer._values().get(field, np.inf)):
                raise ShapeError(
                    f"got a prompt of {prompt} tokens and max_new_tokens={new}, but "
                    f"{path} ({type(layer).__name__}) has {field}={limit}"
                )


def rounded(length: int) -> int:
    """The next of 16, 24, 32, 48, 64, 96..., so that similar lengths share a compilation."""
    step = max(8, 1 << max(length.bit_length() - 2, 0))
    return max(16, -(-length // step) * step)


def chunk_sizes(model: Config, length: int, may_pad: bool, even: bool) -> list[int]:
    """Chunks of a few sizes, or of one if `even`, that cover `length` tokens.

    With `may_pad`, the first has room left.
    """
    if any(isinstance(layer, Cache) for layer in layers(model).values()):
        return [1] * length  # a longer chunk could push out keys that its own queries need
    size = EVEN_CHUNK if even else MAX_CHUNK
    full, rest = divmod(length, size)
    exact = [1 << n for n in range(rest.bit_length()) if rest >> n & 1]
    first = [size if even else rounded(rest)] if may_pad and rest else exact
    return first + [size] * full


def masked(model: Config, padding: Any) -> Tree:
    """`mask_pad` as a keyword, if any layer takes it."""
    return {"mask_pad": padding} if "mask_pad" in model._side_names else {}


def skips_padding(model: Config, params: Tree, state: Tree, ids: np.ndarray, side: Tree) -> bool:
    """Whether padding on the left changes no logit. Raises if chunks differ from one pass.

    fnn's own layers are known to keep both rules. A user's `forward` is tried on a few tokens.
    """
    if is_all_ours(model):
        return True
    logits = jax.eval_shape(
        lambda p, s: model.apply(p, ids[:, -1:], state=s, **side), params, state
    )[0]
    probe = np.random.default_rng(0).integers(logits.shape[-1], size=(len(ids), _PROBE), dtype="i4")
    padded = np.concatenate([probe[:, :2], probe[:, :-2]], 1)
    padding = np.broadcast_to(np.arange(_PROBE) < 2, probe.shape)

    def passes(ids: np.ndarray, padding: np.ndarray) -> Any:
        with jax.default_matmul_precision("highest"):
            return streaming.both_passes(
                model, params, state, (ids,), side | masked(model, padding), 1
            )

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        a, b = (np.nan_to_num(x.astype(np.float32), neginf=0) for x in (a, b))
        coarse = min(x.dtype.itemsize for x in jax.tree.leaves((logits, params))) < 4 or any(
            isinstance(layer, Precision) for layer in layers(model, (Precision,)).values()
        )
        return bool(np.abs(a - b).max() <= (0.1 if coarse else 1e-3) * np.abs(b).max())

    both = passes(probe, np.zeros_like(padding))
    if both is not None and not agree(*both):
        raise ConfigError(
            "the model gives other logits in chunks than in one pass, so it cannot generate. A "
            "forward that mixes positions, or counts them, must keep a cache with m.stream"
        )
    return both is None or agree(passes(padded, padding)[0][:, 2:], both[1][:, :-2])
