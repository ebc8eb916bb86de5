"""Optional libraries: a user's run skips the tests that lack one, and CI fails them."""

import importlib
import os

import pytest


def library(name):
    if name in os.environ.get("FNN_TEST_REQUIRE", "").split(","):
        return importlib.import_module(name)
    return pytest.importorskip(name)
