"""What the benchmarks of memory share: using every worker, and adding up the daemon's PSS."""

from __future__ import annotations

from concurrent.futures import wait

import psutil

import trilane
from tests.support.daemon import Daemon

MB = 10**6
_MOST_TRIES = 1000
_BUSY_S = 0.025  # more than two of the clock ticks in which processor time is counted


def pss_mb(daemon: Daemon) -> float:
    daemon.settled()
    return sum(process.memory_full_info().pss for process in daemon.processes()) / MB


def run_everywhere(daemon: Daemon, model: trilane.Model, inputs: object) -> None:
    """Run the model in each worker of each lane."""
    for priority in trilane.Priority:
        _run_in_lane(daemon, model, inputs, priority)


def _run_in_lane(
    daemon: Daemon, model: trilane.Model, inputs: object, priority: trilane.Priority
) -> None:
    """Send a request for each worker at once, until each has spent time on them.

    Once may not do, since a quick request can be over before the next one comes.
    """
    rows = (row for row in daemon.settled()["workers"] if row["priority"] == priority.name.lower())
    workers = [psutil.Process(row["pid"]) for row in rows]
    before_s = {worker: _cpu_s(worker) for worker in workers}
    for _ in range(_MOST_TRIES):
        for job in wait([model.submit(inputs, priority=priority) for _ in workers]).done:
            job.result()
        if all(_cpu_s(worker) - before_s[worker] > _BUSY_S for worker in workers):
            return
    raise RuntimeError(f"a {priority.name} worker never ran {model.name!r}")


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
