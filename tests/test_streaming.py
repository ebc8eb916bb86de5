import functools
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.layers import segments
from fnn.testing import assert_close
from fnn.tools.streaming import both_passes
from tests.test_attention import CAUSAL, TOY, Power, Window, drawn, normal

WIDTH, LENGTH, LONGEST_CHUNK = 4, 14, 6
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class RunningMean(fnn.Config):
    """A user's layer with its own cache: the mean of the document so far."""

    def forward(self, m, x, *, mask_pad=None, segment_ids=None):
        valid, starts = segments.boundaries(m, x.shape[:1], x.shape[1], mask_pad, segment_ids)
        valid = jnp.ones(x.shape[:2], bool) if valid is None else valid
        starts = jnp.zeros_like(valid) if starts is None else starts
        terms = jnp.where(valid[..., None], jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1), 0)
        empty = {"total": jnp.zeros_like(terms[:, 0])}
        past, keep = m.stream(lambda max_length: empty) or (empty, lambda cache: None)

        def add(total, step):
            return (jnp.where(step[1][:, None], 0, total) + step[0],) * 2

        total, totals = jax.lax.scan(add, past["total"], (terms.swapaxes(0, 1), starts.T))
        keep({"total": total})
        return (totals[..., :-1] / jnp.maximum(totals[..., -1:], 1)).swapaxes(0, 1)


class Twice(fnn.Config):
    """One layer called twice, which needs two caches."""

    layer: fnn.Config

    def forward(self, m, x):
        return m.layer(m.layer(x))


def random_layers(rng):
    """One of each kind of causal layer, from `[batch, time, WIDTH]` to the same."""

    def pick(*options):
        return options[rng.integers(len(options))]

    def mask():
        return pick(CAUSAL, Window(pick(0, 1, 3, LENGTH)), Power(pick(1, 2), pick(0, 4)))

    rotary = fnn.Rotary(LENGTH, 2)
    options = {"mask": mask(), "rotary": pick(None, rotary), "n_heads_kv": pick(1, 2)}
    stack = options | {"scan": pick(False, True), "norm_first": pick(False, True)}
    cached = pick([rotary, fnn.Cache(2 + LONGEST_CHUNK)], [fnn.Cache(2 + LONGEST_CHUNK), rotary])
    convolution = {"dilation": pick(1, 2), "padding": "causal", "channels_last": True}
    kqv = fnn.KQV(WIDTH, WIDTH, WIDTH)
    return [
        fnn.MultiHeadAttention(WIDTH, 2, mask=Window(pick(1, 3)), rotary=rotary, n_heads_kv=1),
        RunningMean(),
        fnn.PositionEmbedding(LENGTH, WIDTH),
        fnn.Sequential(kqv, fnn.Attention(2, Power(2, 0), quiet_softmax=pick(False, True))),
        fnn.Conv1d(WIDTH, WIDTH, pick(2, 3), **convolution),
        pick(fnn.Rnn, fnn.Gru, fnn.Lstm)(WIDTH, WIDTH),
        fnn.Sequential(kqv, *cached, fnn.Attention(2, Window(2))),
        fnn.PositionalEncoding(WIDTH),
        fnn.TransformerDecoder(WIDTH, 3, 2, pick(1, 2), **stack),
        fnn.TransformerEncoder(WIDTH, 3, 2, 2, **stack),
        fnn.Sequential(kqv, fnn.Cache(LENGTH), fnn.Attention(1, mask())),
        fnn.MultiHeadAttention(WIDTH, 2, **options),
    ]


def random_stack(seed, rng):
    """Three layers in random wrappers. The first seeds take each kind in turn."""
    kinds = random_layers(rng)
    in_turn = 3 * seed < len(kinds)
    wrappers = [fnn.Remat, fnn.Residual, Twice, lambda layer: fnn.Repeat(layer, 2), lambda x: x]
    layers = []
    for index in range(3 * seed, 3 * seed + 3):
        layer = kinds[index if in_turn else rng.integers(len(kinds))]
        for wrapper in [(index + 2) % 5] if in_turn else rng.integers(5, size=rng.integers(3)):
            layer = wrappers[wrapper](layer)
        layers.append(layer)
    return fnn.Sequential(*layers)


