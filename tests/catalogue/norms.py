"""Normalisation and noise."""

import fnn
from tests.catalogue import Case, floats

CASES = [
    Case(fnn.LayerNorm(5), floats(4, 5)),
    Case(fnn.LayerNorm(130), floats(4, 130, 130), tuned=True, slow=True),
    Case(fnn.RmsNorm(5), floats(4, 5)),
    Case(fnn.BatchNorm(3), floats(4, 3, 2, 5), mixes_examples=True),
]
