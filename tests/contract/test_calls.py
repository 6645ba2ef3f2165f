"""Installed models that call other models."""

import concurrent.futures
import io
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from rich.console import Console

import trilane
from tests.support import models, pipelines
from tests.support.waiting import until
from trilane import Priority, RequestStatus
from trilane.cli.render.screen import screen
from trilane.clients.monitor.activity import Activity
from trilane.clients.transport import dialing
from trilane.runtime.config.address import served_at

MODELS = pipelines.installed(
    *("double", "picky", "hold", "pipeline", "relay", "fan", "lenient_fan"),
    *("threaded", "recursive", "own_client", "converting", "passing_on"),
)
SETTINGS = {"model": MODELS}
ROWS = np.arange(140, dtype=np.float32).reshape(70, 2)
X = ROWS[1]


@pytest.fixture
def use(client):
    return lambda name, **options: client.model(name, **{"timeout_ms": None, **options})


def start_holding(daemon, relay, folder, **constraints):
    """A request whose call computes until it is stopped."""
    job = relay.submit(["hold"], [str(folder)], **constraints)
    until((folder / "began").exists, "the call has begun")
    return job


def workers_in(daemon, *states):
    return [worker for worker in daemon.stats()["workers"] if worker["state"] in states]


def test_twenty_at_once_finish_on_one_core_with_one_worker_for_each_model(use):
    relay = use("relay")
    jobs = [relay.submit(["pipeline"], row) for row in ROWS[:20]]
    assert np.array_equal([job.result()[0] for job in jobs], 2 * ROWS[:20] + 1)
    assert len({int(job.result()[2]) for job in jobs}) == 1
    assert {job.result().preemptions for job in jobs} == {0}


def test_two_at_once_finish_on_two_cores(serve, files):
    daemon = serve(cores=2, model=[*MODELS, f"add={files}/add.onnx"])
    relay = daemon.connect().model("relay", timeout_ms=None)
    direct = daemon.connect().model("add").run(models.X)[0]
    for job in [relay.submit(["add"], models.X) for _ in range(2)]:
        assert np.array_equal(job.result()[0], direct)


def test_a_model_may_call_through_a_client_of_its_own(daemon, use):
    model = use("own_client", priority="high")
    for job in [model.submit([daemon.address], X) for _ in range(2)]:
        assert np.array_equal(job.result()[0], 2 * X)


@pytest.mark.parametrize("name", ["fan", "threaded"])
def test_many_calls_of_one_request_keep_their_order(use, name):
    inputs = (["double"], ROWS) if name == "fan" else (ROWS,)
    assert np.array_equal(use(name).run(*inputs)[0], 2 * ROWS)


def test_a_calls_error_reaches_the_caller_after_the_results_before_it(use):
    rows = ROWS * np.where(np.arange(70) == 40, -1, 1)[:, None]
    before, failed = use("lenient_fan").run(rows)
    assert np.array_equal(before, rows[:40]) and failed.tolist() == [0, 41]
    with pytest.raises(trilane.InvalidDataError, match="nothing negative"):
        use("fan").run(["picky"], rows)
    with pytest.raises(trilane.InvalidArgumentError, match="'missing': no such model"):
        use("relay").run(["missing"], X)


def test_a_function_may_return_the_result_of_its_call(use):
    doubled, priority, _ = use("passing_on").run(X)
    assert np.array_equal(doubled, 2 * X) and priority == Priority.MID


def test_a_map_that_outgrows_the_workers_shared_memory_sends_fewer_at_a_time(serve):
    fan = serve(model=MODELS, max_client_memory_mb=16).connect().model("fan", timeout_ms=None)
    rows = np.arange(30 * 2**16, dtype=np.float32).reshape(30, -1)
    assert np.array_equal(fan.run(["double"], rows)[0], 2 * rows)


