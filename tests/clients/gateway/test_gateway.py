"""The gateway, through the real ``tritonclient`` and through plain HTTP."""

import concurrent.futures
import gzip
import http.client
import json
import zlib

import numpy as np
import psutil
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import trilane
from tests.support import devices
from tests.support.gateway import gateway
from tests.support.models import ENDLESS, QUICK, X
from tests.support.waiting import until
from trilane.runtime.tensors import DTYPES

SETTINGS = devices.installing("echo", "moody")
MIB = 2**20


@pytest.fixture(scope="module")
def process(shared_daemon, files):
    graph = trilane.Graph()
    for name in DTYPES:
        graph.output(f"{name} out", graph.transpose(graph.input(name, (None, 2), name), (1, 0)))
    (files / "all.graph").write_bytes(bytes(graph))
    given = [f"add={files}/add.onnx", f"work={files}/work.onnx", f"all types={files}/all.graph"]
    with gateway(shared_daemon.address, model=given, max_body_mb=1) as process:
        yield process


def client_of(process):
    return triton.InferenceServerClient(f"127.0.0.1:{process.port}")


@pytest.fixture
def remote(process, daemon):
    with client_of(process) as remote:
        yield remote


def tensors(binary=True, **arrays):
    return [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, binary
        )
        for name, x in arrays.items()
    ]


def work(inputs):
    return tensors(x=inputs[0], shape=inputs[1])


def ask(process, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", process.port)
    body = json.dumps(body) if isinstance(body, dict) else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")
    finally:
        connection.close()


def request(parameters=None, outputs=(), **changes):
    tensor = {"name": "x", "datatype": "FP32", "shape": [4], "data": [0, 1, 2, 3]} | changes
    return {"inputs": [tensor], "outputs": list(outputs), "parameters": parameters or {}}


def test_it_listens_on_loopback_only(process):
    listening = [
        c.laddr for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"
    ]
    assert listening == [("127.0.0.1", process.port)]


def test_metadata(remote):
    assert remote.is_server_live() and remote.is_server_ready()
    assert remote.get_server_metadata()["version"] == trilane.__version__
    assert [m["name"] for m in remote.get_model_repository_index()] == [
        "add",
        "all types",
        "echo",
        "moody",
        "work",
    ]
    assert remote.is_model_ready("add", "1") and remote.is_model_ready("moody")
    assert not remote.is_model_ready("add", "2") and not remote.is_model_ready("nope")
    assert remote.get_model_metadata("work")["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1]},
        {"name": "shape", "datatype": "INT64", "shape": [2]},
    ]
    assert remote.get_model_config("add")["output"] == [
        {"name": "y", "data_type": "TYPE_FP32", "dims": [4]}
    ]


def extremes(dtype):
    if dtype.kind == "b":
        return np.array([[True, False], [False, False], [True, True]])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        return np.array([[limits.min, limits.max], [0.1, limits.tiny], [np.nan, -np.inf]], dtype)
    return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max], [0, 1], [2, 3]], dtype)


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True, None])
def test_every_type_in_json_and_in_binary(remote, binary_in, binary_out):
    arrays = {name: extremes(dtype) for name, dtype in DTYPES.items()}
    wanted = [triton.InferRequestedOutput(f"{name} out", binary_out) for name in reversed(DTYPES)]
    outputs = None if binary_out is None else wanted
    result = remote.infer(
        "all types", tensors(binary_in, **arrays), outputs=outputs, request_id="r"
    )
    assert result.get_response()["id"] == "r"
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name} out"), array.T, strict=True)
        assert ("data" in result.get_output(f"{name} out")) == (binary_out is False)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_an_installed_function_with_large_empty_and_mixed_tensors(remote, compression):
    large, empty = np.arange(100_000), np.zeros((0, 3), "f")
    inputs = [
        *tensors(input_1=empty, input_0=large),
        *tensors(False, input_2=X),
        *tensors(input_3=X),
    ]
    result = remote.infer("echo", inputs, request_compression_algorithm=compression)
    for index, array in enumerate((large, empty, X, X)):
        np.testing.assert_array_equal(result.as_numpy(f"output_{index}"), array, strict=True)


