"""The gateway over gRPC, through the real ``tritonclient``: all but its streams."""

import asyncio
import queue

import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import trilane
from tests.clients.gateway.test_gateway import extremes
from tests.support import devices, edge_models, pipelines
from tests.support.gateway import gateway
from tests.support.models import ENDLESS, QUICK, X
from tests.support.waiting import PATIENCE_S, until
from trilane.runtime.tensors import DTYPES

SETTINGS = devices.installing("add", "echo", "moody")
SETTINGS["model"] += edge_models.installing("blobs", "conjugate", "repeat", "text")["model"]
SETTINGS["model"] += pipelines.installed("picky", "words")
PATIENT = {"grpc_port": 0, "timeout_ms": PATIENCE_S * 1000}
FOR_EVER_US = 600_000_000


@pytest.fixture(scope="module")
def process(shared_daemon, files):
    with gateway(shared_daemon.address, model=f"work={files}/work.onnx", **PATIENT) as process:
        yield process


def client_of(process, module=triton):
    return module.InferenceServerClient(f"127.0.0.1:{process.grpc_port}")


@pytest.fixture
def remote(process, daemon):
    with client_of(process) as remote:
        yield remote


def tensors(**arrays):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def work(inputs):
    return tensors(x=inputs[0], shape=inputs[1])


def fails(status, reason=""):
    return pytest.raises(InferenceServerException, match=rf"(?s)^\[StatusCode.{status}\].*{reason}")


def priority_of(result):
    return result.get_response().parameters["priority"].int64_param


def start(remote, *arguments, **options):
    """Return the call, and a queue for its result or error."""
    ended = queue.SimpleQueue()
    options["callback"] = lambda result, error: ended.put(error or result)
    return remote.async_infer(*arguments, **options), ended


def test_health_and_metadata(remote):
    assert remote.is_server_live() and remote.is_server_ready()
    assert remote.get_server_metadata().version == trilane.__version__
    index = remote.get_model_repository_index().models
    assert {"add", "work"} <= {model.name for model in index if model.state == "READY"}
    assert remote.is_model_ready("work") and remote.is_model_ready("add", "1")
    assert not remote.is_model_ready("nope") and not remote.is_model_ready("add", "2")
    assert remote.get_model_metadata("work", as_json=True)["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": ["-1"]},
        {"name": "shape", "datatype": "INT64", "shape": ["2"]},
    ]
    assert remote.get_model_config("repeat", as_json=True)["config"]["output"] == [
        {"name": "long", "data_type": "TYPE_STRING", "dims": ["-1"]},
        {"name": "sizes", "data_type": "TYPE_INT64", "dims": ["-1"]},
    ]
    for describe in remote.get_model_metadata, remote.get_model_config:
        with fails("NOT_FOUND", "nope"):
            describe("nope")
    with fails("UNIMPLEMENTED", "complex"):
        remote.get_model_metadata("conjugate")
    with fails("UNIMPLEMENTED"):
        remote.load_model("add")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_every_type_and_size(remote, compression):
    arrays = [extremes(dtype) for dtype in DTYPES.values()]
    arrays += [np.zeros((0, 3), np.int32), np.array(7), np.arange(1_500_000, dtype=np.float32)]
    inputs = tensors(**{f"input_{i}": array for i, array in enumerate(arrays)})
    result = remote.infer("echo", inputs, request_id="mine", compression_algorithm=compression)
    assert (result.get_response().id, result.get_response().model_name) == ("mine", "echo")
    for i, array in enumerate(arrays):
        np.testing.assert_array_equal(result.as_numpy(f"output_{i}"), array, strict=True)


def test_text_bytes_aliases_and_a_choice_of_outputs(remote):
    words = np.array([[b"", b"a\0"], ["é😀".encode(), b"x" * 70_000]], object)
    for model, x in ("text", words), ("blobs", words + np.array(b"\xff", object)):
        assert remote.infer(model, tensors(x=x)).as_numpy("y").tolist() == x.tolist()
    inputs = tensors(count=np.array(2), w=np.array([b"ab"], object))
    result = remote.infer("repeat", inputs, outputs=[triton.InferRequestedOutput("l")])
    assert result.as_numpy("l").tolist() == [b"abab"] and result.as_numpy("sizes") is None


