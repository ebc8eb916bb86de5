"""Runs the examples of docstrings, of the README and of the manual."""

import doctest
import importlib.util
import pathlib
import pkgutil
import re
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import fnn

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(fnn.__path__, "fnn.")]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def has_examples(module):
    return ">>> " in pathlib.Path(importlib.util.find_spec(module).origin).read_text("utf-8")


@pytest.mark.parametrize("module", [*filter(has_examples, MODULES)])
def test_docstrings(module):
    names = {"fnn": fnn, "jax": jax, "jnp": jnp}
    assert doctest.testmod(importlib.import_module(module), globs=names).failed == 0


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.stem)
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    with jax.numpy_rank_promotion("allow"):  # JAX's default, which readers have
        for block in blocks(page):
            exec(compile(block, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#\s]+\.\w+)[^)]*\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
