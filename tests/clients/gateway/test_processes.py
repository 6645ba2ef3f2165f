"""The gateway's promise: what a caller is spared, whatever the other callers and the models do."""

import concurrent.futures
import contextlib
import functools
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading

import grpc
import psutil
import pytest

from tests.clients.gateway.test_gateway import ask
from tests.clients.gateway.test_http import LIVE, Caller, post, rows
from tests.support import gateway_models, models
from tests.support.daemon import TRILANE, is_gone
from tests.support.gateway import gateway
from tests.support.waiting import PATIENCE_S, until

SETTINGS = gateway_models.installing("rows")
SMALL, LARGE = rows(1), rows(4000)
SMALL_FRAMINGS = (0, None), (10, None), (0, "gzip")


@pytest.fixture(scope="module")
def process(shared_daemon):
    with gateway(shared_daemon.address, timeout_ms=PATIENCE_S * 1000) as process:
        yield process


def stations(process):
    return {x.name().removeprefix("gate-"): x for x in psutil.Process(process.pid).children()}


@contextlib.contextmanager
def frozen(process, *names):
    """A stopped process stands for one that is busy with a long piece of JSON."""
    with contextlib.ExitStack() as stack:
        for child in map(stations(process).get, names):
            child.suspend()
            stack.callback(child.resume)
            until(lambda child=child: child.status() == psutil.STATUS_STOPPED)
        yield


def is_at(process, name, caller):
    """Whether that process, and no other, holds the caller's connection."""
    place = caller.socket.getsockname()
    held = {
        x: any(c.raddr == place for c in p.net_connections()) for x, p in stations(process).items()
    }
    return [x for x in held if held[x]] == [name]


def test_only_the_processes_for_low_and_unsorted_requests_yield_to_other_programs(process):
    found = {x: (p.nice(), os.sched_getscheduler(p.pid)) for x, p in stations(process).items()}
    usual, yielding = (os.nice(0), os.SCHED_OTHER), (min(os.nice(0) + 10, 19), os.SCHED_BATCH)
    assert found == {"high": usual, "mid": usual, "low": yielding, "unsorted": yielding}


@pytest.mark.parametrize(
    ("name", "sent"),
    [
        ("low", post(SMALL, "json", 3)),
        ("low", post(SMALL, "json", 3, label="high")),
        ("low", post(SMALL, "json", 3, chunk=10, encoding="gzip")),
        ("low", post(LARGE, "binary", 3)),
        ("low", post(LARGE, "json", label="low")),
        ("low", post(LARGE, "raw", label="low")),
        ("unsorted", post(LARGE, "json", 3)),
        ("unsorted", post(LARGE, "json", 3, encoding="gzip")),
    ],
    ids=range(8),
)
def test_a_low_request_is_parsed_where_it_holds_up_no_higher_one(process, name, sent):
    higher = [
        *(post(SMALL, "json", n, chunk=c, encoding=e) for n in (1, 2) for c, e in SMALL_FRAMINGS),
        *(post(LARGE, "binary", priority) for priority in (1, 2)),
        *(post(LARGE, "json", label=label) for label in ("high", "mid")),
    ]
    with Caller(process) as low, Caller(process) as other:
        other.send(sent)  # Its connection has carried a LOW request, as one in a pool does.
        other.output()
        until(lambda: is_at(process, "high", other))
        with frozen(process, name):
            low.send(sent)
            for request in higher:
                other.send(request)
                assert other.output()[1] < 3
            assert not select.select([low.socket], [], [], 0)[0]
        assert low.output()[1] == 3


@pytest.mark.parametrize("form", ["json", "binary"])
def test_idle_connections_leave_mid_before_it_starts_long_work(process, form):
    with Caller(process) as idle, Caller(process) as busy:
        for _ in range(3):
            idle.send(post(SMALL, form))
            idle.output()
        until(lambda: is_at(process, "mid", idle))
        busy.send((sent := post(LARGE, label="mid"))[:-1])
        until(lambda: is_at(process, "high", idle))
        with frozen(process, "mid"):
            idle.send(post(SMALL, priority=1))
            assert idle.output()[1] == 1
        busy.send(sent[-1:])
        assert busy.output()[1] == 2