def in_chunks(model, params, x, sizes, max_length=None, apply=None, **side):
    """The outputs of a stream, joined. Time is the second axis of `x`."""

    def chunk(start, stop):
        cut = {n: side[n][:, start:stop] for n in ("mask_pad", "segment_ids") if n in side}
        pairs = ("mask_attn", "attention_bias", "memory_mask_attn")
        cut |= {n: side[n][..., start:stop, :] for n in pairs if n in side}
        return jax.tree.map(lambda a: a[:, start:stop], x), side | cut

    chunks = [chunk(*edges) for edges in itertools.pairwise([0, *np.cumsum(sizes)])]
    state = model.init_cache(chunks[0][0], max_length=max_length or sum(sizes), **chunks[0][1])
    outputs = []
    for arrays, keywords in chunks:
        y, state = (apply or model.apply)(params, arrays, state=state, **keywords)
        outputs.append(y)
    return np.concatenate(outputs, -2)


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 14))])
def test_any_chunking_and_any_packing_of_any_causal_stack(seed):
    rng = np.random.default_rng(seed)
    model = random_stack(seed, rng)
    params, x = drawn(model), normal(3, LENGTH, WIDTH, seed=seed)
    memory = {"memory": normal(3, 5, WIDTH)} if "Decoder" in repr(model) else {}
    # Padding on the left, anywhere, and on the right. An id may come back after another.
    pad = np.stack([np.arange(LENGTH) < 4, rng.random(LENGTH) < 0.4, np.arange(LENGTH) > 10])
    ids = np.cumsum(rng.random(pad.shape) < 0.15, 1) % 2
    pad, ids = pad & (seed % 4 != 2), ids * (seed % 4 != 3)
    side = {"mask_pad": pad} if pad.any() else {}
    side |= ({"segment_ids": np.where(pad, 7, ids)} if ids.any() else {}) | memory
    x[pad] = np.nan
    full = np.asarray(model.apply(params, x, **side))

    size = rng.integers(2, LONGEST_CHUNK + 1)
    long = min(LENGTH // size, 3)
    sizes = rng.permutation([size] * long + [1] * (LENGTH - size * long))
    assert_close(in_chunks(model, params, x, sizes, **side)[~pad], full[~pad], "chunks")

    # Each document starts a row of its own, where what follows it can have no effect.
    documents = []
    for row in range(3):
        for _, steps in itertools.groupby(np.flatnonzero(~pad[row]), ids[row].__getitem__):
            documents.append((row, list(steps)))
    rows = np.stack([np.resize(x[row, steps], (LENGTH, WIDTH)) for row, steps in documents])
    own = {name: value[[row for row, _ in documents]] for name, value in memory.items()}
    alone = np.asarray(model.apply(params, rows, **own))
    alone = np.concatenate(
        [y[: len(steps)] for y, (_, steps) in zip(alone, documents, strict=True)]
    )
    assert_close(full[~pad], alone, "packed")


ONE_ROW = jax.tree.map(lambda x: x[None], TOY)
OWN_CACHE, WITH_CACHE = (
    fnn.Attention(1, CAUSAL),
    fnn.Sequential(fnn.Cache(3), fnn.Attention(1, CAUSAL)),
)


@pytest.mark.parametrize("model", [OWN_CACHE, WITH_CACHE])
@pytest.mark.parametrize("sizes", [[3], [2, 1], [1, 1, 1]])
def test_chunks_of_any_size_see_all_that_came_before(model, sizes):
    np.testing.assert_allclose(in_chunks(model, {}, ONE_ROW, sizes).ravel(), [1, 1.5, 3], 1e-6)


@pytest.mark.parametrize("model", [OWN_CACHE, WITH_CACHE, fnn.Attention(1, Window(0))])
def test_going_past_max_length_raises_or_is_nan(model):
    with pytest.raises(fnn.ShapeError, match="outgrown the max_length=2"):
        in_chunks(model, {}, ONE_ROW, [1, 1, 1], max_length=2)
    y = in_chunks(model, {}, ONE_ROW, [1, 1, 1], max_length=2, apply=jax.jit(model.apply))
    assert np.isnan(y.ravel()).tolist() == [False, False, True]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("mask", [CAUSAL, Window(0)])
def test_a_write_past_the_end_overwrites_nothing(mask, dtype):
    layer = fnn.Attention(1, mask)
    steps = [fnn.KeyQueryValue(*np.array([[[[n]], [[-n]]]] * 3, dtype)) for n in (1, 2, 3)]
    state, apply, held = layer.init_cache(steps[0], max_length=2), jax.jit(layer.apply), []
    for x in steps:
        _, state = apply({}, x, state=state)
        [cache] = (cache for cache in state["stream"].values() if "value" in cache)
        held.append(np.asarray(cache["value"], np.float32).ravel().tolist())
    assert held[1] == held[2] == ([1, 2, -1, -2] if mask == CAUSAL else [2, -2])


def test_a_window_keeps_only_its_keys():
    layer, x = fnn.MultiHeadAttention(8, 2, mask=Window(7)), normal(3, 1, 8)
    state = layer.init_cache(x, max_length=10**6)
    assert max(leaf.size for leaf in jax.tree.leaves(state)) == 3 * (7 + 1) * 8


def test_cache_gives_its_last_entries_oldest_first_and_drops_padding_before_them():
    cache, x = fnn.Cache(3), np.float32([[1], [2], [3], [4], [5], [6]])
    pad = np.array([0, 1, 0, 1, 0, 0], bool)
    state, seen = cache.init_cache(x[:2], max_length=6), []
    for at in slice(0, 2), slice(2, 4), slice(4, 6):
        y, state = cache.apply({}, x[at], state=state, mask_pad=pad[at])
        seen.append(np.asarray(y.values)[np.asarray(y.valid), 0].tolist())
    assert seen == [[1], [1, 3], [3, 5, 6]] and y.positions.tolist() == [1, 2, 3]


def test_a_cache_too_short_for_the_window_is_an_error():
    model = fnn.Sequential(fnn.Cache(2), fnn.Attention(1, Window(2)))
    with pytest.raises(fnn.ShapeError, match="a Cache of 2 has dropped; wanted 3"):
        in_chunks(model, {}, ONE_ROW, [1, 1, 1])
    with pytest.raises(fnn.ShapeError, match="got 3 queries after a Cache of 2"):
        in_chunks(model, {}, ONE_ROW, [3])


@pytest.mark.parametrize("mask", [Window(2), slow(CAUSAL)])
def test_masks_bias_and_weights_have_a_column_for_each_position_of_the_stream(mask):
    layer, x = fnn.Attention(2, mask), fnn.KeyQueryValue(*normal(3, 2, 8, 4))
    side = {"mask_attn": normal(2, 8, 8) > 1, "attention_bias": normal(2, 8, 8, seed=1)}
    side["mask_pad"] = normal(2, 8) > 0.5
    got = in_chunks(layer, {}, x, [3, 1, 3, 1], method="weights", **side)
    assert_close(got, layer.apply({}, x, method="weights", **side))


@pytest.mark.parametrize(
    ("mask", "sizes", "max_length", "padded"),
    [
        (CAUSAL, [31, 31, 1, 1, 1, 31], 512, True),
        slow(CAUSAL, [301, 301, 1, 301, 301, 1], 2500, True),
        slow(Power(8, 16), [301, 1, 301], 603, False),
        slow(Window(100), [531, 1, 531], 1100, False),
        slow(Window(600), [17] * 4 + [1] * 12 + [301] * 3, 2000, False),
        slow(Window(600), [17] * 6 + [1, 301, 301], 900, True),
    ],
)
def test_long_streams_on_each_side_of_the_lengths_at_which_slots_are_skipped(
    mask, sizes, max_length, padded
):
    layer, length = fnn.Attention(4, mask, heads_kv=2), sum(sizes)
    x = fnn.KeyQueryValue(normal(2, length, 4), normal(2, length, 8), normal(2, length, 6, seed=1))
    side = {"mask_pad": normal(2, length) > 1} if padded else {}
    assert_close(in_chunks(layer, {}, x, sizes, max_length, **side), layer.apply({}, x, **side))


@pytest.mark.slow
def test_gradients_flow_through_the_caches():
    model, x, memory = (
        fnn.TransformerDecoder(4, 4, 2, 1, mask=Window(1)),
        normal(4, 4),
        normal(3, 4),
    )
    empty = model.init_cache(x, memory, max_length=4)

    def chunked(params, x, memory):
        start, state = model.apply(params, x[:3], memory, state=empty)
        return jnp.concatenate([start, model.apply(params, x[3:], memory, state=state)[0]])

    got, wanted = (
        jax.jit(jax.grad(lambda *args, f=f: jnp.sin(f(*args)).sum(), (0, 1, 2)))(
            drawn(model), x, memory
        )
        for f in (chunked, model.apply)
    )
    assert_close(got, wanted)


def test_the_memory_is_projected_once_and_again_only_if_it_changes():
    layer, x, memory = fnn.CrossAttention(4, 3, 2, 2, 2), normal(2, 1, 4), normal(2, 5, 3)
    params = drawn(layer)
    first, state = layer.apply(params, x, memory, state=layer.init_cache(x, memory, max_length=9))
    spoilt = params | jax.tree.map(lambda x: x * np.nan, {n: params[n] for n in ("key", "value")})
    np.testing.assert_array_equal(layer.apply(spoilt, x, memory, state=state)[0], first)
    for other in -memory, memory[::-1]:
        assert_close(layer.apply(params, x, other, state=state)[0], layer.apply(params, x, other))
    with pytest.raises(fnn.ShapeError, match=r"but init_cache saw \[2, 5, 3\]"):
        layer.apply(params, x, memory[:, :4], state=state)


ENCODER = fnn.TransformerEncoder(64, 8, 2, 2, mask=CAUSAL, rotary=fnn.Rotary(4000, 32))


def test_a_decoding_step_compiles_once():
    model, x = (
        fnn.MultiHeadAttention(4, 2, mask=Window(1), rotary=fnn.Rotary(9, 2)),
        normal(1, 5, 4),
    )
    traces = []

    @jax.jit
    def step(params, x, state):
        traces.append(x.shape)
        return model.apply(params, x, state=state)

    in_chunks(model, drawn(model), x, [1] * 5, apply=step)
    assert len(traces) == 1


def test_a_donated_state_is_reused():
    state = OWN_CACHE.init_cache(ONE_ROW, max_length=3)
    jax.jit(OWN_CACHE.apply, donate_argnames="state")({}, ONE_ROW, state=state)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state) if leaf.ndim == 4)