def test_nested_json_and_nulls(process):
    body = request(name="input_0", shape=[2, 2], data=[[1, 2], [3, 4.5]]) | {"outputs": None}
    assert ask(process, "/v2/models/echo/infer", body)[1]["outputs"][0]["data"] == [1, 2, 3, 4.5]


def test_priority_1_preempts_a_flood_and_a_caller_who_hangs_up_is_cancelled(
    process, daemon, remote
):
    x, shape = ENDLESS
    body = request({"priority": 3, "timeout": 600_000_000}, shape=[x.size], data=x.tolist())
    body["inputs"].append(
        {"name": "shape", "datatype": "INT64", "shape": [2], "data": shape.tolist()}
    )
    before, flood = daemon.stats()["totals"], []
    for _ in range(3):
        flood.append(http.client.HTTPConnection("127.0.0.1", process.port))
        flood[-1].request("POST", "/v2/models/work/infer", json.dumps(body))
    until(lambda: daemon.stats()["queues"]["low"] == 2)
    for given, used in ((1, 1), (0, 2)):
        assert (
            remote.infer("work", work(QUICK), priority=given).get_response()["parameters"][
                "priority"
            ]
            == used
        )
    assert daemon.stats()["totals"]["preemptions"] == before["preemptions"] + 2
    for connection in flood:
        connection.close()
    assert daemon.settled()["totals"]["cancelled"] == before["cancelled"] + 3


def test_a_timeout_is_in_microseconds(remote):
    with pytest.raises(InferenceServerException, match=r"\[503\].*timeout of 50 ms"):
        remote.infer("work", work(ENDLESS), timeout=50_000)


BINARY = json.dumps(
    request(data=None)
    | {
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": [4], "parameters": {"binary_data_size": 16}}
        ]
    }
).encode()
LENGTH = {"Inference_Header_Content_Length": str(len(BINARY))}


