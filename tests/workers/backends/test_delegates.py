"""Accelerators on LiteRT's external delegates, with one that is built from C."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, load_delegate

import trilane
from tests.support import devices
from tests.support.accelerators import as_flags, build_library
from tests.support.daemon import Daemon
from tests.support.models import X
from tests.support.tflite_files import Writer, result
from trilane.backend import ModelSource
from trilane.runtime.config.settings import parse_settings
from trilane.runtime.system import shm
from trilane.workers.backends.registry import Registry

ADD = devices.source("add", "litert")


def with_tanh():
    w = Writer()
    return w.build(w.ADD(w.TANH(w.ADD(w.input(X), X), to=[result(shape=[4], name="bent")]), X))


def for_the_device():
    w = Writer()
    return w.build(w.CUSTOM(w.input(X), X, options="device-add"))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_library("delegate", tmp_path_factory.mktemp("delegate"))


@pytest.fixture(scope="module")
def shared_daemon(library):
    table = {"backend": "litert", "delegate": library}
    tables = as_flags(
        npu=table | {"options": {"bias": 0.5}},
        some=table | {"options": {"bias": 0.5}, "partial": True},
        idle=table | {"options": {"idle": True}, "partial": True},
        unplugged=table | {"options": {"device": library.with_name("absent")}},
        absent=table | {"delegate": "libabsent.so.1"},
        other=table | {"delegate": "libm.so.6"},
    )
    with Daemon(cores=1, accelerator=tables) as daemon:
        yield daemon


@pytest.mark.parametrize(
    ("file", "name"),
    [(ADD, "npu"), (for_the_device(), "npu"), (with_tanh(), "some")],
    ids=["built in", "custom", "partial"],
)
def test_the_delegate_computes_as_it_does_in_the_engine(client, library, file, name):
    delegate = load_delegate(str(library), {"bias": 0.5})
    engine = Interpreter(model_content=file, experimental_delegates=[delegate])
    engine.allocate_tensors()
    engine.set_tensor(engine.get_input_details()[0]["index"], X)
    engine.invoke()
    expected = engine.get_tensor(engine.get_output_details()[0]["index"])
    np.testing.assert_allclose(client.load(file, device=name).run(X)[0], expected, atol=1e-6)


def test_it_follows_a_dynamic_shape(client):
    w = Writer()
    model = client.load(w.build(w.ADD(x := w.input(X, shapeSignature=[-1]), x)), device="npu")
    for x in (X, X[:2], X):
        assert model.run(x)[0].tolist() == (2 * x + 0.5).tolist()


def test_nodes_on_the_cpu_need_partial(client):
    with pytest.raises(trilane.NotSupportedError, match=r": 'bent' \(TANH\)\. `partial = true`"):
        client.load(with_tanh(), device="npu")
    assert [x.supported for x in client.supported_operations(with_tanh(), "npu")] == [1, 0, 1]


def test_a_delegate_that_takes_no_node_is_refused_even_so(client):
    with pytest.raises(trilane.NotSupportedError, match=r"'idle'.*takes none"):
        client.load(ADD, device="idle")


def test_a_load_reports_a_delegate_that_is_missing_or_does_not_start(client):
    for name, cause in (("absent", "libabsent.so.1"), ("unplugged", "the device is unplugged")):
        with pytest.raises(trilane.TrilaneError, match=cause):
            client.load(ADD, device=name).run(X)


def test_devices_says_what_is_wrong_with_each(client):
    rows = {device.name: device for device in client.devices()}
    assert rows["npu"].status == "ready"
    for name, status, cause in [
        ("idle", "error", "takes none"),
        ("unplugged", "error", "the device is unplugged"),
        ("absent", "missing", "cannot open"),
        ("other", "missing", "tflite_plugin_create_delegate"),
    ]:
        assert rows[name].status == status and cause in rows[name].detail


def test_open_makes_the_check_that_the_compiler_could_not(library, tmp_path):
    options = {"device": tmp_path / "device"}
    table = {"backend": "litert", "provider": library, "options": options}
    backend = Registry((), parse_settings({"accelerator": {"npu": table}}).accelerator).find("npu")

    def compiled(file):
        with shm.frozen_file("image") as (fd, image):
            backend.compile(ModelSource(memoryview(file)), image)
        return shm.map_frozen(fd)

    whole, mixed = compiled(for_the_device()), compiled(with_tanh())
    options["device"].touch()
    assert backend.open(whole, 1).run([X], lambda: None)[0].tolist() == (2 * X).tolist()
    with pytest.raises(trilane.NotSupportedError, match="'bent'"):
        backend.open(mixed, 1)
