"""Llama, and the many models that share its architecture, such as SmolLM2."""

import math

import numpy as np

from fnn.core.fields import NonNegative, Positive, Probability, Size
from fnn.layers.activation import SwiGlu
from fnn.layers.attention import MultiHeadAttention
from fnn.layers.backbones import TextModel
from fnn.layers.containers import Sequential
from fnn.layers.dropout import Dropout
from fnn.layers.linear import Embedding, Linear
from fnn.layers.masks import AttentionMask
from fnn.layers.norm import RmsNorm
from fnn.layers.position import Rotary
from fnn.layers.transformer import TransformerEncoderLayer
from fnn.pretrained.family import Depth, Family, stack, vocabulary_head
from fnn.pretrained.source import Settings

MAX_HEAD_WIDTH = 2**16  # a config holds a number for each pair of features


def build(s: Settings, head: str) -> TextModel:
    s.only(is_causal=True)
    gated = s.choice("hidden_act", {"silu": SwiGlu, "swish": SwiGlu}, "silu")
    width, d_ff = s.get("hidden_size", Size, 4096), s.get("intermediate_size", Size, 11008)
    heads, tokens = s.get("num_attention_heads", Size, 32), s.get("vocab_size", Size, 32000)
    rotary = _rotary(s, s.get("head_dim", Size, width // heads))
    mha = MultiHeadAttention(
        width,
        heads,
        dropout=s.get("attention_dropout", Probability, 0.0),
        n_heads_kv=s.get("num_key_value_heads", Size, None),
        mask=AttentionMask.Causal,
        rotary=rotary,
        bias=s.get("attention_bias", bool, False),
        d_head=rotary.d_model,
    )
    bias = s.get("mlp_bias", bool, False)
    pwff = Sequential(gated=gated(width, d_ff, bias=bias), down=Linear(d_ff, width, bias=bias))
    norm = RmsNorm(width, s.get("rms_norm_eps", NonNegative, 1e-6))
    layer = TransformerEncoderLayer(mha, pwff, norm, norm, Dropout(0), norm_first=True)
    return TextModel(
        Sequential(tokens=Embedding(tokens, width)),
        stack(layer, s.get("num_hidden_layers", Depth, 32)),
        norm,
        None if head == "Model" else vocabulary_head(width, tokens),
        max_length=rotary.max_sequence_length,
    )


def _rotary(s: Settings, width: int) -> Rotary:
    if width > MAX_HEAD_WIDTH:
        s.refuse(s.first_of("head_dim", "hidden_size"), f"heads up to {MAX_HEAD_WIDTH} wide")
    rope = s.section(s.first_of("rope_scaling", "rope_parameters"))
    s.only(partial_rotary_factor=1)
    rope.only(partial_rotary_factor=1)
    theta = rope.get("rope_theta", Positive, s.get("rope_theta", Positive, 10000.0))
    plain = Rotary(s.get("max_position_embeddings", Size, 2048), width, theta=theta, pairs="Halves")
    # Dynamic scaling sets in only past max_position_embeddings, where a model here ends.
    kinds = {"default": None, "dynamic": None, "linear": _linear, "llama3": _llama3, "yarn": _yarn}
    scale = rope.choice(rope.first_of("rope_type", "type"), kinds, "default")
    key = "original_max_position_embeddings"
    original = s.get(key, Size, rope.get(key, Size, plain.max_sequence_length))
    return scale(plain, rope, original) if scale else plain


def _stretched(plain: Rotary, factor: float, share: np.ndarray, original: int) -> Rotary:
    """Each pair's frequency moves by its `share` of the way to one `factor` times lower."""
    stretch = 1 / (1 + np.clip(share, 0, 1) * (1 / factor - 1))
    length = max(plain.max_sequence_length, int(factor * original))
    return plain.replace(stretch=stretch.tolist(), max_sequence_length=length)


def _linear(plain: Rotary, rope: Settings, original: int) -> Rotary:
    return _stretched(plain, rope.get("factor", Positive), np.ones(plain.d_model // 2), original)


def _llama3(plain: Rotary, rope: Settings, original: int) -> Rotary:
    low, high = rope.get("low_freq_factor", Positive), rope.get("high_freq_factor", Positive)
    if high <= low:
        rope.refuse("high_freq_factor", "a value above low_freq_factor")
    frequencies = plain.theta ** (-np.arange(0, plain.d_model, 2) / plain.d_model)
    share = (high - original * frequencies / math.tau) / (high - low)
    return _stretched(plain, rope.get("factor", Positive), share, original)


def _yarn(plain: Rotary, rope: Settings, original: int) -> Rotary:
    factor = rope.get("factor", Positive, plain.max_sequence_length / original)

    def pair_that_turns(times: float) -> float:
        return plain.d_model / 2 * math.log(original / (times * math.tau), plain.theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns(rope.get("beta_fast", Positive, 32))
    last = pair_that_turns(rope.get("beta_slow", Positive, 1))
    if rope.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, plain.d_model - 1)
    share = (np.arange(plain.d_model // 2) - first) / (last - first or 1e-3)
    some, every = rope.get("mscale", NonNegative, 0), rope.get("mscale_all_dim", NonNegative, 0)
    usual = gain(some) / gain(every) if some and every else gain(1)
    scaled = _stretched(plain, factor, share, original)
    return scaled.replace(gain=rope.get("attention_factor", Positive, usual))


LLAMA = Family(
    build,
    classes=["Llama", "LLaMA"],
    heads=["Model", "ForCausalLM"],
    prefix="model.",
    names={
        "embeddings/tokens": "embed_tokens",
        "layers/{}/norm_1": "layers.{}.input_layernorm",
        "layers/{}/mha/query": "layers.{}.self_attn.q_proj",
        "layers/{}/mha/key": "layers.{}.self_attn.k_proj",
        "layers/{}/mha/value": "layers.{}.self_attn.v_proj",
        "layers/{}/mha/output": "layers.{}.self_attn.o_proj",
        "layers/{}/norm_2": "layers.{}.post_attention_layernorm",
        "layers/{}/pwff/gated/linear_inner": "layers.{}.mlp.gate_proj",
        "layers/{}/pwff/gated/linear_outer": "layers.{}.mlp.up_proj",
        "layers/{}/pwff/down": "layers.{}.mlp.down_proj",
        "norm": "norm",
        "head": "lm_head",
    },
    leftovers=["*rotary_emb.inv_freq"],
    ties={"head/weight": "embeddings/tokens/weight"},
    tied_by_default=False,
)
