"""DistilBERT."""

from fnn.core.fields import Probability, Size
from fnn.layers.activation import Relu
from fnn.layers.attention import MultiHeadAttention
from fnn.layers.backbones import BertEmbedding, TextModel
from fnn.layers.containers import Sequential
from fnn.layers.dropout import Dropout
from fnn.pretrained import bert
from fnn.pretrained.family import ACTIVATIONS, Depth, Family, block, stack
from fnn.pretrained.source import Settings


def build(s: Settings, head: str) -> TextModel:
    width = s.get(s.first_of("hidden_size", "dim"), Size, 768)
    dropout = s.get("dropout", Probability, 0.1)
    # Sinusoidal positions need no code: the checkpoint stores their table like a trained one.
    embeddings = BertEmbedding(
        s.get("vocab_size", Size, 30522),
        width,
        s.get("max_position_embeddings", Size, 512),
        n_types=0,
        dropout=dropout,
    )
    mha = MultiHeadAttention(
        width,
        s.get(s.first_of("num_attention_heads", "n_heads"), Size, 12),
        dropout=s.get("attention_dropout", Probability, 0.1),
    )
    activation = s.choice("activation", ACTIVATIONS, "gelu")
    layer = block(mha, s.get("hidden_dim", Size, 3072), activation, embeddings.epsilon, 0)
    # Of the two sub-blocks, only this one's output is dropped.
    layer = layer.with_pwff(Sequential(**layer.pwff.parts(), dropout_outer=Dropout(dropout)))
    head_dropouts = {
        "ForSequenceClassification": s.get("seq_classif_dropout", Probability, 0.2),
        "ForQuestionAnswering": s.get("qa_dropout", Probability, 0.1),
    }
    return bert.with_head(
        s,
        head,
        embeddings,
        stack(layer, s.get(s.first_of("num_hidden_layers", "n_layers"), Depth, 6)),
        decoding=activation,
        pooling=Relu(),
        dropout=head_dropouts.get(head, dropout),
    )


DISTILBERT = Family(
    build,
    classes=["DistilBert"],
    heads=bert.HEADS,
    prefix="distilbert.",
    names={
        "embeddings/tokens": "embeddings.word_embeddings",
        "embeddings/position": "embeddings.position_embeddings",
        "embeddings/norm": "embeddings.LayerNorm",
        "layers/{}/mha/query": "transformer.layer.{}.attention.q_lin",
        "layers/{}/mha/key": "transformer.layer.{}.attention.k_lin",
        "layers/{}/mha/value": "transformer.layer.{}.attention.v_lin",
        "layers/{}/mha/output": "transformer.layer.{}.attention.out_lin",
        "layers/{}/norm_1": "transformer.layer.{}.sa_layer_norm",
        "layers/{}/pwff/linear_inner": "transformer.layer.{}.ffn.lin1",
        "layers/{}/pwff/linear_outer": "transformer.layer.{}.ffn.lin2",
        "layers/{}/norm_2": "transformer.layer.{}.output_layer_norm",
        "head/transform": "vocab_transform",
        "head/norm": "vocab_layer_norm",
        "head/decoder": "vocab_projector",
        "head/pool/dense": "pre_classifier",
        "head/classifier": "classifier",
        "head/spans": "qa_outputs",
    },
    leftovers=["embeddings.position_ids"],
    ties=bert.TIES,
)
