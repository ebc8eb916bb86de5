"""What a user of the installed package meets: its extras and its annotations."""

import pathlib
import re
import subprocess
import sys
import tomllib

import pytest

import fnn
from tests import needs

ROOT = pathlib.Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]

# A checker must flag each line that ends in "# wrong", and no other.
USER_FILE = """
import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]

import fnn


class Block(fnn.Config):
    dim: int
    rate: float = 0.1

    def parts(self):
        return {
            "up": fnn.Linear(self.dim, self.dim),
            "gain": fnn.Param((self.dim,)),
            "count": fnn.State((), dtype=jnp.int32),
        }

    def forward(self, m: fnn.Module, x: jax.Array, *, mask_pad: jax.Array | None = None):
        return m.gain * m.up(x)


key, x = jax.random.key(0), jnp.ones((2, 3, 8, 8))
model = fnn.Sequential(
    conv=fnn.Conv2d(3, 8, 3, padding="same", stride=(1, 1)),
    norm=fnn.BatchNorm(8),
    pool=fnn.MaxPool2d(2),
    block=fnn.Precision(Block(4, rate=0.2), "bfloat16"),
    body=fnn.TransformerEncoder(4, 8, 2, 1, mask=fnn.AttentionMask.Causal, rotary=fnn.Rotary(8, 2)),
    local=fnn.MultiHeadAttention(4, 2, mask=fnn.AttentionMask.Window(2)),
    head=fnn.Linear(4, 2, initializer=fnn.initializers.Normal(0, 0.02)).with_bias(False),
)
params, apply = model.init(key)
y, state = apply(params, x, state=model.init_state(), train=True, key=key)
total: int = fnn.summary(model, x).parameters + Block(4).replace(dim=8).dim
trainable, rest = fnn.split(params, "head")
fnn.save("model.safetensors", model, fnn.merge(trainable, rest), state)
loaded, params, state = fnn.load("model.safetensors")


def loss(apply, params, state, batch, key):
    y, state = apply(params, batch, state=state, key=key)
    return fnn.Mse().apply({}, y, jnp.zeros_like(y)), (state, {})


result = fnn.training.fit(loaded, optax.adam(0.1), loss, [x], key=key, steps=2)
print(result.history.train["loss"].mean(), fnn.ir.trace(jnp.sin, x).operations)

fnn.Linear(4, 8, biass=False)  # wrong
fnn.Linear(4, "8")  # wrong
fnn.Linear(4)  # wrong
fnn.Lineer(4, 8)  # wrong
Block(4, rat=0.2)  # wrong
Block(4).dim = 8  # wrong
fnn.training.fit(model, optax.adam(0.1), loss, [x], key=key, steps=2, stepz=2)  # wrong
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checker", "options"),
    [("mypy", ["--check-untyped-defs"]), ("pyright", ["--pythonpath", sys.executable])],
    ids=["mypy", "pyright"],
)
def test_a_type_checker_flags_a_users_mistakes_and_nothing_else(
    checker, options, tmp_path, monkeypatch
):
    needs.library(checker)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # so fnn counts as installed, and needs py.typed
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # or it asks for its latest version
    (tmp_path / "user.py").write_text(USER_FILE)
    command = [sys.executable, "-m", checker, *options, "user.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    flagged = {int(n) for n in re.findall(r"user\.py:(\d+)\S* (?:- )?error", report.stdout)}
    wrong = {n for n, line in enumerate(USER_FILE.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, report.stdout + report.stderr


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("matplotlib.pyplot", "plots", lambda: fnn.training.History().plot()),
        ("huggingface_hub", "pretrained", lambda: fnn.pretrained.load("openai-community/gpt2")),
    ],
    ids=["plots", "pretrained"],
)
def test_a_missing_extra_gives_its_command(module, extra, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=re.escape(f"pip install '.[{extra}]'")):
        use()


def test_every_extra_that_is_named_exists():
    paths = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    text = "".join(path.read_text("utf-8") for path in [*paths, *ROOT.glob("fnn/**/*.py")])
    named = re.findall(r"'\.\[([\w,]+)\]'", text) + re.findall(r'library\("\S+", "(\w+)"\)', text)
    assert {"plots", "orbax", "examples"} <= (extras := set(",".join(named).split(",")))
    assert extras <= PROJECT["optional-dependencies"].keys()
