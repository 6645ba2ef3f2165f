"""Plug-ins as accelerators, and installed models on them."""

import subprocess

import pytest

import trilane
from tests.support import models
from tests.support.accelerators import as_flags
from tests.support.daemon import TRILANE, Daemon
from tests.support.models import X
from trilane.runtime.config.settings import parse_settings
from trilane.workers.backends.registry import Registry

PLUG_INS = """
import numpy as np
from trilane import NotSupportedError, TensorSpec
from trilane.backend import Backend, Executable, Performance, Signature

class Scaled(Executable):
    def __init__(self, factor): self.factor = factor
    def run(self, inputs, checkpoint): return [inputs[0] * self.factor]

class Npu(Backend):
    name, formats, slots = "npu", ("onnx",), 2
    relative_time = Performance(0.1, 0.1, 0.1)
    def version(self): return f"{self.name} on {self.provider}"
    def compile(self, source, image):
        if len(source.nodes()) > 1:
            raise NotSupportedError("it has room for one node.")
        image.write(np.float32(self.options.get("factor", 1)).tobytes())
        return Signature(*[(TensorSpec("x", [4], "float32"),)] * 2)
    def open(self, image, threads): return Scaled(np.frombuffer(image, "f")[0])

class Older(Npu):
    name, formats = "older", ()
    provider = property(lambda self: "its own")
    def __init__(self): self.options, self.slots = {"factor": 7}, ["a", "b"]

for index, slots in enumerate([0, -1, True, "2", 65, 1.5]):
    globals()[f"Bad{index}"] = type("Bad", (Npu,), {"name": "bad", "slots": slots})
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plug-ins")
    (folder / "slotted.py").write_text(PLUG_INS)
    (folder / "add.onnx").write_bytes(models.add())
    return folder


@pytest.fixture(scope="module")
def shared_daemon(folder):
    tables = as_flags(
        left={"backend": "npu", "provider": "bus 1", "options": {"factor": 2}},
        right={"backend": "npu", "slots": 3, "options": {"factor": 3}},
    )
    installed = as_flags(tripled={"source": folder / "add.onnx", "device": "right"})
    settings = {"backend": "slotted:Npu", "accelerator": tables, "model": installed}
    with Daemon(cores=1, import_path=folder, **settings) as daemon:
        yield daemon


@pytest.fixture
def registry(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    return lambda names, **tables: Registry(
        [f"slotted:{name}" for name in names], parse_settings({"accelerator": tables}).accelerator
    )


def test_each_table_has_an_instance_of_its_own(client):
    for name, factor in (("npu", 1), ("left", 2), ("right", 3)):
        assert client.load(models.add(), device=name).run(X)[0].tolist() == (factor * X).tolist()
    assert [(x.version, x.slots) for x in client.devices() if x.slots] == [
        ("npu on None", 2),
        ("left on bus 1", 2),
        ("right on None", 3),
    ]


def test_the_command_shows_the_accelerators(daemon):
    shown = subprocess.check_output([*TRILANE, "devices", "--address", daemon.address], text=True)
    assert 'left: an accelerator with 2 slots, on bus 1. device="auto" does not' in shown


def test_an_installed_model_goes_to_its_device(client):
    model = client.model("tripled")
    assert model.device == "right" and model.run(X)[0].tolist() == (3 * X).tolist()


def test_auto_takes_an_accelerator_only_if_its_table_says_so(client, serve, folder):
    assert client.load(models.add()).device == "core"
    table = as_flags(npu={"backend": "npu", "auto": True})
    daemon = serve(import_path=folder, backend="slotted:Npu", accelerator=table)
    assert daemon.connect().load(models.add()).device == "npu"
    assert daemon.connect().load(models.sum_and_difference()).device in ("core", "onnxruntime")
    assert "'npu' has refused it: it has room for one node." in daemon.log


@pytest.mark.daemon
def test_the_cache_tells_options_apart(folder, tmp_path):
    settings = {"backend": "slotted:Npu", "import_path": folder, "cache_dir": tmp_path / "cache"}
    for factor in (2, 5):
        table = {"backend": "npu", "options": {"factor": factor}}
        with trilane.embedded(cores=1, accelerator={"npu": table}, **settings) as client:
            assert client.load(models.add(), device="npu").run(X)[0][1] == factor


@pytest.mark.parametrize("index", range(6))
def test_bad_slots_break_only_that_plug_in(registry, index):
    found = registry([f"Bad{index}", "Npu"])
    assert "slots must be None or an integer from 1 to 64" in found.broken[f"slotted:Bad{index}"]
    assert found.accelerators == {"npu": 2}


def test_a_plug_in_keeps_its_own_attributes_of_these_names(registry):
    found = registry(["Older"], other={"backend": "older"})
    assert found.accelerators == {"other": 1} and not found.broken and not found.bad_tables
    for backend in map(found.find, ("older", "other")):
        assert backend.provider == "its own"
        assert (backend.options, backend.slots) == ({"factor": 7}, ["a", "b"])


@pytest.mark.daemon
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"accelerator": {"gpu": {"backend": "nup"}}}, "accelerator.gpu.*no backend 'nup'.*'npu'"),
        (
            {"accelerator": {"npu": {"backend": "litert", "provider": "libx.so"}}},
            "'npu' is another backend's",
        ),
        ({"model": {"m": {"source": "os:getcwd", "device": "npu"}}}, "factory runs on.*'npu'"),
    ],
)
def test_the_daemon_does_not_start(folder, settings, complaint):
    with pytest.raises(trilane.InvalidArgumentError, match=complaint):
        trilane.embedded(cores=1, backend="slotted:Npu", import_path=folder, **settings)
