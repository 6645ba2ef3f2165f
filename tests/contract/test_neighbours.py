"""What one app does or another program, does not cost a different app its answer."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest

import trilane
from tests.support import devices
from tests.support.busy_models import path_tensor
from tests.support.models import ENDLESS, X
from tests.support.waiting import reaches, until
from trilane import RequestStatus as Status

SETTINGS = {"cache_mb": 0, "low_yields": False}
INSTALLED = devices.installing("add", "work", "hold_lock", "sleep", "whoami")
YES, NO = np.array(1), np.array(0)


def workers_with(daemon, name, priority="high"):
    stats = daemon.stats()
    ids = {model["id"] for model in stats["models"] if model["name"].startswith(name)}
    rows = (w for w in stats["workers"] if w["priority"] == priority and w["state"] != "warming")
    return {w["pid"] for w in rows if ids & set(w["models"])}


@contextlib.contextmanager
def busy_program(cpu):
    process = subprocess.Popen([sys.executable, "-IS", "-c", "while True: pass"])
    try:
        os.sched_setaffinity(process.pid, [cpu])
        yield
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("device", ["litert", "python"])
def test_a_model_that_cannot_be_stopped_never_costs_another_its_worker(serve, device):
    daemon = serve(**SETTINGS, **INSTALLED)
    client = daemon.connect(priority="high")
    camera, work = client.model("whoami"), devices.load(client, "work", device)
    pid = camera.run(X)[0]
    for _ in range(3):
        killed = daemon.worker_of(job := daemon.start_endless(work))["pid"]
        assert job.cancel()
        assert camera.run(X)[0] == pid
    assert killed != pid


def test_a_model_that_has_cost_a_shared_worker_gets_its_own(serve, files):
    daemon = serve(**SETTINGS)
    client = daemon.connect(priority="mid")
    work = client.load(files / "work.onnx", device="core")
    with client.load(files / "add.onnx", device="core"):
        until(lambda: len(workers_with(daemon, "add", "mid")) == 2)
        until(lambda: workers_with(daemon, "work", "mid") == workers_with(daemon, "add", "mid"))

        def cancel_while_suspended():
            job, high = daemon.start_endless(work), daemon.start_endless(work, priority="high")
            assert job.cancel() and high.cancel()

        cancel_while_suspended()
        daemon.settled()
        (warm,) = until(lambda: len(pids := workers_with(daemon, "add", "mid")) == 1 and pids)
        for _ in range(2):
            cancel_while_suspended()
        assert workers_with(daemon, "add", "mid") == {warm}


def test_a_lost_worker_is_replaced_and_warmed_under_a_flood_of_low_work(serve, files):
    daemon = serve(**SETTINGS)
    client = daemon.connect()
    add = client.load(files / "add.onnx", device="core", priority="high")
    flood = daemon.start_endless(devices.load(client, "work", "core", priority="low"))
    (pid,) = workers_with(daemon, "add")
    psutil.Process(pid).kill()
    until(lambda: workers_with(daemon, "add") - {pid}, "another worker is warm")
    assert flood.running() and add.run(X)[0][0] == 1


def test_a_closed_models_own_workers_exit(serve):
    daemon = serve(**SETTINGS)
    client = daemon.connect()
    with devices.load(client, "add", "core"):
        with devices.load(client, "add", "litert"):
            assert len(daemon.stats()["workers"]) == 4
        until(lambda: len(daemon.stats()["workers"]) == 3)


@pytest.mark.parametrize("polls", [NO, YES], ids=["waiting", "polling"])
@pytest.mark.parametrize(("bystanders", "power"), [(0, "balanced"), (1, "balanced"), (0, "save")])
def test_a_suspended_model_goes_on_while_a_higher_one_waits_for_its_lock(
    serve, tmp_path, polls, bystanders, power
):
    daemon = serve(power=power, **SETTINGS, **INSTALLED)
    client, file = daemon.connect(), tmp_path / "lock"
    model, path = client.model("hold_lock", timeout_ms=None), path_tensor(file)
    low = model.submit(path, YES, NO, priority="low")
    until(lambda: file.exists() and file.read_bytes(), "LOW has the lock")
    # A bystander would compute for ever, so it must not keep the borrowed core.
    endless = [daemon.start_endless(client.model("work")) for _ in range(bystanders)]
    high = model.submit(path, NO, polls, priority="high", timeout_ms=20_000)
    reaches(low, Status.PAUSED)
    reaches(high, Status.RUNNING)
    file.write_bytes(b"")
    assert high.result()[0] == 0
    assert all(job.cancel() for job in endless)
    assert low.result(20)[0] == 1


def test_a_model_at_its_cap_leaves_the_other_core_to_others(serve):
    daemon = serve(cores=2, **SETTINGS)
    client = daemon.connect(priority="high")
    speech = devices.load(client, "work", "core", max_cores=1)
    first, second = daemon.start_endless(speech), speech.submit(*ENDLESS)
    add = devices.load(client, "add", "core")
    for priority in trilane.Priority:
        assert add.run(X, priority=priority)[0][0] == 1
    assert (first.status, second.status) == (Status.RUNNING, Status.PENDING)
    uncapped = daemon.start_endless(devices.load(client, "work", "core"))
    assert uncapped.cancel() and first.cancel()
    reaches(second, Status.RUNNING)


def test_a_cap_does_not_let_a_models_low_request_hold_up_its_high_one(serve):
    daemon = serve(cores=2, **SETTINGS)
    work = devices.load(daemon.connect(), "work", "core", max_cores=1)
    low = daemon.start_endless(work, priority="low")
    high = daemon.start_endless(work, priority="high")
    assert low.status is Status.PAUSED and high.cancel()
    reaches(low, Status.RUNNING)


@pytest.mark.parametrize("priority", ["low", "high"])
def test_work_leaves_a_core_that_another_program_keeps_busy(serve, priority):
    daemon = serve(cores=2, cache_mb=0)
    job = daemon.start_endless(devices.load(daemon.connect(), "work", "core", priority=priority))
    pid = daemon.worker_of(job)["pid"]
    for _ in range(2):
        (cpu,) = os.sched_getaffinity(pid)
        with busy_program(cpu), on_cpu(cpu):
            until(lambda cpu=cpu: os.sched_getaffinity(pid) != {cpu}, "the worker has moved")
    assert job.running()


@contextlib.contextmanager
def on_cpu(cpu):
    """Keeps this thread's own polling off the other core."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [cpu])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def test_a_request_that_cannot_finish_gives_way_to_one_that_can(serve):
    daemon = serve(**SETTINGS, **INSTALLED)
    client = daemon.connect()
    sleep, work, add = client.model("sleep"), client.model("work"), client.model("add")

    def queue_behind_a_blocker(*timeouts_ms):
        blocker = daemon.start_endless(work)
        jobs = [sleep.submit(np.float32(2000), timeout_ms=ms) for ms in timeouts_ms]
        jobs.append(add.submit(X, timeout_ms=None))
        until(lambda: daemon.stats()["queues"]["mid"] == len(jobs))
        return blocker, *jobs

    blocker, lesson, behind = queue_behind_a_blocker(30_000)
    blocker.cancel()
    assert behind.result().queue_ms > lesson.result().run_ms >= 2000

    blocker, late, behind = queue_behind_a_blocker(1900)
    until(lambda: daemon.stats()["requests"][1]["queue_ms"] > 400)
    blocker.cancel()
    with pytest.raises(trilane.RequestTimeoutError, match=r"others went first.* took 2\d\d\d ms"):
        late.result()
    assert behind.done()


@pytest.mark.parametrize("how", ["expire", "leave"])
def test_a_mass_of_requests_that_end_together_each_get_one_outcome(serve, how):
    daemon = serve(**SETTINGS, max_client_requests=4096)
    blocker = daemon.start_endless(devices.load(daemon.connect(), "work", "core", priority="high"))
    client = daemon.connect(priority="low")
    add = devices.load(client, "add", "core", timeout_ms=1500 if how == "expire" else None)
    jobs = [add.submit(X) for _ in range(3000)]
    until(lambda: daemon.stats()["totals"]["submitted"] == len(jobs) + 1)
    if how == "leave":
        client.close()
    until(lambda: daemon.stats()["totals"]["open"] == 1 and all(job.done() for job in jobs))
    outcome = "timed_out" if how == "expire" else "cancelled"
    assert daemon.stats()["totals"][outcome] == len(jobs) and blocker.running()
