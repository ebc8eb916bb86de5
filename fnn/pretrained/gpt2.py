"""GPT-2."""

from fnn.core.fields import NonNegative, Probability, Size
from fnn.layers.attention import MultiHeadAttention
from fnn.layers.backbones import TextModel
from fnn.layers.containers import Sequential
from fnn.layers.dropout import Dropout
from fnn.layers.linear import Embedding
from fnn.layers.masks import AttentionMask
from fnn.layers.norm import LayerNorm
from fnn.layers.position import PositionEmbedding
from fnn.pretrained.family import ACTIVATIONS, Depth, Family, Slice, block, stack, vocabulary_head
from fnn.pretrained.source import Settings


def build(s: Settings, head: str) -> TextModel:
    s.only(
        add_cross_attention=False,
        is_causal=True,
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
    )
    width = s.get(s.first_of("hidden_size", "n_embd"), Size, 768)
    length = s.get(s.first_of("max_position_embeddings", "n_positions"), Size, 1024)
    tokens = s.get("vocab_size", Size, 50257)
    epsilon = s.get("layer_norm_epsilon", NonNegative, 1e-5)
    mha = MultiHeadAttention(
        width,
        s.get(s.first_of("num_attention_heads", "n_head"), Size, 12),
        dropout=s.get("attn_pdrop", Probability, 0.1),
        mask=AttentionMask.Causal,
    )
    layer = block(
        mha,
        s.get("n_inner", Size, 4 * width),
        s.choice("activation_function", ACTIVATIONS, "gelu_new"),
        epsilon,
        s.get("resid_pdrop", Probability, 0.1),
        norm_first=True,
    )
    return TextModel(
        Sequential(
            tokens=Embedding(tokens, width),
            position=PositionEmbedding(length, width),
            dropout=Dropout(s.get("embd_pdrop", Probability, 0.1)),
        ),
        stack(layer, s.get(s.first_of("num_hidden_layers", "n_layer"), Depth, 12)),
        LayerNorm(width, epsilon),
        None if head == "Model" else vocabulary_head(width, tokens),
        max_length=length,
    )


GPT2 = Family(
    build,
    classes=["GPT2"],
    heads=["Model", "LMHeadModel"],
    prefix="transformer.",
    names={
        "embeddings/tokens": "wte",
        "embeddings/position": "wpe",
        "layers/{}/norm_1": "h.{}.ln_1",
        "layers/{}/mha/query": Slice("h.{}.attn.c_attn", 0, 3),
        "layers/{}/mha/key": Slice("h.{}.attn.c_attn", 1, 3),
        "layers/{}/mha/value": Slice("h.{}.attn.c_attn", 2, 3),
        "layers/{}/mha/output": "h.{}.attn.c_proj",
        "layers/{}/norm_2": "h.{}.ln_2",
        "layers/{}/pwff/linear_inner": "h.{}.mlp.c_fc",
        "layers/{}/pwff/linear_outer": "h.{}.mlp.c_proj",
        "norm": "ln_f",
        "head": "lm_head",
    },
    leftovers=["h.*.attn.bias", "h.*.attn.masked_bias"],
    ties={"head/weight": "embeddings/tokens/weight"},
    turned=False,
)
