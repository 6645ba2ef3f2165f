"""What the kernel says of how CPUs and processes spend their time."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from trilane.runtime.system import linux

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")


class Times(NamedTuple):
    """How long a process's main thread has run, and has waited for a CPU, and its others have run.

    A run is added every few milliseconds, and a wait only when it ends.
    """

    run_s: float
    wait_s: float
    others_s: float


def idle_times(stat: str = "/proc/stat") -> dict[int, float]:
    """Return how long each CPU has been idle, to a hundredth of a second."""
    rows = (line.split() for line in _read(stat).split(b"\nintr")[0].splitlines()[1:])
    return {
        int(row[0][3:]): (int(row[4]) + int(row[5])) * _TICK_S
        for row in rows
        if row[0].startswith(b"cpu")
    }


def times_of(pid: int) -> Times | None:
    """Return ``None`` if the process has gone, or the kernel keeps no such statistics."""
    try:
        all_s = time.clock_gettime(~pid << 3 | 2)  # This is what clock_getcpuclockid would give.
        run_ns, wait_ns, _ = map(int, _read(f"/proc/{pid}/schedstat").split())
    except (OSError, ValueError):
        return None
    return Times(run_ns / 1e9, wait_ns / 1e9, all_s - run_ns / 1e9)


def is_runnable(thread: int) -> bool:
    """Whether a thread is running, or would be if it got a CPU."""
    return _read(f"/proc/{thread}/task/{thread}/stat").rpartition(b") ")[2].startswith(b"R")


def is_asleep(pid: int) -> bool:
    """Whether neither a process nor anything that it has spawned wants a CPU."""
    return not any(map(is_runnable, linux.tasks_of(pid)))


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(100_000)
    except OSError:
        return b""
