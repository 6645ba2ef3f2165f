"""Clauses 1 and 2, with real processes."""

import os

import psutil
import pytest

from tests.support import devices, models
from tests.support.devices import installing, on_every_device
from tests.support.models import ENDLESS, FINITE, QUICK, X
from tests.support.waiting import reaches, until
from trilane import Priority
from trilane import RequestStatus as Status

SETTINGS = installing("add", "work")


def is_stopped(worker):
    return psutil.Process(worker["pid"]).status() == psutil.STATUS_STOPPED


def cores_of(worker):
    """The different sets of cores that its threads have. They are moved one after another."""
    threads = psutil.Process(worker["pid"]).threads()
    return list({frozenset(os.sched_getaffinity(thread.id)) for thread in threads})


def test_levels_are_strict_and_each_is_first_in_first_out_across_apps(daemon, work):
    with daemon.connect() as first, daemon.connect() as second:
        both = [first.load(models.add(1), device="core"), second.load(models.add(2), device="core")]
        blocker = daemon.start_endless(work, priority="high")
        sent = []
        levels = ["low", "mid", "high", "low", "high", "mid", "mid", "low", "high"]
        for turn, level in enumerate(levels):
            job = both[turn % 2].submit(X, priority=level, timeout_ms=None)
            until(lambda: sum(daemon.stats()["queues"].values()) == len(sent) + 1)
            sent.append((level, both[turn % 2], job))
        assert daemon.stats()["queues"] == {"low": 3, "mid": 3, "high": 3}
        assert blocker.cancel()
        for _, _, job in sent:
            job.result()
        stats = daemon.stats()
    apps = sorted(app["id"] for app in stats["apps"] if app["total_requests"] in (4, 5))[-2:]
    ended = [(r["app"], r["id"]) for r in reversed(stats["requests"]) if r["app"] in apps]
    expected = sorted(sent, key=lambda item: -Priority[item[0].upper()])
    assert ended == [(apps[both.index(model)], job.id) for _, model, job in expected]


def test_a_blocking_call_does_not_overtake_its_clients_earlier_requests(daemon, add):
    for _ in range(200):
        jobs = [add.submit(X) for _ in range(3)]
        last = add.run(X)
        assert all(job.result() for job in jobs)
        if last.id % 40 == 0:
            ended = [row["id"] for row in daemon.stats()["requests"][:32]]
            assert ended == sorted(ended, reverse=True)


@on_every_device
def test_a_high_from_another_app_passes_fifty_queued_lows(daemon, work):
    flood = [daemon.start_endless(work, priority="low")]
    flood += [work.submit(*ENDLESS, priority="low") for _ in range(50)]
    with daemon.connect(priority="high") as other:
        result = other.load(models.add(), device="core").run(X, timeout_ms=None)
    assert result[0].tolist() == [1, 2, 3, 4] and result.priority is Priority.HIGH
    assert not any(job.done() for job in flood)


@on_every_device
def test_three_levels_nest_on_one_core_and_unwind_in_order(daemon, work):
    low = daemon.start_endless(work, priority="low")
    queued_low = work.submit(*QUICK, priority="low")
    mid = daemon.start_endless(work, priority="mid")
    high = daemon.start_endless(work, priority="high")
    assert [job.status for job in (low, mid, queued_low)] == [Status.PAUSED] * 2 + [Status.PENDING]
    for job in (low, mid):
        until(lambda job=job: is_stopped(daemon.worker_of(job, "paused")))

    assert high.cancel()
    reaches(mid, Status.RUNNING)
    assert low.status is Status.PAUSED
    assert mid.cancel()
    reaches(low, Status.RUNNING)
    until(lambda: not is_stopped(daemon.worker_of(low)))
    assert queued_low.status is Status.PENDING


