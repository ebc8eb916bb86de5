"""Activation functions."""

import fnn
from tests.catalogue import Case, floats

POINTWISE = [
    fnn.Celu(0.7),
    fnn.Elu(0.7),
    fnn.Gelu(),
    fnn.HardShrink(0.3),
    fnn.HardSigmoid(0.6, 0.4),
    fnn.HardSwish(),
    fnn.LeakyRelu(0.2),
    fnn.Relu(),
    fnn.Selu(),
    fnn.Shrink(0.3, 0.2),
    fnn.Sigmoid(),
    fnn.Silu(),
    fnn.SoftShrink(0.3),
    fnn.Softplus(2),
    fnn.Softsign(),
    fnn.Tanh(),
    fnn.ThresholdedRelu(0.3),
]

CASES = [
    *(Case(layer, floats(4, 3)) for layer in POINTWISE),
    Case(fnn.Gelu(approximate=True), floats(4, 2, 3), slow=True),
    Case(fnn.Gelu(), floats(4, 130, 130), tuned=True, slow=True),
    Case(fnn.PRelu(3), floats(4, 3)),
    Case(fnn.PRelu(3, channels_last=True), floats(4, 2, 3), slow=True),
    Case(fnn.GLU(), floats(4, 6)),
    Case(fnn.SwiGlu(3, 5), floats(4, 3)),
]
