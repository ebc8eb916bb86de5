import jax
import numpy as np
import pytest

import fnn
from tests.users import KEY

ONES = np.ones((512, 512), np.float32)
SIGMAS = 5  # with fixed keys, and about 3,000 statistics in all


def kept(prob=0.5, key=KEY):
    return np.asarray(fnn.Dropout(0.5).apply({}, ONES, train=True, key=key, dropout_prob=prob)) != 0


def assert_independent(a, b, axis=None):
    """Of two masks at probability one half, half of the elements must agree."""
    count = a.size if axis is None else a.shape[axis]
    assert np.abs((a == b).mean(axis) - 0.5).max() < SIGMAS * 0.5 / count**0.5


@pytest.mark.parametrize("prob", [0.001, 0.1, 0.5, 0.9])
def test_rate_and_scale(prob):
    y = np.asarray(fnn.Dropout(prob).apply({}, ONES, train=True, key=KEY))
    assert abs((y == 0).mean() - prob) < SIGMAS * (prob * (1 - prob) / y.size) ** 0.5
    np.testing.assert_allclose(y[y != 0], 1 / (1 - prob), rtol=1e-6)


def test_elements_are_independent():
    mask = kept()
    for axis in 0, 1:
        assert_independent(mask, True, axis)
        assert_independent(mask, np.roll(mask, 1, 1 - axis), axis)
    spectrum = np.abs(np.fft.rfft2(mask - 0.5)) ** 2
    correlations = np.fft.irfft2(spectrum).ravel()[1:] / (mask.size / 4)
    assert np.abs(correlations).max() < (SIGMAS + 0.5) / mask.size**0.5  # at every shift
    squares = mask[1::2, 1::2] ^ mask[::2, 1::2] ^ mask[1::2, ::2]
    assert_independent(squares, mask[::2, ::2])


def test_keys_and_layers_are_independent():
    for seed in range(1, 20):
        assert_independent(kept(), kept(key=jax.random.key(seed)))
    layers = fnn.Vmap(fnn.Parallel(fnn.Dropout(0.5), fnn.Dropout(0.5)), 2)
    first, second = np.asarray(layers.apply({}, ONES, train=True, key=KEY)) != 0
    assert_independent(first, second)
    assert_independent(*first)


def test_no_two_rows_or_columns_are_alike():
    signs = np.where(kept(), 1.0, -1.0)
    for matrix in signs, signs.T:
        assert np.abs(matrix @ matrix.T - 512 * np.eye(512)).max() < (SIGMAS + 0.5) * 512**0.5


def test_a_probability_of_one_gives_zeros_and_no_gradient():
    apply = fnn.Dropout(1).apply.with_options(train=True, key=KEY)
    assert jax.value_and_grad(lambda x: apply({}, x))(np.float32(np.inf)) == (0, 0)


def test_inference_needs_no_key():
    assert fnn.Dropout(0.9).apply({}, 2.0) == 2


def test_a_bad_schedule_is_loud():
    with pytest.raises(fnn.ShapeError, match=r"dropout_prob=1\.5"):
        kept(1.5)
    apply = jax.jit(fnn.Dropout(0.5).apply.with_options(train=True))
    assert np.isnan(apply({}, ONES[0], key=KEY, dropout_prob=1.5)).any()
