"""Optional libraries: a user's run skips the tests that lack one, and CI fails them."""

import importlib
import os

import pytest


def library(name):
    if os.environ.get("FNN_TEST_REQUIRE"):
        return importlib.import_module(name)
    return pytest.importorskip(name)
