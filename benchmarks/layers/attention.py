import jax
import jax.numpy as jnp
import numpy as np
import torch

import fnn
from benchmarks.layers import Case
from benchmarks.layers.basic import affine

F = torch.nn.functional
CAUSAL, WIDTH, HEADS, WINDOW = fnn.AttentionMask.Causal, 256, 4, 128
SEQUENCES = [(2, 50, WIDTH), (8, 512, WIDTH)]


def arrays(*shapes):
    return lambda rng: [rng.standard_normal(shape, np.float32) for shape in shapes]


def triple(*shape):
    return lambda rng: [fnn.KeyQueryValue(*arrays(shape, shape, shape)(rng))]


def with_bias(batch, length):
    return lambda rng: triple(batch, length, WIDTH)(rng) + arrays((HEADS, length, length))(rng)


def attend(key, query, value, *bias, **options):
    heads = (x.reshape(*x.shape[:-1], HEADS, -1) for x in (query, key, value))
    return jax.nn.dot_product_attention(*heads, *bias, **options).reshape(query.shape)


def torch_attend(key, query, value, *bias, **options):
    heads = (x.unflatten(-1, (HEADS, -1)).transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads, *bias, **options).transpose(1, 2).flatten(2)


def torch_window(params, x):
    everything = x.key.new_ones((x.key.shape[1],) * 2, dtype=torch.bool)
    return torch_attend(*x, everything.tril().triu(-WINDOW))


def projected(attend, params, x, memory, **options):
    parts = (
        affine(params["key"], memory),
        affine(params["query"], x),
        affine(params["value"], memory),
    )
    return affine(params["output"], attend(*parts, **options))


def stack(params, x, memory=None, key=None):
    def added(x, y, norm):
        return jax.nn.standardize(x + y) * norm["weight"] + norm["bias"]

    for p in params["layers"].values():
        x = added(x, projected(attend, p.get("mha") or p["self_attn"], x, x), p["norm_1"])
        if memory is not None:
            x = added(x, projected(attend, p["cross_attn"], x, memory), p["norm_2"])
        hidden = jax.nn.gelu(affine(p["pwff"]["linear_inner"], x), approximate=False)
        x = added(x, affine(p["pwff"]["linear_outer"], hidden), p.get("norm_3", p["norm_2"]))
    return x


def angles(length, width):
    return np.outer(np.arange(length), 1e4 ** (-np.arange(0, width, 2) / width)).astype(np.float32)


def rotary(params, x, key):
    at = angles(x.shape[1], WIDTH // HEADS)[:, None]
    u, v = jnp.unstack(x.reshape(*x.shape[:2], HEADS, -1, 2), axis=-1)
    cos, sin = np.cos(at), np.sin(at)
    return jnp.stack([u * cos - v * sin, u * sin + v * cos], -1).reshape(x.shape)


class TorchRotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        turns = torch.tensor(np.exp(1j * angles(512, WIDTH // HEADS))[:, None])
        self.register_buffer("turns", turns)

    def forward(self, x):
        pairs = torch.view_as_complex(x.unflatten(-1, (HEADS, -1, 2)))
        return torch.view_as_real(pairs * self.turns[: x.shape[1]]).flatten(2)


class TorchSinusoids(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.tensor(TABLE))

    def forward(self, x):
        return x + self.table[: x.shape[1]]


class Biased(fnn.Config):
    attention: fnn.Config

    def forward(self, m, x, bias, /):
        return m.attention(x, attention_bias=bias)


def learned(params, x, key=None):
    return x + params["weight"][: x.shape[1]]


TABLE = np.stack([f(angles(512, WIDTH)) for f in (np.sin, np.cos)], -1).reshape(512, WIDTH)
TORCH_LAYER = {"dropout": 0.0, "activation": "gelu", "batch_first": True}
WITH_MEMORY = [arrays((2, 20, WIDTH), (2, 50, WIDTH)), arrays((8, 256, WIDTH), (8, 384, WIDTH))]

CASES = [
    Case(
        "Attention, causal",
        fnn.Attention(HEADS, CAUSAL, dropout=0),
        lambda params, x, key: attend(*x, is_causal=True),
        lambda params, x: torch_attend(*x, is_causal=True),
        [triple(2, 50, WIDTH), triple(8, 512, WIDTH), triple(1, 2000, WIDTH)],
    ),
    Case(
        "Attention, window",
        fnn.Attention(HEADS, fnn.AttentionMask.Window(WINDOW), dropout=0),
        lambda params, x, key: attend(*x, is_causal=True, local_window_size=(WINDOW, 0)),
        torch_window,
        [triple(1, 200, WIDTH), triple(1, 2000, WIDTH)],
    ),
    Case(
        "Attention, trained bias",
        Biased(fnn.Attention(HEADS, dropout=0)),
        lambda params, x, bias, key: attend(*x, bias[None]),
        lambda params, x, bias: torch_attend(*x, bias),
        [with_bias(2, 50), with_bias(8, 512)],
    ),
    Case(
        "MultiHeadAttention",
        fnn.MultiHeadAttention(WIDTH, HEADS, dropout=0),
        lambda params, x, key: projected(attend, params, x, x),
        lambda params, x: projected(torch_attend, params, x, x),
        SEQUENCES,
    ),
    Case(
        "CrossAttention",
        fnn.CrossAttention(WIDTH, WIDTH, HEADS, HEADS, WIDTH // HEADS, dropout=0),
        lambda params, x, memory, key: projected(attend, params, x, memory),
        lambda params, x, memory: projected(torch_attend, params, x, memory),
        WITH_MEMORY,
    ),
    Case(
        "TransformerEncoder",
        fnn.TransformerEncoder(WIDTH, 1024, HEADS, 1, dropout=0),
        stack,
        torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 1024, **TORCH_LAYER),
        SEQUENCES,
    ),
    Case(
        "TransformerDecoder",
        fnn.TransformerDecoder(WIDTH, 1024, HEADS, 1, dropout=0),
        stack,
        torch.nn.TransformerDecoderLayer(WIDTH, HEADS, 1024, **TORCH_LAYER),
        WITH_MEMORY,
    ),
    Case("Rotary", fnn.Rotary(512, WIDTH // HEADS), rotary, TorchRotary(), SEQUENCES),
    Case(
        "PositionalEncoding",
        fnn.PositionalEncoding(WIDTH),
        lambda params, x, key: x + TABLE[: x.shape[1]],
        TorchSinusoids(),
        SEQUENCES,
    ),
    Case("PositionEmbedding", fnn.PositionEmbedding(512, WIDTH), learned, learned, SEQUENCES),
]