@on_every_device
def test_a_suspended_request_uses_no_cpu_even_inside_one_native_call(daemon, work):
    low = daemon.start_endless(work, priority="low")
    background = psutil.Process(daemon.worker_of(low)["pid"])
    cpu_at_start = background.cpu_times().user
    until(lambda: background.cpu_times().user > cpu_at_start + 0.1)
    high = daemon.start_endless(work, priority="high")
    urgent = psutil.Process(daemon.worker_of(high)["pid"])
    until(lambda: background.status() == psutil.STATUS_STOPPED)
    frozen, goal = background.cpu_times(), urgent.cpu_times().user + 0.2
    until(lambda: urgent.cpu_times().user > goal)
    assert background.cpu_times() == frozen


@pytest.mark.parametrize("level", ["low", "mid"])
@on_every_device
def test_a_preempted_request_returns_the_same_bytes(daemon, work, level):
    undisturbed = work.run(*FINITE, priority=level)

    def preempted():
        """A fast machine may finish the job before a stalled test has sent anything."""
        job = work.submit(*FINITE, priority=level)
        while not job.done():
            until(lambda: job.status is not Status.PAUSED)
            work.run(*models.job_of(16), priority="high")
        return job.result().preemptions and job.result()

    result = until(preempted)
    assert undisturbed.preemptions == 0 < result.preemptions and result.paused_ms > 0
    assert result[0].tobytes() == undisturbed[0].tobytes()
    assert len(set(result[0])) > 100, "an answer that could not show damage"


@on_every_device
def test_cores_are_used_before_anything_is_suspended_and_the_victim_can_move(serve, device):
    daemon = serve(cores=2, low_yields=False, spread=False, **SETTINGS)
    work = devices.load(daemon.connect(), "work", device)
    old = daemon.start_endless(work, priority="low")
    young = daemon.start_endless(work, priority="low")
    cpus = daemon.stats()["cpus"]

    def have_a_core_each(*jobs):
        """They may swap at any moment, if another program is busy on one."""
        pinned = [cores_of(daemon.worker_of(job)) for job in jobs]
        return all([{cpu}] in pinned for cpu in cpus)

    until(lambda: have_a_core_each(old, young))
    assert daemon.stats()["totals"]["preemptions"] == 0

    high = daemon.start_endless(work, priority="high")
    assert (old.status, young.status) == (Status.RUNNING, Status.PAUSED)
    until(lambda: have_a_core_each(old, high))

    assert old.cancel()
    until(lambda: have_a_core_each(young, high))


@on_every_device
def test_a_worker_with_two_cores_has_threads_on_both_and_all_are_suspended(serve, device):
    daemon = serve(cores=2, cores_per_worker=2, **SETTINGS)
    work = devices.load(daemon.connect(), "work", device)
    assert len(daemon.stats()["workers"]) == 3
    low = daemon.start_endless(work, priority="low")
    worker = psutil.Process(daemon.worker_of(low)["pid"])
    until(lambda: sum(thread.user_time > 0.1 for thread in worker.threads()) == 2)
    assert os.sched_getaffinity(worker.pid) == set(daemon.stats()["cpus"])
    high = daemon.start_endless(work, priority="high")
    threads = [psutil.Process(thread.id) for thread in worker.threads()]
    until(lambda: {thread.status() for thread in threads} == {psutil.STATUS_STOPPED})
    assert high.cancel() and low.cancel()
    assert work.run(*QUICK)[0].shape == (4,)


def test_a_worker_has_one_thread(daemon, work):
    job = daemon.start_endless(work)
    assert psutil.Process(daemon.worker_of(job)["pid"]).num_threads() == 1


@pytest.mark.parametrize("low_yields", [True, False])
def test_low_yields_to_other_programs_unless_told_not_to(serve, low_yields):
    daemon = serve(low_yields=low_yields)
    for worker in daemon.stats()["workers"]:
        yields = low_yields and worker["priority"] == "low"
        assert (os.sched_getscheduler(worker["pid"]) == os.SCHED_IDLE) == yields
        if os.path.exists(path := f"/proc/{worker['pid']}/autogroup"):
            with open(path) as file:
                assert file.read().endswith("nice 19\n") == yields
