"""The format-1 files were written once, from the values below. They are never written again."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnn
from tests.stored import FOLDER, PINS, arrays_of, catalogued
from tests.test_checkpoint import bits

MODEL = fnn.Tied(
    fnn.Sequential(
        embed=fnn.Embedding(3, 2),
        norm=fnn.BatchNorm(2, channels_last=True),
        body=fnn.Repeat(fnn.Residual(fnn.Linear(2, 2, bias=False)), 2),
        head=fnn.Precision(fnn.Linear(2, 3, bias=False, layout="Col"), "bfloat16"),
    ),
    {"head/weight": "embed/weight"},
)
PARAMS = {
    "embed": {"weight": np.arange(6).reshape(3, 2).astype(jnp.bfloat16)},
    "norm": {"weight": np.float32([1, 2]), "bias": np.float32([3, 4])},
    "body": {"body": {"weight": np.arange(8, dtype=np.float32).reshape(2, 2, 2)}},
}
STATE = {"norm": {"running_mean": np.float32([5, 6]), "running_var": np.float32([7, 8])}}


def extra():
    moments = jax.device_put((np.int32(9), PARAMS["norm"], STATE["norm"]))
    return {
        "opt": (optax.ScaleByAdamState(*moments), optax.EmptyState()),
        "run": {"key": jax.random.key(7), "step": 9, "a/b": [0.5, None, "é", b"\0"]},
        "narrow": np.arange(3).astype(jnp.float8_e4m3fn),
    }


def test_a_config_of_format_1_opens():
    assert fnn.Config.load(FOLDER / "format-1.json") == MODEL


def test_a_checkpoint_of_format_1_opens():
    path, wanted = FOLDER / "format-1.safetensors", extra()
    assert bits(fnn.load(path)) == bits((MODEL, PARAMS, STATE))
    got = {name: fnn.load_extra(path, name) for name in ("run", "narrow")}
    assert bits(got | {"opt": fnn.load_extra(path, "opt", like=wanted["opt"])}) == bits(wanted)


def pinned():
    blocks = (block.split("\n  ") for block in PINS.read_text("utf-8").strip().split("\n\n"))
    return {source: arrays for source, *arrays in blocks}


def test_layers_keep_their_names_and_shapes():
    assert {source: arrays_of(eval(source, dict(vars(fnn)))) for source in pinned()} == pinned()


def test_every_layer_with_arrays_is_pinned():
    have, need = ({source.split("(")[0] for source in pins} for pins in (pinned(), catalogued()))
    assert need - have == set(), "run `python -m tests.stored`"
