"""The sizes and data of each workload, shared by every library."""

import dataclasses

import numpy as np

CLASSES = 10


@dataclasses.dataclass(frozen=True)
class Cnn:
    """Twice (3x3 convolution, ReLU, 2x2 max pool), dropout, and a two-layer head."""

    batch: int = 64
    side: int = 28
    channels: tuple[int, int] = (32, 64)
    hidden: int = 128
    dropout: float = 0.25

    @property
    def features(self):
        return self.channels[1] * (self.side // 4) ** 2

    def data(self, rng):
        images = rng.standard_normal((self.batch, 1, self.side, self.side), np.float32)
        return {"x": images, "y": rng.integers(CLASSES, size=self.batch, dtype=np.int32)}


@dataclasses.dataclass(frozen=True)
class Transformer:
    """Pre-norm layers. With a vocabulary, a causal language model; else a padded classifier."""

    batch: int
    length: int
    layers: int = 4
    width: int = 256
    heads: int = 4
    d_ff: int = 1024
    dropout: float = 0.0
    vocabulary: int | None = None

    def data(self, rng):
        shape = (self.batch, self.length)
        if self.vocabulary:
            x, y = rng.integers(self.vocabulary, size=(2, *shape), dtype=np.int32)
            return {"x": x, "y": y}
        lengths = rng.integers(self.length // 2, self.length + 1, size=(self.batch, 1))
        return {
            "x": rng.standard_normal((*shape, self.width), np.float32),
            "y": rng.integers(CLASSES, size=self.batch, dtype=np.int32),
            "pad": np.arange(self.length) >= lengths,
        }


WORKLOADS = {
    "cnn": Cnn(),
    "encoder": Transformer(8, 256, dropout=0.1),
    "gpt": Transformer(2, 1024, vocabulary=16384),
}
DEEP = Transformer(2, 32, layers=24, width=64, d_ff=256, dropout=0.1)
