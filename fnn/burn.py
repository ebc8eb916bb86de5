"""Burn's and block-graph's own spelling, for porting. It adds no behaviour.

>>> from fnn import burn
>>> burn.Config.linear(True, 4, 8)
Linear(4, 8)
>>> burn.Conv2dConfig.new([1, 32], [3, 3]).with_padding("same")
Conv2d(1, 32, (3, 3), padding=PaddingConfig2d.Same)
"""

from collections.abc import Callable, Sequence
from typing import Any

import fnn
from fnn.core.errors import ConfigError, describe


class Config:
    """The constructors of block-graph's `Config` enum. Each gives an ordinary fnn layer."""

    load = fnn.Config.load
    load_binary = fnn.Config.load_binary
    compose = fnn.Config.compose

    @staticmethod
    def attention(heads: int, mask: Any) -> fnn.Attention:
        return fnn.Attention(heads, mask)

    @staticmethod
    def batch_norm(countfeatures: int, epsilon: float, momentum: float) -> fnn.BatchNorm:
        return fnn.BatchNorm(countfeatures, epsilon, momentum)

    @staticmethod
    def bias(dim: int) -> fnn.Bias:
        return fnn.Bias(dim)

    @staticmethod
    def cache(limit: int) -> fnn.Cache:
        return fnn.Cache(limit)

    @staticmethod
    def dropout(chance: float) -> fnn.Dropout:
        return fnn.Dropout(chance)

    @staticmethod
    def embedding(input: int, output: int) -> fnn.Embedding:
        return fnn.Embedding(input, output)

    @staticmethod
    def flatten(dims: range | slice) -> fnn.Flatten:
        """Rust's `1..3` is `range(1, 3)`, and `1..` is `slice(1, None)`."""
        if not isinstance(dims, range | slice) or dims.step not in (None, 1):
            raise ConfigError(f"flatten got {describe(dims)}, wanted a range or slice of step 1")
        return fnn.Flatten(dims.start or 0, dims.stop)

    @staticmethod
    def layer_norm(dim: int) -> fnn.LayerNorm:
        return fnn.LayerNorm(dim)

    @staticmethod
    def linear(bias: bool, input: int, output: int) -> fnn.Linear:
        return fnn.Linear(input, output, bias=bias)

    @staticmethod
    def max_pool_2d(kernel: Sequence[int], strides: Sequence[int]) -> fnn.MaxPool2d:
        return fnn.MaxPool2d(kernel, strides)

    @staticmethod
    def relu() -> fnn.Relu:
        return fnn.Relu()

    @staticmethod
    def reshape(args: Sequence[Any]) -> fnn.Reshape:
        return fnn.Reshape(args)

    @staticmethod
    def rotary(distance: int, head: int) -> fnn.Rotary:
        return fnn.Rotary(distance, head)

    @staticmethod
    def scale_shift() -> fnn.ScaleShift:
        return fnn.ScaleShift()

    @staticmethod
    def tanh() -> fnn.Tanh:
        return fnn.Tanh()

    @staticmethod
    def set_attention_dropout(config: fnn.Config, dropout: float) -> tuple[fnn.Config, bool]:
        """The config with its attention dropout set, and whether it holds any attention."""
        has_attention = config.with_attention_dropout(0) != config.with_attention_dropout(1)
        return config.with_attention_dropout(dropout), has_attention


class Payload:
    """A Burn struct's name. `new` takes its required fields in Burn's order; the rest is fnn's."""

    def __init__(self, cls: Any, new: Callable[..., Any] | None = None) -> None:
        self._cls, self.new = cls, new or cls

    def __call__(self, *args: Any, **fields: Any) -> Any:
        return self._cls(*args, **fields)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_cls"), name)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._cls)


def _with_channels(cls: Any) -> Payload:
    return Payload(cls, lambda channels, kernel_size: cls(*channels, kernel_size))


AttentionConfig = Payload(fnn.Attention)
BatchNormConfig = Payload(fnn.BatchNorm)
BiasConfig = Payload(fnn.Bias)
CacheConfig = Payload(fnn.Cache)
CatLayer = Payload(fnn.Cat)
Conv1dConfig = Payload(fnn.Conv1d)
Conv2dConfig = _with_channels(fnn.Conv2d)
CrossEntropyLossConfig = Payload(fnn.CrossEntropy)
DropoutConfig = Payload(fnn.Dropout)
EmbeddingConfig = Payload(fnn.Embedding)
FlattenLayer = Payload(fnn.Flatten, Config.flatten)
KQVConfig = Payload(fnn.KQV)
LayerNormConfig = Payload(fnn.LayerNorm)
LinearConfig = Payload(fnn.Linear)
MaxPool2dConfig = Payload(fnn.MaxPool2d)
MseLoss = Payload(fnn.Mse)
MultiHeadAttentionConfig = Payload(fnn.MultiHeadAttention)
PositionWiseFeedForwardConfig = Payload(fnn.PositionWiseFeedForward)
Relu = Payload(fnn.Relu)
ReshapeLayer = Payload(fnn.Reshape)
RotaryEncodingConfig = Payload(fnn.Rotary)
ScaleShiftConfig = Payload(fnn.ScaleShift)
SqueezeLayer = Payload(fnn.Squeeze)
StackLayer = Payload(fnn.Stack)
SumLayer = Payload(fnn.Sum)
Tanh = Payload(fnn.Tanh)
TransformerEncoderConfig = Payload(fnn.TransformerEncoder)
TransformerEncoderInput = Payload(fnn.TransformerEncoderInput)
Unfold4dConfig = Payload(fnn.Unfold4d)
UnsqueezeLayer = Payload(fnn.Unsqueeze)

AttentionMask = fnn.AttentionMask
PaddingConfig1d, PaddingConfig2d = fnn.PaddingConfig1d, fnn.PaddingConfig2d
