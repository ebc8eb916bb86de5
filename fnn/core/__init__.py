"""Configs, their parts, and the binding of both to arrays. This package knows no layer."""

from fnn.core import initializers
from fnn.core.apply import Apply
from fnn.core.config import Config, Edited
from fnn.core.errors import CheckpointError, ConfigError, ShapeError
from fnn.core.fields import register
from fnn.core.initializers import Initializer
from fnn.core.module import Module
from fnn.core.parts import Param, State

__all__ = [
    "Apply",
    "CheckpointError",
    "Config",
    "ConfigError",
    "Edited",
    "Initializer",
    "Module",
    "Param",
    "ShapeError",
    "State",
    "initializers",
    "register",
]
