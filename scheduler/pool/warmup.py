"""Warm-ups: preparing models ahead of their requests, on cores that no request wants."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from trilane.runtime.constraints import Priority
from trilane.scheduler.cores import Cores
from trilane.scheduler.pool.events import Announce, Reference
from trilane.scheduler.pool.lanes import Lanes
from trilane.scheduler.pool.worker import STARTING, Model, Worker

MAX_FAILED_LOADS = 3
"""After so many in a row, only a request makes a worker load that model."""


class Target(NamedTuple):
    """A model, and the lanes in which a client wants it warm."""

    model: Model
    lanes: tuple[Priority, ...]


class WarmUps:
    """Keeps each model loaded in every worker of the lanes that want it, replacements included."""

    def __init__(self, cores: Cores, lanes: Lanes) -> None:
        self._cores, self._lanes = cores, lanes
        self._targets: dict[Reference, Target] = {}
        self._unannounced: dict[Reference, Target] = {}

    @property
    def unfinished(self) -> bool:
        return any(worker.preparing for worker in self._lanes) or any(self._all_cold())

    def add(self, reference: Reference, target: Target) -> None:
        self._targets[reference] = self._unannounced[reference] = target

    def remove(self, reference: Reference) -> None:
        self._targets.pop(reference, None)
        self._unannounced.pop(reference, None)

    def wants(self, model: Model, lane: Priority) -> bool:
        return any(t.model is model and lane in t.lanes for t in self._targets.values())

    def borrow_cores(self, now: float) -> None:
        """Put spare cores to use: first for suspended preparations, then for new ones."""
        for core in self._cores.spare():
            suspended = (w for w in self._lanes if w.preparing and w.core is None and not w.request)
            unused = ((w, model) for w, model in self._all_cold() if w.is_unused)
            worker, model = next(((w, None) for w in suspended), None) or next(unused, (None, None))
            if worker is None:
                return
            self._cores.lend(core, worker.id)
            worker.place(core, now)
            if model is not None:
                worker.load(model, now)

    def announcements(self) -> list[Announce]:
        """Answer each client whose model is warm, or whose warm-up cannot go on for now."""
        due = [ref for ref, target in self._unannounced.items() if not self._progresses(target)]
        for reference in due:
            del self._unannounced[reference]
        return [Announce(reference) for reference in due]

    def _progresses(self, target: Target) -> bool:
        """Whether a warm-up has a core, or could have one as soon as a worker has started."""
        borrowers = map(self._lanes.by_id.__getitem__, self._cores.loans.values())
        if any(w.preparing is target.model and w.lane in target.lanes for w in borrowers):
            return True
        return bool(self._cores.spare()) and any(
            worker.state is STARTING and worker.lane not in self._lanes.crash_looping
            for worker in self._cold(target)
        )

    def _all_cold(self) -> Iterator[tuple[Worker, Model]]:
        """Yield the warm-ups that are wanted, the newest first, since its client may be waiting."""
        for target in reversed(self._targets.values()):
            for worker in self._cold(target):
                yield worker, target.model

    def _cold(self, target: Target) -> Iterator[Worker]:
        if target.model.failed_loads < MAX_FAILED_LOADS:
            for worker in self._lanes:
                if worker.lane in target.lanes and target.model.id not in worker.models:
                    yield worker
