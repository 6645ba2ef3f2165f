"""Clause 8. Only processes that descend from a daemon or script of this test are signalled."""

import concurrent.futures
import os
import signal
import time

import numpy as np
import psutil
import pytest

import trilane
from tests.support import models
from tests.support.daemon import at_rest, memfds, stop_being
from tests.support.devices import installing, on_every_device
from tests.support.models import ENDLESS, QUICK, X
from tests.support.scripts import next_line, script
from tests.support.waiting import PATIENCE_S, until
from trilane import OperationFailedError, UnavailableError
from trilane import RequestStatus as Status
from trilane.clients.transport import dialing

SETTINGS = installing("add", "work")


def answers(model, value=1):
    return model.run(X, timeout_ms=None)[0][0] == value


def fork_server(daemon, role):
    return until(
        lambda: [p for p in daemon.processes()[0].children() if p.cmdline()[-1:] == [role]]
    )[0]


@pytest.mark.parametrize(
    ("state", "number", "cause"),
    [("running", signal.SIGSEGV, "SIGSEGV"), ("paused", signal.SIGKILL, "SIGKILL")],
)
@on_every_device
def test_a_dead_worker_fails_its_own_request_only(daemon, work, state, number, cause):
    low, high = (daemon.start_endless(work, priority=level) for level in ("low", "high"))
    victim, other = (high, low) if state == "running" else (low, high)
    queued = work.submit(*QUICK, priority="high" if victim is high else "low")
    os.kill(daemon.worker_of(victim, state)["pid"], number)
    with pytest.raises(
        OperationFailedError, match=f"worker for '{work.name}' was killed by {cause}"
    ):
        victim.result()
    assert victim.status is Status.FAILED and other.cancel()
    assert queued.result()[0].shape == (4,)


def test_the_death_of_an_idle_worker_fails_nothing(daemon, add):
    for _ in range(5):
        daemon.kill_workers()
        assert answers(add)


def test_a_dead_fork_server_takes_its_workers_and_is_replaced(serve):
    daemon = serve()
    client = daemon.connect()
    work = client.load(models.work(), device="core", timeout_ms=None)
    jobs = [daemon.start_endless(work, priority=level) for level in ("low", "mid", "high")]
    doomed = fork_server(daemon, "workers")
    family = [doomed, *doomed.children()]
    doomed.kill()
    for job in jobs[1:]:
        with pytest.raises(OperationFailedError, match="died with its fork server"):
            job.result()
    stop_being(family)
    assert work.run(*QUICK, priority="high")[0].shape == (4,)
    assert jobs[0].cancel(), "LOW has a fork server of its own, and lived on"


@pytest.mark.parametrize("victim", ["compiler", "fork server"])
def test_a_dead_compiler_fails_its_load_only(daemon, client, add, victim):
    parent = fork_server(daemon, "compilers")
    daemon.settled()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        loading = thread.submit(client.load, models.work(20_000), device="core")
        (compiler,) = until(lambda: [p for p in parent.children() if p.cpu_times().user > 0.05])
        (compiler if victim == "compiler" else parent).kill()
        with pytest.raises(OperationFailedError, match="cannot load the model: the compiler"):
            loading.result()
    assert answers(add) and answers(client.load(models.add(2), device="core"), 2)


def test_compilers_that_failed_to_start_leave_no_error_once_none_is_wanted(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'compilers' in sys.orig_argv: os._exit(9)"
    )
    daemon = serve(env={"PYTHONPATH": str(tmp_path)})
    client = daemon.connect()
    for _ in range(4):
        with pytest.raises(OperationFailedError, match="the compiler died"):
            client.load(models.add())
    assert daemon.stats()["status"] == "idle"


