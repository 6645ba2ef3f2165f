"""Strings, aliases and metadata on the command line."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.support import edge_models, models
from tests.support.real_models import shared_file
from trilane.cli import main

SETTINGS = edge_models.installing("repeat", "blobs")


@pytest.fixture
def trilane(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()[bool(status)]

    return run


def test_run_reads_shows_and_saves_text_without_a_pickle(trilane, daemon, tmp_path):
    np.save(tmp_path / "words.npy", np.array(["é", "\x1b"]))
    np.save(tmp_path / "count.npy", np.array(2))
    inputs = f"--input=w={tmp_path}/words.npy", f"--input=count={tmp_path}/count.npy"
    command = "run", "repeat", "--address", daemon.address, *inputs
    first = json.loads(trilane(*command, "--json", "--output", tmp_path / "out.npz"))["outputs"][0]
    assert (first["dtype"], first["first"]) == ("str", ["éé", "\x1b\x1b"])
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["long"].tolist() == ["éé", "\x1b\x1b"]
    shown = trilane(*command)
    assert "éé" in shown and "\x1b" not in shown


def test_strings_are_made_up_where_none_are_given(trilane, daemon):
    address = "--address", daemon.address
    assert "fox" in trilane("run", "blobs", *address, "--input", "x=2,1")
    assert "whole model" in trilane("profile", "repeat", *address)
    report = trilane("loadgen", "repeat", *address, "--rate", 50, "--seconds", 0.2, "--json")
    assert json.loads(report)["streams"]


def test_inspect_shows_the_tensors_and_metadata_of_what_only_an_engine_runs(trilane, tmp_path):
    x, y = (helper.make_tensor_value_info(name, TensorProto.STRING, [None]) for name in "xy")
    model = onnx.load_from_string(models.build([helper.make_node("Identity", "x", "y")], [x], [y]))
    helper.set_model_props(model, {"names": "\x1b" + "cat " * 100})
    onnx.save(model, path := tmp_path / "m.onnx")
    report, text = json.loads(trilane("inspect", path, "--json")), trilane("inspect", path)
    assert (report["runs_on"], report["inputs"][0]["dtype"]) == ("onnxruntime", "str")
    assert report["metadata"] == {"names": "\x1b" + "cat " * 100}
    assert "cat cat" in text and "all 401 characters" in text and "\x1b" not in text


def test_the_cores_opinion_of_a_file_does_not_bind_inspect(trilane, tmp_path):
    """The core finds the body malformed, and onnxruntime runs the loop for a count of 0."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        main (int64 n, float[2] x) => (float[?] y) <int64[1] seven = {7}> {
            y = Loop (n, , x) <body = body (int64 i, bool c, float[?] a) => (bool d, float[?] b) {
                d = Identity (c)  b = Reshape (x, seven)
            }>
        }""")
    onnx.save(model, path := tmp_path / "m.onnx")
    assert json.loads(trilane("inspect", path, "--json"))["runs_on"] == "onnxruntime"


def test_run_takes_the_shapes_that_the_device_takes(trilane, daemon, tmp_path):
    x, y = (models.tensor(name, "float32", ()) for name in "xy")
    (path := tmp_path / "m.onnx").write_bytes(
        models.build([helper.make_node("Neg", "x", "y")], [x], [y])
    )
    options = "--address", daemon.address, "--device=onnxruntime", "--input=x=2,3", "--json"
    assert json.loads(trilane("run", path, *options))["outputs"][0]["shape"] == [2, 3]


def test_inspect_shows_aliases(trilane):
    assert "sequential" in trilane("inspect", shared_file("models/mnist_lstm_float.tflite"))


@pytest.mark.parametrize("command", [["serve", "--config"], ["loadgen"]])
def test_a_toml_error_quotes_only_the_users_own_line(trilane, tmp_path, command):
    (path := tmp_path / "bad.toml").write_text("seed = 1\ngroup = video\n")
    error = trilane(*command, path, status=1)
    assert "That line is 'group = video'." in error and error.count(" = ") == 2