def passes_over(size, program):
    """What a compiled program runs on every step, and gives arrays of at least `size` elements.

    Each is named by its operation; a fusion, by that of its root.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) .*\{\n((?: .*\n)*)\}", program, re.MULTILINE))
    for name, body in bodies.items():
        if re.search(f"calls={re.escape(name)}\\b(?![.])", program) or "/cross_attn/cond/" in body:
            continue  # the inside of a fusion, or the projection of a new memory
        for shape, op, rest in re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\((.*)", body):
            if math.prod(map(int, shape.split(","))) >= size:
                if op == "fusion":
                    op = re.search(
                        r"ROOT .*? ([\w-]+)\(", bodies[re.search(r"calls=([^,\s]+)", rest)[1]]
                    )[1]
                yield op


@pytest.mark.parametrize(
    ("model", "batch", "max_length"),
    [
        (ENCODER.with_scan(True), 1, 4000),
        slow(ENCODER, 1, 400),
        slow(ENCODER.with_n_heads_kv(1), 3, 4000),
        slow(ENCODER.with_mask(Window(999)), 3, 4000),
        slow(fnn.Remat(ENCODER.with_scan(True)), 3, 4000),
        slow(fnn.TransformerDecoder(64, 8, 2, 2, mask=CAUSAL, scan=True), 3, 1000),
    ],
)
def test_a_jitted_loop_updates_the_cache_in_place(model, batch, max_length):
    x, side = normal(batch, 1, 64), {"mask_pad": np.zeros((batch, 1), bool)}
    if isinstance(model, fnn.TransformerDecoder):
        side["memory"] = normal(batch, max_length, 64)

    @functools.partial(jax.jit, donate_argnums=0)
    def decode(state, params, x, side):
        def step(_, carry):
            return model.apply(params, carry[0], state=carry[1], **side)

        return jax.lax.fori_loop(0, 5, step, (x, state))

    with jax.default_device(jax.devices("cpu")[0]):
        state = model.init_cache(x, max_length=max_length, **side)
        program = decode.lower(state, drawn(model), x, side).compile().as_text()
    one_layer = max(math.prod(leaf.shape[-4:]) for leaf in jax.tree.leaves(state))
    ops = set(passes_over(one_layer, program)) - {"parameter", "get-tuple-element", "bitcast"}
    fingerprint = {"xor"} if "memory" in side else set()
    assert ops and ops <= {"dynamic-update-slice", "scatter"} | fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        fnn.TransformerDecoder(4, 4, 2, 1, mask=Window(1), rotary=fnn.Rotary(9, 2)),
        fnn.Sequential(fnn.KQV(4, 4, 4), fnn.Cache(6), fnn.Attention(2, CAUSAL)),
    ],
)
def test_a_stream_shards_over_explicit_axes(model):
    params, x, side = drawn(model), normal(4, 6, 4), {"mask_pad": normal(4, 6) > 1}
    side |= {"memory": normal(4, 3, 4)} if isinstance(model, fnn.TransformerDecoder) else {}
    wanted = model.apply(params, x, **side)

    def apply(params, x, state, **side):
        x, side = jax.device_put((x, side), jax.P("batch"))
        return model.apply(params, x, state=state, **side)

    with jax.set_mesh(jax.make_mesh((4,), ("batch",), devices=jax.devices("cpu"))):
        got = in_chunks(model, params, x, [2, 1, 2, 1], apply=apply, **side)
    assert_close(got, wanted)


def test_attention_that_looks_ahead_refuses_by_name():
    with pytest.raises(
        fnn.ConfigError, match=r"layers/0/mha/attention \(Attention\): cannot stream"
    ):
        fnn.TransformerEncoder(4, 4, 2, 1).init_cache(normal(1, 4), max_length=3)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (jax.tree.map(lambda x: np.tile(x, (2, 1, 1)), ONE_ROW), r"axes \[2\], but init_cache saw"),
        (jax.tree.map(lambda x: np.tile(x, 2), ONE_ROW), "but init_cache made"),
        (ONE_ROW, "got float32 for a bfloat16 cache"),
        (ONE_ROW._replace(query=ONE_ROW.query[:, :1]), "got 1 queries and 3 keys"),
    ],
)
def test_a_chunk_that_does_not_fit_the_cache(x, message):
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), ONE_ROW)
    with pytest.raises(fnn.ShapeError, match=message):
        OWN_CACHE.apply({}, x, state=OWN_CACHE.init_cache(narrow, max_length=9))


def test_the_check_finds_a_forward_that_mixes_positions_unseen():
    model, x = fnn.Lambda(functools.partial(jnp.cumsum, axis=1)), np.ones((1, 4, 1), np.float32)
    chunked, full = both_passes(model, {}, {}, (x,), {}, 1)
    assert full.ravel().tolist() == [1, 2, 3, 4] != chunked.ravel().tolist()
