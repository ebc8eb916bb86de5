import math

import jax
import numpy as np
import pytest

import fnn
from fnn.ops import blocked_attention
from tests.parity import assert_matches, normal, torch

F = torch.nn.functional
CAUSAL, Window, Power = fnn.AttentionMask.Causal, fnn.AttentionMask.Window, fnn.AttentionMask.Power


def seeds(quick, total):
    marked = [pytest.param(n, marks=[pytest.mark.slow] * (n >= quick)) for n in range(total)]
    return pytest.mark.parametrize("seed", marked)


def pick(rng, *options):
    return options[rng.integers(len(options))]


def sees(mask, p, j):
    """Whether the queries at positions `p` see the keys at `j`, as Burn's layer defines it."""
    if mask is None:
        return np.ones((p + j).shape, bool)
    if mask.kind == "Power":
        gap, hops = p // mask.block - j // mask.block, [0] + [2**n for n in range(16)]
        return (j <= p) & (
            np.isin(gap, hops) | (j < mask.block) | (gap < mask.window // mask.block)
        )
    return (j <= p) & (mask.kind == "Causal" or j >= p - mask.window)


def visible(mask, queries, pad, ids):
    """`[Tq, Tk]` for one row, found by walking along it."""
    documents, positions, document, position, current = [], [], 0, -1, None
    for padded, name in zip(pad, ids, strict=True):
        if not padded:
            if current is not None and name != current:
                document, position = document + 1, -1
            current, position = name, position + 1
        documents.append(document)
        positions.append(position)
    extra = max(queries - len(pad), 0)
    p = np.array([*positions, *range(position + 1, position + 1 + extra)])[-queries:, None]
    d = np.array(documents + [document] * extra)[-queries:, None]
    return sees(mask, p, np.array(positions)) & (d == np.array(documents)) & ~pad


def attend(query, key, value, heads, groups, seen, bias=0.0, quiet=False):
    """PyTorch's fused attention. A quiet softmax has one more key, with score and value 0."""
    query, key, value = (
        x.unflatten(-1, (n, -1)).transpose(-3, -2)
        for x, n in ((query, heads), (key, groups), (value, groups))
    )
    added = torch.zeros(*query.shape[:-1], key.shape[-2], dtype=torch.float64) + bias
    added = added.masked_fill(~torch.tensor(np.array(seen)), -math.inf)
    if quiet:
        key, value, added = (
            F.pad(key, (0, 0, 0, 1)),
            F.pad(value, (0, 0, 0, 1)),
            F.pad(added, (0, 1)),
        )
    y = F.scaled_dot_product_attention(query, key, value, added, enable_gqa=True)
    return y.transpose(-3, -2).flatten(-2)


def linear(params, x):
    return x @ params["weight"] + params["bias"]


class Biased(fnn.Config):
    """Takes the bias as an input, so that its gradient is compared."""

    attention: fnn.Config

    def forward(self, m, x, bias=None, /):
        return m.attention(x, attention_bias=bias)


def compare_attention(
    rng, layer, batch, queries, keys, pad=False, packed=False, pairs=None, bias=None
):
    heads, groups = layer.heads, layer.heads_kv or layer.heads
    x = fnn.KeyQueryValue(
        normal(rng, *batch, keys, groups * 3),
        normal(rng, *batch, queries, heads * 3),
        normal(rng, *batch, keys, groups * 5),
    )
    padded = (rng.random((*batch, keys)) < 0.3) & pad
    ids = np.cumsum(rng.random((*batch, keys)) < 3 / keys, -1) % 2 * packed
    rows = zip(padded.reshape(-1, keys), ids.reshape(-1, keys), strict=True)
    seen = np.array([visible(layer.mask, queries, *row) for row in rows])
    seen = seen.reshape(*batch, 1, queries, keys)
    side = ({"mask_pad": padded} if pad else {}) | ({"segment_ids": ids} if packed else {})
    if pairs is not None:
        side["mask_attn"] = hidden = rng.random((*pairs, queries, keys)) < 0.3
        seen = seen & ~(hidden if len(pairs) > len(batch) else hidden[..., None, :, :])

    def reference(params, x, bias=0.0):
        return attend(x.query, x.key, x.value, heads, groups, seen, bias, layer.quiet_softmax)

    biases = [] if bias is None else [normal(rng, *bias, keys)]
    assert_matches(Biased(layer), reference, x, *biases, **side)


@seeds(4, 28)
def test_attention(seed):
    rng = np.random.default_rng(seed)
    mask = [None, CAUSAL, Window(seed // 4 % 3), Power(pick(rng, 1, 2), pick(rng, 0, 3, 6))][
        seed % 4
    ]
    groups, batch, keys = pick(rng, 1, 2), pick(rng, (), (3,), (2, 3)), pick(rng, 1, 7, 13, 17)
    heads, queries = groups * pick(rng, 1, 3), pick(rng, keys, keys, 4, 19)
    compare_attention(
        rng,
        fnn.Attention(heads, mask, heads_kv=groups, quiet_softmax=pick(rng, False, True)),
        batch,
        queries,
        keys,
        pad=pick(rng, False, True),
        packed=queries == keys and pick(rng, False, True, True),
        pairs=pick(rng, None, (), batch, (*batch, heads)),
        bias=pick(rng, None, (queries,), (heads, 1), (*batch, heads, queries)),
    )


LARGE = [
    (Window(70), 531, 531, {"packed": True, "bias": (4, 531)}),
    (None, 259, 301, {"pad": True, "pairs": (2,)}),
    (None, 701, 701, {"pad": True, "packed": True}),
    (None, 17, 4099, {"bias": (2, 1, 17)}),
    (CAUSAL, 1301, 1301, {"bias": (4, 1)}),
    (CAUSAL, 259, 600, {"pad": True, "pairs": (2, 4)}),
    (CAUSAL, 600, 259, {"pairs": ()}),
    (CAUSAL, 531, 531, {"pad": True, "packed": True, "bias": (2, 4, 531)}),
    (Window(0), 513, 513, {}),
    (Window(300), 777, 1030, {"bias": (1,)}),
    (Window(40), 777, 300, {}),
    (Window(40), 600, 600, {"pad": True}),
    (Power(16, 40), 531, 531, {"pad": True, "packed": True}),
    (Power(7, 0), 300, 555, {}),
]


@seeds(1, len(LARGE))
def test_blocked_attention(seed):
    mask, queries, keys, options = LARGE[seed]
    assert 2 * 4 * queries * keys >= blocked_attention.MIN_SCORES
    layer = fnn.Attention(4, mask, heads_kv=[2, 4, 1][seed % 3], quiet_softmax=seed % 4 == 1)
    compare_attention(np.random.default_rng(seed), layer, (2,), queries, keys, **options)


def rotated(rotary, x, positions):
    """Each pair of features, as a complex number, times a number on the unit circle."""
    width, halves = rotary.d_model, rotary.pairs == "Halves"
    angles = positions[..., None, None] / rotary.theta ** (np.arange(width // 2) * 2 / width)
    pairs = (
        x.unflatten(-1, (-1, 2, width // 2)).mT if halves else x.unflatten(-1, (-1, width // 2, 2))
    )
    turned = torch.view_as_complex(pairs.contiguous()) * torch.tensor(np.exp(1j * angles))
    turned = torch.view_as_real(turned)
    return (turned.mT if halves else turned).flatten(-3)


@seeds(2, 6)
def test_rotary(seed):
    rng = np.random.default_rng(seed)
    pairs = ["Adjacent", "Halves"][seed % 2]
    layer = fnn.Rotary(300, pick(rng, 4, 6, 16), theta=pick(rng, 1e2, 1e4, 5e5), pairs=pairs)
    x = normal(rng, 2, 9, layer.d_model * pick(rng, 1, 3))
    side = {"positions": rng.integers(300, size=(2, 9))} if seed % 3 else {}
    positions = side.get("positions", np.arange(9))
    assert_matches(layer, lambda _, x: rotated(layer, x, positions), x, **side)


def test_position_tables():
    x = normal(np.random.default_rng(0), 2, 5, 6)
    side = {
        "mask_pad": np.array([[1, 1, 0, 0, 0], [0, 0, 1, 0, 0]], bool),
        "segment_ids": np.array([[9, 8, 7, 7, 7], [1, 2, 3, 2, 1]]),
    }
    at = np.array([[0, 0, 0, 1, 2], [0, 0, 0, 1, 0]])
    learned = fnn.PositionEmbedding(3, 6)
    assert_matches(learned, lambda p, x: x + F.embedding(torch.tensor(at), p["weight"]), x, **side)
    angles = at[..., None] * np.exp(-math.log(500) * (np.arange(6) // 2 * 2) / 6)
    table = torch.tensor(np.where(np.arange(6) % 2, np.cos(angles), np.sin(angles)))
    assert_matches(fnn.PositionalEncoding(6, max_timescale=500), lambda _, x: x + table, x, **side)


def test_kqv():
    def reference(params, x):
        return [linear(params[name], x) for name in ("key", "query", "value")]

    assert_matches(fnn.KQV(5, 3, 4), reference, normal(np.random.default_rng(0), 2, 6, 5))


def torch_names(params):
    """The parameters of one of fnn's attentions, as `torch.nn.MultiheadAttention` holds them."""
    projections = [params[name] for name in ("query", "key", "value")]
    return {
        "in_proj_weight": torch.cat([p["weight"].T for p in projections]),
        "in_proj_bias": torch.cat([p["bias"] for p in projections]),
        "out_proj.weight": params["output"]["weight"].T,
        "out_proj.bias": params["output"]["bias"],
    }


def trailing_padding(rng, batch, length):
    return np.arange(length) >= rng.integers(1, length + 1, (batch, 1))


@pytest.mark.parametrize("method", ["forward", "weights"])
def test_multi_head_attention(method):
    rng = np.random.default_rng(0)
    inputs = normal(rng, 3, 4, 6), normal(rng, 3, 5, 6), normal(rng, 3, 5, 6)
    pad, module = trailing_padding(rng, 3, 5), torch.nn.MultiheadAttention(6, 2, batch_first=True)

    def reference(params, *inputs):
        options = {"key_padding_mask": torch.tensor(pad), "average_attn_weights": False}
        both = torch.func.functional_call(module, torch_names(params), inputs, options)
        return both[method == "weights"]

    assert_matches(fnn.MultiHeadAttention(6, 2), reference, *inputs, mask_pad=pad, method=method)


@seeds(1, 3)
def test_grouped_heads_with_rotary(seed):
    rng, length = np.random.default_rng(seed), [7, 9, 301][seed]
    rotary = fnn.Rotary(400, 4, pairs=["Halves", "Adjacent"][seed % 2])
    layer = fnn.MultiHeadAttention(24, 6, n_heads_kv=seed + 1, mask=CAUSAL, rotary=rotary)

    def reference(p, x):
        q, k = (rotated(rotary, linear(p[n], x), np.arange(length)) for n in ("query", "key"))
        y = attend(q, k, linear(p["value"], x), 6, seed + 1, np.tri(length, dtype=bool))
        return linear(p["output"], y)

    assert_matches(layer, reference, normal(rng, 2, length, 24))


@seeds(1, 4)
def test_cross_attention(seed):
    rng, (queries, keys) = np.random.default_rng(seed), (4, 7) if seed < 3 else (131, 523)
    groups, quiet = [2, 1, 4][seed % 3], seed % 2 == 1
    pad, pairs = rng.random((2, keys)) < 0.3, rng.random((2, queries, keys)) < 0.3

    def reference(p, x, memory):
        projected = linear(p["query"], x), linear(p["key"], memory), linear(p["value"], memory)
        seen = ~(pairs | pad[:, None])[:, None]
        return linear(p["output"], attend(*projected, 4, groups, seen, quiet=quiet))

    layer = fnn.CrossAttention(6, 5, 4, groups, 3, quiet_softmax=quiet)
    inputs = normal(rng, 2, queries, 6), normal(rng, 2, keys, 5)
    assert_matches(layer, reference, *inputs, memory_mask_pad=pad, memory_mask_attn=pairs)


def run_stack(config, module, params, x, *memory, **masks):
    """PyTorch's own layer, once for each of a stack's."""
    for i in range(config.n_layers):
        layers = params["layers"]
        own = jax.tree.map(lambda x, i=i: x[i], layers) if config.scan else layers[str(i)]
        parts = {
            "self_attn": torch_names(own["self_attn" if memory else "mha"]),
            "linear1": {name: p.t() for name, p in own["pwff"]["linear_inner"].items()},
            "linear2": {name: p.t() for name, p in own["pwff"]["linear_outer"].items()},
            "multihead_attn": torch_names(own["cross_attn"]) if memory else {},
        } | {name.replace("_", ""): p for name, p in own.items() if name.startswith("norm")}
        flat = {f"{part}.{name}": p for part in parts for name, p in parts[part].items()}
        tensors = {name: torch.tensor(mask) for name, mask in masks.items()}
        x = torch.func.functional_call(module, flat, (x, *memory), tensors, strict=True)
    return x


def stack_and_peer(ours, theirs, seed):
    activation, norm_first = ["Gelu", "Relu"][seed // 2 % 2], seed % 2 == 1
    shared = {"norm_first": norm_first, "layer_norm_eps": 10.0 ** -(seed + 1)}
    config = ours(12, 7, 3, 2, activation=activation, scan=seed % 3 == 0, **shared)
    return config, theirs(12, 3, 7, 0.0, activation.lower(), batch_first=True, **shared)


@seeds(1, 5)
def test_encoder(seed):
    rng, length = np.random.default_rng(seed), 5 if seed < 4 else 301
    config, peer = stack_and_peer(fnn.TransformerEncoder, torch.nn.TransformerEncoderLayer, seed)
    pad, pairs = trailing_padding(rng, 2, length), rng.random((length, length)) < 0.3
    pairs[:, 0] = False

    def reference(params, x):
        return run_stack(config, peer, params, x.tensor, src_mask=pairs, src_key_padding_mask=pad)

    x = fnn.TransformerEncoderInput(normal(rng, 2, length, 12)).mask_pad(pad).mask_attn(pairs)
    assert_matches(config, reference, x)


@seeds(1, 5)
def test_decoder(seed):
    rng, (length, sources) = np.random.default_rng(seed), (5, 4) if seed < 4 else (301, 333)
    config, peer = stack_and_peer(fnn.TransformerDecoder, torch.nn.TransformerDecoderLayer, seed)
    masks = {
        "tgt_mask": ~np.tri(length, dtype=bool),
        "memory_mask": (rng.random((length, sources)) < 0.3) & (np.arange(sources) > 0),
        "tgt_key_padding_mask": trailing_padding(rng, 2, length),
        "memory_key_padding_mask": trailing_padding(rng, 2, sources),
    }
    x = (
        fnn.TransformerDecoderInput(normal(rng, 2, length, 12), normal(rng, 2, sources, 12))
        .target_mask_pad(masks["tgt_key_padding_mask"])
        .memory_mask_pad(masks["memory_key_padding_mask"])
        .memory_mask_attn(masks["memory_mask"])
    )
    assert_matches(
        config.with_mask(CAUSAL) if seed % 2 else config,
        lambda params, x: run_stack(config, peer, params, x.target, x.memory, **masks),
        x if seed % 2 else x.target_mask_attn(masks["tgt_mask"]),
    )
