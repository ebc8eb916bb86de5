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
    Case(fnn.Gru(2, 17), floats(4, 7, 2), floats(4, 17), **PACKED, tuned=True, slow=True),
    Case(fnn.BiLstm(2, 17, return_carry=True), floats(4, 7, 2), **PACKED, tuned=True, slow=True),
    Case(fnn.Rnn(2, 17, bias=False, reverse=True), floats(4, 2, 3, 2), tuned=True, slow=True),
    Case(
        fnn.Gru(2, 17, reset_after=False, hidden_activation=fnn.PRelu(17), clip=0.5),
        floats(4, 7, 2),
        tuned=True,
        slow=True,
    ),
]
