"""What a family of models declares, and the pieces that several families share."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from fnn.core.config import Config
from fnn.core.fields import Require, Size
from fnn.layers.activation import Gelu, LeakyRelu, Relu, Sigmoid, Silu, Tanh
from fnn.layers.attention import MultiHeadAttention
from fnn.layers.containers import Sequential
from fnn.layers.dropout import Dropout
from fnn.layers.linear import Linear
from fnn.layers.norm import LayerNorm
from fnn.layers.transformer import MAX_LAYERS, PositionWiseFeedForward, TransformerEncoderLayer
from fnn.pretrained.source import Settings

Depth = Annotated[Size, Require(lambda n: n <= MAX_LAYERS, f"at most {MAX_LAYERS} layers")]
LabelCount = Annotated[Size, Require(lambda n: n <= 10**7, "at most 10,000,000 labels")]

ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], Gelu()),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], Gelu(approximate=True)),
    **dict.fromkeys(["silu", "swish"], Silu()),
    "leaky_relu": LeakyRelu(),
    "relu": Relu(),
    "sigmoid": Sigmoid(),
    "tanh": Tanh(),
}


class Slice(NamedTuple):
    """A stored tensor's last axis, cut into `of` equal parts, and which `part` of them is meant."""

    name: str
    part: int
    of: int


@dataclasses.dataclass(frozen=True)
class Family:
    """A model type of transformers.

    `build(settings, head)` gives the model, where `head` is one of `heads`, such as "Model", and
    follows one of `classes` in the checkpoint's architecture. `names` maps the path of a layer, or
    of one array, to its stored name without `prefix`; `{}` stands for a number, and `|` parts
    alternatives, the preferred one first. `leftovers` are patterns of stored names to pass over.
    """

    build: Callable[[Settings, str], Any]
    classes: Sequence[str]
    heads: Sequence[str]
    prefix: str
    names: Mapping[str, str | Slice]
    leftovers: Sequence[str] = ()
    ties: Mapping[str, str] = dataclasses.field(default_factory=dict)  # as `Tied` takes them
    tied_by_default: bool = True
    turned: bool = True  # whether a linear weight is stored as [d_output, d_input]


def block(
    mha: MultiHeadAttention,
    d_ff: int,
    activation: Config,
    epsilon: float,
    dropout: float,
    norm_first: bool = False,
) -> TransformerEncoderLayer:
    """A transformer layer. Unlike `TransformerEncoder`'s, it drops nothing inside `pwff`."""
    pwff = PositionWiseFeedForward(mha.d_model, d_ff, dropout=0, activation=activation)
    norm = LayerNorm(mha.d_model, epsilon)
    return TransformerEncoderLayer(mha, pwff, norm, norm, Dropout(dropout), norm_first)


def stack(layer: Config, count: int) -> Sequential:
    return Sequential(*[layer] * count)


def vocabulary_head(d_model: int, n_tokens: int, bias: bool = False) -> Linear:
    """Laid out as an embedding is, so that the two can be tied."""
    return Linear(d_model, n_tokens, bias=bias, layout="Col")


def labels(settings: Settings) -> tuple[str, ...]:
    names = settings.get("id2label", dict[str, str | int | float | bool], None)
    count = settings.get("num_labels", LabelCount, len(names or range(2)))
    if not names:
        return tuple(f"LABEL_{index}" for index in range(count))
    if names.keys() != set(map(str, range(count))):
        settings.refuse("id2label", f"a name for each id from 0 to {count - 1}")
    return tuple(str(names[str(index)]) for index in range(count))
