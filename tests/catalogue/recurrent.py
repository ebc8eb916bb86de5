"""Recurrent layers."""

import fnn
from tests.catalogue import Case, floats, integers, mask

X = floats(4, 3, 2)
PACKED = {"mask_pad": mask(4, 7), "reset": mask(4, 7), "segment_ids": integers(2, 4, 7)}

CASES = [
    Case(fnn.Rnn(2, 3), X),
    Case(fnn.Gru(2, 3), X),
    Case(fnn.Lstm(2, 3), X),
    Case(fnn.BiRnn(2, 3), X),
    Case(fnn.BiGru(2, 3), X),
    Case(fnn.BiLstm(2, 3), X),
    Case(fnn.Gru(2, 3, reset_after=False), floats(4, 7, 2), floats(4, 3), **PACKED, slow=True),
    Case(
        fnn.Lstm(2, 3, bias=False, reverse=True, input_forget=True, return_carry=True),
        floats(4, 7, 2),
        (floats(4, 3), floats(4, 3)),
        **PACKED,
        slow=True,
    ),
]
