"""Accelerators on onnxruntime's execution providers, through a real daemon."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

import trilane
from tests.support import models
from tests.support.accelerators import ADDER, as_flags, build_library, on_onnxruntime
from tests.support.daemon import Daemon
from tests.support.models import X
from trilane.backend import ModelSource
from trilane.runtime.config.accelerators import Accelerator
from trilane.runtime.config.settings import parse_settings
from trilane.runtime.system import shm
from trilane.workers.backends.onnx_runtime import engine
from trilane.workers.backends.onnx_runtime.image import graph_of
from trilane.workers.backends.onnx_runtime.provider import Provider
from trilane.workers.backends.onnx_runtime.session import open_image
from trilane.workers.backends.registry import Registry

CPU, AZURE, OPENVINO = (f"{x}ExecutionProvider" for x in ("CPU", "Azure", "OpenVINO"))
IMAGE = np.random.default_rng(0).random((1, 16, 8, 8), np.float32)
node = helper.make_node


def model_of(nodes, shape, **constants):
    y = helper.make_empty_tensor_value_info("y")
    return models.build(nodes, [models.tensor("x", "f", shape)], [y], **constants)


CONVOLUTION = model_of(
    [node("Conv", ["x", "w"], ["c"]), node("Relu", ["c"], ["y"])],
    IMAGE.shape,
    w=np.random.default_rng(1).normal(size=(16, 16, 3, 3)).astype("f"),
)
MIXED = model_of([node("Add", ["x", "x"], ["sum"]), node("Neg", ["sum"], ["y"])], [4])
"""The provider ``ADDER`` lacks its second node."""


def assert_as_the_engine(model, file, x, tolerance=1e-4):
    expected = ort.InferenceSession(file, providers=[CPU]).run(None, {"x": x})[0]
    np.testing.assert_allclose(model.run(x, timeout_ms=None)[0], expected, atol=tolerance)


def rows_of(client):
    return {device.name: device for device in client.devices()}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The provider ``ADDER``, with a package that announces it and one that is broken."""
    path = build_library("provider", tmp_path_factory.mktemp("provider"))
    package = f"get_library_path = lambda: {str(path)!r}\nget_ep_names = lambda: [{ADDER!r}]"
    path.with_name("onnxruntime_ep_adder.py").write_text(package)
    path.with_name("onnxruntime_ep_broken.py").write_text("raise OSError('no driver')")
    return path


@pytest.fixture(scope="module")
def shared_daemon(library):
    tables = as_flags(
        plain=on_onnxruntime(CPU, slots=2),
        idle=on_onnxruntime(AZURE, partial=True),
        absent=on_onnxruntime("AbsentExecutionProvider"),
        lost=on_onnxruntime("LostExecutionProvider", library="/nowhere/liblost.so"),
        adder=on_onnxruntime(ADDER, auto=True),
        some=on_onnxruntime(ADDER, partial=True, options={"device_id": 0}),
        second=on_onnxruntime(ADDER, options={"device_id": 1}),
        unplugged=on_onnxruntime(ADDER, options={"unplugged": True}),
    )
    with Daemon(cores=1, accelerator=tables, import_path=library.parent) as daemon:
        yield daemon


def test_a_built_in_provider_serves_a_model(client):
    model = client.load(CONVOLUTION, device="plain")
    assert model.device == "plain"
    assert_as_the_engine(model, CONVOLUTION, IMAGE)


def test_the_image_is_not_optimised_for_the_cpu():
    tables = parse_settings({"accelerator": {"plain": on_onnxruntime(CPU)}}).accelerator
    with shm.frozen_file("image") as (fd, image):
        Registry((), tables).find("plain").compile(ModelSource(memoryview(CONVOLUTION)), image)
    graph = onnx.load_from_string(graph_of(shm.map_frozen(fd))).graph
    assert [x.op_type for x in graph.node] == ["Conv", "Relu"]


def test_devices_says_what_is_wrong_with_each(client):
    rows = rows_of(client)
    assert (rows["plain"].status, rows["plain"].slots, rows["plain"].provider) == ("ready", 2, CPU)
    assert (rows["core"].slots, rows["core"].auto, rows["plain"].auto) == (None, True, False)
    assert rows["idle"].status == "error" and "takes none" in rows["idle"].detail
    assert rows["absent"].status == "missing" and CPU in rows["absent"].detail
    assert rows["lost"].status == "missing" and "liblost.so: cannot open" in rows["lost"].detail
    assert "onnxruntime_ep_broken fails with OSError: no driver" in rows["absent"].detail
    assert [rows[x].status for x in ("adder", "second", "unplugged")] == [
        "ready",
        "missing",
        "error",
    ]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("idle", "takes none"),
        ("absent", "AbsentExecutionProvider is missing"),
        ("lost", "liblost"),
        ("second", "no device with device_id = 1.*device_id = 0"),
        ("unplugged", "the device is unplugged"),
    ],
)
def test_a_load_does_not_fall_back_to_the_cpu(client, name, cause):
    with pytest.raises(trilane.NotSupportedError, match=f"'{name}'.*{cause}"):
        client.load(models.add(), device=name)