def test_more_low_requests_than_an_inbox_holds_wait_for_their_process(process):
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(Caller(process)) for _ in range(60)]
        with frozen(process, "low"):
            for caller in callers:
                caller.send(post(rows(2000), "binary", 3))
            with Caller(process) as urgent:
                urgent.send(post(SMALL, priority=1))
                assert urgent.output()[1] == 1
        assert [len(caller.output()[0]) for caller in callers] == [2000] * 60


def test_a_process_that_dies_is_replaced_and_all_end_with_the_supervisor(daemon):
    with gateway(daemon.address, grpc_port=0, timeout_ms=PATIENCE_S * 1000) as process:
        first = stations(process)
        assert sorted(first) == ["grpc", "high", "low", "mid", "unsorted"]
        for child in first.values():
            child.kill()
        until(lambda: all(map(is_gone, first.values())))
        for request in (*(post(SMALL, priority=n) for n in (1, 2, 3)), post(LARGE)):
            with Caller(process) as caller:
                caller.send(request)
                caller.output()
        until(lambda: "grpc" in (now := stations(process)) and now["grpc"].net_connections())
    command = [*TRILANE, "gateway", f"--address={daemon.address}", "--port=0", "--grpc-port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        children = stations(process).values()
        process.send_signal(signal.SIGKILL)
    assert len(children) == 5
    until(lambda: all(map(is_gone, children)))


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_that_is_taken_is_named(daemon, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        command = [*TRILANE, "gateway", f"--address={daemon.address}", "--port=0", f"{flag}={port}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 1 and f"port {port}: " in done.stderr


def test_a_slow_model_is_built_in_the_lane_in_use_while_callers_hear_on_time(serve, tmp_path):
    def lanes():
        return {path.name.split()[0] for path in tmp_path.glob("* *")}

    (tmp_path / "closed").touch()
    daemon = serve(env={"GATE": str(tmp_path)}, **gateway_models.installing("slow"))
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [0, 1, 2]}
    body = {"inputs": [tensor], "parameters": {"timeout": 300_000}}
    with gateway(daemon.address) as process, concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert ask(process, "/v2/models/slow")[0] == 200 and not lanes()
        status, answer = ask(process, "/v2/models/slow/infer", body)
        assert status == 503 and "timeout of 300 ms" in answer["error"]
        ready = thread.submit(ask, process, "/v2/models/slow/ready")
        assert ask(process, "/v2/models/slow/infer", body)[0] == 503
        assert not ready.done()
        (tmp_path / "closed").unlink()
        assert ready.result() == (200, {"name": "slow", "ready": True})
        assert lanes() == {"trilane-mid"}
        assert ask(process, "/v2/models/slow/ready", Trilane_Priority="high")[0] == 200
        assert lanes() == {"trilane-mid", "trilane-high"}


def test_the_index_calls_a_cold_model_ready_and_a_request_loads_it(serve, tmp_path):
    daemon = serve(env={"GATE": str(tmp_path)}, **gateway_models.installing("slow"))
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [0, 1, 2]}
    with gateway(daemon.address, timeout_ms=PATIENCE_S * 1000) as process:
        index = [{"name": "slow", "version": "1", "state": "READY"}]
        assert ask(process, "/v2/repository/index", {}) == (200, index)
        assert not [*tmp_path.iterdir()]
        assert ask(process, "/v2/models/slow/infer", {"inputs": [tensor]})[0] == 200
        assert [*tmp_path.iterdir()]


def test_readiness_warms_a_model_beside_low_work_and_is_denied_beside_high_work(serve, tmp_path):
    daemon = serve(env={"GATE": str(tmp_path)}, **gateway_models.installing("slow"))
    with gateway(daemon.address) as process, daemon.connect() as client:
        work = client.load(models.work(), device="core", warm=[], timeout_ms=None)
        job = daemon.start_endless(work, priority="high")
        status, answer = ask(process, "/v2/models/slow/ready")
        assert status == 503 and "is not warm" in answer["error"] and not [*tmp_path.iterdir()]
        flood = work.submit(*models.ENDLESS, priority="low")
        job.cancel()
        assert ask(process, "/v2/models/slow/ready")[0] == 200 and [*tmp_path.iterdir()]
        assert flood.cancel()


def test_a_daemon_that_allows_less_than_the_gateway_refuses_only_that(serve, files):
    daemon = serve(max_priority="mid", **SETTINGS)
    with (
        gateway(daemon.address, model=f"add={files}/add.onnx") as process,
        Caller(process) as caller,
    ):
        for priority, status in (1, 403), (2, 200), (1, 403), (3, 200):
            caller.send(post(LARGE, priority=priority))
            assert caller.answer().status == status


def with_32_places(daemon):
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (128, 128))
    return gateway(daemon.address, preexec_fn=limit)


