"""The vision transformer."""

from fnn.core.config import Edited
from fnn.core.fields import NonNegative, Probability, Size
from fnn.layers.attention import MultiHeadAttention
from fnn.layers.backbones import ImageModel, PatchEmbedding, SequencePool
from fnn.layers.containers import Sequential
from fnn.layers.dropout import Dropout
from fnn.layers.linear import Linear
from fnn.layers.spatial import Pair
from fnn.pretrained.family import ACTIVATIONS, Depth, Family, block, labels, stack
from fnn.pretrained.source import Settings


def build(s: Settings, head: str) -> ImageModel:
    width, dropout = s.get("hidden_size", Size, 768), s.get("hidden_dropout_prob", Probability, 0.0)
    sizes = s.get("image_size", Pair, 224), s.get("patch_size", Pair, 16)
    patches = PatchEmbedding(s.get("num_channels", Size, 3), width, *sizes)
    mha = MultiHeadAttention(
        width,
        s.get("num_attention_heads", Size, 12),
        dropout=s.get("attention_probs_dropout_prob", Probability, 0.0),
        d_head=s.get("head_dim", Size, None),
    )
    layer = block(
        mha,
        s.get("intermediate_size", Size, 3072),
        s.choice("hidden_act", ACTIVATIONS, "gelu"),
        s.get("layer_norm_eps", NonNegative, 1e-12),
        dropout,
        norm_first=True,
    )
    if not s.get("qkv_bias", bool, True):
        layer = layer.with_mha(Edited(mha.with_bias(False), {"output": mha.parts()["output"]}))
    model = ImageModel(
        Sequential(patches=patches, dropout=Dropout(dropout)),
        stack(layer, s.get("num_hidden_layers", Depth, 12)),
        layer.norm_1,
    )
    if head == "Model":
        return model
    names = labels(s)
    classify = Sequential(pool=SequencePool("First"), classifier=Linear(width, len(names)))
    return model.replace(head=classify, labels=names)


_IN_LAYER = {  # the usual name, and the one in transformers' own modules since version 5
    "norm_1": ("layernorm_before", "layernorm_before"),
    "mha/query": ("attention.attention.query", "attention.q_proj"),
    "mha/key": ("attention.attention.key", "attention.k_proj"),
    "mha/value": ("attention.attention.value", "attention.v_proj"),
    "mha/output": ("attention.output.dense", "attention.o_proj"),
    "norm_2": ("layernorm_after", "layernorm_after"),
    "pwff/linear_inner": ("intermediate.dense", "mlp.fc1"),
    "pwff/linear_outer": ("output.dense", "mlp.fc2"),
}

VIT = Family(
    build,
    classes=["ViT"],
    heads=["Model", "ForImageClassification"],
    prefix="vit.",
    names={
        "embeddings/patches/projection": "embeddings.patch_embeddings.projection",
        "embeddings/patches/class_token": "embeddings.cls_token",
        "embeddings/patches/position": "embeddings.position_embeddings",
        **{
            "layers/{}/" + path: "encoder.layer.{0}." + usual + "|layers.{0}." + newer
            for path, (usual, newer) in _IN_LAYER.items()
        },
        "norm": "layernorm",
        "head/classifier": "classifier",
    },
    leftovers=["pooler.dense.*", "embeddings.mask_token"],
)