def test_workers_that_crash_at_every_start_are_put_off_and_the_status_says_so(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, time
def crash():
    if os.path.exists({str(tmp_path / "broken")!r}):
        with open({str(tmp_path / "starts")!r}, "a") as file:
            print(time.monotonic(), file=file)
        os._exit(9)
os.register_at_fork(after_in_child=crash)
""")
    daemon = serve(env={"PYTHONPATH": str(tmp_path)})
    add = daemon.connect().load(models.add(), device="core")
    (mid,) = (worker for worker in daemon.settled()["workers"] if worker["priority"] == "mid")
    (tmp_path / "broken").touch()
    (tmp_path / "starts").touch()
    os.kill(mid["pid"], signal.SIGKILL)
    until(lambda: daemon.stats()["status"] == "error")
    with pytest.raises(OperationFailedError, match="exited with status 9"):
        add.run(X, timeout_ms=None)
    assert add.run(X, priority="high", timeout_ms=None)[0][0] == 1

    starts = until(lambda: len(s := (tmp_path / "starts").read_text().split()) >= 7 and s)
    pauses = np.diff(np.array(starts[:7], float))
    assert (pauses >= 0.02 * 2.0 ** np.arange(6)).all()
    assert daemon.stats()["status"] == "error"
    (tmp_path / "broken").unlink()
    daemon.settled()
    assert answers(add)


def test_a_backend_that_exits_on_one_input_fails_that_request_once(serve):
    daemon = serve(**installing("moody"))
    moody = daemon.connect().model("moody", timeout_ms=None)
    jobs = [moody.submit(mood) for mood in (0, 1, 0)]
    with pytest.raises(OperationFailedError, match="worker for 'moody' exited with status 7"):
        jobs[1].result()
    assert [job.result()[0].tolist() for job in jobs[::2]] == [[0, 0]] * 2
    assert daemon.settled()["totals"]["failed"] == 1 == daemon.log.count("status 7")


def test_a_backend_that_crashes_at_every_start_is_put_off_and_the_status_says_so(serve, tmp_path):
    flag = tmp_path / "broken"
    daemon = serve(env={"BROKEN": str(flag)}, **installing("fragile", "add"))
    client = daemon.connect()
    flag.touch()
    fragile = client.model("fragile", warm=[], timeout_ms=None)

    def starts():
        with pytest.raises(OperationFailedError, match="exited with status 9"):
            fragile.run(X)
        return np.array(flag.read_text().split(), float)

    until(lambda: len(starts()) and daemon.stats()["status"] == "error")
    before = len(starts())
    until(lambda: len(starts()) == before + 3)
    assert (np.diff(starts()[before - 1 : before + 3]) >= [0.08, 0.16, 0.32]).all()
    assert answers(client.model("add"))
    flag.unlink()
    until(lambda: not fragile.submit(X).exception())
    assert daemon.settled()["status"] == "idle"


def test_a_killed_clients_work_is_dropped_and_its_memory_freed(serve, files):
    daemon = serve()
    before = at_rest(daemon)
    code = """
        client = trilane.connect(sys.argv[1])
        work, x = client.load(sys.argv[2], timeout_ms=None), client.buffer(3072, "float32")
        jobs = [work.submit(x, [3072, 3072], priority="low") for _ in range(100)]
        print("sent")
        work.run(x, [3072, 3072], priority="high")
    """
    with script(code, daemon.address, files / "work.onnx") as app:
        next_line(app)
        until(
            lambda: [w["state"] for w in daemon.stats()["workers"]] == ["running", "idle", "paused"]
        )
    assert at_rest(daemon) == before
    stats = daemon.stats()
    assert stats["totals"]["cancelled"] == stats["totals"]["submitted"] == 101
    assert stats["apps"][0]["allocated_bytes"] == stats["apps"][0]["freed_bytes"] > 0


def test_a_dead_broker_fails_every_open_call_and_leaves_no_process(serve):
    daemon = serve()
    client = daemon.connect()
    work = client.load(models.work(), device="core", timeout_ms=None)
    jobs = [daemon.start_endless(work, priority=level) for level in ("low", "mid", "high")]
    jobs.append(work.submit(*QUICK))
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        jobs.append(threads.submit(work.run, *QUICK))
        jobs.append(threads.submit(lambda: list(work.map([QUICK]))))
        jobs.append(threads.submit(client.load, models.work(20_000), device="core"))
        until(lambda: (s := daemon.stats())["queues"]["mid"] == 3 and len(s["models"]) == 2)
        family = daemon.processes()
        daemon.kill()
        assert [type(job.exception(PATIENCE_S)) for job in jobs] == [UnavailableError] * 7
    stop_being(family)
    for call in (lambda: work.run(*QUICK), work.submit(*QUICK).result, client.stats):
        with pytest.raises(UnavailableError, match=daemon.address):
            call()


def test_after_a_restart_the_same_objects_work_with_the_bytes_that_were_loaded(serve, tmp_path):
    daemon = serve()
    client = daemon.connect()
    (tmp_path / "m.onnx").write_bytes(models.add(1))
    model = client.load(tmp_path / "m.onnx", device="core", timeout_ms=None)
    source, target = client.buffer(4, np.float32), client.buffer(4, np.float32)
    source.array[:] = X
    (tmp_path / "m.onnx").write_bytes(models.add(100))
    daemon.kill()
    daemon.start()
    jobs = [model.submit(source, out=[target]), model.submit(X)]
    assert [job.result()[0].tolist() for job in jobs] == [[1, 2, 3, 4]] * 2
    assert target.array.tolist() == [1, 2, 3, 4] and answers(model)


@pytest.mark.timeout(400)
def test_twenty_kills_under_load_leave_everything_where_it_began(serve):
    daemon, me = serve(low_yields=False), psutil.Process()
    fresh = at_rest(daemon)
    client = daemon.connect()
    work = client.load(models.work(8), device="core", timeout_ms=None)
    expected, mine = work.run(*QUICK)[0].tobytes(), set()
    for _ in range(20):
        flood = [work.submit(*ENDLESS, priority="low") for _ in range(10)]
        until(flood[0].running)
        assert work.run(*QUICK, priority="high")[0].tobytes() == expected
        family = daemon.processes()
        daemon.kill()
        assert {type(job.exception()) for job in flood} == {UnavailableError}
        stop_being(family)
        daemon.start()
        mine.add((me.num_fds(), me.num_threads(), len(memfds(me))))
    client.close()
    assert at_rest(daemon) == fresh
    assert len(mine) <= 2, mine  # the first round may differ


def test_a_frozen_broker_does_not_hold_a_caller_with_a_deadline_for_ever(serve, monkeypatch):
    monkeypatch.setattr(dialing, "PATIENCE_S", 1)
    daemon = serve()
    add = daemon.connect().load(models.add(), device="core")
    for call in (lambda: add.run(X, timeout_ms=10), lambda: add.submit(X, timeout_ms=10).result()):
        assert answers(add)
        daemon.process.send_signal(signal.SIGSTOP)
        with pytest.raises(UnavailableError, match="has not responded"):
            call()
        daemon.process.send_signal(signal.SIGCONT)
    assert answers(add)


def test_a_call_with_no_daemon_does_not_hang_the_exit(serve, files):
    daemon = serve()
    code = """
        model = trilane.connect(sys.argv[1]).load(sys.argv[2])
        print("loaded"), input()
        model.submit(np.zeros(4))
        model.run(np.zeros(4))
    """
    with script(code, daemon.address, files / "add.onnx") as app:
        next_line(app)
        daemon.kill()
        started = time.monotonic()
        _, err = app.communicate("\n", timeout=PATIENCE_S)
    assert "UnavailableError" in err and daemon.address in err
    assert time.monotonic() - started < PATIENCE_S and app.returncode == 1


def test_a_model_that_a_restarted_daemon_cannot_load_says_why(serve):
    daemon = serve()
    model = daemon.connect().load(models.sum_and_difference(), device="core", timeout_ms=None)
    daemon.kill()
    daemon.settings["max_tensors"] = 1
    daemon.start()
    for _ in range(2):
        with pytest.raises(trilane.ResourceExhaustedError, match="max_tensors"):
            model.run(X, X)


def test_a_request_that_was_only_queued_outlives_the_fork_server(serve):
    daemon = serve(cores=2)
    work = daemon.connect().load(models.work(), device="core", timeout_ms=None)
    running = [daemon.start_endless(work, priority=priority) for priority in ("high", "mid")]
    queued = work.submit(*models.QUICK)
    until(lambda: daemon.stats()["queues"]["mid"])
    broker = psutil.Process(daemon.process.pid)
    broker.suspend()  # It then hears of the fork server's end before that of any worker.
    doomed = fork_server(daemon, "workers")
    workers = doomed.children()
    doomed.kill()
    stop_being(workers)
    broker.resume()
    assert all(isinstance(job.exception(), OperationFailedError) for job in running)
    assert queued.result()[0].shape == (4,)
