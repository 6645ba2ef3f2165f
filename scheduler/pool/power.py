"""What becomes of the workers and the cores that no request wants."""

from __future__ import annotations

from collections.abc import Sequence

from trilane.runtime.constraints import Priority
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.pool.lanes import Lanes
from trilane.scheduler.pool.warmup import Warming
from trilane.scheduler.pool.worker import Worker

IDLE_S = 2.0


class Balanced:
    """Free cores warm models. Otherwise workers sleep."""

    def __init__(self, loop: Loop, lanes: Lanes, warming: Warming) -> None:
        self._loop, self._lanes, self._warming = loop, lanes, warming

    def begin(self) -> None:
        """The daemon is ready."""

    def tend(self, free_cores: Sequence[int]) -> None:
        self._warming.tend(free_cores)


class Save(Balanced):
    """A worker exits once two looks, ``IDLE_S`` apart, find that it has had nothing to do."""

    _seen: dict[Worker, int] | None = None

    def begin(self) -> None:
        self._lanes.least = 0

    def tend(self, free_cores: Sequence[int]) -> None:
        super().tend(free_cores)
        if self._seen is None and not self._lanes.least and any(self._lanes):
            self._seen = {worker: worker.last_ticket for worker in self._lanes if worker.idle}
            self._loop.call_later(IDLE_S, self._look_again)

    def _look_again(self) -> None:
        seen, self._seen = self._seen or {}, None
        for worker in list(self._lanes):
            if worker.idle and seen.get(worker) == worker.last_ticket:
                self._lanes.retire(worker)


class Boost(Balanced):
    """An idle HIGH worker polls on each core that has nothing else to do."""

    def tend(self, free_cores: Sequence[int]) -> None:
        super().tend(free_cores)
        cores = {core for core in free_cores if core not in self._warming.cores}
        idle = [
            worker for worker in self._lanes.lane(Priority.HIGH) if worker.idle and worker.ready
        ]
        for worker in sorted(idle, key=lambda worker: worker.pinned_to not in cores):
            core = worker.pinned_to if worker.pinned_to in cores else min(cores, default=None)
            cores -= {core}
            worker.poll_on(core)


POWER_MODES = {"save": Save, "balanced": Balanced, "boost": Boost}
