"""fnn: neural networks on JAX, in which a model is an immutable config."""

import importlib
import typing

from fnn import ir as ir
from fnn import testing as testing
from fnn.checkpoint import *
from fnn.core import *
from fnn.layers.activation import *
from fnn.layers.attention import *
from fnn.layers.backbones import *
from fnn.layers.cache import *
from fnn.layers.containers import *
from fnn.layers.conv import *
from fnn.layers.conv_transpose import *
from fnn.layers.cross_attention import *
from fnn.layers.decoder import *
from fnn.layers.deform_conv import *
from fnn.layers.dropout import *
from fnn.layers.interpolate import *
from fnn.layers.linear import *
from fnn.layers.linear_loss import *
from fnn.layers.lora import *
from fnn.layers.loss import *
from fnn.layers.masks import *
from fnn.layers.norm import *
from fnn.layers.padding import *
from fnn.layers.pool import *
from fnn.layers.position import *
from fnn.layers.recurrent import *
from fnn.layers.regression_loss import *
from fnn.layers.sequence_loss import *
from fnn.layers.sequences import *
from fnn.layers.shape import *
from fnn.layers.transformer import *
from fnn.layers.unfold import *
from fnn.layers.wrappers import *
from fnn.tools.adapters import *
from fnn.tools.capturing import *
from fnn.tools.comparing import *
from fnn.tools.generation import *
from fnn.tools.sharding import *
from fnn.tools.summaries import *
from fnn.tools.surgery import *
from fnn.tools.trees import *

if typing.TYPE_CHECKING:
    from fnn import burn as burn
    from fnn import pretrained as pretrained
    from fnn import training as training
else:  # hidden from type checkers, so that they still flag a misspelt name

    def __getattr__(name: str) -> object:
        if name in ("burn", "pretrained", "training"):  # on first use, to keep `import fnn` quick
            return importlib.import_module(f"fnn.{name}")
        raise AttributeError(f"module 'fnn' has no attribute {name!r}")
