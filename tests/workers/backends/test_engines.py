"""ONNX Runtime and LiteRT as devices, and the choice among devices."""

import re

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper

import trilane
from tests.clients.models.test_loading import save_with_external_data
from tests.support import devices, models, real_models, tflite_files
from tests.support.daemon import mapped
from tests.support.models import X
from tests.support.real_models import shared_file
from tests.support.tflite_files import given, result
from tests.support.waiting import until
from trilane.cli.inputs import random_inputs
from trilane.scheduler.io.connection import MAX_BACKLOG

TFLITE = ["mobilenet_v1_025_128_uint8", "kws_hybrid", "vww_96_float", "mnist_lstm_float"]


def beyond_the_core(domain=""):
    ml, scaling = models.BEYOND_THE_CORE, {"offset": [0.0], "scale": [2.0]}
    nodes = [
        helper.make_node("Relu", ["x"], ["r"], name="plain"),
        helper.make_node("Binarizer", ["r"], ["d"], name="rare", domain=ml),
        helper.make_node("Scaler", ["d"], ["y"], name="last", domain=domain or ml, **scaling),
    ]
    io = ([models.tensor(name, "float32", ["n", 2, 2])] for name in "xy")
    model = onnx.load_from_string(models.build(nodes, *io))
    del model.opset_import[1:]
    model.opset_import.extend(helper.make_opsetid(name, 1) for name in (ml, "acme"))
    return model.SerializeToString()