@pytest.mark.parametrize(
    ("operator", "domain", "cause"),
    [("EPContext", "com.microsoft", "opens no path"), ("Own", "trt.plugins", "'trt.plugins'")],
)
def test_a_model_cannot_hand_code_to_a_provider(client, operator, domain, cause):
    model = onnx.load_from_string(model_of([node(operator, ["x"], ["y"], domain=domain)], [4]))
    model.opset_import.append(helper.make_opsetid(domain, 1))
    with pytest.raises(trilane.NotSupportedError, match=cause):
        client.load(model.SerializeToString(), device="idle")


def test_an_ort_file_with_the_cpus_layout_is_refused(client, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 4
    ort.InferenceSession(CONVOLUTION, options, [CPU])
    if b"ReorderInput" not in (tmp_path / "m.ort").read_bytes():
        pytest.skip("onnxruntime has no layout of its own for this processor")
    with pytest.raises(trilane.NotSupportedError, match="load the ONNX file"):
        client.load(tmp_path / "m.ort", device="idle")
    assert_as_the_engine(client.load(tmp_path / "m.ort", device="plain"), CONVOLUTION, IMAGE)


@pytest.mark.parametrize("options", [{}, {"device_type": "CPU"}], ids=str)
def test_openvino_serves_a_model_wherever_it_offers_a_device(serve, options):
    pytest.importorskip("onnxruntime_ep_openvino")
    client = serve(accelerator=as_flags(ov=on_onnxruntime(OPENVINO, options=options))).connect()
    row = rows_of(client)["ov"]
    if row.status == "missing" and "finds no device that it supports" in row.detail:
        pytest.skip("the OpenVINO provider takes only Intel's processors")
    assert row.status == "ready", row.detail
    # It computes in bfloat16 where it can.
    assert_as_the_engine(client.load(CONVOLUTION, device="ov"), CONVOLUTION, IMAGE, tolerance=0.3)


def test_a_plug_in_provider_runs_the_model_also_after_a_trim_and_in_a_profile(client):
    model = client.load(models.sum_and_difference(), device="some")
    for _ in range(2):
        assert [y.tolist() for y in model.run(X, X)] == [(2 * X + 0.5).tolist(), [0] * 4]
        model.trim()
    assert any(ADDER in step.operator for step in model.profile(X, X).steps)


def test_nodes_on_the_cpu_need_partial(client):
    assert client.load(MIXED, device="some").run(X)[0].tolist() == (-2 * X - 0.5).tolist()
    with pytest.raises(trilane.NotSupportedError, match=r"'#1' \(Neg\)\. `partial = true`"):
        client.load(MIXED, device="adder")
    assert [x.supported for x in client.supported_operations(MIXED, "adder")] == [True, False]


def test_nodes_that_compute_shapes_do_not(client):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Cast", ["shape"], ["size"], to=onnx.TensorProto.FLOAT),
        node("Add", ["x", "size"], ["y"]),
    ]
    model = client.load(model_of(nodes, ["n"]), device="adder")
    assert model.run(X)[0].tolist() == (X + 4.5).tolist()


def test_auto_goes_on_to_the_cores_with_a_warning(client, daemon):
    assert client.load(models.add()).device == "adder"
    assert client.load(MIXED).device in ("core", "onnxruntime")
    assert "'adder' has refused it" in daemon.log and "(Neg)" in daemon.log


def test_a_cached_model_is_refused_once_partial_is_taken_away(serve, library, tmp_path):
    def load(partial):
        table = as_flags(gpu=on_onnxruntime(ADDER, library=library, partial=partial))
        daemon = serve(accelerator=table, cache_dir=tmp_path / "cache")
        return daemon.connect().load(MIXED, device="gpu")

    load(partial=True)
    with pytest.raises(trilane.NotSupportedError, match="leaves nodes"):
        load(partial=False)


def test_a_provider_does_not_get_the_shared_allocators(library):
    table = Accelerator(**on_onnxruntime(ADDER, library=str(library), partial=True))
    with shm.frozen_file("image") as (fd, image):
        Registry((), {"gpu": table}).find("gpu").compile(ModelSource(memoryview(MIXED)), image)
    session = open_image(shm.map_frozen(fd), engine.new_options(), Provider("gpu", table))
    options = session.get_session_options()
    assert options.get_session_config_entry("session.use_env_allocators") == "0"
    assert not options.enable_cpu_mem_arena


def test_open_checks_again_where_the_model_runs(library):
    tables = {"some": on_onnxruntime(ADDER, library=library, partial=True)}
    tables["idle"] = on_onnxruntime(AZURE)
    registry = Registry((), parse_settings({"accelerator": tables}).accelerator)
    with shm.frozen_file("image") as (fd, image):
        registry.find("some").compile(ModelSource(memoryview(MIXED)), image)
    with pytest.raises(trilane.NotSupportedError, match="takes none"):
        registry.open("idle", shm.map_frozen(fd), 1)
