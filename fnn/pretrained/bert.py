"""BERT and RoBERTa, which differ in their positions and heads. XLM-R is a RoBERTa."""

import dataclasses

from fnn.core.config import Config
from fnn.core.fields import Count, NonNegative, Probability, Size
from fnn.layers.activation import Gelu, Tanh
from fnn.layers.attention import MultiHeadAttention
from fnn.layers.backbones import BertEmbedding, SequencePool, TextModel
from fnn.layers.containers import Sequential
from fnn.layers.dropout import Dropout
from fnn.layers.linear import Linear
from fnn.layers.norm import LayerNorm
from fnn.pretrained.family import ACTIVATIONS, Depth, Family, block, labels, stack, vocabulary_head
from fnn.pretrained.source import Settings

HEADS = [
    "Model",
    "ForMaskedLM",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
]
TIES = {"head/decoder/weight": "embeddings/tokens/weight"}


def with_head(
    s: Settings,
    head: str,
    embeddings: BertEmbedding,
    layers: Config,
    *,
    decoding: Config,
    pooling: Config,
    dropout: float,
    dropout_before_pooler: float = 0,
) -> TextModel:
    """`decoding` and `pooling` are the activations of the masked-LM head and of the pooler."""
    width, skipped = embeddings.d_model, 0 if embeddings.pad_id is None else embeddings.pad_id + 1
    model = TextModel(embeddings, layers, max_length=embeddings.n_positions - skipped)
    if head == "Model":
        return model
    if head in ("ForMaskedLM", "ForPreTraining"):
        return model.with_head(
            Sequential(
                transform=Linear(width, width),
                activation=decoding,
                norm=LayerNorm(width, embeddings.epsilon),
                decoder=vocabulary_head(width, embeddings.n_embedding, bias=True),
            )
        )
    if head == "ForQuestionAnswering":
        spans = Sequential(dropout=Dropout(dropout), spans=Linear(width, 2))
        return model.replace(head=spans, labels=("start", "end"))
    names, parts = labels(s), {}
    if head == "ForSequenceClassification":
        parts["pool"] = Sequential(
            first=SequencePool("First"),
            dropout=Dropout(dropout_before_pooler),
            dense=Linear(width, width),
            activation=pooling,
        )
    classify = Sequential(**parts, dropout=Dropout(dropout), classifier=Linear(width, len(names)))
    return model.replace(head=classify, labels=names)


def build(s: Settings, head: str) -> TextModel:
    s.only(is_decoder=False, add_cross_attention=False, position_embedding_type="absolute")
    kind = s.get("model_type", str)
    is_bert, width = kind == "bert", s.get("hidden_size", Size, 768)
    dropout = s.get("hidden_dropout_prob", Probability, 0.1)
    embeddings = BertEmbedding(
        s.get("vocab_size", Size, 50265 if kind == "roberta" else 30522),
        width,
        s.get("max_position_embeddings", Size, 512),
        n_types=s.get("type_vocab_size", Size, 2),
        pad_id=None if is_bert else s.get("pad_token_id", Count, 1),
        epsilon=s.get("layer_norm_eps", NonNegative, 1e-12),
        dropout=dropout,
    )
    mha = MultiHeadAttention(
        width,
        s.get("num_attention_heads", Size, 12),
        dropout=s.get("attention_probs_dropout_prob", Probability, 0.1),
    )
    activation = s.choice("hidden_act", ACTIVATIONS, "gelu")
    layer = block(
        mha, s.get("intermediate_size", Size, 3072), activation, embeddings.epsilon, dropout
    )
    last_dropout = s.get("classifier_dropout", Probability, dropout)
    return with_head(
        s,
        head,
        embeddings,
        stack(layer, s.get("num_hidden_layers", Depth, 12)),
        decoding=activation if is_bert else Gelu(),
        pooling=Tanh(),
        dropout=0 if head == "ForQuestionAnswering" else last_dropout,
        dropout_before_pooler=0 if is_bert else last_dropout,
    )


_SHARED = {
    "embeddings/tokens": "embeddings.word_embeddings",
    "embeddings/types": "embeddings.token_type_embeddings",
    "embeddings/position": "embeddings.position_embeddings",
    "embeddings/norm": "embeddings.LayerNorm",
    "layers/{}/mha/query": "encoder.layer.{}.attention.self.query",
    "layers/{}/mha/key": "encoder.layer.{}.attention.self.key",
    "layers/{}/mha/value": "encoder.layer.{}.attention.self.value",
    "layers/{}/mha/output": "encoder.layer.{}.attention.output.dense",
    "layers/{}/norm_1": "encoder.layer.{}.attention.output.LayerNorm",
    "layers/{}/pwff/linear_inner": "encoder.layer.{}.intermediate.dense",
    "layers/{}/pwff/linear_outer": "encoder.layer.{}.output.dense",
    "layers/{}/norm_2": "encoder.layer.{}.output.LayerNorm",
    "head/spans": "qa_outputs",
}

BERT = Family(
    build,
    classes=["Bert"],
    heads=[*HEADS, "ForPreTraining"],
    prefix="bert.",
    names={
        **_SHARED,
        "head/transform": "cls.predictions.transform.dense",
        "head/norm": "cls.predictions.transform.LayerNorm",
        "head/decoder": "cls.predictions.decoder|cls.predictions",
        "head/pool/dense": "pooler.dense",
        "head/classifier": "classifier",
    },
    leftovers=[
        "embeddings.position_ids",
        "embeddings.token_type_ids",
        "pooler.dense.*",
        "cls.seq_relationship.*",
    ],
    ties=TIES,
)

ROBERTA = dataclasses.replace(
    BERT,
    classes=["Roberta", "XLMRoberta"],
    heads=HEADS,
    prefix="roberta.",
    names={
        **_SHARED,
        "head/transform": "lm_head.dense",
        "head/norm": "lm_head.layer_norm",
        "head/decoder": "lm_head.decoder|lm_head",
        "head/pool/dense": "classifier.dense",
        "head/classifier": "classifier.out_proj|classifier",
    },
)
