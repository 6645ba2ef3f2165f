"""The daemon as a service: signals, a second daemon, systemd and the log."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import trilane
from tests.support import models, spawning_models
from tests.support.daemon import TRILANE, signal_each, stop_being
from tests.support.models import FINITE, QUICK, X
from tests.support.scripts import next_line, script
from tests.support.waiting import PATIENCE_S, until


def exits_cleanly(daemon, family):
    assert daemon.process.wait(PATIENCE_S) == 0
    stop_being(family)
    assert os.listdir(daemon.address) == ["lock"] and daemon.log == ""


@pytest.mark.parametrize("power", ["balanced", "save"])
def test_sigterm_finishes_what_is_open_and_refuses_the_rest(serve, power):
    daemon = serve(drain_ms=600_000, power=power)
    client = daemon.connect()
    work = client.load(models.work(), device="core", timeout_ms=None)
    blocker, queued = daemon.start_endless(work), work.submit(*FINITE)
    expiring = work.submit(*QUICK, timeout_ms=500)
    until(lambda: daemon.stats()["totals"]["submitted"] == 3)
    family = daemon.processes()
    signal_each(family, signal.SIGTERM)  # as a service manager may
    refusal = until(lambda: work.submit(*QUICK, priority="high").exception())
    assert isinstance(refusal, trilane.UnavailableError) and "shutting down" in str(refusal)
    assert isinstance(expiring.exception(), trilane.RequestTimeoutError)
    assert blocker.cancel() and queued.result()[0].shape == (384,)
    exits_cleanly(daemon, family)


@pytest.mark.parametrize(
    ("drain_ms", "signals"),
    [
        (50, [signal.SIGTERM]),
        (600_000, [signal.SIGINT]),
        (600_000, [signal.SIGTERM, signal.SIGINT]),
    ],
)
def test_the_drain_is_bounded_and_ctrl_c_skips_it(serve, drain_ms, signals):
    daemon = serve(drain_ms=drain_ms)
    work = daemon.connect().load(models.work(), device="core")
    jobs = [daemon.start_endless(work, priority=level) for level in ("low", "high")]
    family = daemon.processes()
    for number in signals:
        daemon.process.send_signal(number)
    for job in jobs:
        with pytest.raises(trilane.UnavailableError, match="shut down"):
            job.result()
    exits_cleanly(daemon, family)


def test_ctrl_c_while_the_daemon_starts_leaves_no_traceback(serve):
    daemon = serve()
    daemon.kill()
    command = [*TRILANE, "serve", "--address", daemon.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        children = until(psutil.Process(process.pid).children)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE_S)[1] == b"" and process.returncode == 0
    stop_being(children)


@pytest.mark.parametrize(
    "call",
    ["work.run(*inputs)", "work.run(*inputs, notimode='polling')", "list(work.map([inputs]))"],
)
def test_ctrl_c_in_a_waiting_client_cancels_its_request(daemon, files, call):
    code = f"""
        client = trilane.connect(sys.argv[1])
        work, inputs = client.load(sys.argv[2], timeout_ms=None), (np.ones(3072), [3072, 3072])
        print("loaded")
        try:
            {call}
        except KeyboardInterrupt:
            print(client.stats()["totals"]["open"], work.run([1.0], [1, 1])[0].shape)
    """
    with script(code, daemon.address, files / "work.onnx") as app:
        next_line(app)
        until(lambda: any(worker["state"] == "running" for worker in daemon.stats()["workers"]))
        app.send_signal(signal.SIGINT)
        assert app.communicate(timeout=PATIENCE_S) == ("0 (1,)\n", "")


def test_ctrl_c_in_trilane_run_leaves_no_traceback(daemon, files, tmp_path):
    arguments = ["run", files / "work.onnx", "--address", daemon.address]
    for name, array in zip(("x", "shape"), models.ENDLESS, strict=True):
        np.save(tmp_path / name, array)
        arguments += ["--input", f"{name}={tmp_path / name}.npy"]
    with subprocess.Popen([*TRILANE, *arguments], stderr=subprocess.PIPE) as process:
        until(lambda: daemon.stats()["totals"]["open"])
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE_S)[1] == b"" and process.returncode == 130
    assert daemon.stats()["requests"][0]["status"] == "cancelled"


def test_a_second_daemon_is_refused_and_the_first_is_unharmed(daemon):
    with pytest.raises(trilane.UnavailableError, match="already"):
        trilane.embedded(address=daemon.address)
    with daemon.connect() as client:
        assert client.load(models.add(), device="core").run(X)[0][0] == 1


def test_a_file_in_the_way_of_a_socket_is_left_alone(serve):
    daemon = serve()
    (daemon.folder / "stats").write_text("mine")
    with pytest.raises(trilane.UnavailableError, match="stats is in the way"):
        trilane.embedded(address=daemon.folder)
    assert (daemon.folder / "stats").read_text() == "mine"


@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_hears_of_readiness_life_and_the_end(serve, tmp_path, monkeypatch, abstract):
    monkeypatch.chdir(tmp_path)
    name = f"@trilane-test-{os.getpid()}" if abstract else "notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.settimeout(PATIENCE_S)
        systemd.bind(name.replace("@", "\0"))
        daemon = serve(env={"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "600000"})
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        assert all("NOTIFY_SOCKET" not in p.environ() for p in daemon.processes()[1:])
        daemon.process.terminate()
        until(lambda: systemd.recv(99) == b"STOPPING=1")


def test_systemd_is_asked_for_more_time_while_a_model_is_installed(serve, tmp_path):
    name, gate = f"@trilane-test-{os.getpid()}", tmp_path / "gate"
    env = {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "300000", "GATE": str(gate)}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, ThreadPoolExecutor() as pool:
        systemd.settimeout(PATIENCE_S)
        systemd.bind(name.replace("@", "\0"))
        starting = pool.submit(serve, env=env, **spawning_models.installing("gated_factory"))
        try:
            assert [systemd.recv(99) for _ in range(3)] == [b"EXTEND_TIMEOUT_USEC=30000000"] * 3
        finally:
            gate.touch()
        until(lambda: systemd.recv(99) == b"READY=1")
        assert [systemd.recv(99) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        starting.result()


def test_the_log_follows_its_level_and_keeps_names_on_one_line(serve):
    daemon = serve(log_level="DEBUG")
    with daemon.connect(name="a\nERROR: forged\x1b[2J") as client:
        client.load(models.add(), device="core").run(X)
    until(lambda: "left" in daemon.log)
    levels = [line.split()[3] for line in daemon.log.splitlines()]
    assert levels == ["INFO:", "INFO:", "DEBUG:", "INFO:"] and "\x1b" not in daemon.log


def test_a_log_that_nobody_reads_does_not_stop_the_daemon(serve):
    daemon = serve()
    daemon.kill()
    command = [*TRILANE, "serve", "--address", daemon.address, "--log-level", "debug"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            add = daemon.connect().load(models.add(), device="core")
            assert sum(1 for _ in add.map([X] * 6000)) == 6000
        finally:
            process.terminate()
        assert process.wait(PATIENCE_S) == 0


FAULTY_RUN = """
import sys
if "serve" in sys.orig_argv:
    from trilane import ResourceExhaustedError
    from trilane.scheduler.processes.workers import WorkerProcess

    def run(*_):
        raise ResourceExhaustedError("an action failed")

    WorkerProcess.run = run
"""


def test_a_failed_action_ends_the_daemon_with_its_last_events_and_leaves_nobody_waiting(
    serve, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_RUN)
    daemon = serve(env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])})
    add = daemon.connect().load(models.add(), device="core", timeout_ms=None)
    family = daemon.processes()
    with pytest.raises(trilane.UnavailableError):
        add.run(X)
    assert daemon.process.wait(PATIENCE_S) == 1
    stop_being(family)
    assert "an action failed" in daemon.log and "Submitted(request=Request(id=2," in daemon.log
