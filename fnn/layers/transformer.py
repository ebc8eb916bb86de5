"""The transformer encoder."""

import dataclasses
from dataclasses import KW_ONLY
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp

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
        for block, norm in (m.mha, m.norm_1), (m.pwff, m.norm_2):
            x = x + m.dropout(block(norm(x))) if self.norm_first else norm(x + m.dropout(block(x)))
        return x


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


class TransformerEncoder(Config):
    """A stack of `layers` on `[..., time, d_model]`, without embedding, positions or final norm.

    It takes `mask_pad` and `mask_attn` as keywords or in a `TransformerEncoderInput`. With a causal
    `mask` it is a language model's body, and can stream. `scan=True` stacks the layers' parameters
    and compiles one layer. `attention_dropout` defaults to `dropout`.
    """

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

    def parts(self) -> dict[str, Any]:
        mha = MultiHeadAttention(
            self.d_model,
            self.n_heads,
            dropout=self.dropout if self.attention_dropout is None else self.attention_dropout,
            quiet_softmax=self.quiet_softmax,
            initializer=self.initializer,
            n_heads_kv=self.n_heads_kv,
            mask=self.mask,
            rotary=self.rotary,
        )
        pwff = PositionWiseFeedForward(
            self.d_model,
            self.d_ff,
            dropout=self.dropout,
            initializer=self.initializer,
            activation=self.activation,
        )
        norm = LayerNorm(self.d_model, self.layer_norm_eps)
        layer = TransformerEncoderLayer(
            mha, pwff, norm, norm, Dropout(self.dropout), self.norm_first
        )
        return {"layers": Repeat(layer, self.n_layers) if self.scan else [layer] * self.n_layers}

    def forward(
        self, m: Module, x: Any, *, mask_pad: Any = None, mask_attn: Any = None
    ) -> jax.Array:
        if isinstance(x, TransformerEncoderInput):
            mask_pad = mask_pad if x.padding is None else x.padding
            mask_attn = mask_attn if x.attention is None else x.attention
            x = x.tensor
        x = sequences.sequence(x, features=self.d_model)
        if mask_pad is not None:
            # Attention hides these from other positions, but they would still spoil the gradients.
            valid = sequences.valid_positions(x, mask_pad)[..., None]
            x = jnp.where(valid | jnp.isfinite(x), x, 0)
        for layer in [m.layers] if self.scan else m.layers:
            x = layer(x, mask_pad=mask_pad, mask_attn=mask_attn)
        return x
