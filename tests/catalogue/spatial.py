"""Convolutions, pools, resizing, unfold and fold."""

import numpy as np

import fnn
from tests.catalogue import Case, Draw, floats, mask, uniform

LAST = {"channels_last": True}
SKEWED = {"stride": (2, 1), "dilation": (1, 2), "padding": (1, 2)}


def documents(*shape):
    return Draw(lambda rng, shape: (rng.random(shape) < 0.3).cumsum(-1, np.int32), shape)


def packed(*shape):
    return {"mask_pad": mask(*shape), "segment_ids": documents(*shape)}


def offsets(*shape):
    """Away from whole numbers, where the gradient jumps."""

    def sample(rng, shape):
        return (rng.integers(-2, 2, shape) + rng.uniform(0.1, 0.9, shape)).astype(np.float32)

    return Draw(sample, shape)


def variant(*args, **keywords):
    return Case(*args, slow=True, **keywords)


def large(*args, **keywords):
    return Case(*args, slow=True, tuned=True, **keywords)


CASES = [
    Case(fnn.Conv1d(2, 3, 3, padding="causal", **LAST), floats(4, 5, 2)),
    variant(fnn.Conv1d(4, 6, 3, stride=2, padding=(1, 2), groups=2), floats(4, 2, 4, 9)),
    variant(
        fnn.Conv1d(4, 2, 3, dilation=2, groups=2, padding="causal"),
        floats(4, 4, 9),
        time_axis=2,
        **packed(4, 9),
    ),
    variant(fnn.Conv1d(2, 3, 4, padding="same", **LAST), floats(4, 7, 2), **packed(4, 7)),
    large(fnn.Conv1d(32, 32, 4, groups=32, padding="causal", **LAST), floats(4, 129, 32)),
    Case(fnn.Conv2d(2, 3, (3, 2), **SKEWED), floats(4, 2, 5, 6)),
    large(fnn.Conv2d(8, 3, (3, 2), **SKEWED), floats(8, 8, 61, 50)),
    large(fnn.Conv2d(8, 5, (2, 3), stride=(3, 2), padding="same", **LAST), floats(8, 90, 71, 8)),
    large(fnn.Conv2d(16, 16, (3, 2), groups=16, **SKEWED), floats(4, 16, 21, 14)),
    large(fnn.Conv2d(16, 16, (2, 3), groups=16, padding="same", **LAST), floats(4, 11, 14, 16)),
    large(fnn.Conv2d(8, 3, 3, padding="same"), floats(4, 8, 25, 21)),
    large(fnn.Conv2d(48, 50, 3, padding=(1, 0)), floats(4, 48, 21, 24)),
    large(fnn.Conv2d(50, 48, 3, padding=(3, 1), **LAST), floats(4, 16, 22, 50)),
    large(fnn.Conv2d(64, 90, (3, 2), **SKEWED), floats(4, 64, 5, 3)),
    large(fnn.Conv1d(128, 90, 3, stride=2, **LAST), floats(4, 9, 128)),
    large(fnn.Conv2d(16, 5, 1), floats(4, 16, 33, 35)),
    Case(fnn.Conv3d(2, 3, (2, 1, 3), stride=(1, 2, 1), padding=(1, 0, 1)), floats(4, 2, 3, 4, 5)),
    Case(
        fnn.ConvTranspose1d(2, 3, 3, stride=2, padding=1, padding_out=1),
        floats(4, 2, 5),
        time_axis=2,
    ),
    Case(fnn.ConvTranspose2d(2, 4, (3, 2), groups=2, **SKEWED, **LAST), floats(4, 3, 5, 2)),
    Case(fnn.ConvTranspose3d(2, 3, (2, 1, 3), stride=(1, 2, 2)), floats(4, 2, 2, 3, 4)),
    large(fnn.ConvTranspose2d(4, 3, (3, 2), padding_out=1, **SKEWED), floats(4, 4, 12, 11)),
    large(fnn.ConvTranspose1d(8, 3, 3, padding=1, **LAST), floats(4, 70, 8)),
    Case(fnn.DeformConv2d(2, 3, (2, 1)), floats(4, 2, 4, 3), offsets(4, 4, 3, 3)),
    variant(
        fnn.DeformConv2d(6, 3, (3, 2), weight_groups=3, offset_groups=2, **SKEWED, **LAST),
        (floats(4, 5, 4, 6), offsets(4, 3, 6, 24), uniform(0, 1, 4, 3, 6, 12)),
    ),
    large(fnn.DeformConv2d(64, 2, (2, 1)), floats(8, 64, 25, 23), offsets(8, 4, 24, 23)),
    Case(fnn.Unfold4d((2, 1), stride=(1, 2)), floats(4, 2, 4, 5), tuned=True),
    large(fnn.Unfold4d((3, 2), **SKEWED, **LAST), floats(4, 6, 7, 3)),
    variant(fnn.Unfold4d((9, 8), stride=(3, 2)), floats(4, 2, 12, 11)),
    Case(fnn.Fold4d((4, 5), (2, 1), stride=(1, 2)), floats(4, 4, 9), tuned=True),
    large(fnn.Fold4d((6, 7), (3, 2), **SKEWED, **LAST), floats(4, 27, 12)),
    Case(fnn.MaxPool1d(3, 2, padding=1, ceil_mode=True), floats(4, 2, 6), time_axis=2),
    large(fnn.MaxPool1d(3, 2, dilation=2, **LAST), floats(4, 150, 8)),
    Case(fnn.MaxPool2d((3, 2), (2, 1), padding=(1, 0)), floats(4, 2, 5, 6)),
    variant(fnn.MaxPool2d((3, 2), **SKEWED, **LAST), floats(4, 5, 6, 2)),
    large(fnn.MaxPool2d((3, 2), (2, 3), padding=(1, 0), ceil_mode=True), floats(4, 5, 16, 19)),
    large(fnn.MaxPool2d(2, **LAST), floats(4, 15, 18, 5)),
    Case(fnn.AvgPool1d(3, 2, padding=1, ceil_mode=True, **LAST), floats(4, 6, 2)),
    Case(fnn.AvgPool2d((3, 2), (2, 1), padding=1, count_include_pad=False), floats(4, 2, 5, 6)),
    large(fnn.AvgPool2d((3, 2), (2, 3), padding=(1, 0), ceil_mode=True), floats(4, 5, 16, 19)),
    Case(fnn.AdaptiveAvgPool1d(1, **LAST), floats(4, 7, 2), mask_pad=mask(4, 7)),
    Case(fnn.AdaptiveAvgPool2d((3, 2)), floats(4, 2, 7, 5), tuned=True),
    Case(fnn.Interpolate1d(7, mode="cubic", **LAST), floats(4, 5, 2), tuned=True),
    Case(fnn.Interpolate2d(scale_factor=(2, 0.7), mode="linear"), floats(4, 2, 3, 5), tuned=True),
    large(fnn.Interpolate2d((5, 4), **LAST), floats(4, 3, 6, 2)),
    large(fnn.Interpolate2d((9, 4), mode="lanczos", align_corners=False), floats(4, 2, 7, 6)),
    large(fnn.Interpolate1d(300, mode="linear"), floats(4, 2, 170), time_axis=2),
    variant(fnn.AdaptiveAvgPool2d((3, 2), **LAST), floats(4, 6, 8, 2)),
]