def without(tmp_path, *packages):
    """The environment of a daemon that lacks these."""
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({packages}))"
    )
    return {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize(
    "source",
    [
        real_models.resnet18,
        real_models.minilm,
        lambda: shared_file("models/ultraface_rfb_320.onnx"),
        lambda: real_models.LIGHT / "light_squeezenet.onnx",
    ],
    ids=["resnet18", "minilm", "ultraface", "initialisers as inputs"],
)
def test_auto_gives_onnx_to_the_core_and_onnxruntime_has_its_signature(client, source):
    source = source()
    model = client.load(source, device="onnxruntime", timeout_ms=None)
    core = client.load(source, warm=[])
    assert core.device == "core"
    assert (model.inputs, model.outputs) == (core.inputs, core.outputs)
    inputs = random_inputs(model.inputs)
    expected = real_models.onnxruntime_session(real_models.with_constant_weights(source)).run(
        None, inputs
    )
    for ours, theirs in zip(model.run(inputs), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", TFLITE)
def test_auto_gives_tflite_to_the_core_and_no_run_on_litert_sees_anothers_state(client, name):
    path = shared_file(f"models/{name}.tflite")
    model, core = client.load(path, device="litert", timeout_ms=None), client.load(path, warm=[])
    assert core.device == "core"
    assert (model.inputs, model.outputs) == (core.inputs, core.outputs)
    inputs = random_inputs(model.inputs)
    (expected,) = real_models.LiteRT(path.read_bytes(), reference=False).run(*inputs.values())
    for _ in range(2):
        np.testing.assert_array_equal(model.run(inputs)[0], expected)


def test_auto_leaves_graphs_to_the_core(client):
    graph = trilane.Graph()
    graph.output("y", graph.input("x", [4]) + 1)
    assert client.load(graph).device == "core"


def mostly(heavy, light):
    """A product of 200 x 200 matrices by one operator, and then of their sums by another."""
    attributes = {"Einsum": {"equation": "ij,jk->ik"}, "MatMul": {}}
    nodes = [
        helper.make_node(heavy, ["x", "x"], ["square"], **attributes[heavy]),
        helper.make_node("ReduceMean", ["square"], ["mean"]),
        helper.make_node(light, ["mean", "mean"], ["y"], **attributes[light]),
    ]
    io = [models.tensor("x", "f", [200, 200])], [models.tensor("y", "f", [1, 1])]
    return models.build(nodes, *io)


def test_auto_picks_the_core_only_if_nearly_all_the_arithmetic_is_native(client):
    for _ in range(2):  # The second time, the choice comes from the cache.
        with client.load(mostly("MatMul", "Einsum")) as native:
            assert (native.device, native.run(np.ones((200, 200)))[0]) == ("core", 200**2)
        with client.load(mostly("Einsum", "MatMul")) as rare:
            assert (rare.device, rare.run(np.ones((200, 200)))[0]) == ("onnxruntime", 200**2)


def test_what_the_core_lacks_runs_on_the_engines(client):
    model = client.load(beyond_the_core())
    assert model.device == "onnxruntime" and model.inputs[0].shape == (None, 2, 2)
    assert model.run(np.eye(2)[None])[0].tolist() == [[[2, 0], [0, 2]]]
    spread, _ = tflite_files.one_operator(
        "DILATE", [given(X), [2], np.array(9, "f")], [result(shape=[7])]
    )
    model = client.load(tflite_files.pack(spread))
    assert model.device == "litert" and model.run(X)[0].tolist() == [0, 9, 1, 9, 2, 9, 3]


def test_stale_shapes_in_the_file_change_no_result(client):
    nodes = [
        helper.make_node("Relu", ["x"], ["r"]),
        helper.make_node("Shape", ["r"], ["rows"], end=1),
        helper.make_node("Concat", ["rows", "rest"], ["shape"], axis=0),
        helper.make_node("Reshape", ["r", "shape"], ["y"]),
    ]
    io = [models.tensor("x", "f", ["n", 2, 2])], [models.tensor("y", "f", [1, 4])]
    model = onnx.load_from_string(models.build(nodes, *io, rest=[-1]))
    model.graph.value_info.append(models.tensor("r", "f", [1, 2, 2]))
    loaded = client.load(model.SerializeToString(), device="onnxruntime")
    assert loaded.run(np.ones((3, 2, 2)))[0].shape == (3, 4)


def test_a_long_list_of_sizes_is_no_weight(client):
    names = [f"y{n}" for n in range(128)]
    io = [models.tensor("x", "f", [128])], [models.tensor(name, "f", [1]) for name in names]
    source = models.build([helper.make_node("Split", ["x", "sizes"], names)], *io, sizes=[1] * 128)
    assert client.load(source, device="onnxruntime").run(np.arange(128.0))[127].tolist() == [127]


def test_litert_gives_empty_outputs_and_each_error_by_itself(client):
    where, _ = tflite_files.one_operator("WHERE", [given(X > 0)], [result(np.int64, shape=[1, 1])])
    model = client.load(tflite_files.pack(where), device="litert")
    assert [model.run(n < X)[0].shape for n in (1, 9, 2)] == [(2, 1), (0, 1), (1, 1)]
    work, messages = devices.load(client, "work", "litert"), set()
    for _ in range(3):
        with pytest.raises(trilane.InvalidDataError) as caught:
            work.run(X, [5, 5])
        messages.add(str(caught.value))
    assert len(messages) == 1 and work.run(*models.QUICK)[0].shape == (4,)


def test_trims_do_not_pile_up_behind_a_suspended_worker(daemon, work):
    low = daemon.start_endless(work, priority="low")
    high = daemon.start_endless(work, priority="high")
    for _ in range(MAX_BACKLOG + 1000):
        work.trim()
    assert high.cancel() and low.cancel()


def test_without_the_extras_auto_is_the_core_and_names_the_extra_that_would_help(serve, tmp_path):
    client = serve(env=without(tmp_path, "onnxruntime", "ai_edge_litert")).connect()
    for device in ("onnxruntime", "litert"):
        assert client.load(devices.source("add", device)).device == "core"
        with pytest.raises(trilane.NotSupportedError, match=f"extra '{device}'"):
            client.load(devices.source("add", device), device=device)
    assert client.load(mostly("Einsum", "MatMul")).device == "core"
    with pytest.raises(trilane.NotSupportedError, match=r"Binarizer.*'rare'.*extra 'onnxruntime'"):
        client.load(beyond_the_core())
    found = {device.name: device for device in client.devices()}
    assert [device.status for device in found.values()] == ["ready", "missing", "missing"]
    assert "extra 'litert'" in found["litert"].detail and found["litert"].version is None


def test_an_engine_that_is_too_old_shows_in_devices_and_auto_says_that_it_skips_it(serve, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("__version__ = '1.30.0'")
    (tmp_path / "ai_edge_litert").mkdir()
    (tmp_path / "ai_edge_litert" / "__init__.py").write_text("__version__ = '2.0.3'")
    (tmp_path / "ai_edge_litert" / "interpreter.py").touch()
    daemon = serve(env={"PYTHONPATH": str(tmp_path)})
    client = daemon.connect()
    for device, version in zip(client.devices()[1:], ("1.30.0", "2.0.3"), strict=True):
        assert (device.status, device.version) == ("error", version)
        needs = rf"too old .* is {version}, and Trilane needs [\d.]+ or later.* '{device.name}'"
        assert re.search(needs, device.detail)
        with pytest.raises(trilane.NotSupportedError, match=needs):
            client.load(devices.source("add", device.name), device=device.name)
    assert client.load(models.add()).device == "core" and "too old" not in daemon.log
    assert client.load(mostly("Einsum", "MatMul")).device == "core"
    assert "'onnxruntime' might run it, but its engine is too old" in daemon.log


def test_devices_have_versions_and_the_cores_rate_is_measured(client):
    core, *engines = client.devices()
    assert [d.name for d in (core, *engines)] == devices.ENGINES
    assert engines[0].version == real_models.onnxruntime.__version__
    assert all(d.boot_ms > 0 and d.relative_time.float32 > 1 and not d.gflops for d in engines)
    assert 0.1 < core.gflops.float32 != client.devices()[0].gflops.float32
    assert client.stats()["models"] == []


@pytest.mark.parametrize(
    ("device", "domain", "refused"),
    [
        ("core", "", ["rare", "last"]),
        ("onnxruntime", "", []),
        ("onnxruntime", "acme", ["last"]),
        ("auto", "", []),
        ("litert", "", ["plain", "rare", "last"]),
    ],
)
def test_each_node_gets_a_verdict_and_a_reason(client, device, domain, refused):
    verdicts = client.supported_operations(beyond_the_core(domain), device)
    assert [(v.node, v.operator) for v in verdicts] == [
        ("plain", "Relu"),
        ("rare", "Binarizer"),
        ("last", "Scaler"),
    ]
    assert [v.node for v in verdicts if not v.supported] == refused
    for verdict in verdicts:
        cause = "does not read onnx" if device == "litert" else verdict.operator
        assert verdict.reason is None if verdict.supported else cause in verdict.reason


def test_verdicts_on_tflite_on_external_data_and_on_what_is_no_model(client, tmp_path):
    custom = tflite_files.pack(tflite_files.one_operator("CUSTOM", [given(X)], None, "Odd")[0])
    for device in ("core", "litert"):
        (verdict,) = client.supported_operations(custom, device)
        assert not verdict.supported and "custom operator 'Odd'" in verdict.reason
    save_with_external_data(tmp_path / "m.onnx")
    assert [v.supported for v in client.supported_operations(tmp_path / "m.onnx")] == [True]
    with pytest.raises(trilane.InvalidModelError, match=r"cannot examine the model: .* HTML"):
        client.supported_operations(b"<html>")
    with pytest.raises(trilane.NotSupportedError, match="no device 'npu'"):
        client.supported_operations(models.add(), "npu")


def test_onnxruntime_gets_external_data_from_the_client_and_opens_no_file(client, tmp_path):
    save_with_external_data(tmp_path / "m.onnx")
    assert client.load(tmp_path / "m.onnx", device="onnxruntime").run(X)[0].tolist() == [1, 2, 3, 4]
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    constant = helper.make_node("Constant", [], ["y"], value=model.graph.initializer.pop())
    opsets = list(model.opset_import)
    model.functions.append(helper.make_function("acme", "Weights", [], ["y"], [constant], opsets))
    model.opset_import.append(helper.make_opsetid("acme", 1))
    model.graph.node.insert(0, helper.make_node("Weights", [], ["amount"], domain="acme"))
    with pytest.raises(trilane.InvalidModelError, match="in other files, such as 'weights"):
        client.load(model.SerializeToString(), device="onnxruntime")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert client.load(tmp_path / "m.onnx", device="onnxruntime").run(X)[0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("device", devices.ENGINES[1:])
def test_an_engine_is_only_in_the_workers_that_use_it(serve, device):
    daemon = serve()
    devices.load(daemon.connect(), "add", device).run(X)
    (mid,) = (
        worker["pid"] for worker in daemon.settled()["workers"] if worker["priority"] == "mid"
    )
    package = {"onnxruntime": "/onnxruntime/", "litert": "/ai_edge_litert/"}[device]
    users = [p.pid for p in daemon.processes() if any(package in path for path in mapped(p))]
    assert users == [mid]


def test_conversions_work_around_an_engine(client):
    pixels = trilane.TensorInfo(layout="NHWC", dtype="uint8", quant=(1 / 255, 0))
    path = shared_file("models/mnist.onnx")
    image = np.random.default_rng(0).integers(0, 256, (1, 28, 28, 1), np.uint8)
    expected = client.load(path).run(image.transpose(0, 3, 1, 2) / 255)[0]
    np.testing.assert_allclose(
        client.load(path, input_info=pixels).run(image)[0], expected, atol=1e-4
    )


@pytest.mark.parametrize("device", ["core", "onnxruntime"])
def test_trim_gives_memory_back_and_the_model_still_works(serve, device):
    daemon = serve()
    model = daemon.connect().load(models.work(2), device=device, timeout_ms=None)
    before = model.run(*models.job_of(1500))[0]
    (pid,) = (worker["pid"] for worker in daemon.stats()["workers"] if worker["priority"] == "mid")
    used = psutil.Process(pid).memory_info().rss
    model.trim()
    until(lambda: psutil.Process(pid).memory_info().rss < used - 2 * 1500**2 * 4)
    np.testing.assert_array_equal(model.run(*models.job_of(1500))[0], before)
