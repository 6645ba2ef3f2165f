"""Callers in a loop, whose requests differ only in their values, over both transports."""

import contextlib

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.clients.gateway.test_http import Caller, post
from tests.support import gateway_models, models
from tests.support.gateway import gateway
from tests.support.site import Site
from tests.support.waiting import PATIENCE_S, until

SETTINGS = gateway_models.installing("scripted", "difference")
FAILS, ENDLESS = -1, -2
KEY = {"authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def process(shared_daemon):
    options = {"token": "sesame", "max_priority": "mid", "timeout_ms": PATIENCE_S * 1000}
    with gateway(shared_daemon.address, grpc_port=0, **options) as process:
        yield process


@pytest.fixture(params=["http", "grpc"])
def connect(request):
    """Gives a function that runs a model on arrays by name, and returns its output "y"."""
    triton = getattr(tritonclient, request.param)

    def connect(process):
        port = process.port if request.param == "http" else process.grpc_port
        remote = stack.enter_context(triton.InferenceServerClient(f"127.0.0.1:{port}"))

        def infer(model, arrays, headers=KEY, **options):
            inputs = inputs_of(triton, arrays)
            return remote.infer(model, inputs, headers=dict(headers), **options).as_numpy("y")

        return infer

    with contextlib.ExitStack() as stack:
        yield connect


def inputs_of(triton, arrays):
    kinds = {"f": "FP32", "i": "INT32"}
    return [
        triton.InferInput(name, x.shape, kinds[x.dtype.kind]).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def script(count, value=0):
    return {"x": np.float32([count, value])}


def test_each_gets_its_own_answer_whatever_the_model_does_in_between(process, connect):
    infer = connect(process)
    for count in (3, FAILS, 3, 2, 0, 5, 200_000, 5_000_000, 3, ENDLESS, 3):
        for value in range(1 if count == ENDLESS else 4):
            if count < 0:
                with pytest.raises(InferenceServerException, match=r"as asked|timeout of 2000 ms"):
                    infer("scripted", script(count), timeout=2_000_000)
            else:
                y = infer("scripted", script(count, value), timeout=2_000_000)
                np.testing.assert_array_equal(y, np.full(count, value, "f"), strict=True)


@pytest.mark.parametrize("size", [1, 50_000])
def test_inputs_keep_their_names_in_requests_of_one_size(process, connect, size):
    infer, random = connect(process), np.random.default_rng(0)
    for order in ("ab",) * 4 + ("ba",) * 4 + ("ab", "ba") * 2:
        arrays = dict(zip(order, random.integers(0, 1000, (2, size), np.int32), strict=True))
        np.testing.assert_array_equal(infer("difference", arrays), arrays["a"] - arrays["b"])


@pytest.mark.parametrize(
    ("headers", "reason"),
    [({"authorization": "Bearer sesamo"}, "TOKEN"), (KEY | {"trilane-priority": "high"}, "allows")],
)
def test_the_same_body_with_other_headers_is_checked_again(process, connect, headers, reason):
    infer = connect(process)
    for _ in range(4):
        infer("scripted", script(1))
    with pytest.raises(InferenceServerException, match=reason):
        infer("scripted", script(1), headers)


def test_a_repeat_is_cancelled_and_may_be_pipelined_over_http(process, daemon):
    def request(count, value=0):
        x, key = script(count, value)["x"], "Authorization: Bearer sesame\r\n"
        return post(x, "binary", model="scripted", more=key)

    before = daemon.stats()["totals"]["cancelled"]
    with Caller(process) as caller:
        for value in range(0, 200, 2):
            caller.send(request(1, value))
            caller.send(request(1, value + 1))
            assert [caller.output()[0][0] for _ in range(2)] == [value, value + 1]
        for _ in range(3):
            caller.send(request(1))
            caller.output()
        caller.send(request(ENDLESS))
        until(lambda: daemon.stats()["totals"]["open"])
    until(lambda: daemon.stats()["totals"]["cancelled"] == before + 1)


def test_a_repeat_is_cancelled_over_grpc(process, daemon):
    triton, before = tritonclient.grpc, daemon.stats()["totals"]["cancelled"]
    with triton.InferenceServerClient(f"127.0.0.1:{process.grpc_port}") as remote:
        for _ in range(4):
            remote.infer("scripted", inputs_of(triton, script(1)), headers=KEY)
        endless = inputs_of(triton, script(ENDLESS))
        call = remote.async_infer("scripted", endless, lambda result, error: None, headers=KEY)
        until(lambda: daemon.stats()["totals"]["open"])
        call.cancel()
        until(lambda: daemon.stats()["totals"]["cancelled"] == before + 1)


def test_they_follow_reloads_and_restarts_and_let_a_removed_model_go(serve, tmp_path, connect):
    def added():
        (amount,) = {float(infer("m", {"x": np.zeros(4, "f")})[0]) for _ in range(4)}
        return amount

    (site := Site(tmp_path)).install(m=models.add(1))
    daemon = serve(config=site.config)
    with gateway(daemon.address, grpc_port=0, timeout_ms=PATIENCE_S * 1000) as process:
        infer = connect(process)
        assert added() == 1
        daemon.kill()
        daemon.start()
        with daemon.connect() as client:
            assert added() == 1
            site.install(m=models.add(2))
            client.reload()
            assert added() == 2
            site.install(m=None)
            client.reload()
        until(lambda: not daemon.stats()["models"])
        with pytest.raises(InferenceServerException, match="no model 'm'"):
            added()
