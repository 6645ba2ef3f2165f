"""What callers cost the gateway in descriptors, threads and memory."""

import contextlib
import queue
import resource
import signal
import socket
import sys

import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.clients.gateway.test_http import LIVE, Caller, post, rows
from tests.clients.gateway.test_processes import stations
from tests.clients.gateway.test_repeats import inputs_of
from tests.support import gateway_models
from tests.support.gateway import gateway
from tests.support.waiting import PATIENCE_S, until

SETTINGS = gateway_models.installing("rows")


def limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))


def test_grpc_refuses_connections_before_it_runs_out_of_descriptors(daemon):
    with (
        gateway(daemon.address, limit_descriptors, grpc_port=0) as process,
        triton.InferenceServerClient(f"127.0.0.1:{process.grpc_port}") as remote,
        contextlib.ExitStack() as stack,
    ):
        assert remote.is_server_live()
        for _ in range(400):
            last = socket.create_connection(("127.0.0.1", process.grpc_port), PATIENCE_S)
            stack.enter_context(last)
        assert last.recv(1) == b""
        y = remote.infer("rows", inputs_of(triton, {"x": rows(10**5)}), client_timeout=PATIENCE_S)
        assert (y.as_numpy("y") == rows(10**5) + 1).all()
    assert process.log == ""


def test_checks_of_health_that_wait_for_a_frozen_daemon_share_a_thread(serve):
    daemon = serve()
    with gateway(daemon.address, limit_descriptors) as process, contextlib.ExitStack() as stack:
        high = stations(process)["high"]
        before = high.num_threads()
        daemon.process.send_signal(signal.SIGSTOP)
        callers = [stack.enter_context(Caller(process)) for _ in range(100)]
        for caller in callers:
            caller.send(LIVE + LIVE.replace(b"live", b"ready"))
        assert [caller.answer().status for caller in callers] == [200] * 100
        assert high.num_threads() < before + 10  # ZeroMQ adds a few.
        daemon.process.send_signal(signal.SIGCONT)
        assert [caller.answer().status for caller in callers] == [200] * 100


@pytest.mark.parametrize("way", ["http", "grpc", "stream"])
def test_a_refused_body_is_freed_without_the_garbage_collector(daemon, monkeypatch, way):
    code = "import gc, sys, trilane.cli as cli; gc.disable(); sys.exit(cli.main())"
    monkeypatch.setattr("tests.support.gateway.TRILANE", [sys.executable, "-c", code])
    x, errors = rows(10**6), queue.SimpleQueue()
    with (
        gateway(daemon.address, grpc_port=0, timeout_ms=PATIENCE_S * 1000) as process,
        triton.InferenceServerClient(f"127.0.0.1:{process.grpc_port}") as remote,
        Caller(process) as caller,
    ):
        station = stations(process)["mid" if way == "http" else "grpc"]
        before, inputs = station.memory_info().rss, inputs_of(triton, {"x": x})
        padded = post(rows(1), label="mid", model="nope").partition(b"\r\n\r\n")[2].ljust(x.nbytes)
        head = "POST /v2/models/nope/infer HTTP/1.1\r\nTrilane-Priority: mid\r\n"
        remote.start_stream(lambda result, error: errors.put(error))
        for _ in range(20):
            if way == "http":
                caller.send(f"{head}Content-Length: {len(padded)}\r\n\r\n".encode() + padded)
                assert caller.answer().status == 404
            elif way == "grpc":
                with pytest.raises(InferenceServerException, match="no model"):
                    remote.infer("nope", inputs)
            else:
                remote.async_stream_infer("nope", inputs)
                assert "no model" in str(errors.get(timeout=PATIENCE_S))
        until(lambda: station.memory_info().rss - before < 10 * x.nbytes)
