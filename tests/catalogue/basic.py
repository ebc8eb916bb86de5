"""Affine maps, dropout, reshaping and containers."""

import jax.numpy as jnp

import fnn
from tests.catalogue import Case, floats, integers

fnn.register(jnp.sin, "sin")

BLOCK = fnn.Sequential(fnn.Linear(3, 3), fnn.Tanh(), fnn.Dropout(0.3))
STATEFUL = fnn.Sequential(fnn.Linear(3, 3, bias=False), fnn.BatchNorm(3), fnn.Dropout(0.3))
LANGUAGE_MODEL = fnn.Sequential(embed=fnn.Embedding(7, 3), head=fnn.Linear(3, 7, layout="Col"))

CASES = [
    Case(fnn.Linear(3, 5), floats(4, 2, 3)),
    Case(fnn.Linear(70, 200), floats(4, 130, 70), tuned=True),
    Case(fnn.Linear(200, 70, bias=False, layout="Col"), floats(520, 200), tuned=True, slow=True),
    Case(fnn.Linear(512, 520), floats(4, 512), tuned=True, slow=True),
    Case(fnn.Linear(512, 520, layout="Col"), floats(4, 3, 512), tuned=True, slow=True),
    Case(fnn.Residual(fnn.Tanh()), floats(4, 2**14), slow=True),
    Case(fnn.Lora(fnn.Linear(3, 5), 2), floats(4, 3)),
    Case(fnn.Bias(3), floats(4, 3)),
    Case(fnn.ScaleShift(), floats(4, 3)),
    Case(fnn.Embedding(7, 3), integers(7, 4, 5)),
    Case(fnn.Embedding(7, 3), floats(4, 7), slow=True),
    Case(fnn.Dropout(0.3), floats(4, 5, 3)),
    Case(fnn.Dropout(0.3), floats(4, 3), dropout_prob=0.5, slow=True),
    Case(fnn.Flatten(), floats(4, 2, 3, 5)),
    Case(fnn.Reshape([0, -1, 2]), floats(4, 6)),
    Case(fnn.Squeeze(1), floats(4, 1, 3)),
    Case(fnn.Unsqueeze(-1), floats(4, 3)),
    Case(fnn.Cat(-1), (floats(4, 2), floats(4, 3))),
    Case(fnn.Stack(1), (floats(4, 3), floats(4, 3))),
    Case(fnn.Sum("Tensor"), (floats(4, 3), floats(4, 1))),
    Case(fnn.Sum(-1), floats(4, 3), slow=True),
    Case(fnn.Sum(), floats(4, 3), mixes_examples=True, slow=True),
    Case(BLOCK, floats(4, 3)),
    Case(fnn.Unrolled(fnn.Tanh(), fnn.Bias(3)), floats(4, 3)),
    Case(fnn.Parallel(a=fnn.Linear(3, 2), b=fnn.Relu()), floats(4, 3)),
    Case(fnn.Residual(fnn.Linear(3, 2), fnn.Linear(3, 2)), floats(4, 3), tuned=True),
    Case(fnn.Lambda(jnp.sin), floats(4, 3)),
    Case(fnn.Repeat(STATEFUL, 2), floats(8, 3), mixes_examples=True),
    Case(fnn.Vmap(BLOCK, 2), floats(4, 3), mixes_examples=True),
    Case(fnn.Remat(STATEFUL), floats(8, 3), mixes_examples=True),
    Case(fnn.Precision(BLOCK, "bfloat16"), floats(4, 3), output_dtype="bfloat16"),
    Case(fnn.Tied(LANGUAGE_MODEL, {"head/weight": "embed/weight"}), integers(7, 4, 5)),
    Case(fnn.Edited(BLOCK, {"0": fnn.Linear(3, 2)}), floats(4, 3)),
]