def test_a_caller_who_has_left_costs_no_other_its_place(daemon):
    """The process learns of the departure and of the arrivals all at once."""
    with with_32_places(daemon) as process, contextlib.ExitStack() as stack:
        leaver = stack.enter_context(Caller(process))
        leaver.send(LIVE)
        leaver.answer()
        with frozen(process, "high"):
            leaver.socket.shutdown(socket.SHUT_RDWR)
            callers = [stack.enter_context(Caller(process)) for _ in range(32)]
        for caller in reversed(callers):
            caller.send(LIVE)
            assert caller.answer().status == 200


def test_idle_connections_make_room_and_busy_ones_cause_a_quiet_refusal(daemon):
    with with_32_places(daemon) as process, contextlib.ExitStack() as stack:
        idle = [stack.enter_context(Caller(process)) for _ in range(200)]
        assert ask(process, "/v2/health/ready") == (200, {"ready": True})
        assert ask(process, "/v2/models/rows/ready")[0] == 200
        assert idle[0].file.read() == b""
        busy = [stack.enter_context(Caller(process)) for _ in range(32)]
        for caller in busy:
            caller.send(LIVE + LIVE[:-1])
            caller.answer()
        with Caller(process) as caller:
            response = caller.answer()
        assert response.status == 503 and "takes no more" in json.loads(response.body)["error"]
        busy[0].send(LIVE[-1:])
        assert busy[0].answer().status == ask(process, "/v2/health/live")[0] == 200
    assert process.log == ""


def test_callers_who_stall_are_dropped_and_keep_no_memory_from_others(serve, monkeypatch):
    code = "import sys, trilane.cli as cli, trilane.clients.gateway.core.service as service\n"
    code += "service.PATIENCE_S = service.KEEP_ALIVE_S = 2; sys.exit(cli.main())"
    monkeypatch.setattr("tests.support.gateway.TRILANE", [sys.executable, "-c", code])
    daemon, sent = serve(max_client_memory_mb=300, **SETTINGS), post(rows(10**6), "binary")
    with gateway(daemon.address, grpc_port=0) as process, contextlib.ExitStack() as stack:
        idle, *stalled = (stack.enter_context(Caller(process)) for _ in range(12))
        for caller in stalled:
            caller.send(sent[:100_000])
        with Caller(process) as caller:
            caller.send(post(rows(10**5), "binary"))
            caller.output()
        assert [caller.answer().status for caller in stalled] == [408] * 11
        assert idle.file.read() == b""
        channel = stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{process.grpc_port}"))
        stack.callback((never := threading.Event()).set)
        infer = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        with pytest.raises(grpc.RpcError, match="CANCELLED"):
            infer(iter(never.wait, True), timeout=PATIENCE_S)
