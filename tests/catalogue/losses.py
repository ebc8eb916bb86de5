"""Losses. Unreduced, they keep examples apart."""

import numpy as np

import fnn
from tests.catalogue import Case, Draw, floats, integers, uniform

SIGNS = Draw(lambda rng, shape: rng.choice(np.int32([-1, 1]), shape), (4,))
LABELS = Draw(lambda rng, shape: rng.integers(1, 4, shape, np.int32), (4, 2))
LENGTHS = np.int32([5, 3, 4, 5]), np.int32([2, 1, 0, 2])
OPTIONS = {"pad_tokens": [1], "smoothing": 0.1}


def loss(config, *inputs, reduction="none", **keywords):
    declared = {"output_dtype": "float32", "time_axis": None, "mixes_examples": reduction != "none"}
    return Case(config, *inputs, reduction=reduction, **declared, **keywords)


CASES = [
    loss(fnn.Mse(), floats(4, 3), floats(4, 3)),
    loss(
        fnn.Mse(), floats(132, 130), floats(132, 130), reduction="batchmean", tuned=True, slow=True
    ),
    loss(fnn.Lp(1.5), floats(4, 3), floats(4, 3)),
    loss(fnn.Huber(0.7), floats(4, 3), floats(4, 3)),
    loss(fnn.SmoothL1(0.7), floats(4, 3), floats(4, 3)),
    loss(fnn.PoissonNll(full=True), floats(4, 3), integers(5, 4, 3)),
    loss(fnn.CosineEmbedding(-0.5), floats(4, 3), floats(4, 3), SIGNS),
    loss(fnn.KLDiv(), floats(4, 3), uniform(0.1, 1, 4, 3)),
    loss(fnn.BinaryCrossEntropy([1, 2, 3], 0.1), uniform(0.1, 0.9, 4, 3), uniform(0, 1, 4, 3)),
    loss(fnn.BinaryCrossEntropy([1, 2], logits=True), floats(4), integers(2, 4), slow=True),
    loss(fnn.CrossEntropy([1], [1, 2, 3]), floats(4, 5, 3), integers(3, 4, 5), reduction="mean"),
    loss(fnn.CrossEntropy([1], [1, 2, 3], 0.1), floats(4, 3), uniform(0, 0.6, 4, 3), slow=True),
    loss(fnn.CrossEntropy(logits=False), uniform(0.1, 1, 4, 3), integers(3, 4), slow=True),
    loss(fnn.CrossEntropy([1]), floats(4, 130, 45), integers(45, 4, 130), tuned=True, slow=True),
    loss(
        fnn.CrossEntropy(weights=range(1, 46), **OPTIONS),
        floats(520, 45),
        integers(45, 520),
        tuned=True,
        slow=True,
    ),
    loss(fnn.CTC(), floats(4, 5, 4), LABELS, *LENGTHS),
    loss(fnn.RNNT(), floats(4, 5, 3, 4), LABELS, *LENGTHS),
    loss(fnn.LinearCrossEntropy(3, 5), floats(4, 3), integers(5, 4), reduction="mean"),
    *(
        loss(
            fnn.LinearCrossEntropy(6, 4100, layout="Col", **OPTIONS),
            floats(4, 131, 6),
            integers(40, 4, 131),
            reduction=reduction,
            tuned=True,
            slow=True,
        )
        for reduction in ("none", "mean")
    ),
]