def test_a_worker_has_no_time_limit_for_its_greeting(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'serve' in sys.orig_argv:\n"
        "    from trilane.scheduler.frontend import connections\n"
        "    connections._GREETING_TIMEOUT_S = 2"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    daemon = serve(env=env, model=pipelines.installed("double", "slow_to_greet"))
    slow = daemon.connect().model("slow_to_greet", timeout_ms=None)
    with dialing.dial(served_at(daemon.address, None)) as silent:
        assert np.array_equal(slow.run(2.5, X)[0], 2 * X)
        assert b"no greeting" in silent.recv(1000, socket.MSG_DONTWAIT)


def test_a_client_that_is_suspended_as_it_connects_does_not_blame_the_daemon(serve):
    daemon = serve()
    code = """if True:
        import sys, trilane
        from trilane.clients.transport import abandonment, dialing
        dialing.PATIENCE_S, wait = 2, abandonment.wait
        abandonment.wait = lambda *given: print(flush=True) or wait(*given)
        trilane.connect(sys.argv[1])
    """
    daemon.process.send_signal(signal.SIGSTOP)
    with subprocess.Popen([sys.executable, "-c", code, daemon.address], stdout=-1) as app:
        app.stdout.readline()
        until(lambda: psutil.Process(app.pid).status() == "sleeping", "it awaits its welcome")
        app.send_signal(signal.SIGSTOP)
        time.sleep(2.1)
        app.send_signal(signal.SIGCONT)
        app.stdout.readline()  # It waits again, or has given up.
        daemon.process.send_signal(signal.SIGCONT)
        assert app.wait() == 0


def test_a_call_may_have_conversions(use):
    assert use("converting").run(np.uint8([1, 7]))[0].tolist() == [1, 7]


def test_recursion_has_a_limit_and_a_worker_for_each_level(daemon, use):
    recursive = use("recursive", priority="high")
    before = len(daemon.stats()["workers"])
    assert recursive.run(3, 5)[0] == 125
    assert len(daemon.stats()["workers"]) <= before + 3
    assert recursive.run(8, 1)[0] == 1
    with pytest.raises(trilane.ResourceExhaustedError, match=r"nest 8 deep.*recursive > recursive"):
        recursive.run(9, 1)


@pytest.mark.parametrize("priority", Priority)
def test_a_call_has_its_requests_priority_and_app(daemon, use, tmp_path, priority):
    daemon.stats(b"trace")
    job = start_holding(daemon, use("relay", priority=priority), tmp_path)
    stats = daemon.stats()
    (app,) = [app for app in stats["apps"] if app["status"] == "started"]
    keys = "state", "model", "caller", "request", "app", "priority"
    belongs = job.id, app["id"], priority.name.lower()
    assert {tuple(w[key] for key in keys) for w in stats["workers"] if w["request"]} == {
        ("waiting", "relay", None, *belongs),
        ("running", "hold", "relay", *belongs),
    }
    assert job.status is RequestStatus.RUNNING
    (span,) = daemon.stats(b"trace")["running"]
    assert (span["model"], span["caller"]) == ("hold", "relay")
    assert (span["request"], span["app"]) == (job.id, "test")
    console = Console(file=io.StringIO(), width=120)
    console.print(screen(stats, Activity(None, stats), 120, 40))
    assert f"test {priority.name} hold, for relay {job.id}" in console.file.getvalue()
    (tmp_path / "end").touch()
    assert job.result()[1] == priority


def test_a_higher_request_suspends_a_call(daemon, use, tmp_path):
    job = start_holding(daemon, use("relay", priority="low"), tmp_path)
    assert np.array_equal(use("pipeline", priority="high").run(X)[0], 2 * X + 1)
    (tmp_path / "end").touch()
    assert job.result()[1] == Priority.LOW


@pytest.mark.parametrize("how", ["cancel", "time out", "leave"])
def test_calls_end_with_their_request_and_cost_no_worker(daemon, tmp_path, how):
    client = daemon.connect()
    relay = client.model("relay", timeout_ms=None)
    (tmp_path / "end").touch()
    called, _, caller = relay.run(["hold"], [str(tmp_path)])
    for name in ("began", "end"):
        (tmp_path / name).unlink()
    job = start_holding(daemon, relay, tmp_path, timeout_ms=1000 if how == "time out" else None)
    {"cancel": job.cancel, "time out": job.exception, "leave": client.close}[how]()
    if how == "time out":
        assert "waiting for its calls" in str(job.exception())
    else:
        assert job.cancelled()
    assert {int(called), int(caller)} <= {worker["pid"] for worker in daemon.settled()["workers"]}


@pytest.mark.parametrize("state", ["waiting", "running"])
def test_the_death_of_either_worker_fails_the_request(daemon, use, tmp_path, state):
    relay = use("relay")
    job = start_holding(daemon, relay, tmp_path)
    (worker,) = workers_in(daemon, state)
    os.kill(worker["pid"], signal.SIGKILL)
    with pytest.raises(trilane.OperationFailedError, match=f"for '{worker['model']}' was killed"):
        job.result()
    daemon.settled()
    assert np.array_equal(relay.run(["double"], X)[0], 2 * X)


def test_calls_meet_no_limit_of_their_app_or_of_the_daemons_user(serve):
    limits = {"max_clients": 1, "max_requests": 2, "max_client_requests": 2}
    fan = serve(model=MODELS, **limits).connect().model("fan", timeout_ms=None)
    for job in [fan.submit(["double"], ROWS) for _ in range(2)]:
        assert np.array_equal(job.result()[0], 2 * ROWS)


def test_calls_share_their_requests_max_cores(serve, tmp_path):
    daemon = serve(cores=2, model=MODELS)
    fan = daemon.connect().model("fan", timeout_ms=None, max_cores=1)
    job = fan.submit(["hold"], np.array([[str(tmp_path)]] * 2))
    until((tmp_path / "began").exists, "a call has begun")
    assert len(workers_in(daemon, "running")) == daemon.stats()["queues"]["mid"] == 1
    (tmp_path / "end").touch()
    assert len(job.result()[0]) == 2


def test_an_open_request_may_still_call_while_the_daemon_drains(serve, tmp_path):
    daemon = serve(model=MODELS, drain_ms=60_000)
    relay = daemon.connect().model("relay", timeout_ms=None)
    jobs = [start_holding(daemon, relay, tmp_path), relay.submit(["pipeline"], X)]
    until(lambda: daemon.stats()["queues"]["mid"], "the second is queued")
    daemon.process.terminate()
    with pytest.raises(trilane.UnavailableError):
        until(lambda: daemon.connect().close(), "new clients are refused")
    (tmp_path / "end").touch()
    concurrent.futures.wait(jobs)
    assert np.array_equal(jobs[1].result()[0], 2 * X + 1)


def test_outside_a_request_a_call_is_refused_and_a_checkpoint_does_nothing():
    assert trilane.backend.checkpoint() is None
    with pytest.raises(trilane.InvalidArgumentError, match="only inside a request"):
        trilane.backend.model("double").run(X)
