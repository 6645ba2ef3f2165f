"""Clauses 3 to 5: timeouts, cancellation, and one outcome."""

import collections
import concurrent.futures
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import trilane
from tests.support import devices, models
from tests.support.daemon import is_gone
from tests.support.devices import installing, on_every_device
from tests.support.models import ENDLESS, FINITE, QUICK, X
from tests.support.waiting import PATIENCE_S, reaches, until
from trilane import RequestStatus as Status

SETTINGS = installing("add", "work", "stuck")


def row_of(daemon, job):
    return next(row for row in daemon.stats()["requests"] if row["id"] == job.id)


def test_the_default_timeout_is_three_seconds_and_is_never_early(client):
    work = client.load(models.work(), device="core")
    started = time.monotonic()
    with pytest.raises(trilane.RequestTimeoutError, match="timeout of 3000 ms"):
        work.run(*ENDLESS)
    assert 3 <= time.monotonic() - started < PATIENCE_S


@on_every_device
def test_a_queued_request_times_out_and_never_runs(daemon, work):
    blocker = daemon.start_endless(work)
    job = work.submit(*QUICK, timeout_ms=100)
    assert isinstance(job.exception(), TimeoutError) and job.status is Status.TIMED_OUT
    assert blocker.status is Status.RUNNING
    row = row_of(daemon, job)
    assert row["run_ms"] == 0 and row["queue_ms"] >= 100


@pytest.mark.parametrize("device", ["onnxruntime", "litert", "python"])
def test_a_request_stuck_in_a_native_call_times_out_and_the_next_gets_the_core(daemon, work, add):
    stuck = work.submit(*models.job_of(6000), timeout_ms=1000)
    worker = psutil.Process(daemon.worker_of(stuck)["pid"])
    assert add.run(X)[0].tolist() == [1, 2, 3, 4]
    with pytest.raises(trilane.RequestTimeoutError, match="ms running"):
        stuck.result()
    until(lambda: is_gone(worker))


def test_the_core_stops_within_a_huge_product_and_keeps_its_worker(daemon, work, add):
    """A stall of the whole machine may cost a worker now and then, but not every time."""

    def keeps_its_worker():
        job = work.submit(*models.job_of(6000), timeout_ms=500)
        pid = daemon.worker_of(job)["pid"]
        assert add.run(X)[0].tolist() == [1, 2, 3, 4]
        with pytest.raises(trilane.RequestTimeoutError, match="ms running"):
            job.result()
        return pid in [worker["pid"] for worker in daemon.settled()["workers"]]

    assert any(keeps_its_worker() for _ in range(3))


def test_a_function_that_never_returns_from_a_native_call_is_preempted_and_times_out(
    daemon, client, add
):
    stuck = client.model("stuck", priority="low")
    job = stuck.submit(1, timeout_ms=1000)
    worker = psutil.Process(daemon.worker_of(job)["pid"])
    assert add.run(X, priority="high")[0][0] == 1
    with pytest.raises(trilane.RequestTimeoutError):
        job.result()
    until(lambda: is_gone(worker))
    assert stuck.run(0)[0] == 0


@on_every_device
def test_a_suspended_request_times_out(daemon, work):
    low = daemon.start_endless(work, priority="low", timeout_ms=1000)
    high = daemon.start_endless(work, priority="high")
    with pytest.raises(trilane.RequestTimeoutError, match="ms suspended"):
        low.result()
    assert high.status is Status.RUNNING


@pytest.mark.parametrize("timeout_ms", [0, -1, float("nan"), "100", True])
def test_a_timeout_must_be_above_zero(add, timeout_ms):
    with pytest.raises(trilane.InvalidArgumentError, match="timeout_ms must be a number above 0"):
        add.submit(X, timeout_ms=timeout_ms)


@pytest.mark.parametrize("timeout_ms", [None, float("inf"), 1e300, np.int64(60_000)])
def test_a_far_deadline_is_fine(add, timeout_ms):
    assert add.run(X, timeout_ms=timeout_ms)[0][0] == 1


@on_every_device
def test_queued_suspended_and_running_requests_can_be_cancelled(daemon, work):
    suspended = daemon.start_endless(work, priority="low")
    running = daemon.start_endless(work, priority="high")
    queued = work.submit(*ENDLESS, priority="high")
    for job, status in (
        (queued, Status.PENDING),
        (suspended, Status.PAUSED),
        (running, Status.RUNNING),
    ):
        assert job.status is status
        assert job.cancel() and job.cancelled() and job.status is Status.CANCELLED
        with pytest.raises(concurrent.futures.CancelledError):
            job.result()
    assert row_of(daemon, queued)["run_ms"] == 0
    for level in ("low", "high"):
        assert work.run(*QUICK, priority=level)[0].shape == (4,)