def reshaped(shape):
    return [tensors(x=X)[0].set_shape(shape)]


@pytest.mark.parametrize(
    ("changes", "status", "reason"),
    [
        ({"model_name": "nope"}, "NOT_FOUND", "nope"),
        ({"model_name": "é" * 20_000}, "NOT_FOUND", "éé"),
        ({"model_version": "2"}, "NOT_FOUND", "version"),
        ({"inputs": []}, "INVALID_ARGUMENT", "x"),
        ({"inputs": tensors(x=X[:3])}, "INVALID_ARGUMENT", r"needs shape \(4,\)"),
        ({"inputs": tensors(x=X) * 2}, "INVALID_ARGUMENT", "twice"),
        ({"inputs": reshaped([5])}, "INVALID_ARGUMENT", "20 bytes"),
        ({"inputs": reshaped([-4])}, "INVALID_ARGUMENT", ""),
        ({"inputs": reshaped([2**62, 2**62])}, "INVALID_ARGUMENT", ""),
        ({"inputs": [triton.InferInput("x", [4], "FP32")]}, "INVALID_ARGUMENT", "'x'"),
        ({"inputs": [triton.InferInput("x", [0], "BF16")]}, "INVALID_ARGUMENT", "BF16"),
        ({"outputs": [triton.InferRequestedOutput("z")]}, "INVALID_ARGUMENT", "no output 'z'"),
        ({"outputs": [triton.InferRequestedOutput("y", 2)]}, "UNIMPLEMENTED", "classification"),
        ({"sequence_id": 1}, "UNIMPLEMENTED", "sequences"),
        ({"timeout": -1}, "INVALID_ARGUMENT", "timeout"),
        ({"headers": {"trilane-priority": "urgent"}}, "INVALID_ARGUMENT", "urgent"),
        (
            {"model_name": "text", "inputs": tensors(x=np.array([b"\xff"], object))},
            "INVALID_ARGUMENT",
            "not UTF-8",
        ),
        (
            {"model_name": "words", "inputs": tensors(text=np.array([b"a b"], object))},
            "INVALID_ARGUMENT",
            "yields",
        ),
        ({"model_name": "picky", "inputs": tensors(input_0=-X)}, "INVALID_ARGUMENT", "negative"),
        ({"model_name": "moody", "inputs": tensors(mood=np.array(1))}, "INTERNAL", "status 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_has_its_status_and_reason(remote, changes, status, reason):
    good = {"model_name": "add", "inputs": tensors(x=X)}
    with fails(status, reason):
        remote.infer(**good | changes)
    assert remote.infer(**good).as_numpy("y").tolist() == [1, 2, 3, 4]


def test_priorities_are_numbered_from_the_highest_and_the_parameter_wins_over_the_header(remote):
    def used(**options):
        return priority_of(remote.infer("add", tensors(x=X), **options))

    assert [used(priority=given) for given in (0, 1, 2, 3, 2**64 - 1)] == [2, 1, 2, 3, 3]
    low = {"trilane-priority": "low"}
    assert (used(headers=low), used(headers=low, priority=1)) == (3, 1)


def test_priority_1_preempts_a_flood_and_cancelling_stops_running_and_queued_calls(remote, daemon):
    flood = [start(remote, "work", work(ENDLESS), priority=3, timeout=FOR_EVER_US) for _ in "abc"]
    until(lambda: daemon.stats()["queues"]["low"] == 2)
    before = daemon.stats()["totals"]
    assert priority_of(remote.infer("work", work(QUICK), priority=1)) == 1
    assert daemon.stats()["totals"]["preemptions"] > before["preemptions"]
    for call, ended in flood:
        call.cancel()
        assert ended.get(timeout=PATIENCE_S).status() == "StatusCode.CANCELLED"
    assert daemon.settled()["totals"]["cancelled"] == before["cancelled"] + 3


def test_a_timeout_in_microseconds_or_the_calls_deadline_frees_the_core(remote, daemon):
    with fails("DEADLINE_EXCEEDED", "50 ms"):
        remote.infer("work", work(ENDLESS), timeout=50_000)
    daemon.settled()
    with fails("DEADLINE_EXCEEDED"):
        remote.infer("work", work(ENDLESS), timeout=FOR_EVER_US, client_timeout=0.2)
    daemon.settled()


async def test_asynchronous_calls_each_get_their_own_answer_and_can_be_cancelled(process, daemon):
    async with client_of(process, tritonclient.grpc.aio) as remote:
        assert await remote.is_server_ready()
        calls = (remote.infer("add", tensors(x=X + i), priority=i % 4) for i in range(100))
        answers = [result.as_numpy("y")[0] for result in await asyncio.gather(*calls)]
        assert answers == list(range(1, 101))
        with fails("NOT_FOUND", "nope"):
            await remote.infer("nope", [])
        before = daemon.settled()["totals"]["cancelled"]
        endless = asyncio.create_task(remote.infer("work", work(ENDLESS), timeout=FOR_EVER_US))
        await asyncio.to_thread(until, lambda: daemon.stats()["totals"]["open"])
        endless.cancel()
        await asyncio.wait([endless])
        assert daemon.settled()["totals"]["cancelled"] == before + 1


def test_the_token_the_highest_priority_and_the_largest_body(daemon):
    limits = {"token": "sesame", "max_priority": "low", "max_body_mb": 1}
    with gateway(daemon.address, **limits, **PATIENT) as process, client_of(process) as remote:
        assert remote.is_server_live() and remote.is_server_ready()
        for wrong in None, {"authorization": "Bearer open"}, {"authorization": "sesame"}:
            for call, *arguments in (
                [remote.infer, "add", tensors(x=X)],
                [remote.get_server_metadata],
                [remote.get_model_repository_index],
                [remote.is_model_ready, "add"],
                [remote.get_model_metadata, "add"],
                [remote.get_model_config, "add"],
            ):
                with fails("UNAUTHENTICATED", "Bearer"):
                    call(*arguments, headers=wrong)
        key, large = {"authorization": "Bearer sesame"}, np.zeros(2**20 + 1, np.uint8)
        assert priority_of(remote.infer("echo", tensors(input_0=large[999:]), headers=key)) == 3
        with fails("PERMISSION_DENIED", "LOW"):
            remote.infer("add", tensors(x=X), headers=key, priority=2)
        with fails("PERMISSION_DENIED", "LOW"):
            remote.infer("add", tensors(x=X), headers=key | {"trilane-priority": "high"})
        for compression in None, "gzip":
            with fails("RESOURCE_EXHAUSTED"):
                inputs = tensors(input_0=large)
                remote.infer("echo", inputs, headers=key, compression_algorithm=compression)


def test_a_daemon_that_dies_and_comes_back(serve, files):
    daemon, options = serve(), {"model": f"work={files}/work.onnx", **PATIENT}
    with gateway(daemon.address, **options) as process, client_of(process) as remote:
        expected = remote.infer("work", work(QUICK)).as_numpy("y")
        _, ended = start(remote, "work", work(ENDLESS), timeout=FOR_EVER_US)
        until(lambda: daemon.stats()["totals"]["open"])
        daemon.kill()
        assert ended.get(timeout=PATIENCE_S).status() == "StatusCode.UNAVAILABLE"
        assert remote.is_server_live() and not remote.is_server_ready()
        with fails("UNAVAILABLE", "daemon"):
            remote.infer("work", work(QUICK))
        daemon.start()
        assert remote.is_server_ready()
        np.testing.assert_array_equal(remote.infer("work", work(QUICK)).as_numpy("y"), expected)
