import numpy as np
import pytest

import fnn
from fnn.testing import assert_close

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("layer", "x", "wanted"),
    [
        (fnn.Flatten(), X, X.reshape(2, 12)),
        (fnn.Flatten(0, 2), X, X.reshape(6, 4)),
        (fnn.Flatten(-3, -1), X, X.reshape(6, 4)),
        (fnn.Reshape([0, -1, 2]), X, X.reshape(2, 6, 2)),
        (fnn.Reshape([[-1], [0, 12]]), (X, X), (X.ravel(), X.reshape(2, 12))),
        (fnn.Squeeze(-2), X[:, :1], X[:, 0]),
        (fnn.Unsqueeze(-1), [X, X], [X[..., None]] * 2),
        (fnn.Cat(1), (X, X[:, :1]), np.concatenate([X, X[:, :1]], 1)),
        (fnn.Cat(0), X, X),
        (fnn.Cat(0), ((X, X), (X,)), (np.concatenate([X, X]), X)),
        (fnn.Stack(-1), (X, -X), np.stack([X, -X], -1)),
        (fnn.Stack(0), X, X[None]),
        (fnn.Sum(), (X, X[0]), np.array([X.sum() + X[0].sum()])),
        (fnn.Sum(1), (X, X), 2 * X.sum(1)),
        (fnn.Sum(0), X[0, 0], np.array([6])),
        (fnn.Sum("Tensor"), (X, X[0]), X + X[0]),
    ],
    ids=lambda value: repr(value) if isinstance(value, fnn.Config) else "",
)
def test_values(layer, x, wanted):
    assert_close(layer.apply({}, x), wanted, tolerance=0)


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (fnn.Flatten(2, 2), X, "no axes from 2 to 2"),
        (fnn.Flatten(3), X, "no place for dim=3"),
        (fnn.Reshape([5, -1]), X, "does not fit"),
        (fnn.Squeeze(0), X, "wanted size 1 on axis 0"),
        (fnn.Unsqueeze(4), X, "no place for dim=4"),
        (fnn.Cat(0), (X, X[:, :1]), "differ only on axis 0"),
        (fnn.Stack(0), (X, X[0]), "equal shapes"),
        (fnn.Sum("Tensor"), (X, X[..., :2]), "shapes that broadcast"),
    ],
    ids=lambda value: repr(value) if isinstance(value, fnn.Config) else "",
)
def test_a_wrong_shape_is_named(layer, x, message):
    with pytest.raises(fnn.ShapeError, match=message):
        layer.apply({}, x)
