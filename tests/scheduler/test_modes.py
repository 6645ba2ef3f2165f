"""The settings ``policy`` and ``power``, with real processes."""

import psutil
import pytest

from tests.support import devices, models
from tests.support.models import FINITE, X
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("policy", "order"),
    [("fifo", "aaab"), ("deadline", "baaa"), ("fair", "baaa")],
)
def test_the_order_within_a_level(serve, policy, order):
    daemon = serve(policy=policy)
    a, b = (daemon.connect(name=name) for name in "ab")
    flood, other = devices.load(a, "work", "core"), devices.load(b, "add", "core")
    blocker = daemon.start_endless(flood)
    jobs = [flood.submit(*models.QUICK) for _ in range(3)]
    until(lambda: daemon.stats()["queues"]["mid"] == 3)
    jobs.append(other.submit(X, timeout_ms=60_000))
    until(lambda: daemon.stats()["queues"]["mid"] == 4)
    blocker.cancel()
    assert all(job.result() for job in jobs)
    stats = daemon.stats()
    names = {app["id"]: app["name"] for app in stats["apps"]}
    assert "".join(names[row["app"]] for row in stats["requests"][3::-1]) == order


def test_to_save_power_idle_workers_exit_and_come_back_on_demand(serve):
    daemon = serve(power="save")
    add = devices.load(daemon.connect(), "add", "core")
    until(lambda: not (stats := daemon.stats())["workers"] and not daemon.strays(stats))
    assert [add.run(X, priority=level)[0][0] for level in ("low", "high")] == [1, 1]
    assert [worker["priority"] for worker in daemon.stats()["workers"]] == ["high", "low"]
    until(lambda: not daemon.stats()["workers"])


def test_with_boost_a_high_worker_polls_but_only_on_a_free_core(serve):
    daemon = serve(power="boost")
    work = devices.load(daemon.connect(), "work", "core", priority="low")
    (high,) = (
        psutil.Process(w["pid"]) for w in daemon.stats()["workers"] if w["priority"] == "high"
    )

    def polls():
        used = sum(high.cpu_times()[:2])
        return until(lambda: sum(high.cpu_times()[:2]) > used + 0.05)

    assert polls()
    job = daemon.start_endless(work)
    until(lambda: high.status() == psutil.STATUS_SLEEPING)
    assert work.run(*models.QUICK, priority="high")[0].shape == (4,)
    until(lambda: high.status() == psutil.STATUS_SLEEPING)
    job.cancel()
    assert work.run(*FINITE)[0].shape == (384,) and polls()
