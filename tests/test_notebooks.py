"""The notebooks run and draw, and fnn behaves in a kernel."""

import json
import pathlib

import pytest

from tests import needs

ROOT = pathlib.Path(__file__).parents[1]
NAMES = sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb"))
MARKS = {"lora": pytest.mark.hub}

LAYER = """
class Scale(fnn.Config):
    def forward(self, m, x):
        return {factor} * x

model = fnn.Sequential(fnn.Relu(), Scale())
loaded = fnn.Config.load_binary(model.to_json())
x = jax.numpy.ones(())
print(model.apply({{}}, x), step(model.apply, x), loaded.apply({{}}, x))
"""


def text(name):
    return (ROOT / "notebooks" / f"{name}.ipynb").read_text("utf-8")


@pytest.fixture
def execute(monkeypatch, tmp_path):
    """Runs a notebook in a new kernel, and gives its outputs."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("XLA_FLAGS", "")

    def outputs(notebook):
        needs.library("nbclient").execute(notebook, cwd=tmp_path)
        return [output for cell in notebook.cells for output in cell.get("outputs", [])]

    return outputs


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_stored_without_outputs(name):
    cells = json.loads(text(name))["cells"]
    assert [cell for cell in cells if cell.get("outputs") or cell.get("execution_count")] == []


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.slow)) for name in NAMES]
)
def test_a_notebook_runs_and_shows_a_summary_and_plots(name, execute):
    needs.library("tokenizers" if name == "lora" else "mlxtend")
    outputs = execute(needs.library("nbformat").reads(text(name), as_version=4))
    shown = [output.get("data", {}) for output in outputs]
    assert sum("image/png" in data for data in shown) >= 2
    assert any('class="fnn-summary"' in data.get("text/html", "") for data in shown)


@pytest.mark.slow
def test_a_cell_that_redefines_a_layer_runs_the_new_code(execute):
    v4 = needs.library("nbformat").v4
    start = "import fnn, jax\nstep = jax.jit(lambda apply, x: apply({}, x))"
    cells = [start, LAYER.format(factor=2), LAYER.format(factor=3), "model"]
    *printed, shown = execute(v4.new_notebook(cells=[*map(v4.new_code_cell, cells)]))
    lines = "".join(output.text for output in printed if output.name == "stdout").splitlines()
    assert lines == ["2.0 2.0 2.0", "3.0 3.0 3.0"]
    assert shown.data["text/plain"] == "Sequential(Relu(), Scale())"
