"""Normalisation and noise."""

import fnn
from tests.catalogue import Case, floats, mask

TUNED = {"tuned": True, "slow": True}
MIXES = {"mixes_examples": True}

CASES = [
    Case(fnn.LayerNorm(5), floats(4, 5)),
    Case(fnn.LayerNorm(130), floats(4, 130, 130), **TUNED),
    Case(fnn.RmsNorm(5), floats(4, 5)),
    Case(fnn.RmsNorm(130), floats(520, 130), **TUNED),
    Case(fnn.BatchNorm(3), floats(4, 3, 2, 5), **MIXES),
    Case(fnn.BatchNorm(6), floats(12, 6, 30, 35), **MIXES, **TUNED),
    Case(
        fnn.BatchNorm(3, channels_last=True),
        floats(4, 5, 3),
        mask_pad=mask(4, 5),
        slow=True,
        **MIXES,
    ),
    Case(fnn.GroupNorm(2, 6), floats(4, 6, 2, 3)),
    Case(fnn.GroupNorm(3, 15, channels_last=True), floats(4, 1100, 15), **TUNED),
    Case(fnn.InstanceNorm(3, channels_last=True), floats(4, 5, 3)),
    Case(fnn.InstanceNorm(15, affine=False), floats(4, 15, 1100), time_axis=2, **TUNED),
    Case(fnn.LocalResponseNorm(2, alpha=0.5), floats(4, 5)),
    Case(fnn.GaussianNoise(0.5), floats(4, 3)),
]
