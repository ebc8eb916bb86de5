"""Attention, positions and transformers."""

import numpy as np

import fnn
from tests.catalogue import Case, Draw, floats, integers, mask

CAUSAL, Window, Power = fnn.AttentionMask.Causal, fnn.AttentionMask.Window, fnn.AttentionMask.Power
ENCODER = fnn.TransformerEncoder(4, 6, 2, 1)
DECODER = fnn.TransformerDecoder(4, 6, 2, 1)
ROTARY = fnn.Rotary(16, 2)
X, MEMORY = floats(4, 3, 4), floats(4, 5, 4)
# A layer is tested with its real parts in its stack, so alone it gets parts that compile quickly.
SIMPLE = fnn.Tanh()


def documents(*shape):
    return Draw(
        lambda rng, shape: np.cumsum(rng.random(shape) < 2 / shape[-1], -1, np.int32), shape
    )


def triple(queries, keys, query=4, key=4, value=4):
    return fnn.KeyQueryValue(
        floats(4, keys, key), floats(4, queries, query), floats(4, keys, value)
    )


def slow(*args, **keywords):
    return Case(*args, slow=True, **keywords)


CASES = [
    Case(fnn.KQV(4, 2, 3), X),
    Case(fnn.Attention(2), triple(3, 5, value=6), mask_pad=mask(4, 5)),
    slow(
        fnn.Attention(2, Window(1), heads_kv=1, quiet_softmax=True),
        triple(7, 7, key=2),
        mask_pad=mask(4, 7),
        segment_ids=documents(4, 7),
    ),
    slow(
        fnn.Attention(2, Power(2, 3)),
        triple(7, 9),
        mask_attn=mask(4, 2, 7, 9),
        attention_bias=floats(2, 7, 9),
    ),
    slow(fnn.Attention(2, CAUSAL), triple(301, 301), mask_pad=mask(4, 301), tuned=True),
    slow(
        fnn.Attention(2, heads_kv=1),
        triple(259, 259, key=2),
        segment_ids=documents(4, 259),
        attention_bias=floats(2, 259, 259),
        tuned=True,
    ),
    Case(fnn.Cache(4), X, time_axis=None),
    slow(
        fnn.Sequential(fnn.KQV(4, 4, 4), fnn.Cache(4), ROTARY, fnn.Attention(2, Window(1))),
        floats(4, 7, 4),
        mask_pad=mask(4, 7),
        segment_ids=documents(4, 7),
    ),
    Case(ROTARY, X),
    slow(ROTARY.with_pairs("Halves"), X, positions=integers(16, 4, 3), mask_pad=mask(4, 3)),
    slow(fnn.Rotary(99, 8), floats(4, 33, 16), positions=integers(99, 4, 33), tuned=True),
    Case(fnn.PositionalEncoding(4), X),
    slow(fnn.PositionalEncoding(4), X, mask_pad=mask(4, 3)),
    Case(fnn.PositionEmbedding(5, 4), X),
    slow(fnn.PositionEmbedding(5, 4), X, mask_pad=mask(4, 3), segment_ids=documents(4, 3)),
    Case(fnn.MultiHeadAttention(4, 2, dropout=0), X),
    Case(fnn.CrossAttention(4, 3, 2, 1, 5, dropout=0), X, floats(4, 5, 3)),
    slow(
        fnn.CrossAttention(4, 3, 2, 1, 5),
        floats(4, 131, 4),
        memory=floats(4, 503, 3),
        memory_mask_pad=mask(4, 503),
        tuned=True,
    ),
    Case(fnn.PositionWiseFeedForward(4, 6, dropout=0, activation="Tanh"), X),
    # Tuned at any size, by the fence on their residual stream.
    Case(fnn.TransformerEncoderLayer(*[SIMPLE] * 5), X, tuned=True),
    Case(fnn.TransformerDecoderLayer(*[SIMPLE] * 7, norm_first=True), X, tuned=True),
    Case(ENCODER.with_dropout(0), X, tuned=True),
    slow(
        ENCODER.replace(n_layers=2, scan=True, mask=CAUSAL, rotary=ROTARY, n_heads_kv=1),
        X,
        mask_pad=mask(4, 3),
        tuned=True,
    ),
    Case(DECODER.with_dropout(0), X, MEMORY, tuned=True),
    slow(
        DECODER.replace(n_layers=2, scan=True, mask=CAUSAL, norm_first=True),
        X,
        memory=MEMORY,
        memory_mask_pad=mask(4, 5),
        tuned=True,
    ),
]
