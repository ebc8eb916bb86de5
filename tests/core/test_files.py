"""Config files."""

import json
import os
import sys

import pytest

import fnn
from fnn import initializers
from fnn.core import files
from tests.users import Block, Tower

MODEL = fnn.Sequential(z=fnn.Conv2d(1, 2, (3, 2), padding=(1, 0)), a=Tower([Block(2), fnn.Relu()]))
KU = '{"KaimingUniform":{"gain":0.5773502691896258,"fan_out_only":false}}'
BURN_FILES = {
    '{"Attention":{"heads":4,"mask":{"Window":16},"dropout":0.2}}': fnn.Attention(
        4, fnn.AttentionMask.Window(16)
    ),
    f'{{"Linear":{{"d_input":4,"d_output":8,"bias":true,"initializer":{KU},"layout":"Row"}}}}': (
        fnn.Linear(4, 8)
    ),
    '{"MaxPool2d":{"kernel_size":[2,2],"strides":[2,2],"padding":"Valid","dilation":[1,1]}}': (
        fnn.MaxPool2d(2)
    ),
    '{"CrossEntropy":{"pad_tokens":null,"weights":null,"smoothing":null,"logits":true}}': (
        fnn.CrossEntropy()
    ),
    '{"Flatten":{"args":{"start":1,"end":0}}}': fnn.Flatten(),
    '{"Reshape":{"args":{"R3":[0,-1,4]}}}': fnn.Reshape([0, -1, 4]),
    '{"Reshape":{"args":{"Recursive":[{"R1":[2]},{"R1":[3]}]}}}': fnn.Reshape([[2], [3]]),
    '{"Sum":{"dim":0,"reductionmode":{"Dim":-1}}}': fnn.Sum(-1),
    '{"ScaleShift":{"initializer":null}}': fnn.ScaleShift(),
    '{"Bias":{"dim":2,"initializer":"Ones"}}': fnn.Bias(2, initializer=initializers.Ones()),
    '"Relu"': fnn.Relu(),
}


@pytest.mark.parametrize("text", BURN_FILES)
def test_reads_and_writes_burns_json(text):
    config, theirs = BURN_FILES[text], json.loads(text)
    assert fnn.Config.load_binary(text.encode()) == config
    if isinstance(theirs, dict):
        [(tag, fields)] = theirs.items()
        assert list(config.decompose()[tag].items())[: len(fields)] == list(fields.items())
    else:
        assert config.to_json() == text


def test_a_class_reads_and_writes_its_bare_struct(tmp_path):
    fnn.Unfold4d((2, 3)).save(tmp_path / "a.json", tagged=False)
    assert json.loads((tmp_path / "a.json").read_text())["kernel_size"] == [2, 3]
    assert fnn.Unfold4d.load(tmp_path / "a.json") == fnn.Unfold4d((2, 3))
    with pytest.raises(fnn.ConfigError, match="its class's load"):
        fnn.Config.load(tmp_path / "a.json")
    with pytest.raises(fnn.ConfigError, match="wanted a Linear"):
        fnn.Linear.compose("Relu")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
        lambda text: text.replace("Conv2d", "conv2D").replace("groups", "Groups").encode(),
    ],
)
def test_a_resaved_file_loads_the_same(resave):
    assert fnn.Config.load_binary(resave(MODEL.to_json())) == MODEL


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b'{"Linear": {"d_input": 1', "not valid JSON"),
        (b"[1]", "wanted"),
        (b'"Rellu"', "Did you mean 'Relu'"),
        (b'{"Linear": 3}', "wanted an object of fields"),
        (b'{"Linear": {"d_input": 1}}', "needs the field 'd_output'"),
        (b'{"Dropout": {"prob": 0.1, "prop": 1}}', "Did you mean 'prob'"),
        (b'{"Dropout": {"prob": 0.1, "prob": 0.2}}', "more than once"),
        (b'{"Dropout": {"prob": 0.1, "Prob": 0.2}}', "more than once"),
        (b'{"Dropout": {"prob": "0.1"}}', "Dropout.prob: got '0.1'"),
        (b'{"Lambda": {"fn": "eval"}}', "no function is registered as 'eval'"),
        pytest.param(b"[" * 100_000, "nested deeper", id="deep"),
        pytest.param(b'{"Remat": {"layer": ' * 99 + b'"Relu"' + b"}}" * 99, "deeper", id="nested"),
        pytest.param(b" " * (files.MAX_BYTES + 1), "larger than the limit", id="large"),
    ],
)
def test_a_bad_file_names_itself_and_the_cause(tmp_path, data, message):
    (tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(fnn.ConfigError, match=f"bad.json: .*{message}"):
        fnn.Config.load(tmp_path / "bad.json")


def test_the_deepest_file_allowed_loads_and_runs():
    depth = files.MAX_DEPTH // 3 - 1
    model = fnn.Config.load_binary(
        b'{"Sequential": {"layers": [' * depth + b'"Relu"' + b"]}}" * depth
    )
    assert model.apply({}, -1.0) == 0


def test_a_missing_file(tmp_path):
    with pytest.raises(fnn.ConfigError, match=r"none\.json: cannot read"):
        fnn.Config.load(tmp_path / "none.json")


def test_loading_imports_nothing():
    with pytest.raises(fnn.ConfigError, match="Define or import its class first"):
        fnn.Config.compose({"antigravity.Layer": {}})
    assert "antigravity" not in sys.modules


def test_the_latest_definition_of_a_class_wins():
    def define():
        class Again(fnn.Config):
            size: int

        return Again

    data, latest = define()(1).decompose(), define()
    assert type(fnn.Config.compose(data)) is latest


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    MODEL.save(path := tmp_path / "model.json")
    with pytest.raises(fnn.ConfigError, match=r"fnn\.register"):
        fnn.Lambda(lambda x: x).save(path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"model\.json"):
        fnn.Relu().save(path)
    assert fnn.Config.load(path) == MODEL
    assert os.listdir(tmp_path) == ["model.json"]


def test_what_would_not_load_back_is_not_saved():
    class Vague(fnn.Config):
        child: object

    with pytest.raises(fnn.ConfigError, match="Annotate each field"):
        Vague(fnn.Relu()).to_json()
