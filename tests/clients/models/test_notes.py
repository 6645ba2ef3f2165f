"""A model's metadata, and the aliases of its tensors."""

import base64
import glob
import json
import os
import pickle
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema

import trilane
from tests.support import devices, edge_models, models, tflite_files
from tests.support.models import X
from tests.support.real_models import shared_file
from tests.workers.backends.test_onnx_runtime_files import classifier
from trilane import InvalidDataError, TensorInfo
from trilane.cli import main
from trilane.workers.compilation.notes import read_notes

SETTINGS = edge_models.installing("aliased")
METADATA = {"names": str({n: f"clàss {n}" for n in range(20_000)}), "stride": "32", "": ""}
ENTRIES = {"version": b"1.5.0\0\0\0", "binary": b"\x1c\0\0\0M001", "high": b"\xff", "empty": b""}


def onnx_file(metadata=METADATA):
    model = onnx.load_from_string(models.add())
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def ort_file(folder, metadata=METADATA):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "model.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(onnx_file(metadata), options)
    return (folder / "model.ort").read_bytes()


def tflite_file():
    model = schema.ModelT.InitFromPackedBuf(devices.source("add", "litert"))
    model.metadata = []
    for name, content in ENTRIES.items():
        entry, buffer = schema.MetadataT(), schema.BufferT()
        entry.name, entry.buffer, buffer.data = name, len(model.buffers), list(content)
        model.metadata.append(entry)
        model.buffers.append(buffer)
    return tflite_files.pack(model)


def test_it_is_what_the_engine_reads_on_each_device_and_in_each_form(client, tmp_path):
    source = onnx_file()
    assert onnxruntime.InferenceSession(source).get_modelmeta().custom_metadata_map == METADATA
    (tmp_path / "m.onnx").write_bytes(source)
    assert main(["compile", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "once")]) == 0
    assert main(["compile", str(tmp_path / "once"), "-o", str(tmp_path / "twice")]) == 0
    loaded = [client.load(source, device=device) for device in ("core", "core", "onnxruntime")]
    for model in (*loaded, client.load(tmp_path / "twice")):
        assert model.metadata == METADATA and model.run(X)[0][0] == 1
    model.metadata.clear()
    assert json.loads(json.dumps(model.metadata)) == METADATA
    assert client.load(models.add()).metadata == client.model("aliased").metadata == {}


def test_an_ort_file_has_it_too(client, tmp_path):
    assert client.load(ort_file(tmp_path)).metadata == METADATA


def test_a_classifiers_classes_are_among_it(client):
    labels = ["setosa", "vïrginica", ""]
    model = client.load(classifier(labels))
    assert json.loads(model.metadata["output_probability.classes"]) == labels


def test_it_comes_from_the_cache_and_with_an_installed_model(serve, tmp_path):
    (tmp_path / "m.onnx").write_bytes(onnx_file())
    daemon = serve(cache_dir=tmp_path / "cache", model=f"m={tmp_path}/m.onnx")
    stored = {path: path.stat().st_ino for path in (tmp_path / "cache").iterdir()}
    daemon.kill()
    daemon.start()
    assert daemon.connect().model("m").metadata == METADATA
    assert stored and stored == {path: path.stat().st_ino for path in stored}


@pytest.mark.parametrize("device", ["core", "litert"])
def test_a_tflite_files_binary_entries_are_in_base64(client, device):
    binary = {k: f"base64:{base64.b64encode(ENTRIES[k]).decode()}" for k in ("binary", "high")}
    metadata = client.load(tflite_file(), device=device).metadata
    assert metadata == {"version": "1.5.0", "empty": "", **binary}


def test_a_damaged_file_gives_strings_or_nothing(tmp_path):
    chance, small = random.Random(0), {"a": "b", "c": "d"}
    for source in (onnx_file(small), ort_file(tmp_path, small), tflite_file()):
        for _ in range(400):
            damaged = bytearray(
                source[: chance.choice([None, None, chance.randrange(len(source))])]
            )
            for _ in range(chance.randint(1, 6) if damaged else 0):
                damaged[chance.randrange(len(damaged))] = chance.choice([0, 1, 16, 127, 128, 255])
            metadata = read_notes(memoryview(bytes(damaged))).metadata
            assert all(type(text) is str for text in (*metadata, *metadata.values()))


def test_an_alias_selects_a_tensor_unless_it_is_anothers_name(client):
    model, a, b = client.model("aliased"), np.float32([5, 5]), np.float32([3, 3])
    for inputs in ({"left": a, "right": b}, {"b": b, "both": a}, {"a": a, "right": b}):
        result = pickle.loads(pickle.dumps(model.run(inputs)))
        assert [result[key][0] for key in ("sum", "both", "difference", "d")] == [8, 8, 2, 2]
    assert "sum" in result and list(result.as_dict()) == ["s", "d"]
    with pytest.raises(KeyError, match=r"aliases \['both', 'difference', 'sum'\]"):
        result["product"]
    with pytest.raises(InvalidDataError, match=r"\['a', 'left'\] are one tensor"):
        model.run({"a": a, "left": a, "b": b})
    buffers = {key: client.buffer(2, "float32") for key in ("left", "b", "difference", "sum")}
    buffers["b"].array[...] = 1
    sides = ({key: buffers[key] for key in keys} for keys in (["left", "b"], ["difference", "sum"]))
    assert model.request(*sides).run()["difference"][0] == buffers["difference"].array[0] == -1


def test_a_signatures_names_select_conversions_and_outlast_compiling(client, tmp_path):
    source = shared_file("models/mnist_lstm_float.tflite")
    assert main(["compile", str(source), "-o", str(tmp_path / "compiled")]) == 0
    infos = {"input_info": "fixed_input", "output_info": "sequential"}
    options = {option: {alias: TensorInfo(dtype="float64")} for option, alias in infos.items()}
    model = client.load(tmp_path / "compiled", **options)
    assert (
        model.inputs[0].dtype
        == model.run({"fixed_input": np.zeros((1, 28, 28))})["sequential"].dtype
    )
    assert model.inputs[0].dtype == np.float64
    assert trilane.TensorSpec("x", [], int, aliases="y").aliases == ("y",)


def test_it_costs_the_client_no_descriptor(client):
    def open_notes():
        paths = (os.path.realpath(path) for path in glob.glob("/proc/self/fd/*"))
        return [path for path in paths if "trilane-notes" in path]

    model = client.load(onnx_file())
    model.run(X)  # The thread that read the answer has then read another.
    assert model.metadata == METADATA and not open_notes()
