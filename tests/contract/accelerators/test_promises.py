"""The contract's clauses, apart from preemption, on plug-ins and on real execution providers."""

import collections
import concurrent.futures
import os
import platform
import random
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import trilane
from tests.contract import test_notimode, test_stopping
from tests.support import models, scripted
from tests.support.accelerators import as_flags, on_onnxruntime
from tests.support.daemon import Daemon, all_workers, stop_being
from tests.support.models import ENDLESS, QUICK, X
from tests.support.waiting import PATIENCE_S, until
from trilane import Priority
from trilane import RequestStatus as Status

pytestmark = pytest.mark.daemon
TABLES = {
    "one slot": {"backend": "opaque"},
    "two slots": {"backend": "opaque", "slots": 2},
    "OpenVINO": on_onnxruntime("OpenVINOExecutionProvider", options={"device_type": "CPU"}),
    "WebGPU": on_onnxruntime("WebGpuExecutionProvider", partial=True),
}
IS_INTEL = "GenuineIntel" in Path("/proc/cpuinfo").read_text()


def environment_for(kind, folder):
    """OpenVINO offers only Intel's processors, so elsewhere the workers run on an emulated one."""
    if kind == "WebGPU":
        pytest.importorskip("onnxruntime_ep_webgpu")
        return {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
    if kind != "OpenVINO":
        return {}
    pytest.importorskip("onnxruntime_ep_openvino")
    if IS_INTEL:
        return {}
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs an Intel processor, or qemu-x86_64")
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nexec qemu-x86_64 -cpu Skylake-Client "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.executable = {str(python)!r}\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.getenv("PYTHONPATH")])])}


@pytest.fixture(scope="module", params=TABLES)
def shared_daemon(request, tmp_path_factory):
    env = environment_for(request.param, tmp_path_factory.mktemp("python"))
    tables = as_flags(card=TABLES[request.param])
    limits = {"max_client_requests": 64, "low_yields": False}
    with Daemon(env, cores=1, accelerator=tables, **limits, **scripted.PLUG_INS) as daemon:
        daemon.expects_tracebacks = True
        daemon.slots = TABLES[request.param].get("slots", 1)
        yield daemon


@pytest.fixture
def device():
    return "card"


def card_of(daemon):
    return next(row for row in daemon.stats()["accelerators"] if row["name"] == "card")


def occupy(daemon, work, **constraints):
    """Fill every slot with a run that does not end."""
    return [daemon.start_endless(work, **constraints) for _ in range(daemon.slots)]


def queue(daemon, model, *inputs, **constraints):
    before = sum(card_of(daemon)["queues"].values())
    job = model.submit(*inputs, **constraints)
    until(lambda: sum(card_of(daemon)["queues"].values()) > before)
    return job


# These hold as they stand.
test_a_far_deadline_is_fine = test_stopping.test_a_far_deadline_is_fine
test_cancelling_too_late = test_stopping.test_cancelling_too_late_is_false_and_keeps_the_result
test_both_modes_give_the_same_bytes = test_notimode.test_both_modes_give_the_same_bytes


def test_levels_are_strict_and_each_is_first_in_first_out_across_apps(daemon, work):
    with daemon.connect() as first, daemon.connect() as second:
        both = [
            client.load(models.add(), device="card", timeout_ms=None) for client in (first, second)
        ]
        blockers = occupy(daemon, work, priority="low")
        levels = ["low", "mid", "high", "low", "high", "mid", "mid", "low", "high"]
        jobs = [queue(daemon, both[n % 2], X, priority=level) for n, level in enumerate(levels)]
        assert card_of(daemon)["queues"] == daemon.stats()["queues"] == dict.fromkeys(levels, 3)
        assert all(job.status is Status.RUNNING for job in blockers)
        assert blockers[0].cancel()
        assert all(job.result()[0].tolist() == [1, 2, 3, 4] for job in jobs)
        stats = daemon.stats()
    apps = [app["id"] for app in stats["apps"] if app["status"] == "started"][-2:]
    ended = [(r["app"], r["id"]) for r in reversed(stats["requests"]) if r["app"] in apps]
    order = sorted(range(len(jobs)), key=lambda n: -Priority[levels[n].upper()])
    assert ended == [(apps[n % 2], jobs[n].id) for n in order]
    assert stats["totals"]["preemptions"] == 0


def test_requests_that_run_on_it_or_wait_for_it_hold_no_core(daemon, client, work):
    on_core = client.load(models.add(), device="core", priority="low", timeout_ms=None)
    flood = [*occupy(daemon, work, priority="high"), queue(daemon, work, *QUICK, priority="high")]
    assert all(worker["request"] is None for worker in daemon.stats()["workers"])
    result = on_core.run(X)
    assert result[0].tolist() == [1, 2, 3, 4] and result.cores == 1
    assert not any(job.done() for job in flood)


def test_it_serves_while_the_cores_are_full(daemon, client, add):
    blocker = daemon.start_endless(client.load(models.work(), device="core"), priority="high")
    result = add.run(X, priority="low")
    assert result[0].tolist() == [1, 2, 3, 4] and result.cores == 0
    assert blocker.status is Status.RUNNING


def test_a_queued_request_times_out_and_never_runs(daemon, work):
    blockers = occupy(daemon, work)
    job = work.submit(*QUICK, timeout_ms=100, priority="high")
    assert isinstance(job.exception(), TimeoutError) and job.status is Status.TIMED_OUT
    assert all(blocker.status is Status.RUNNING for blocker in blockers)
    row = test_stopping.row_of(daemon, job)
    assert row["run_ms"] == 0 and row["queue_ms"] >= 100


def test_a_run_that_hangs_times_out_and_its_slot_comes_back(daemon, work, add):
    others = [daemon.start_endless(work) for _ in range(daemon.slots - 1)]
    stuck = work.submit(*ENDLESS, timeout_ms=1000)
    daemon.worker_of(stuck)
    assert add.run(X)[0].tolist() == [1, 2, 3, 4]
    with pytest.raises(trilane.RequestTimeoutError, match="ms running"):
        stuck.result()
    assert all(job.status is Status.RUNNING for job in others)


def test_five_ways_to_end_have_their_own_statuses_and_the_next_run_works(daemon, client, work):
    running = occupy(daemon, work)
    queued = [work.submit(*ENDLESS) for _ in range(64 - daemon.slots)]
    refused = work.submit(*QUICK)
    assert isinstance(refused.exception(), trilane.ResourceExhaustedError)
    assert refused.status is Status.REJECTED
    urgent = queue(daemon, work, *QUICK, priority="high")
    assert all(job.cancel() and job.status is Status.CANCELLED for job in (*queued, *running))
    assert urgent.result()[0].shape == (4,)
    timed_out = work.submit(*ENDLESS, timeout_ms=50)
    assert isinstance(timed_out.exception(), trilane.RequestTimeoutError)
    failed = work.submit(*QUICK, out=[client.buffer(3, np.float32)])
    assert isinstance(failed.exception(), trilane.InvalidDataError)
    assert failed.status is Status.FAILED
    assert work.run(*QUICK)[0].shape == (4,)


def test_every_request_has_one_outcome_whatever_crosses(daemon, client):
    work = client.load(models.work(8), device="card", timeout_ms=None)
    inputs = [models.job_of(size) for size in (4, 16, 48)]
    answers = [work.run(*pair)[0] for pair in inputs]
    before, chance, heard, jobs = daemon.stats()["totals"], random.Random(1), [], []
    for _ in range(300):
        pick, priority = chance.randrange(3), chance.choice(list(Priority))
        timeout_ms = chance.choice([None, None, 0.1, 0.5, 8])
        options = {"priority": priority, "timeout_ms": timeout_ms, "callback": heard.append}
        jobs.append(job := work.submit(*inputs[pick], tag=pick, **options))
        if chance.random() < 0.3:
            victim = chance.choice(jobs[-4:])
            assert victim.cancel() == (victim.status is Status.CANCELLED)
        elif chance.random() < 0.3:
            concurrent.futures.wait([job])
    assert not concurrent.futures.wait(jobs, 4 * PATIENCE_S).not_done
    until(lambda: len(heard) >= len(jobs))
    assert sorted(job.id for job in heard) == [job.id for job in jobs]
    seen = collections.Counter(job.status.name.lower() for job in jobs)
    assert set(seen) == {"finished", "timed_out", "cancelled"}
    for job in jobs:
        assert job.status is not Status.FINISHED or (job.result()[0] == answers[job.tag]).all()
    totals = daemon.settled()["totals"]
    assert {name: totals[name] - before[name] for name in seen} == seen


def test_nothing_touches_a_buffer_after_the_outcome(daemon, client, add):
    """The request is stopped while its worker is in the middle of writing the output."""
    repeat = client.load(models.repeat(), device="card", timeout_ms=None)
    with client.buffer((4096, 4096), np.float32) as out:
        view = out.array.reshape(-1)
        job = repeat.submit([7.0], [4096, 4096], out=[out])
        until(lambda: view[0] or view[-1])
        job.cancel()
        view[::1024] = -1
        daemon.settled()
        add.run(X)
        assert (view[::1024] == -1).all()


def test_a_dead_worker_fails_its_own_request_only(daemon, work, add):
    victim, *others = occupy(daemon, work)
    queued = queue(daemon, add, X)
    lost = card_of(daemon)["lost_workers"]
    psutil.Process(daemon.worker_of(victim)["pid"]).kill()
    with pytest.raises(trilane.OperationFailedError, match="SIGKILL"):
        victim.result()
    assert queued.result()[0].tolist() == [1, 2, 3, 4]
    assert all(job.status is Status.RUNNING for job in others)
    assert card_of(daemon)["lost_workers"] == lost + 1


def test_idle_workers_that_die_are_replaced_and_warmed(daemon, add):
    daemon.settled()
    dead = [psutil.Process(worker["pid"]) for worker in card_of(daemon)["workers"]]
    for process in dead:
        process.kill()

    def are_replaced():
        workers = [w for w in card_of(daemon)["workers"] if w["state"] == "idle" and w["models"]]
        return len({w["pid"] for w in workers} - {p.pid for p in dead}) == daemon.slots

    until(are_replaced)
    assert add.run(X)[0].tolist() == [1, 2, 3, 4]


def test_a_client_that_leaves_gives_up_its_slots_and_its_place(daemon, add):
    with daemon.connect() as leaver:
        work = leaver.load(models.work(), device="card", timeout_ms=None)
        jobs = [*occupy(daemon, work), queue(daemon, work, *ENDLESS)]
        waiting = queue(daemon, add, X, priority="low")
    assert all(job.cancelled() for job in jobs)
    assert waiting.result()[0].tolist() == [1, 2, 3, 4]


def test_a_dead_broker_leaves_no_process_and_the_same_objects_work_afterwards(daemon, work, add):
    jobs, processes = occupy(daemon, work), daemon.processes()
    assert {w["pid"] for w in all_workers(daemon.stats())} <= {p.pid for p in processes}
    daemon.process.send_signal(signal.SIGKILL)
    assert all(isinstance(job.exception(), trilane.UnavailableError) for job in jobs)
    stop_being(processes)
    daemon.process.wait()
    daemon.start()
    result = add.run(X)  # This is sent while the model is still being compiled.
    assert result[0].tolist() == [1, 2, 3, 4] and result.cores == 0
