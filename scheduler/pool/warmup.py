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
        """Put free cores to use: first for suspended preparations, then for new ones."""
        for core, (worker, model) in zip(self._cores.lendable(), self._borrowers(), strict=False):
            self._cores.lend(core, worker.id)
            worker.place(core, now)
            if worker.is_unused:
                worker.load(model, now)

    def announcements(self) -> list[Announce]:
        """Answer each client whose model is warm, or whose warm-up cannot go on for now."""
        due = [ref for ref, target in self._unannounced.items() if not self._progresses(target)]
        for reference in due:
            del self._unannounced[reference]
        return [Announce(reference) for reference in due]

    def _borrowers(self) -> Iterator[tuple[Worker, Model]]:
        """Yield each worker that wants a core, and its model. One that has begun is passed over."""
        for worker in self._lanes:
            if worker.preparing and worker.core is None and not worker.request:
                yield worker, worker.preparing
        yield from ((worker, model) for worker, model in self._all_cold() if worker.is_unused)

    def _progresses(self, target: Target) -> bool:
        """Whether a warm-up has a core, or could have one as soon as a worker has started."""
        on_loan = map(self._lanes.by_id.__getitem__, self._cores.loans.values())
        if any(w.preparing is target.model and w.lane in target.lanes for w in on_loan):
            return True
        return bool(self._cores.lendable()) and any(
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
