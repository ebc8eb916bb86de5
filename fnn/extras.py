"""Imports the libraries that only some features need."""

import importlib
from typing import Any


def library(module: str, extra: str) -> Any:
    """The module, or an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        install = f"in fnn's checkout, run: pip install '.[{extra}]'"
        raise ModuleNotFoundError(
            f"{error}. It comes with the extra {extra!r}: {install}"
        ) from error
