"""The package in examples/plugin, installed as a user would install it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import trilane
from tests.support import models, tflite_files
from tests.support.daemon import TRILANE, Daemon
from tests.support.models import X
from trilane.backend import ModelSource

PLUGIN = Path(__file__).resolve().parents[3] / "examples" / "plugin"

RIVALS = """
from example_plugin import AffineBackend
from trilane import TensorSpec
from trilane.backend import CustomOperator, Performance, Signature

class Integers(AffineBackend):
    name, formats = "integers", ("onnx",)
    relative_time = Performance(float16=9, float32=9, quant8=0.01)
    def compile(self, source, image):
        image.write(bytes(8))
        return Signature(*[(TensorSpec("x", [4], "float32"),)] * 2)

class Halves(CustomOperator):
    name = "Halves"
    def dtypes(self, x): return x, "int64"
    def shapes(self, x): return (x[0] and x[0] // 2,), ()
    def run(self, x): return x[: (len(x) + 1) // 2], len(x)
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(PLUGIN, folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"]
    subprocess.run([*pip, folder / "site", folder / "source"], check=True)
    (folder / "site" / "rivals.py").write_text(RIVALS)
    (broken := folder / "site" / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1")
    (broken / "entry_points.txt").write_text("[trilane.backends]\nx = absent:Device")
    return {"PYTHONPATH": str(folder / "site")}


@pytest.fixture(scope="module")
def shared_daemon(environment):
    with Daemon(environment, cores=1, backend=["rivals:Integers", "rivals:Halves"]) as daemon:
        yield daemon


def with_node(operator, outputs=("y",), domain="example", **attributes):
    nodes = [
        helper.make_node("Neg", ["x"], ["n"]),
        helper.make_node(operator, ["n"], outputs, "it", domain=domain, **attributes),
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    model = onnx.load_from_string(models.build(nodes, [models.tensor("x", "f", ["n"])], results))
    model.opset_import.append(helper.make_opsetid("example", 1))
    return model.SerializeToString()


def test_they_show_in_devices_and_a_broken_one_harms_no_other(daemon):
    command = [*TRILANE, "devices", "--address", daemon.address]
    found = {d["name"]: d for d in json.loads(subprocess.check_output([*command, "--json"]))}
    assert (found["affine"]["status"], found["affine"]["version"]) == ("ready", "1.0")
    assert found["core"]["custom_operators"] == ["Halves", "example.SoftShrink"]
    assert found["absent:Device"]["status"] == "error"
    table = subprocess.check_output(command, text=True)
    assert all(
        word in table for word in ("affine", "example.SoftShrink", "No module named 'absent'")
    )


def test_the_device_serves_a_request(client):
    model = client.load(b'{"scale": 2, "shift": 1}', device="affine")
    assert model.run(X)[0].tolist() == [1, 3, 5, 7]
    assert model.profile(X).steps[0].operator == "whole model"
    with pytest.raises(trilane.InvalidModelError, match="HTML"):
        client.load(b"<html>")
    assert client.load(b'{"scale": 3, "shift": 1}').device == "affine"


def test_auto_goes_by_the_time_that_a_device_declares_for_the_models_type(client):
    assert client.load(models.add(np.ones(4))).device == "core"
    assert client.load(models.add(np.ones(4), dtype=np.uint8)).device == "integers"


def test_the_operator_serves_a_request_in_onnx_and_in_tflite(client):
    model = client.load(with_node("SoftShrink", amount=1.5))
    assert model.device == "core" and model.run(X)[0].tolist() == [0, 0, -0.5, -1.5]
    assert [step.operator for step in model.profile(X).steps] == ["Neg", "example.SoftShrink"]
    file, _ = tflite_files.one_operator(
        "CUSTOM", [tflite_files.given(X)], None, "SoftShrink", amount=2
    )
    assert client.load(tflite_files.pack(file)).run(X)[0].tolist() == [0, 0, 0, 1]
    for attributes, complaint in [({"amount": -1.0}, "0 or more"), ({"other": 1}, "'other'")]:
        with pytest.raises(trilane.NotSupportedError, match=f"{complaint}.*node 'it'"):
            client.load(with_node("SoftShrink", **attributes), device="core")


def test_an_operator_has_types_and_shapes_of_its_own_and_is_held_to_them(client):
    model = client.load(with_node("Halves", ["half", "count"], domain=""), device="core")
    assert [(spec.shape, spec.dtype) for spec in model.outputs] == [((None,), "f"), ((), "int64")]
    assert [y.tolist() for y in model.run(X)] == [[0, -1], 4]
    with pytest.raises(trilane.OperationFailedError, match=r"Halves gave shapes \[\(2,\), \(\)\]"):
        model.run(X[:3])


def test_a_compiled_file_needs_the_operator_too(client, environment, serve, tmp_path):
    (tmp_path / "m.onnx").write_bytes(with_node("SoftShrink"))
    command = [*TRILANE, "compile", tmp_path / "m.onnx", "-o", tmp_path / "m.tvn"]
    subprocess.run(command, env=os.environ | environment, check=True)
    assert client.load(tmp_path / "m.tvn", device="core").run(X)[0][3] == -2.5
    with pytest.raises(
        trilane.NotSupportedError, match=r"'example\.SoftShrink', whose plug-in is not"
    ):
        serve().connect().load(tmp_path / "m.tvn")


def test_sources_with_equal_bytes_are_equal():
    first, second, other = (ModelSource(memoryview(data)) for data in (b"ab", b"ab", b"cd"))
    assert first == second != other
