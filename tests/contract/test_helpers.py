"""Helpers: a request borrows cores, and gives them back whatever happens to it."""

import concurrent.futures
import random
import time

import psutil
import pytest

import trilane
from tests.support import models
from tests.support.daemon import holdings
from tests.support.models import ENDLESS, FINITE, X
from tests.support.waiting import PATIENCE_S, reaches, until
from trilane import RequestStatus as Status
from trilane.clients.monitor.activity import Activity

SHORT = models.job_of(128)
"""Some tens of milliseconds, most of which helpers can share."""


@pytest.fixture
def daemon(serve):
    return serve(cores=2, low_yields=False)


@pytest.fixture
def work(client):
    return client.load(models.work(), device="core", timeout_ms=None, warm=["low", "mid", "high"])


def with_helper(daemon, job, priority):
    """Wait until a job has borrowed a core and a second thread works, and return its worker."""
    worker = psutil.Process(daemon.worker_of(job, priority=priority)["pid"])
    until(lambda: daemon.worker_of(job, priority=priority)["helpers"], "it has borrowed a core")
    before = {thread.id: thread.user_time for thread in worker.threads()}

    def working():
        return sum(t.user_time > before.get(t.id, 0) + 0.02 for t in worker.threads())

    until(lambda: working() == 2, "two threads compute")
    return worker


def kill_worker_of(daemon, job):
    for worker in daemon.stats()["workers"]:
        if worker["request"] == job.id and worker["pid"]:
            psutil.Process(worker["pid"]).kill()


@pytest.mark.parametrize("priority", ["low", "mid", "high"])
def test_a_request_borrows_an_idle_core_and_gives_the_same_bytes(client, work, priority):
    alone = client.load(models.work(), device="core", max_cores=1, timeout_ms=None).run(*FINITE)
    spread = work.run(*FINITE, priority=priority)
    assert (alone.cores, spread.cores) == (1, 2)
    assert alone[0].tobytes() == spread[0].tobytes()


def test_small_requests_borrow_nothing(work, add):
    assert work.run(*FINITE).cores == 2
    assert work.run(*models.QUICK).cores == add.run(X).cores == 1


def test_without_spread_no_request_has_helpers(serve):
    daemon = serve(cores=2, spread=False)
    work = daemon.connect().load(models.work(), device="core", timeout_ms=None)
    threads = holdings(daemon)["threads"]
    assert work.run(*FINITE, priority="high").cores == 1
    assert holdings(daemon)["threads"] == threads and daemon.stats()["spread"] is False


def test_cores_per_worker_needs_no_loan(serve):
    daemon = serve(cores=2, cores_per_worker=2, spread=False)
    work = daemon.connect().load(models.work(), device="core", timeout_ms=None)
    assert work.run(*SHORT).cores == 2


@pytest.mark.parametrize(("first", "second"), [("low", "low"), ("high", "mid"), ("high", "high")])
def test_a_helper_leaves_for_another_request_and_comes_back(daemon, work, first, second):
    job = daemon.start_endless(work, priority=first)
    with_helper(daemon, job, first)
    other = daemon.start_endless(work, priority=second)
    assert job.status is Status.RUNNING and not daemon.worker_of(job)["helpers"]
    other.cancel()
    with_helper(daemon, job, first)
    assert daemon.stats()["totals"]["preemptions"] == 0


def test_only_a_high_helper_suspends_low_work(daemon, work):
    low = [daemon.start_endless(work, priority="low") for _ in range(2)]
    mid = daemon.start_endless(work, priority="mid")
    assert work.run(*SHORT, priority="mid").cores == 1
    reaches(low[0], Status.RUNNING)
    assert low[1].status is Status.PAUSED
    mid.cancel()
    high = daemon.start_endless(work, priority="high")
    with_helper(daemon, high, "high")
    assert [job.status for job in low] == [Status.PAUSED] * 2
    high.cancel()
    for job in low:
        reaches(job, Status.RUNNING)


def test_a_burst_borrows_an_idle_core_but_suspends_nothing(daemon, client, work):
    inputs = [client.buffer(x.shape, x.dtype) for x in FINITE]
    with work.burst(inputs, [client.buffer(FINITE[0].shape, FINITE[0].dtype)]) as burst:
        expected = burst.run(*FINITE)[0].tobytes()
        until(lambda: any(worker["helpers"] for worker in daemon.stats()["workers"]))
        assert burst.run(*FINITE).cores == 2
        low = daemon.start_endless(work, priority="low")
        result = burst.run(*FINITE)
        assert (result[0].tobytes(), result.cores, low.status) == (expected, 1, Status.RUNNING)


def test_stats_and_traces_count_the_time_of_helpers(daemon, client, work):
    number = daemon.stats(b"trace")["next"]
    result, stats = work.run(*FINITE), daemon.settled()
    (usage,), row = stats["usage"], stats["requests"][0]
    assert 0 < row["helper_ms"] <= result.run_ms
    assert usage["helper_ms"] == pytest.approx(row["helper_ms"])
    share = (usage["run_ms"] + usage["helper_ms"]) / (2000 * stats["uptime_s"])
    assert Activity(None, stats).apps()[0].share == pytest.approx(share)
    spans = daemon.stats(b"trace %d" % number)["spans"]
    borrowed_s = sum(s["end_s"] - s["start_s"] for s in spans if s["began"] == "borrowed")
    assert borrowed_s * 1000 == pytest.approx(row["helper_ms"])


def test_suspending_cancelling_and_killing_at_random_moments_harms_nothing(
    daemon, client, work, add
):
    """The pauses here choose the moments, and wait for nothing."""
    draw = random.Random(0)
    reference = client.load(models.work(), device="core", max_cores=1).run(*SHORT)
    expected, spread, lost = reference[0].tobytes(), 0, 0
    for turn in range(90):
        priority = draw.choice(["low", "mid", "high"])
        job, others = work.submit(*SHORT, priority=priority), []
        time.sleep(draw.random() * reference.run_ms / 2000)
        match turn % 6:
            case 0 | 1:
                others = [work.submit(*SHORT, priority="high") for _ in range(1 + turn % 2)]
            case 2 | 3:
                assert add.run(X, priority="high")[0].tolist() == [1, 2, 3, 4]
            case 4:
                others = [work.submit(*SHORT, priority="high") for _ in range(draw.randrange(3))]
                job.cancel()
            case 5:
                kill_worker_of(daemon, job)
        for each in (job, *others):
            try:
                result = each.result(PATIENCE_S)
            except (trilane.OperationFailedError, concurrent.futures.CancelledError):
                assert each is job and turn % 6 >= 4
                lost += 1
            else:
                assert result[0].tobytes() == expected
                spread += result.cores == 2
        if turn % 6 == 5:
            daemon.settled()
    assert spread and lost
    holdings(daemon)  # This waits until every thread of the daemon sleeps.


def test_no_helper_computes_while_its_request_is_suspended_or_after_it_is_cancelled(daemon, work):
    job = daemon.start_endless(work, priority="low")
    worker = with_helper(daemon, job, "low")
    urgent = work.submit(*ENDLESS, priority="high")
    reaches(job, Status.PAUSED)

    def statuses():
        return {psutil.Process(thread.id).status() for thread in worker.threads()}

    until(lambda: statuses() == {psutil.STATUS_STOPPED})
    urgent.cancel()
    with_helper(daemon, job, "low")
    job.cancel()
    holdings(daemon)
