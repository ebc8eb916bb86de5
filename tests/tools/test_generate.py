import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops.sampling import sample
from tests.users import KEY, around

WORDS = 23
BODY = fnn.TransformerEncoder(
    8, 32, 2, 1, norm_first=True, mask=fnn.AttentionMask.Causal, rotary=fnn.Rotary(40, 4)
)
PROMPTS = np.random.default_rng(0).integers(WORDS, size=(2, 6), dtype=np.int32)


def language_model(body):
    model = fnn.Sequential(fnn.Embedding(WORDS, 8), body, fnn.Linear(8, WORDS, bias=False))
    # Large weights and no biases, so that the next token depends on the whole text.
    params, _ = model.w_scale(4).init(KEY)
    return model, jax.tree.map_with_path(lambda at, x: x * (at[-1].key != "bias"), params)


@pytest.fixture(scope="module")
def lm():
    return language_model(BODY)


def by_full_passes(model, params, ids, new):
    """Greedy decoding without a cache. A causal model does not read the zeros to the right."""
    text = np.pad(ids, ((0, 0), (0, 16 - ids.shape[1])))
    for at in range(ids.shape[1], ids.shape[1] + new):
        text[:, at] = np.asarray(model.apply(params, text))[:, at - 1].argmax(-1)
    return text[:, : ids.shape[1] + new]


class RunningSum(fnn.Config):
    """Streams, but knows nothing of padding."""

    def forward(self, m, x):
        total = x.cumsum(1)
        if stream := m.stream(lambda _: {"sum": jnp.zeros_like(x[:, :1])}):
            total += stream[0]["sum"]
            stream[1]({"sum": total[:, -1:]})
        return jnp.sin(total)


@pytest.mark.parametrize("length", [1, 6])
def test_greedy_equals_full_passes(lm, length):
    wanted = by_full_passes(*lm, PROMPTS[:, :length], 9)
    assert len(np.unique(wanted[:, length:])) > 3
    np.testing.assert_array_equal(fnn.generate(*lm, PROMPTS[:, :length], 9), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        BODY.replace(scan=True, n_layers=2, mask=fnn.AttentionMask.Window(2)),
        fnn.Sequential(fnn.Conv1d(8, 8, 3, padding="causal", channels_last=True), fnn.Lstm(8, 8)),
        fnn.Sequential(
            fnn.KQV(8, 8, 8), fnn.Cache(3), fnn.Attention(2, fnn.AttentionMask.Window(2))
        ),
        around(BODY, lambda m, x: m.inner(x)),
    ],
    ids=["scanned", "recurrent", "cache", "user"],
)
def test_other_bodies(body):
    lm = language_model(body)
    got = fnn.generate(*lm, PROMPTS, 7, mask_pad=np.arange(6) < np.array([[2], [0]]))
    np.testing.assert_array_equal(got[0, 2:], by_full_passes(*lm, PROMPTS[:, 2:], 7)[0])
    np.testing.assert_array_equal(got[1], by_full_passes(*lm, PROMPTS, 7)[1])


@pytest.mark.parametrize("kept", [[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
def test_a_padded_row_goes_on_as_it_would_alone(lm, kept):
    mask = np.array([kept, [1] * 6])
    got = fnn.generate(*lm, np.where(mask, PROMPTS, 999), 9, attention_mask=mask)
    alone = by_full_passes(*lm, PROMPTS[:, mask[0] == 1], 9)
    np.testing.assert_array_equal(got[0, 6:], alone[0, 4:])


def test_stop_tokens_end_rows_and_the_loop(lm):
    free = by_full_passes(*lm, PROMPTS, 9)[:, 6:]
    stops = [int(free[0, 1]), int(free[1, 3])]
    ends = np.isin(free, stops).argmax(1)[:, None]
    wanted = np.where(np.arange(9) <= ends, free, -1)
    options = {"stop_tokens": stops, "pad_token": -1}
    np.testing.assert_array_equal(fnn.generate(*lm, PROMPTS, 9, **options)[:, 6:], wanted)
    steps = np.stack(list(fnn.generate_steps(*lm, PROMPTS, 9, **options)), 1)
    np.testing.assert_array_equal(steps, wanted[:, : ends.max() + 1])


def test_sampling_depends_on_the_key_alone(lm):
    options = {"temperature": 2, "top_k": 9, "top_p": 0.95}
    first, second = (
        fnn.generate(*lm, PROMPTS, 9, key=jax.random.key(n), **options) for n in (0, 1)
    )
    steps = np.stack(list(fnn.generate_steps(*lm, PROMPTS, 9, key=KEY, **options)), 1)
    np.testing.assert_array_equal(steps, first[:, 6:])
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (0.5, None, None, [1, 16, 0, 4, 9]),
        (1, 2, None, [0, 4, 0, 0, 3]),
        (1, None, 0.75, [0, 4, 0, 2, 3]),
        (1, None, 0.01, [0, 1, 0, 0, 0]),
        (1, None, 1.0, [1, 4, 0, 2, 3]),
        (1, 3, 0.75, [0, 4, 0, 0, 3]),
    ],
)
def test_sampled_frequencies(temperature, top_k, top_p, weights):
    logits = np.tile(np.float32([*np.log([1, 4]), -np.inf, *np.log([2, 3])]), (20_000, 1))
    tokens = jax.jit(sample, static_argnums=3)(logits, KEY, float(temperature), top_k, top_p)
    shares = np.bincount(tokens, minlength=5) / len(logits)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.15)


