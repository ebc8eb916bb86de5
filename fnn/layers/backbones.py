"""The frames of whole text and image models, and the layers at their two ends.

`fnn.pretrained` builds its models from these, so `fnn.load` reopens one without that package.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

import jax
import jax.numpy as jnp

from fnn.core.config import Config
from fnn.core.errors import ConfigError, ShapeError, describe
from fnn.core.fields import Count, NonNegative, Positive, Probability, Size
from fnn.core.initializers import Normal
from fnn.core.module import Module
from fnn.core.parts import Param
from fnn.layers import inputs, segments, sequences
from fnn.layers.conv import Conv2d
from fnn.layers.dropout import Dropout
from fnn.layers.linear import Embedding
from fnn.layers.norm import LayerNorm
from fnn.layers.position import PositionEmbedding, positions_of
from fnn.layers.spatial import Pair
from fnn.ops.numerics import widen

__all__ = [
    "BertEmbedding",
    "ImageModel",
    "L2Normalize",
    "PatchEmbedding",
    "SequencePool",
    "TextModel",
]


class _Backbone(Config, abstract=True):
    embeddings: Config
    layers: Config
    norm: Config | None = None
    head: Config | None = None
    _: KW_ONLY
    labels: Sequence[str] = ()

    def _through(self, m: Module, x: jax.Array, **side: Any) -> Any:
        for name in self._parts:
            x = m[name](x, **side)
        return x


class TextModel(_Backbone):
    """Runs ids `[..., time]` through `embeddings`, `layers`, and any `norm` and `head`.

    It takes a tokenizer's output, as a dict or as keywords: there, 0 in `attention_mask` marks
    padding. `labels` names the head's outputs, and `fnn.generate` ends at the `stop_tokens`.
    Rows longer than `max_length` are refused before any work, unless they come with `mask_pad`,
    `segment_ids` or `positions`, by which they may yet fit.
    """

    _: KW_ONLY
    stop_tokens: Sequence[Count] = ()
    max_length: Size | None = None

    def forward(
        self,
        m: Module,
        input_ids: Any,
        *,
        attention_mask: Any = None,
        mask_pad: Any = None,
        segment_ids: Any = None,
        positions: Any = None,
    ) -> Any:
        if isinstance(input_ids, Mapping):
            return m(**input_ids)
        if (ids := inputs.integers(input_ids, "ids")).ndim == 0:
            raise ShapeError(f"got {describe(ids)} as the ids, wanted shape [..., time]")
        *batch, length = ids.shape
        may_fit = any(x is not None for x in (mask_pad, segment_ids, positions))
        if self.max_length and isinstance(length, int) and length > self.max_length and not may_fit:
            raise ShapeError(f"got {length} tokens, wanted at most max_length={self.max_length}")
        if attention_mask is not None:
            if mask_pad is not None:
                raise ConfigError("got both attention_mask and mask_pad, wanted one of them")
            seen = inputs.array(attention_mask, "attention_mask")
            seen = inputs.fitted(seen, "attention_mask", batch, [length])
            ok = (seen == 0) | (seen == 1)
            m.require(ok, "got {} in attention_mask, wanted 1 for a token and 0 for padding", seen)
            y = self._through(m, ids, mask_pad=seen == 0)
            return jax.tree.map(lambda leaf: jnp.where(ok.all(), leaf, jnp.nan), y)
        return self._through(m, ids)


class ImageModel(_Backbone):
    """Runs images `[..., channels, height, width]` through the parts that a `TextModel` has."""

    def forward(self, m: Module, pixel_values: Any) -> Any:
        if isinstance(pixel_values, Mapping):
            return m(**pixel_values)
        x = inputs.floats(pixel_values, "channels", "height", "width")
        dtype = m._scope.setting.dtype  # `Precision` does not cast an input that came by keyword
        return self._through(m, x if dtype is None else x.astype(dtype))


class BertEmbedding(Config):
    """Ids `[..., time]` to the normalised sum of token, type and position rows: `[..., d_model]`.

    `token_type_ids` default to 0, and are not read if `n_types` is 0. With a `pad_id`, positions go
    as in RoBERTa: that token and padding stand at `pad_id`, and the others count on from there.
    """

    n_embedding: Size
    d_model: Size
    n_positions: Size
    _: KW_ONLY
    n_types: Count = 2
    pad_id: Count | None = None
    epsilon: NonNegative = 1e-12
    dropout: Probability = 0.1

    def parts(self) -> dict[str, Any]:
        return {
            "tokens": Embedding(self.n_embedding, self.d_model),
            "types": Embedding(self.n_types, self.d_model) if self.n_types else None,
            "position": PositionEmbedding(self.n_positions, self.d_model),
            "norm": LayerNorm(self.d_model, self.epsilon),
            "dropout": Dropout(self.dropout),
        }

    def forward(
        self,
        m: Module,
        ids: jax.Array,
        *,
        token_type_ids: Any = None,
        positions: Any = None,
        mask_pad: Any = None,
        segment_ids: Any = None,
    ) -> jax.Array:
        x = sequences.sequence(m.tokens(ids := inputs.integers(ids, "ids")))
        *batch, length = ids.shape
        if self.n_types:
            types = jnp.zeros(length, int) if token_type_ids is None else token_type_ids
            types = inputs.integers(types, "token_type_ids")
            x = x + m.types(inputs.fitted(types, "token_type_ids", batch, [length]))
        padded = None if mask_pad is None else inputs.mask(mask_pad, "mask_pad", batch, [length])
        if self.pad_id is not None:
            skipped = (ids == self.pad_id) | (False if padded is None else padded)
            at = positions_of(m, x, positions, skipped, segment_ids)
            at = jnp.where(skipped, 0, at + 1) + self.pad_id
        else:
            at = positions_of(m, x, positions, padded, segment_ids)
            if padded is not None:  # as in BERT's training, so that a head scores it as it learnt
                own = jnp.minimum(jnp.arange(length), self.n_positions - 1)
                at = jnp.where(padded, inputs.last_axis(own, at), at)
        return m.dropout(m.norm(m.position(x, positions=at, mask_pad=None)))


class PatchEmbedding(Config):
    """ViT's input: `[..., channels, *image_size]` to `[..., 1 + patches, d_model]`.

    It projects each patch, puts a trained `class_token` first, and adds a trained `position` each.
    """

    channels: Size
    d_model: Size
    image_size: Pair
    patch_size: Pair

    def __post_init__(self) -> None:
        if not self._patches():
            raise ConfigError(f"got patches of {self.patch_size}, wanted at most the image's size")

    def _patches(self) -> int:
        (height, width), (rows, columns) = self.image_size, self.patch_size  # type: ignore[misc]
        return (height // rows) * (width // columns)

    def parts(self) -> dict[str, Any]:
        size = self.patch_size
        return {
            "projection": Conv2d(self.channels, self.d_model, size, stride=size),
            "class_token": Param((self.d_model,), Normal(std=0.02)),
            "position": Param((1 + self._patches(), self.d_model), Normal(std=0.02)),
        }

    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        x = inputs.floats(x, self.channels, *self.image_size)  # type: ignore[misc]
        x = jax.lax.collapse(m.projection(x), -2).swapaxes(-1, -2)
        first = jnp.zeros_like(x[..., :1, :]) + inputs.last_axis(m.class_token, x)
        return jnp.concatenate([first, x], -2) + inputs.last_axis(m.position, x)


class SequencePool(Config):
    """`[..., time, features]` to `[..., features]`, over the positions that are not padding.

    "MeanSqrt" divides the sum by the root of the count, and "Weighted" is a mean in which the n-th
    position counts n times. A row of nothing but padding gives zeros.

    >>> x, padding = jnp.array([[1.0], [3.0], [8.0]]), jnp.array([False, False, True])
    >>> fnn.SequencePool("Mean").apply({}, x, mask_pad=padding).tolist()
    [2.0]
    """

    mode: Literal["First", "Last", "Max", "Mean", "MeanSqrt", "Weighted"] = "Mean"

    def forward(
        self, m: Module, x: jax.Array, *, mask_pad: Any = None, segment_ids: Any = None
    ) -> jax.Array:
        inputs.refuse_streaming(m, "it pools the whole sequence")
        if segment_ids is not None:
            raise ShapeError("got segment_ids, wanted one document in each row that it pools")
        *batch, length, _ = (x := sequences.sequence(x)).shape
        counts = segments.counts(m, batch, length, mask_pad, None)
        valid = jnp.ones_like(counts.order, bool) if counts.valid is None else counts.valid
        valid, rank = valid[..., None], counts.order[..., None] + 1
        count = valid.sum(-2, keepdims=True)
        if self.mode == "Max":
            top = jnp.where(valid, x, -jnp.inf).max(-2, initial=-jnp.inf)
            return jnp.where(count[..., 0, :] > 0, top, 0)
        shares = {"First": rank == 1, "Last": rank == count, "Weighted": rank}.get(self.mode, 1)
        shares = (valid * shares).astype(widen(x).dtype)
        total = jnp.maximum(shares.sum(-2), 1)
        pooled = (jnp.where(shares > 0, widen(x), 0) * shares).sum(-2)
        return (pooled / (jnp.sqrt(total) if self.mode == "MeanSqrt" else total)).astype(x.dtype)


class L2Normalize(Config):
    """Divides each vector `[..., features]` by its length, or by `epsilon` if that is more."""

    epsilon: Positive = 1e-12

    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        wide = widen(x := inputs.floats(x, "features"))
        square = jnp.maximum((wide * wide).sum(-1, keepdims=True), self.epsilon**2)
        return (wide * jax.lax.rsqrt(square)).astype(x.dtype)
