"""The frames of whole models, and the layers at their ends."""

import fnn
from tests.catalogue import Case, floats, integers, mask

IDS, X, PADDING = integers(7, 4, 3), floats(4, 3, 2), mask(4, 3)
STRETCHED = fnn.Rotary(8, 4, stretch=(1, 3), gain=1.2)
ATTENTION = fnn.MultiHeadAttention(2, 3, mask="Causal", rotary=STRETCHED, bias=False, d_head=4)

CASES = [
    Case(fnn.TextModel(fnn.Embedding(7, 2), fnn.Tanh()), IDS),
    Case(
        fnn.TextModel(fnn.Embedding(7, 2), ATTENTION, fnn.RmsNorm(2), fnn.Linear(2, 7)),
        IDS,
        mask_pad=PADDING,
        slow=True,
    ),
    Case(fnn.ImageModel(fnn.Tanh(), fnn.Tanh()), floats(4, 1, 2, 2)),
    Case(fnn.BertEmbedding(7, 3, 5, n_types=0, dropout=0), IDS),
    Case(fnn.BertEmbedding(7, 3, 5), IDS, mask_pad=PADDING, slow=True),
    Case(fnn.BertEmbedding(7, 3, 5, pad_id=1), IDS, mask_pad=PADDING, slow=True),
    Case(fnn.PatchEmbedding(1, 2, (2, 4), 2), floats(4, 1, 2, 4)),
    Case(fnn.SequencePool(), X, mask_pad=PADDING),
    Case(fnn.SequencePool("Max"), X, mask_pad=PADDING, slow=True),
    Case(fnn.SequencePool("Last"), X, slow=True),
    Case(fnn.L2Normalize(), X),
]