def test_similar_prompts_share_a_compilation(lm, compilations):
    fnn.generate(*lm, PROMPTS[:, :3], 5, temperature=1, key=KEY)
    compilations.clear()
    fnn.generate(*lm, PROMPTS, 12, temperature=0.5, key=KEY)
    assert compilations == []


def test_with_a_cache_length_a_growing_prompt_compiles_once(compilations):
    body = fnn.TransformerEncoder(8, 8, 2, 1, mask="causal", rotary=fnn.Rotary(512, 4))
    model = fnn.Sequential(fnn.Embedding(50, 8), body, fnn.Linear(8, 50))
    params, ids = model.init(KEY)[0], np.random.default_rng(0).integers(50, size=(2, 300))
    wanted = [fnn.generate(model, params, ids[:, :length], 8) for length in (150, 300)]
    fnn.generate(model, params, ids[:, :5], 8, cache_length=256)
    compilations.clear()
    got = [fnn.generate(model, params, ids[:, :150], 8, cache_length=256)]
    assert compilations == []
    got.append(fnn.generate(model, params, ids, 8, cache_length=256))  # the cache doubles
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


def test_a_layer_that_ignores_padding_gets_none():
    lm = language_model(RunningSum())
    np.testing.assert_array_equal(fnn.generate(*lm, PROMPTS, 5), by_full_passes(*lm, PROMPTS, 5))
    with pytest.raises(fnn.ConfigError, match="ignores mask_pad"):
        fnn.generate(*lm, PROMPTS, 5, mask_pad=np.eye(2, 6, -1, bool))


def test_a_layer_that_mixes_positions_unseen_is_caught():
    with pytest.raises(fnn.ConfigError, match="other logits in chunks"):
        fnn.generate(*language_model(fnn.Lambda(lambda x: x.cumsum(1))), PROMPTS)


def test_the_callers_state_survives():
    model, params = language_model(fnn.BatchNorm(8, channels_last=True))
    state = model.init_state()
    fnn.generate(model, params, PROMPTS, 2, state=state)
    assert state["1"]["running_var"].sum() == 8
    with pytest.raises(fnn.ConfigError, match="pass state="):
        fnn.generate(model, params, PROMPTS, 2)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (PROMPTS, {"max_new_tokens": 36}, r"rotary \(Rotary\) has max_sequence_length=40"),
        (PROMPTS[0], {}, r"wanted integers \[batch, time\]"),
        (PROMPTS + np.eye(2, 6, dtype=int) * 99, {}, "got the id"),
        (PROMPTS, {"mask_pad": np.ones((2, 6), bool)}, "only padding"),
        (PROMPTS, {"mask_pad": np.ones((2, 6), int)}, "attention_mask == 0"),
        (PROMPTS, {"top_k": 3}, "pass a temperature"),
        (PROMPTS, {"temperature": 1}, "needs a key"),
        (PROMPTS, {"temprature": 1}, "'temprature'. Did you mean 'temperature'"),
        (PROMPTS, {"positions": PROMPTS}, "cannot take it"),
    ],
)
def test_bad_input(lm, ids, options, message):
    with pytest.raises(ValueError, match=message):
        fnn.generate(*lm, ids, **{"max_new_tokens": 9} | options)


def test_a_model_that_looks_ahead_refuses():
    with pytest.raises(fnn.ConfigError, match="cannot stream"):
        fnn.generate(*language_model(BODY.with_mask(None)), PROMPTS, 2)
