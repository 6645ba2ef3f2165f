"""Clause 6: the mode changes only how the caller waits."""

import os
import resource
import subprocess
import sys

import pytest

from tests.support import models
from tests.support.models import FINITE, X
from tests.support.waiting import until


def sleeps_during(action):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    action()
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before


def cpu_seconds_during(action):
    before = resource.getrusage(resource.RUSAGE_THREAD)
    result = action()
    after = resource.getrusage(resource.RUSAGE_THREAD)
    return result, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def test_both_modes_give_the_same_bytes(work):
    results = [
        call(*models.job_of(32), notimode=mode)
        for mode in ("interrupt", "POLLING")
        for call in (work.run, lambda *a, **k: work.submit(*a, **k).result())
    ]
    assert len({result[0].tobytes() for result in results}) == 1


def test_a_polling_caller_does_not_sleep_and_an_interrupted_one_does(work):
    def runs(mode):
        return lambda: [work.run(*models.job_of(192), notimode=mode) for _ in range(20)]

    runs("interrupt")()
    assert sleeps_during(runs("polling")) < 8 < sleeps_during(runs("interrupt"))


@pytest.mark.parametrize("route", ["run", "submit"])
def test_an_interrupted_caller_uses_no_cpu_while_it_waits(work, route):
    call = work.run if route == "run" else lambda *a: work.submit(*a).result()
    result, cpu_s = cpu_seconds_during(lambda: call(*FINITE))
    assert cpu_s * 1000 < result.run_ms / 10


def test_polling_on_the_only_core_does_not_starve_a_yielding_low(serve):
    daemon = serve()
    work = daemon.connect().load(models.work(), device="core", priority="low", timeout_ms=None)
    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(0, daemon.stats()["cpus"])
    try:
        result, cpu_s = cpu_seconds_during(lambda: work.run(*FINITE, notimode="polling"))
    finally:
        os.sched_setaffinity(0, everywhere)
    assert cpu_s * 1000 < result.run_ms * 0.8


def test_an_idle_daemon_is_never_woken_after_a_polling_client_has_gone(serve):
    daemon = serve()
    with daemon.connect() as client:
        client.load(models.add(), device="core", notimode="polling").run(X)
    daemon.settled()  # its compiler has ended

    def switches():
        return [(p.num_ctx_switches(), p.cpu_times()) for p in daemon.processes()]

    def stays_asleep():
        before = switches()
        subprocess.run([sys.executable, "-c", "import numpy"], check=True)  # time passes
        return switches() == before

    until(stays_asleep)
