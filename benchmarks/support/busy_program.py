"""A program that keeps one core busy, and the core to put it on."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import trilane
from benchmarks.support.windows import pinned


def core_used_by(client: trilane.Client, action: Callable[[], object]) -> int:
    """Return the ``last_core`` of the worker that computed most during the action."""
    before = {worker["pid"]: _cpu_ns(worker["pid"]) for worker in client.stats()["workers"]}
    action()
    workers = [worker for worker in client.stats()["workers"] if worker["last_core"] is not None]
    busiest = max(workers, key=lambda worker: _cpu_ns(worker["pid"]) - before.get(worker["pid"], 0))
    return int(busiest["last_core"])


def _cpu_ns(pid: int | None) -> int:
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])
    return 0


def keep_busy(cpu: int, go_on: Callable[[], bool]) -> float:
    """Compute on that CPU for as long as ``go_on`` says, and return the share of it that we got."""
    with pinned([cpu]):
        started, cpu_before = time.monotonic(), time.thread_time()
        while go_on():
            sum(range(50_000))
        return (time.thread_time() - cpu_before) / (time.monotonic() - started)
