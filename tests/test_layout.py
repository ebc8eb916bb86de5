"""Imports go one way, and a bare `import fnn` stays light."""

import ast
import pathlib
import subprocess
import sys

import fnn

ROOT = pathlib.Path(fnn.__file__).parent
ORDER = "extras core ops layers ir tools tensor_file checkpoint testing burn pretrained training"


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_package_imports_only_those_before_it():
    rank = ORDER.split().index
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}
        for name in imported(path)
        if name.startswith("fnn.")
        and rank(name.split(".")[1]) > rank(path.relative_to(ROOT).parts[0].removesuffix(".py"))
    ]
    assert wrong == []


def test_only_public_jax_names_are_imported():
    names = {name for path in ROOT.rglob("*.py") for name in imported(path)}
    assert [n for n in names if n.startswith("jaxlib") or (n.startswith("jax") and "._" in n)] == []


def test_importing_fnn_loads_no_heavy_library():
    script = "import sys, fnn; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"optax", "rich", "fnn.training", "fnn.pretrained"}.isdisjoint(loaded)
