"""What the compute core thinks of a file, or does with it, binds no other device."""

import numpy as np
import pytest
from onnx import helper

import trilane
from tests.support import devices, models
from tests.support.daemon import Daemon
from tests.support.models import X
from trilane import TensorSpec
from trilane.runtime.tensors import Signature
from trilane.workers.backends.signatures import agreed_signature

# The operator's plug-in breaks the compute core, in the way that a model's constant selects.
SABOTAGE = """
import os, signal
import numpy as np
from trilane import InvalidModelError
from trilane.backend import CustomOperator
from trilane.workers.compute.importers import reading
from trilane.workers.compute.native.lowering.selection import Selection

class Nothing(CustomOperator):
    name = "Nothing"
    def run(self, x): return x

def read_model(data, *rest, read=reading.read_model):
    global amount
    amount = next((n for n in range(101, 106) if np.float32(n).tobytes() in bytes(data)), None)
    if amount == 101: raise InvalidModelError("the core dislikes it")
    if amount == 102: raise KeyError("a slip in the importer")
    if amount == 103: raise MemoryError
    return read(data, *rest)

def compile(self, target, compile=Selection.compile):
    if amount == 104: raise AssertionError("a slip in a kernel")
    if amount == 105: os.kill(os.getpid(), signal.SIGKILL)  # its own process, as a crash in LLVM
    return compile(self, target)

reading.read_model, Selection.compile = read_model, compile
"""
FAULTS = {
    101: (trilane.InvalidModelError, "the core dislikes it"),
    102: (trilane.OperationFailedError, "KeyError: 'a slip in the importer'"),
    103: (trilane.ResourceExhaustedError, "out of memory"),
    104: (trilane.OperationFailedError, "AssertionError: a slip in a kernel"),
    105: (trilane.OperationFailedError, "the compiler was killed by SIGKILL"),
}


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sabotage")
    (folder / "sabotage.py").write_text(SABOTAGE)
    with Daemon(cores=1, low_yields=False, backend=["sabotage:Nothing"], import_path=folder) as it:
        it.expects_tracebacks = True
        yield it


@pytest.mark.parametrize("amount", FAULTS)
def test_onnxruntime_runs_what_the_core_fails_on(daemon, client, amount):
    kind, cause = FAULTS[amount]
    for device in ("auto", "onnxruntime"):
        with client.load(models.add(amount), device=device) as model:
            assert model.device == "onnxruntime"
            np.testing.assert_array_equal(model.run(X)[0], X + amount)
    assert kind is not trilane.OperationFailedError or cause in daemon.log
    with pytest.raises(kind, match=cause):
        client.load(models.add(amount), device="core")


@pytest.mark.parametrize("device", ["auto", *devices.ENGINES[:2]])
def test_what_every_device_finds_malformed_gets_the_cores_error_first(client, device):
    nodes = [helper.make_node("Add", ["x", "nowhere"], ["y"])]
    source = models.build(nodes, [models.tensor("x", "f", [4])], [models.tensor("y", "f", [4])])
    with pytest.raises(trilane.InvalidModelError, match="model: the model uses tensor 'nowhere'"):
        client.load(source, device=device)


@pytest.mark.parametrize("shape", [(2**40,), (1,) * 17])
def test_the_limits_on_tensors_hold_on_onnxruntime(client, shape):
    with pytest.raises(trilane.InvalidModelError, match="the limit is"):
        client.load(models.add(shape=shape), device="onnxruntime")


@pytest.mark.parametrize(
    ("inputs", "outputs", "adopted"),
    [
        (("x", [None, 3], "f", "NCHW"), ("y", [2, 3], "f"), True),
        (("x", [None, 3], "f"), ("y", None, "f"), True),
        (("x", [2, 3], "f"), ("y", [None, 3], "f"), False),
        (("x", [None, 3], "f"), ("y", [None, 4], "f"), False),
        (("x", [None, 3], "f"), ("y", [None], "f"), False),
        (("x", [None, 3], "f"), ("y", [None, 3], "d"), False),
    ],
)
def test_an_engine_adopts_the_cores_signature_unless_they_disagree(inputs, outputs, adopted):
    own = Signature((TensorSpec("x", [None, 3], "f"),), (TensorSpec("y", [None, 3], "f"),))
    common = Signature((TensorSpec(*inputs),), (TensorSpec(*outputs),))
    assert agreed_signature(own, common) is (common if adopted else own)
