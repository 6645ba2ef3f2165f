"""Warm-ups on an accelerator: which model each slot prepares next, and when a load may return."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from trilane.runtime.constraints import Priority
from trilane.scheduler.pool.events import Announce, Reference, WarmUpWanted
from trilane.scheduler.pool.models import Model
from trilane.scheduler.pool.warmup import STARVED_S
from trilane.scheduler.pool.worker import STARTING, SlotWorker


class Want(NamedTuple):
    """A model, and the priority at which its warm-ups wait for slots."""

    model: Model
    priority: Priority


class SlotWarmUps:
    """Keeps every model of one accelerator loaded and tried in each of its slots."""

    def __init__(self) -> None:
        self._wants: dict[Reference, Want] = {}
        self._unannounced: dict[Reference, bool] = {}
        """Whether each reference whose client waits is *awaited*, and so hears if it stays cold."""
        self.alarm = math.inf
        """When those will have had no slot for too long."""

    def add(self, wanted: WarmUpWanted, model: Model) -> None:
        """Take a new reference. It gives a model that has failed to load another try."""
        lowest = Priority.MID if wanted.is_awaited and not wanted.lanes else Priority.LOW
        self._wants[wanted.reference] = Want(model, max(wanted.lanes, default=lowest))
        self._unannounced[wanted.reference] = wanted.is_awaited
        model.failed_loads = 0

    def remove(self, reference: Reference) -> None:
        self._wants.pop(reference, None)
        self._unannounced.pop(reference, None)

    def next_for(self, worker: SlotWorker | None) -> Want | None:
        """Return the highest, oldest want that a slot has yet to meet."""
        wants = (want for want in self._wants.values() if not want.model.failed_loads)
        cold = (want for want in wants if not (worker and worker.is_warm(want.model)))
        return max(cold, key=lambda want: want.priority, default=None)

    def are_done(self, workers: Iterable[SlotWorker | None]) -> bool:
        return not self._unannounced and not any(map(self.next_for, workers))

    def announcements(
        self, workers: Collection[SlotWorker], is_progressing: bool, now: float
    ) -> list[Announce]:
        """Answer each client whose model fails in some slot, or is as warm as it can get for now.

        One whose model no slot has opened yet waits a while, since only that shows a failure.
        """
        due = []
        self.alarm = math.inf if is_progressing else min(self.alarm, now + STARVED_S)
        for reference, is_awaited in list(self._unannounced.items()):
            model = self._wants[reference].model
            is_open = any(model.id in worker.models for worker in workers)
            is_warm = any(worker.is_warm(model) for worker in workers)
            is_preparing = any(w.preparing is model or w.state is STARTING for w in workers)
            if model.failed_loads:
                due.append(Announce(reference, model.last_failure))
            elif is_warm and not is_preparing:
                due.append(Announce(reference))
            elif self.alarm <= now:
                due.append(Announce(reference, is_cold=is_awaited and not is_open))
        for announce in due:
            del self._unannounced[announce.reference]
        if not self._unannounced:
            self.alarm = math.inf
        return due
