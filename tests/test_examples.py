"""The examples train as they say."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

from tests import needs

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[1]


def run(example, *arguments, typed=""):
    environment = os.environ | {"XLA_FLAGS": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    return subprocess.check_output(command, env=environment, text=True, input=typed)


def test_the_language_model_beats_a_bigram_model():
    output = run("language_model.py", "--steps", "100")
    ours, bigram = map(float, re.search(r"loss: (\d\.\d+).*: (\d\.\d+)", output).groups())
    assert ours < bigram


def test_the_cnn_reads_digits():
    needs.library("mlxtend")
    assert float(re.search(r"accuracy: ([\d.]+)%", run("digits.py"))[1]) >= 96


@pytest.mark.hub
def test_chat_answers():
    needs.library("tokenizers")
    answers = run("chat.py", typed="What is the capital of France? Be brief.\nAnd of Spain?\n")
    assert re.search("Paris.*> .*Madrid", answers, re.DOTALL)


@pytest.mark.hub
def test_lora_lowers_the_held_out_loss_and_merges():
    needs.library("tokenizers")
    before, after, gap = map(float, re.findall(r"\d+\.\d+", run("lora.py"))[-3:])
    assert after < before - 0.1
    assert gap < 1e-3
