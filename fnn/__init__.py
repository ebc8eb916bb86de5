"""fnn: neural networks on JAX, in which a model is an immutable config."""

from fnn.core import initializers
from fnn.core.apply import Apply
from fnn.core.config import Config, Edited
from fnn.core.errors import CheckpointError, ConfigError, ShapeError
from fnn.core.fields import register
from fnn.core.initializers import Initializer
from fnn.core.module import Module
from fnn.core.parts import Param, State
from fnn.layers.activation import Gelu, Relu, Tanh
from fnn.layers.attention import KQV, Attention, MultiHeadAttention
from fnn.layers.cache import Cache
from fnn.layers.containers import Lambda, Parallel, Residual, Sequential
from fnn.layers.conv import Conv1d, Conv2d, Unfold4d
from fnn.layers.dropout import Dropout
from fnn.layers.linear import Bias, Embedding, Linear, ScaleShift
from fnn.layers.loss import CrossEntropy, Mse
from fnn.layers.masks import AttentionMask
from fnn.layers.norm import BatchNorm, LayerNorm
from fnn.layers.padding import PaddingConfig1d, PaddingConfig2d
from fnn.layers.pool import MaxPool2d
from fnn.layers.position import Rotary
from fnn.layers.sequences import Cached, KeyQueryValue
from fnn.layers.shape import Cat, Flatten, Reshape, Squeeze, Stack, Sum, Unsqueeze
from fnn.layers.transformer import (
    PositionWiseFeedForward,
    TransformerEncoder,
    TransformerEncoderInput,
    TransformerEncoderLayer,
)
from fnn.layers.wrappers import Precision, Remat, Repeat, Tied, Vmap
