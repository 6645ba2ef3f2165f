"""The gateway, through KServe's own clients for HTTP and gRPC.

They run in a process of their own, from the environment that ``tox -e kserve`` makes.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import np_to_triton_dtype

from tests.clients.gateway.test_gateway import extremes
from tests.support import devices, edge_models
from tests.support.gateway import gateway
from tests.support.models import X
from tests.support.tools import give_up
from tests.support.waiting import PATIENCE_S
from trilane.runtime.tensors import DTYPES

HERE = Path(__file__).resolve().parent
ENVIRONMENT = Path(os.environ.get("TOX_WORK_DIR", HERE.parents[2] / ".tox"), "kserve")
SETTINGS = devices.installing("add", "echo", "moody", "sleep")
SETTINGS["model"] += edge_models.installing("text")["model"]
KEY = {"authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def caller():
    if not any(ENVIRONMENT.glob("lib/*/site-packages/kserve")):
        give_up("needs KServe, which `tox -e kserve` installs on Python 3.13 or earlier")
    command = [ENVIRONMENT / "bin/python", "-I", HERE / "kserve_caller.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process
        process.kill()


@pytest.fixture(scope="module")
def process(caller, shared_daemon):
    limits = {"max_priority": "mid", "max_body_mb": 1, "timeout_ms": PATIENCE_S * 1000}
    with gateway(shared_daemon.address, grpc_port=0, token="sesame", **limits) as process:
        yield process


@pytest.fixture(params=["http", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def call(caller, process, transport):
    def call(method, at=process, headers=KEY, **arguments):
        port = at.port if transport == "http" else at.grpc_port
        about = {"transport": transport, "port": port, "method": method, "headers": headers}
        caller.stdin.write(json.dumps(about | arguments).encode() + b"\n")
        caller.stdin.flush()
        return json.loads(caller.stdout.readline())

    return call


def tensor(name, array, raw=False, **changes):
    about = {"name": name, "datatype": np_to_triton_dtype(array.dtype), "shape": array.shape}
    return about | {"data": array.ravel().tolist(), "raw": raw} | changes


def test_health(call):
    assert call("is_server_live", headers={}) is call("is_server_ready", headers={}) is True
    assert call("is_model_ready", model_name="add") is True
    assert call("is_model_ready", model_name="nope") is False


@pytest.mark.parametrize("raw", [False, True])
def test_every_type(call, raw):
    """KServe sends FP16 only as raw bytes, and its JSON has no numbers that are not finite."""
    arrays = [extremes(dtype)[:2] for name, dtype in DTYPES.items() if raw or name != "float16"]
    arrays += [np.zeros((0, 3), np.int32), np.array(7)]
    inputs = [tensor(f"input_{i}", array, raw) for i, array in enumerate(arrays)]
    answer = call("infer", model="echo", inputs=inputs, parameters={"binary_data_output": raw})
    outputs = {f"output_{i}": [x.dtype.name, x.tolist()] for i, x in enumerate(arrays)}
    assert answer == {"id": "mine", "model": "echo", "priority": 2, **outputs}


@pytest.mark.parametrize("raw", [False, True])
def test_text(call, raw):
    words = np.array([["", "a\0"], ["é😀", "x" * 70_000]], object)
    answer = call("infer", model="text", inputs=[tensor("x", words, raw)])
    assert answer["y"] == ["object", words.tolist()]


def test_a_priority_and_a_choice_of_outputs(call):
    inputs = [tensor("input_0", X), tensor("input_1", X + 1)]
    answer = call(
        "infer", model="echo", inputs=inputs, outputs=["output_1"], parameters={"priority": 3}
    )
    assert answer["priority"] == 3 and "output_0" not in answer
    assert answer["output_1"] == ["float32", [1, 2, 3, 4]]


INVALID = 400, "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("changes", "statuses", "reason"),
    [
        ({"model": "nope"}, (404, "NOT_FOUND"), "nope"),
        ({"inputs": [tensor("x", X[:3])]}, INVALID, "needs shape (4,)"),
        ({"inputs": [tensor("z", X)]}, INVALID, "'z'"),
        ({"inputs": [tensor("x", X, data=[1.0])]}, INVALID, "input 'x'"),
        ({"inputs": [tensor("x", X, datatype="INT8", data=[0, 1, 2, 128])]}, INVALID, "INT8"),
        ({"inputs": [tensor("x", X, datatype="UINT16", data=[0, 1, 2, 2**16])]}, INVALID, "UINT16"),
        ({"outputs": ["z"]}, INVALID, "no output 'z'"),
        ({"parameters": {"priority": "high"}}, INVALID, "priority"),
        ({"parameters": {"priority": -1}}, INVALID, "priority"),
        ({"headers": {}}, (401, "UNAUTHENTICATED"), "Bearer"),
        ({"parameters": {"priority": 1}}, (403, "PERMISSION_DENIED"), "MID"),
        ({"parameters": {"sequence_id": 1}}, (501, "UNIMPLEMENTED"), "sequences"),
        ({"inputs": [tensor("x", X.repeat(2**17), True)]}, (413, "RESOURCE_EXHAUSTED"), ""),
        (
            {"model": "moody", "inputs": [tensor("mood", np.array(3))]},
            (500, "INTERNAL"),
            "shape",
        ),
        (
            {
                "model": "sleep",
                "inputs": [tensor("ms", np.float32(10**6))],
                "parameters": {"timeout": 50_000},
            },
            (503, "DEADLINE_EXCEEDED"),
            "50 ms",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_has_its_status_and_reason(call, transport, changes, statuses, reason):
    answer = call("infer", **{"model": "add", "inputs": [tensor("x", X)]} | changes)
    assert answer["status"] == statuses[transport == "grpc"], answer
    assert reason in answer["error"]


def test_without_a_daemon_it_is_live_but_not_ready(call, transport, serve):
    daemon = serve(**devices.installing("add"))
    with gateway(daemon.address, grpc_port=0) as process:
        daemon.kill()
        assert call("is_server_live", process) is True
        ready = call("is_server_ready", process)
        assert ready is False if transport == "grpc" else ready["status"] == 503
        answer = call("infer", process, model="add", inputs=[tensor("x", X)])
        assert answer["status"] == {"http": 503, "grpc": "UNAVAILABLE"}[transport]
