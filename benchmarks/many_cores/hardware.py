"""Simulated time, and the CPUs that the workers, the broker and the clients share."""

from __future__ import annotations

import heapq
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

_TRIES = 4
"""How many CPUs a thread that wakes looks at, among the idle ones and then among all."""


class Clock:
    def __init__(self) -> None:
        self.now = 1.0
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._order = itertools.count()

    def at(self, moment: float, action: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._agenda, (moment, next(self._order), action, arguments))

    def advance(self, seconds: float) -> None:
        end = self.now + seconds
        while self._agenda and self._agenda[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        self.now = end


@dataclass(eq=False)
class Task:
    """Work that is pinned to some CPUs, or is suspended if it has none."""

    left_s: float
    """On one CPU, as of ``since``."""
    on_end: Callable[[], None]
    cpus: tuple[int, ...] = ()
    speed: float = 1.0
    since: float = 0.0
    placements: int = 0

    @property
    def ends_at(self) -> float:
        return self.since + self.left_s / self.speed


class Cpus:
    """Workers are pinned. The broker and the clients take an idle CPU, or else delay a worker."""

    def __init__(self, clock: Clock, count: int) -> None:
        self._clock, self._count = clock, count
        self._tasks: dict[int, Task] = {}
        self._idle = dict.fromkeys(range(count))
        self._taken_until = [0.0] * count
        self._chance = random.Random(0)

    def spend(self, seconds: float, cpu: int | None = None) -> tuple[float, int]:
        """Have an unpinned thread compute. Return when it ends, and on which CPU."""
        now, taken_until = self._clock.now, self._taken_until
        if cpu not in self._idle or taken_until[cpu] > now:
            some = [] if cpu is None else [cpu]
            some += itertools.islice(self._idle, _TRIES)
            some += (self._chance.randrange(self._count) for _ in range(_TRIES))
            cpu = min(some, key=lambda c: (max(taken_until[c], now), c not in self._idle))
        taken_until[cpu] = max(taken_until[cpu], now) + seconds
        if task := self._tasks.get(cpu):
            task.left_s += seconds * task.speed / len(task.cpus)
        return taken_until[cpu], cpu

    def place(self, task: Task, cpus: tuple[int, ...], speed: float = 1.0) -> None:
        now = self._clock.now
        if task.cpus:
            task.left_s -= max(now - task.since, 0) * task.speed
        for cpu in task.cpus:
            if self._tasks.get(cpu) is task:
                del self._tasks[cpu]
                self._idle[cpu] = None
        for cpu in cpus:
            self._tasks[cpu] = task
            self._idle.pop(cpu, None)
        is_there = cpus[:1] == task.cpus[:1]
        task.since = max(now, task.since if is_there or not cpus else self._taken_until[cpus[0]])
        task.cpus, task.speed, task.placements = cpus, speed, task.placements + 1
        if cpus:
            self._clock.at(max(task.ends_at, now), self._look_at, task, task.placements)

    def _look_at(self, task: Task, placements: int) -> None:
        if placements != task.placements:
            return
        if task.ends_at > self._clock.now:
            self._clock.at(task.ends_at, self._look_at, task, placements)
        else:
            self.place(task, ())
            task.on_end()
