"""The transformer encoder, and what the decoder shares with it."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated, Any, Self

import jax

from fnn.core.config import Config
from fnn.core.fields import NonNegative, Probability, Require, Size
from fnn.core.initializers import DEFAULT, Initializer
from fnn.core.module import Module
from fnn.layers import sequences
from fnn.layers.activation import Activation, Gelu
from fnn.layers.attention import MultiHeadAttention
from fnn.layers.dropout import Dropout
from fnn.layers.linear import Linear
from fnn.layers.masks import AttentionMask
from fnn.layers.norm import LayerNorm
from fnn.layers.position import Rotary
from fnn.layers.wrappers import Repeat
from fnn.ops.residual import fenced

__all__ = [
    "PositionWiseFeedForward",
    "TransformerEncoder",
    "TransformerEncoderInput",
    "TransformerEncoderLayer",
]

MAX_LAYERS = 10_000


class PositionWiseFeedForward(Config):
    """`linear_inner` to `d_ff`, the activation, dropout, and `linear_outer` back to `d_model`."""

    d_model: Size
    d_ff: Size
    _: KW_ONLY
    dropout: Probability = 0.1
    initializer: Initializer = DEFAULT
    activation: Activation = Gelu()

    def parts(self) -> dict[str, Any]:
        return {
            "linear_inner": Linear(self.d_model, self.d_ff, initializer=self.initializer),
            "activation": self.activation,
            "dropout": Dropout(self.dropout),
            "linear_outer": Linear(self.d_ff, self.d_model, initializer=self.initializer),
        }

    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return m.linear_outer(m.dropout(m.activation(m.linear_inner(x))))


def sub_blocks(m: Module, x: jax.Array, norm_first: bool, *blocks: tuple[Any, Any]) -> jax.Array:
    """Runs each `(block, norm)` as a residual branch, with `m.dropout` on its output."""
    for block, norm in blocks:
        x = x + m.dropout(block(norm(x))) if norm_first else norm(x + m.dropout(block(x)))
    return fenced(x)


class TransformerEncoderLayer(Config):
    """One block of an encoder, from any parts: `mha` with `norm_1`, then `pwff` with `norm_2`.

    A sub-block `f` gives `norm(x + dropout(f(x)))`, or `x + dropout(f(norm(x)))` if `norm_first`.
    """

    mha: Config
    pwff: Config
    norm_1: Config
    norm_2: Config
    dropout: Config
    norm_first: bool = False

    def forward(self, m: Module, x: jax.Array) -> jax.Array:
        return sub_blocks(m, x, self.norm_first, (m.mha, m.norm_1), (m.pwff, m.norm_2))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TransformerEncoderInput:
    """A sequence with its masks, as in Burn. It means the same as the two keywords."""

    tensor: jax.Array
    padding: jax.Array | None = None
    attention: jax.Array | None = None

    def mask_pad(self, mask: jax.Array) -> Self:
        """A copy with the padding mask `[..., T]`, in which True hides."""
        return dataclasses.replace(self, padding=mask)

    def mask_attn(self, mask: jax.Array) -> Self:
        """A copy with the attention mask `[..., T, T]`, in which True hides."""
        return dataclasses.replace(self, attention=mask)


class TransformerStack(Config, abstract=True):
    """The fields and parts that the encoder and the decoder share."""

    d_model: Size
    d_ff: Size
    n_heads: Size
    n_layers: Annotated[Size, Require(lambda n: n <= MAX_LAYERS, f"at most {MAX_LAYERS} layers")]
    _: KW_ONLY
    dropout: Probability = 0.1
    norm_first: bool = False
    quiet_softmax: bool = False
    initializer: Initializer = DEFAULT
    activation: Activation = Gelu()
    layer_norm_eps: NonNegative = 1e-5
    mask: AttentionMask | None = None
    rotary: Rotary | None = None
    n_heads_kv: Size | None = None
    attention_dropout: Probability | None = None
    scan: bool = False

    def _attention_fields(self) -> tuple[str, ...]:
        return ("attention_dropout",)

    @property
    def _self_attention(self) -> MultiHeadAttention:
        return MultiHeadAttention(
            self.d_model,
            self.n_heads,
            dropout=self.dropout if self.attention_dropout is None else self.attention_dropout,
            quiet_softmax=self.quiet_softmax,
            initializer=self.initializer,
            n_heads_kv=self.n_heads_kv,
            mask=self.mask,
            rotary=self.rotary,
        )

    def _layers(self, kind: Callable[..., Config], *attention: Config) -> dict[str, Any]:
        """`n_layers` of `kind`, in which each attention and the feed-forward block has a norm."""
        pwff = PositionWiseFeedForward(
            self.d_model,
            self.d_ff,
            dropout=self.dropout,
            initializer=self.initializer,
            activation=self.activation,
        )
        norms = [LayerNorm(self.d_model, self.layer_norm_eps)] * (len(attention) + 1)
        layer = kind(*attention, pwff, *norms, Dropout(self.dropout), self.norm_first)
        return {"layers": Repeat(layer, self.n_layers) if self.scan else [layer] * self.n_layers}

    def _through_layers(self, m: Module, x: Any, **side: Any) -> jax.Array:
        x = sequences.sequence(x, features=self.d_model)
        x = sequences.without_bad_padding(x, side["mask_pad"])
        for layer in [m.layers] if self.scan else m.layers:
            x = layer(x, **side)
        return x


class TransformerEncoder(TransformerStack):
    """A stack of `layers` on `[..., time, d_model]`, without embedding, positions or final norm.

    It takes `mask_pad` and `mask_attn` as keywords or in a `TransformerEncoderInput`. With a causal
    `mask` it is a language model's body, and can stream. `scan=True` stacks the layers' parameters
    and compiles one layer. `attention_dropout` defaults to `dropout`.
    """

    def parts(self) -> dict[str, Any]:
        return self._layers(TransformerEncoderLayer, self._self_attention)

    def forward(
        self, m: Module, x: Any, *, mask_pad: Any = None, mask_attn: Any = None
    ) -> jax.Array:
        if isinstance(x, TransformerEncoderInput):
            mask_pad = mask_pad if x.padding is None else x.padding
            mask_attn = mask_attn if x.attention is None else x.attention
            x = x.tensor
        return self._through_layers(m, x, mask_pad=mask_pad, mask_attn=mask_attn)
