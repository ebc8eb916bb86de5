"""ResNet."""

from fnn.core.config import Config
from fnn.core.fields import Size
from fnn.layers.activation import Relu
from fnn.layers.backbones import ImageModel
from fnn.layers.containers import Residual, Sequential
from fnn.layers.conv import Conv2d
from fnn.layers.linear import Linear
from fnn.layers.norm import BatchNorm
from fnn.layers.pool import AdaptiveAvgPool2d, MaxPool2d
from fnn.layers.shape import Flatten
from fnn.pretrained.family import ACTIVATIONS, Depth, Family, labels
from fnn.pretrained.source import Settings


def _unit(d_input: int, d_output: int, kernel: int, stride: int = 1, **after: Config) -> Sequential:
    conv = Conv2d(d_input, d_output, kernel, stride=stride, padding=kernel // 2, bias=False)
    return Sequential(conv=conv, norm=BatchNorm(d_output), **after)


def build(s: Settings, head: str) -> ImageModel:
    activation = s.choice("hidden_act", ACTIVATIONS, "relu")
    is_basic = s.choice("layer_type", {"basic": True, "bottleneck": False}, "bottleneck")
    widths = s.get("hidden_sizes", tuple[Size, ...], (256, 512, 1024, 2048))
    depths = s.get("depths", tuple[Depth, ...], (3, 4, 6, 3))
    if not depths or len(depths) != len(widths):
        s.refuse("depths", "one depth for each of hidden_sizes")

    def block(d_input: int, width: int, stride: int, strides_first: bool) -> Sequential:
        # In transformers, hidden_act does not reach inside a block.
        if is_basic:
            units = [
                _unit(d_input, width, 3, stride, activation=Relu()),
                _unit(width, width, 3),
            ]
        else:
            first, second = (stride, 1) if strides_first else (1, stride)
            units = [
                _unit(d_input, width // 4, 1, first, activation=Relu()),
                _unit(width // 4, width // 4, 3, second, activation=Relu()),
                _unit(width // 4, width, 1),
            ]
        shortcut = None if (d_input, stride) == (width, 1) else _unit(d_input, width, 1, stride)
        return Sequential(residual=Residual(Sequential(*units), shortcut), activation=activation)

    d_input, stages = s.get("embedding_size", Size, 64), list[Config]()
    after = {"activation": activation, "pool": MaxPool2d(3, 2, padding=1)}
    stem = _unit(s.get("num_channels", Size, 3), d_input, 7, 2, **after)
    for width, depth in zip(widths, depths, strict=True):
        stride = 2 if stages or s.get("downsample_in_first_stage", bool, False) else 1
        first = block(d_input, width, stride, s.get("downsample_in_bottleneck", bool, False))
        stages.append(Sequential(first, *[block(width, width, 1, False)] * (depth - 1)))
        d_input = width
    model = ImageModel(stem, Sequential(*stages))
    if head == "Model":
        return model
    names = labels(s)
    classify = Sequential(
        pool=AdaptiveAvgPool2d(1), flatten=Flatten(), classifier=Linear(d_input, len(names))
    )
    return model.replace(head=classify, labels=names)


RESNET = Family(
    build,
    classes=["ResNet"],
    heads=["Model", "ForImageClassification"],
    prefix="resnet.",
    names={
        "embeddings/conv": "embedder.embedder.convolution",
        "embeddings/norm": "embedder.embedder.normalization",
        "layers/{}/{}/residual/body/{}/conv": "encoder.stages.{}.layers.{}.layer.{}.convolution",
        "layers/{}/{}/residual/body/{}/norm": "encoder.stages.{}.layers.{}.layer.{}.normalization",
        "layers/{}/{}/residual/shortcut/conv": "encoder.stages.{}.layers.{}.shortcut.convolution",
        "layers/{}/{}/residual/shortcut/norm": "encoder.stages.{}.layers.{}.shortcut.normalization",
        "head/classifier": "classifier.1",
    },
    leftovers=["*.num_batches_tracked"],
)