def test_cancelling_too_late_is_false_and_keeps_the_result(add):
    job = add.submit(X)
    job.result()
    assert not job.cancel() and job.result()[0][0] == 1


@pytest.mark.parametrize("device", ["core", "onnxruntime"])
def test_a_worker_between_steps_stops_without_being_killed(daemon, work):
    def pids(state=None):
        return {w["pid"] for w in daemon.stats()["workers"] if state in (None, w["state"])}

    def survives():
        job = work.submit(*FINITE)
        running = until(lambda: pids("running") or job.done())
        cancelled = job.cancel()
        assert cancelled or job.exception() is None
        return cancelled and running <= pids()

    # A busy machine can make it miss its 15 ms, or let the job finish before it is cancelled.
    assert any(survives() for _ in range(20))


@on_every_device
def test_four_ways_to_end_have_four_errors_and_the_next_run_works(serve, device):
    daemon = serve(max_client_requests=1, **SETTINGS)
    daemon.expects_tracebacks = device == "python"
    work = devices.load(daemon.connect(), "work", device)
    cancelled = daemon.start_endless(work)
    refused = work.submit(*QUICK)
    refused.exception()
    cancelled.cancel()
    timed_out = work.submit(*ENDLESS, timeout_ms=50)
    timed_out.exception()
    failed = work.submit(np.ones(3, np.float32), [5, 5])
    for job, error, status in [
        (cancelled, concurrent.futures.CancelledError, Status.CANCELLED),
        (refused, trilane.ResourceExhaustedError, Status.REJECTED),
        (timed_out, trilane.RequestTimeoutError, Status.TIMED_OUT),
        (
            failed,
            trilane.OperationFailedError if device == "python" else trilane.InvalidDataError,
            Status.FAILED,
        ),
    ]:
        with pytest.raises(error):
            job.result()
        assert job.status is status
    assert work.run(*QUICK)[0].shape == (4,)


def test_every_request_has_one_outcome_whatever_crosses(serve):
    daemon = serve(low_yields=False)
    client = daemon.connect()
    work = client.load(models.work(8), device="core", warm=list(trilane.Priority))
    inputs = [models.job_of(size) for size in (8, 64, 160)]
    answers = [work.run(*pair, timeout_ms=None)[0].tobytes() for pair in inputs]
    chance, heard, jobs = random.Random(1), [], []
    for _ in range(600):
        pick = chance.randrange(3)
        job = work.submit(
            *inputs[pick],
            tag=pick,
            callback=heard.append,
            priority=chance.choice(list(trilane.Priority)),
            timeout_ms=chance.choice([None, None, 0.3, 2, 8]),
        )
        jobs.append(job)
        if chance.random() < 0.3:
            victim = chance.choice(jobs[-4:])
            assert victim.cancel() == (victim.status is Status.CANCELLED)
        elif chance.random() < 0.3:
            concurrent.futures.wait([job])
    assert not concurrent.futures.wait(jobs, PATIENCE_S).not_done
    until(lambda: len(heard) >= len(jobs))
    assert sorted(job.id for job in heard) == [job.id for job in jobs]

    seen = collections.Counter(job.status.name.lower() for job in jobs)
    assert set(seen) == {"finished", "timed_out", "cancelled"}
    for job in jobs:
        assert job.status is not Status.FINISHED or job.result()[0].tobytes() == answers[job.tag]
    totals = daemon.settled()["totals"]
    seen["finished"] += len(answers)
    assert {name: totals[name] for name in seen} == seen
    assert totals["submitted"] == seen.total() and totals["preemptions"] > 0


@pytest.mark.parametrize("suspend_first", [False, True])
def test_nothing_touches_a_buffer_after_the_outcome(daemon, client, work, suspend_first):
    """The request is stopped while its worker is in the middle of writing the output."""
    repeat = client.load(models.repeat(), device="core", timeout_ms=None)
    with client.buffer((8192, 8192), np.float32) as out:
        view = out.array.reshape(-1)
        job = repeat.submit([7.0], [8192, 8192], out=[out])
        until(lambda: view[0] or view[-1])
        if suspend_first:
            blocker = reaches(work.submit(*ENDLESS, priority="high"), Status.RUNNING)
        job.cancel()
        view[::1024] = -1
        if suspend_first:
            blocker.cancel()
        daemon.settled()
        work.run(*QUICK)
        assert (view[::1024] == -1).all()


def test_submits_that_the_broker_reads_after_their_client_has_closed_are_cancelled(serve):
    daemon = serve()
    with daemon.connect() as client:
        work = client.load(models.work(), device="core", timeout_ms=None)
        daemon.start_endless(work)
        daemon.process.send_signal(signal.SIGSTOP)
        jobs = [work.submit(client.buffer(4, "float32"), [4, 4]) for _ in range(30)]
        threading.Timer(0.2, daemon.process.send_signal, [signal.SIGCONT]).start()
    assert all(job.cancelled() for job in jobs)
