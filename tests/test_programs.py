"""The four programs with loops and layers of their own learn, in fewer steps than their default."""

import re
import subprocess
import sys

import pytest

from tests import needs
from tests.test_examples import run

pytestmark = pytest.mark.slow

WITHOUT_FNN = """
import pathlib, sys, jax, numpy as np
sampler = jax.export.deserialize(pathlib.Path(sys.argv[1]).read_bytes())
noise = np.random.default_rng(0).standard_normal((100, 1, 8, 8), np.float32)
drawn = np.asarray(sampler.call(noise[:6]))
np.testing.assert_allclose(sampler.call(noise[:1]), drawn[:1], atol=1e-3)
assert "fnn" not in sys.modules
print(*("".join(np.where(line, "#", ".")) for row in drawn.swapaxes(0, 2) for line in row[0] > 0))
"""


def figures(pattern, output):
    return map(float, re.search(pattern, output, re.DOTALL).groups())


def test_diffusion_draws_frames_and_its_export_draws_the_same_without_fnn(tmp_path):
    needs.library("flatbuffers")
    output = run("diffusion.py", "--steps", "600", "--export", file := tmp_path / "sampler")
    exact, distinct = figures(r"(\d+) of 100 .* (\d+) distinct", output)
    assert exact >= distinct >= 20
    drawn = subprocess.check_output([sys.executable, "-c", WITHOUT_FNN, file], text=True)
    assert drawn.split() == output.split()[: 6 * 8]


def test_maml_adapts_in_one_step():
    before, after = figures(r"([\d.]+) before.* ([\d.]+) after", run("maml.py", "--steps", "2000"))
    assert after < before / 3


def test_the_ensemble_agrees_only_near_its_data():
    output = run("ensemble.py", "--steps", "300")
    accuracy, near, far = figures(r"accuracy: ([\d.]+)%.* on ([\d.]+)%.*, ([\d.]+)%", output)
    assert accuracy > 95
    assert near < 10
    assert far > 80


def test_the_encoder_decoder_rewrites_dates():
    [right] = figures(r"right: ([\d.]+)%", run("encoder_decoder.py", "--steps", "700"))
    assert right > 80
