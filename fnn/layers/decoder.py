"""The transformer decoder."""

import dataclasses
from typing import Any, Self

import jax

from fnn.core.config import Config
from fnn.core.errors import ConfigError
from fnn.core.module import Module
from fnn.layers.cross_attention import CrossAttention
from fnn.layers.transformer import TransformerStack, sub_blocks

__all__ = ["TransformerDecoder", "TransformerDecoderInput", "TransformerDecoderLayer"]


class TransformerDecoderLayer(Config):
    """One block of a decoder, from any parts: `self_attn`, `cross_attn` and `pwff`, in that order.

    They have `norm_1`, `norm_2` and `norm_3`, placed as in `TransformerEncoderLayer`. The side
    input `memory` goes to `cross_attn`.
    """

    self_attn: Config
    cross_attn: Config
    pwff: Config
    norm_1: Config
    norm_2: Config
    norm_3: Config
    dropout: Config
    norm_first: bool = False

    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        blocks = (m.self_attn, m.norm_1), (m.cross_attn, m.norm_2), (m.pwff, m.norm_3)
        return sub_blocks(m, x, self.norm_first, *blocks)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TransformerDecoderInput:
    """A target and a memory with their masks, as in Burn. It means the same as the keywords."""

    target: jax.Array
    memory: jax.Array
    masks: dict[str, jax.Array] = dataclasses.field(default_factory=dict)  # by keyword

    def target_mask_pad(self, mask: jax.Array) -> Self:
        """A copy with `mask_pad [..., T]`. In every mask, True hides."""
        return self._with(mask_pad=mask)

    def target_mask_attn(self, mask: jax.Array) -> Self:
        """A copy with `mask_attn [..., T, T]`."""
        return self._with(mask_attn=mask)

    def memory_mask_pad(self, mask: jax.Array) -> Self:
        """A copy with `memory_mask_pad [..., S]`."""
        return self._with(memory_mask_pad=mask)

    def memory_mask_attn(self, mask: jax.Array) -> Self:
        """A copy with `memory_mask_attn [..., T, S]`."""
        return self._with(memory_mask_attn=mask)

    def _with(self, **mask: jax.Array) -> Self:
        return dataclasses.replace(self, masks=self.masks | mask)


class TransformerDecoder(TransformerStack):
    """A stack of `layers` on a target `[..., T, d_model]` and a `memory [..., S, d_model]`.

    The fields are those of `TransformerEncoder`; `mask` and `rotary` act on self-attention. As in
    Burn and PyTorch, it is causal only if told: with `mask=AttentionMask.Causal` it also streams.
    The memory is the second input, a keyword, or part of a `TransformerDecoderInput`.

    >>> decoder = fnn.TransformerDecoder(8, 16, 2, 1, mask=fnn.AttentionMask.Causal)
    >>> params, apply = decoder.init(jax.random.key(0))
    >>> apply(params, jnp.ones((3, 8)), memory=jnp.ones((5, 8))).shape
    (3, 8)
    """

    def parts(self) -> dict[str, Any]:
        own = self._self_attention
        cross = CrossAttention(
            self.d_model,
            self.d_model,
            self.n_heads,
            self.n_heads_kv or self.n_heads,
            self.d_model // self.n_heads,
            dropout=own.dropout,
            quiet_softmax=self.quiet_softmax,
            initializer=self.initializer,
        )
        return self._layers(TransformerDecoderLayer, own, cross)

    def forward(self, m: Module, x: Any, memory: Any = None, *, mask_pad: Any = None) -> jax.Array:
        side = {"memory": memory, "mask_pad": mask_pad}
        if isinstance(x, TransformerDecoderInput):
            x, side = x.target, side | x.masks | {"memory": x.memory}
        if side["memory"] is None:
            raise ConfigError("got no memory, wanted it as the second input or as memory=")
        return self._through_layers(m, x, **side)
