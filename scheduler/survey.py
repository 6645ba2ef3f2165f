"""The survey: finding out which cores other programs keep busy, and which workers are blocked."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trilane.scheduler.cores import Cores
from trilane.scheduler.dispatcher import Event
from trilane.scheduler.host import usage
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.policy.events import Crowded
from trilane.scheduler.pool.events import Blocked
from trilane.scheduler.pool.lanes import Lanes
from trilane.scheduler.pool.worker import Worker
from trilane.scheduler.processes.workers import WorkerProcesses

_PERIOD_S = 0.01
"""A survey comes this long after work begins, and then this often until it has ended."""
_STALE_S, _SOON_S = 0.2, 0.001
"""If the last survey is stale, the next comes soon. Each costs a running request up to 0.2 ms."""
_BRISK_S, _BRISK_PERIOD_S = 0.001, 0.1
"""While all tasks are this short, nothing is holding them up, and surveys are this far apart."""
_HELPED_S = 0.03
"""The same holds up to this length while helpers work, since a survey would hold them up."""
_MAX_DUTY = 0.02
"""Where a survey is slow, as with many cores, it comes less often, to take only this share."""
_STALLED = 0.1
"""A worker that used less than this share of its core was either starved or blocked."""
_WINDOW_S = 0.04
"""A CPU's idle time is counted coarsely, so it says nothing about a shorter time than this."""


class _Sample(NamedTuple):
    """One look at a worker. ``since`` tells one task, and one turn on a core, from the next."""

    times: usage.Times
    core: int
    since: float


@dataclass
class _Window:
    """What has happened on one core since it was last judged."""

    began: float = 0.0
    idle_s: Sequence[float] = ()
    run_s: float = 0.0
    wait_s: float = 0.0
    helped_s: float = 0.0

    def is_crowded(self, idle_s: Sequence[float], now: float) -> bool | None:
        """Judge by how long our workers had to wait, or if they hardly used it by its idle time."""
        length_s, wanted_s = now - self.began, self.run_s + self.wait_s
        if wanted_s > max(_PERIOD_S / 2, length_s / 5):
            return self.wait_s > 0.3 * wanted_s
        if length_s < _WINDOW_S:
            return None
        left_s, gains = length_s - self.helped_s, map(operator.sub, idle_s, self.idle_s)
        return left_s > length_s / 3 and any(gain_s < left_s / 2 for gain_s in gains)


class Survey:
    """Samples the kernel's statistics while workers are busy, and reports them as events."""

    def __init__(
        self,
        loop: Loop,
        cpus: Mapping[int, Sequence[int]],
        cores: Cores,
        lanes: Lanes,
        processes: WorkerProcesses,
        notify: Callable[[Event], None],
    ) -> None:
        self._loop, self._cpus, self._cores, self._lanes = loop, cpus, cores, lanes
        self._processes, self._notify = processes.by_id, notify
        self._loans = processes.loans
        self._windows = {core: _Window() for core in cpus}
        self._samples: dict[int, _Sample] = {}
        self._helped_s = 0.0
        """How long all helpers have run since the last survey, on whichever cores."""
        self._blocked: frozenset[int] = frozenset()
        self._taken_at, self._period_s = 0.0, _PERIOD_S
        self.is_off = True
        self.turn_on()

    def turn_on(self) -> None:
        if self.is_off and (self._cores.count > 1 or self._may_lend()):
            self.is_off = False
            is_stale = time.monotonic() - self._taken_at > _STALE_S
            self._loop.call_later(_SOON_S if is_stale else self._period_s, self._take)

    def _may_lend(self) -> bool:
        """Whether a blocked worker's core could change hands: all that one core asks of us."""
        for worker in self._lanes.by_id.values():
            if worker.could_resume:
                return True
        return bool(self._blocked)

    def _take(self) -> None:
        now, cpu_time, cores = time.monotonic(), time.thread_time(), self._cores
        if now < self._taken_at + _BRISK_PERIOD_S and not self._blocked and self._is_brisk(now):
            self._loop.call_later(self._period_s, self._take)
            return
        # A burst sleeps between its runs, and keeps its core all the same.
        working = (worker for worker in self._lanes if worker.is_busy or worker.request)
        busy = [worker for worker in working if not self._processes[worker.id].is_in_burst]
        blocked = frozenset(self._look_at_workers(now)).intersection(w.id for w in busy)
        crowded = self._judge_cores(now) if cores.count > 1 else cores.crowded
        self._taken_at, self.is_off = now, True
        self._period_s = max(_PERIOD_S, (time.thread_time() - cpu_time) / _MAX_DUTY)
        if crowded or cores.crowded or cores.differ_in_speed:
            self._notify(Crowded(crowded))
        if blocked or self._blocked:
            self._blocked = blocked
            self._notify(Blocked(blocked))
        if any(worker.core is not None for worker in busy):
            self.turn_on()

    def _is_brisk(self, now: float) -> bool:
        """Whether short requests are following each other, and no work has lasted any longer."""
        since = now - (_HELPED_S if self._cores.helpers else _BRISK_S)
        running = (worker for worker in self._lanes if worker.is_busy and worker.core is not None)
        return all(w.since > since for w in running) and any(w.since > since for w in self._lanes)

    def _look_at_workers(self, now: float) -> list[int]:
        """Add each worker's time to its core's window, and return the ids of the blocked ones."""
        blocked, before = [], self._samples
        self._samples = {}
        for worker in self._lanes:
            last, pid = before.get(worker.id), self._processes[worker.id].pid
            if last and worker.core is None and worker.since == last.since:
                self._samples[worker.id] = last  # It has not worked since.
            elif pid and worker.pinned_to is not None and (times := usage.times_of(pid)):
                sample = self._samples[worker.id] = _Sample(times, worker.pinned_to, worker.since)
                self._helped_s += times.others_s - last.times.others_s if last else 0
                if last and last.core == sample.core and self._account(worker, pid, last, now):
                    blocked.append(worker.id)
        return blocked

    def _account(self, worker: Worker, pid: int, last: _Sample, now: float) -> bool:
        """Count what a worker did since its last sample, and return whether it is blocked."""
        core, times = last.core, self._samples[worker.id].times
        run_s, wait_s = times.run_s - last.times.run_s, times.wait_s - last.times.wait_s
        elapsed_s = now - self._taken_at
        stalled = worker.is_busy and worker.since == last.since and run_s < _STALLED * elapsed_s
        is_blocked = False
        if stalled and usage.is_runnable(pid):
            wait_s = elapsed_s
        elif stalled and not (is_blocked := usage.is_asleep(pid)):
            run_s = elapsed_s  # Another of its threads, or a subprocess, does the work.
        if core not in self._cores.loans or core not in self._cores.holders:  # Or we crowd it.
            self._windows[core].run_s += run_s
            self._windows[core].wait_s += min(wait_s, elapsed_s)
        return is_blocked

    def _judge_cores(self, now: float) -> frozenset[int]:
        crowded, idle_times = set(self._cores.crowded), usage.idle_times()
        lent_s = self._loans.take_lent_times(now)
        used = min(max(self._helped_s / (sum(lent_s.values()) or 1), 0), 1)
        self._helped_s = 0.0
        for core, cpus in self._cpus.items():
            self._windows[core].helped_s += used * lent_s.get(core, 0)
            idle_s = [idle_times[cpu] for cpu in cpus if cpu in idle_times]
            if (verdict := self._windows[core].is_crowded(idle_s, now)) is not None:
                self._windows[core] = _Window(now, idle_s)
                (crowded.add if verdict else crowded.discard)(core)
        return frozenset(crowded)
