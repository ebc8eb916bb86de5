"""The sizes and data of each workload, shared by every library."""

import dataclasses
from typing import NamedTuple

import numpy as np

CLASSES = 10


@dataclasses.dataclass(frozen=True)
class Workload:
    """A classifier of float inputs, each of the shape `example`."""

    batch: int

    def data(self, rng):
        x = rng.standard_normal((self.batch, *self.example), np.float32)
        return {"x": x, "y": rng.integers(CLASSES, size=self.batch, dtype=np.int32)}


@dataclasses.dataclass(frozen=True)
class Mlp(Workload):
    """Linear layers with ReLU between them."""

    widths: tuple[int, ...] = (784, 512, 512)

    @property
    def example(self):
        return self.widths[:1]


@dataclasses.dataclass(frozen=True)
class Cnn(Workload):
    """Twice (convolution, ReLU, 2x2 max pool), dropout, and a two-layer head."""

    side: int = 28
    channels: tuple[int, int] = (32, 64)
    kernel: int = 3
    hidden: int = 128
    dropout: float = 0.25

    @property
    def example(self):
        return 1, self.side, self.side

    @property
    def features(self):
        return self.channels[1] * (self.side // 4) ** 2


class Unit(NamedTuple):
    """A convolution without a bias, BatchNorm, and perhaps ReLU."""

    channels_in: int
    channels_out: int
    kernel: int
    stride: int = 1
    groups: int = 1
    relu: bool = True


class Block(NamedTuple):
    """`shortcut(x) + body(x)`, and perhaps ReLU. An empty shortcut is the identity."""

    body: tuple[Unit, ...]
    shortcut: tuple[Unit, ...] = ()
    relu: bool = False


@dataclasses.dataclass(frozen=True)
class ResNet(Workload):
    """A stem, residual blocks, the mean over the image, and a head."""

    side: int
    stem: Unit
    blocks: tuple[Block, ...] = dataclasses.field(repr=False)

    @property
    def example(self):
        return 3, self.side, self.side

    @property
    def features(self):
        return self.blocks[-1].body[-1].channels_out


def resnet_18(batch, side, width):
    blocks, before = [], width
    for after in np.repeat([width, 2 * width, 4 * width, 8 * width], 2).tolist():
        stride = after // before
        body = Unit(before, after, 3, stride), Unit(after, after, 3, relu=False)
        blocks.append(Block(body, (Unit(before, after, 1, 2, relu=False),) * (stride - 1), True))
        before = after
    return ResNet(batch, side, Unit(3, width, 3), tuple(blocks))


def mobile(batch, side, width, kernel=3):
    wide = 4 * width
    depthwise = Unit(wide, wide, kernel, groups=wide)
    block = Block((Unit(width, wide, 1), depthwise, Unit(wide, width, 1, relu=False)))
    return ResNet(batch, side, Unit(3, width, 3, stride=2), (block,) * 4)


@dataclasses.dataclass(frozen=True)
class Transformer(Workload):
    """Pre-norm layers. With a vocabulary, a causal language model; else a padded classifier."""

    length: int
    layers: int = 4
    width: int = 256
    heads: int = 4
    dropout: float = 0.0
    vocabulary: int | None = None
    mixed: bool = False  # computes in bfloat16, without attention dropout

    @property
    def example(self):
        return self.length, self.width

    @property
    def d_ff(self):
        return 4 * self.width

    def data(self, rng):
        if self.vocabulary:
            x, y = rng.integers(self.vocabulary, size=(2, self.batch, self.length), dtype=np.int32)
            return {"x": x, "y": y}
        lengths = rng.integers(self.length // 2, self.length + 1, size=(self.batch, 1))
        return super().data(rng) | {"pad": np.arange(self.length) >= lengths}


@dataclasses.dataclass(frozen=True)
class Recurrent(Workload):
    """Two LSTM layers, and a head on the last position."""

    length: int
    width: int

    @property
    def example(self):
        return self.length, self.width


LISTED = {
    "mlp": Mlp(128),
    "cnn": Cnn(64),
    "resnet": resnet_18(32, 32, 64),
    "mobile": mobile(16, 56, 32),
    "encoder": Transformer(8, 256, dropout=0.1),
    "gpt": Transformer(2, 1024, vocabulary=16384),
    "lstm": Recurrent(32, 128, 256),
    "deep": Transformer(2, 32, layers=24, width=64, dropout=0.1),
}


# For a GPU, beside Flax alone.
LONG = {
    f"{name}-{length}": dataclasses.replace(LISTED[name], batch=batch, length=length, mixed=True)
    for name in ("encoder", "gpt")
    for batch, length in ((8, 2048), (2, 8192))
}


def drawn(seed):
    """The same eight kinds of model, at sizes that nobody has tuned to."""
    rng = np.random.default_rng(seed)

    def between(low, high, step=1):
        return int(rng.integers(low // step, high // step + 1)) * step

    def attention(low, high):
        heads = between(2, 6)
        return {"heads": heads, "width": heads * between(low // heads + 8, high // heads, 8)}

    odd = [2 * between(1, 2) + 1 for _ in range(2)]
    return {
        "mlp": Mlp(between(30, 300), tuple(between(200, 900) for _ in range(3))),
        "cnn": Cnn(
            between(20, 90), between(20, 37), (between(16, 48, 8), between(32, 80, 8)), odd[0]
        ),
        "resnet": resnet_18(between(9, 33), between(24, 37), between(24, 64, 8)),
        "mobile": mobile(between(7, 21), between(41, 65), between(16, 48, 8), odd[1]),
        "encoder": Transformer(
            between(3, 11), between(100, 350), between(2, 4), dropout=0.1, **attention(128, 320)
        ),
        "gpt": Transformer(
            between(1, 3),
            between(500, 1100),
            between(2, 4),
            vocabulary=between(4000, 17000),
            **attention(128, 320),
        ),
        "lstm": Recurrent(between(8, 50), between(50, 170), between(100, 350)),
        "deep": Transformer(
            between(1, 4), between(17, 49), between(12, 24), dropout=0.1, **attention(48, 96)
        ),
    }
