"""Runs the examples of docstrings, of the README and of the manual, and builds the site."""

import doctest
import importlib.util
import pathlib
import pkgutil
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import fnn
from tests import needs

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


def test_only_blocks_that_download_are_not_run():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    skipped = re.findall(r"^```py\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert [block for block in skipped if "fnn.pretrained.load" not in block] == []


def test_every_notebook_and_example_is_listed():
    page = (ROOT / "docs/examples.md").read_text("utf-8")
    paths = [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("examples/*.py")]
    assert [path for path in paths if f"/{path.parent.name}/{path.name})" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#\s]+\.\w+)[^)]*\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def public_names():
    for name in "", ".initializers", ".ir", ".testing", ".burn", ".pretrained", ".training":
        for member, value in vars(pkgutil.resolve_name(f"fnn{name}")).items():
            home = getattr(value, "__module__", "")
            is_import = name in (".initializers", ".testing", ".burn") and not home.endswith(name)
            if member[0] != "_" and home.startswith("fnn") and not is_import:
                yield f"fnn{name}.{member}"


@pytest.mark.slow
def test_the_site_builds_strictly_and_its_reference_has_every_public_name(tmp_path):
    needs.library("mkdocstrings")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    pages = "".join(page.read_text("utf-8") for page in tmp_path.glob("reference/*.html"))
    headings = set(re.findall(r'<h\d id="([\w.]+)"', pages))
    assert {*public_names(), "fnn.Config.replace", "fnn.Config.save"} - headings == set()
    assert "immutable config" in (tmp_path / "search/search_index.json").read_text("utf-8")