@pytest.mark.parametrize(
    ("body", "headers", "status", "reason"),
    [
        (b"", {}, 400, "JSON is malformed"),
        (b"\xff{", {}, 400, "JSON is malformed"),
        (b"[" * 100_000, {}, 400, "JSON is malformed"),
        ({}, {}, 400, "missing required field `inputs`"),
        ({"inputs": []}, {}, 400, "'x' is missing"),
        ({"inputs": request()["inputs"] * 2}, {}, 400, "given twice"),
        (request(name="z"), {}, 400, "'z' is unknown"),
        (request(shape=[-4]), {}, 400, "inputs[0].shape[0]"),
        (request(shape=[2**60] * 9), {}, 400, "has 4 elements"),
        (request(shape=[0, 2**62, 2**62], data=[]), {}, 400, "is no FP32"),
        (request(shape=[2, 2]), {}, 400, "needs shape (4,)"),
        (request(datatype="BF16"), {}, 400, "none of BOOL"),
        (request(datatype="INT32"), {}, 400, "needs float32, got int32"),
        (request(datatype="INT32", data=[1.5] * 4), {}, 400, "has a float"),
        (request(datatype="UINT8", data=[256] * 4), {}, 400, "out of bounds"),
        (request(data=[1e300] * 4), {}, 400, "overflow"),
        (request(data=["1", None, True, 1]), {}, 400, "among its elements"),
        (request(data=[[1, 2, 3], [4]]), {}, 400, "has a list"),
        (request(data=None), {}, 400, "needs either data or"),
        (request(outputs=[{"name": "z"}]), {}, 400, "no output 'z'"),
        (request({"priority": "urgent"}), {}, 400, "parameters.priority"),
        (request({"timeout": -1}), {}, 400, "parameters.timeout"),
        (request({"sequence_id": 7}), {}, 501, "sequences"),
        (
            request(outputs=[{"name": "y", "parameters": {"classification": 2}}]),
            {},
            501,
            "classification",
        ),
        (BINARY + bytes(15), LENGTH, 400, "needs 16 bytes, says 16 and has 15"),
        (BINARY + bytes(17), LENGTH, 400, "1 bytes more"),
        (BINARY, {"Inference_Header_Content_Length": "9999"}, 400, "Content-Length must be"),
        (BINARY, {"Inference_Header_Content_Length": "-1"}, 400, "Content-Length must be"),
        (b"{}", {"Content_Encoding": "gzip"}, 400, "not gzip"),
        (gzip.compress(b"{}")[:-4], {"Content_Encoding": "gzip"}, 400, "not one whole"),
        (b"{}", {"Content_Encoding": "br"}, 415, "gzip or deflate"),
        (b"{}", {"Content_Length": str(2**40)}, 413, "max-body-mb of 1"),
        (iter([bytes(MIB), b"!"]), {}, 413, "max-body-mb of 1"),
        (zlib.compress(bytes(50 * MIB)), {"Content_Encoding": "deflate"}, 413, "max-body-mb of 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_reason(process, body, headers, status, reason):
    got, answer = ask(process, "/v2/models/add/infer", body, **headers)
    assert got == status and reason in answer["error"]


def test_other_errors(process, daemon):
    assert ask(process, "/v2/models/nope/infer", request())[0] == 404
    assert ask(process, "/v3") == (404, {"error": "Not Found"})
    assert ask(process, "/v2/models/add/infer")[0] == 405
    status, answer = ask(
        process,
        "/v2/models/moody/infer",
        request(name="mood", datatype="INT64", shape=[], data=[1]),
    )
    assert status == 500 and "exited with status 7" in answer["error"]


def test_it_follows_the_installed_models_of_a_new_daemon_and_drains_with_a_reason(serve):
    daemon = serve(**devices.installing("add", "echo"))
    with concurrent.futures.ThreadPoolExecutor(1) as thread, gateway(daemon.address) as process:
        assert ask(process, "/v2/models/add/ready")[0] == ask(process, "/v2/models/echo")[0] == 200
        daemon.kill()
        daemon.settings["model"] = "add=tests.support.python_models:sleep"
        daemon.start()
        assert ask(process, "/v2/models/echo/ready")[0] == 404
        body = request({"timeout": 10**9}, name="ms", shape=[], data=[10**6])
        answer = thread.submit(ask, process, "/v2/models/add/infer", body)
        until(lambda: daemon.stats()["totals"]["open"])
    assert answer.result() == (503, {"error": "the gateway is shutting down."})


def test_a_token_a_highest_priority_and_a_restart_of_the_daemon(serve, files):
    daemon, path = serve(), "/v2/models/add/infer"
    with gateway(
        daemon.address, model=f"add={files}/add.onnx", token="sesame", max_priority="low"
    ) as guarded:
        key = {"Authorization": "Bearer sesame"}
        for wrong in ({}, {"Authorization": "Bearer sésame"}, {"Authorization": "sesame"}):
            assert (
                ask(guarded, path, request(), **wrong)[0] == ask(guarded, "/v2", **wrong)[0] == 401
            )
        assert ask(guarded, path, request(), **key)[1]["parameters"]["priority"] == 3
        assert ask(guarded, path, request({"priority": 2}), **key)[0] == 403
        daemon.kill()
        assert ask(guarded, "/v2/health/ready")[0] == ask(guarded, path, request(), **key)[0] == 503
        assert ask(guarded, "/v2/health/live")[0] == 200
        daemon.start()
        with client_of(guarded) as remote:
            result = remote.infer("add", tensors(x=X), headers=key, timeout=60_000_000)
        assert result.as_numpy("y").tolist() == [1, 2, 3, 4]
