"""What can happen to one open request: it loses its core, waits, is woken, and ends."""

from __future__ import annotations

import math

from msgspec.structs import replace

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.runtime.protocol.records import Failure
from trilane.scheduler.cores import Cores
from trilane.scheduler.policy import events
from trilane.scheduler.policy.backlog import (
    PAUSED,
    PENDING,
    READER,
    RUNNING,
    SUSPENDED,
    Backlog,
    Entry,
)
from trilane.scheduler.policy.events import Action, Report
from trilane.scheduler.policy.helpers import Helpers

INTERRUPT_GRACE_S = 0.015
"""How long an interrupted request may take to end before it is killed or abandoned."""

FINISHED, TIMED_OUT = RequestStatus.FINISHED, RequestStatus.TIMED_OUT
CANCELLED = RequestStatus.CANCELLED


class Lifecycle:
    """The open requests, and the steps that change one. ``Scheduler`` decides when to take each."""

    def __init__(self, cores: Cores, order: str) -> None:
        self._cores = cores
        self._entries: dict[int, Entry] = {}
        self._started: dict[int, Entry] = {}
        self._backlogs = [Backlog(order, self._entries) for _ in Priority]
        self._waiting = 0
        """How many requests are in line for a core."""
        self.alarm = math.inf
        """``Ticked`` is due at this time. It may be early, if its request has ended since."""
        self._actions: list[Action] = []
        low = self._backlogs[Priority.LOW]
        self.helpers = Helpers(
            cores, self._entries, low, lambda lend: self._actions.append(lend), self._preempt
        )

    def _preempt(self, victim: Entry, newcomer: Entry, now: float) -> None:
        if victim.pending_outcome is not None:
            self._kill(victim, victim.pending_outcome, now)
            return
        self._leave_core(victim, now)
        victim.backlog.put(victim, SUSPENDED)
        self._waiting += 1
        victim.timings.preemptions += 1
        newcomer.timings.preemptions_caused += 1
        self._actions.append(events.Suspend(victim.request.id))

    def _leave_core(self, entry: Entry, now: float) -> None:
        if self.helpers.wishers:
            self.helpers.core_left(entry, False, now)
        self._cores.give_back(entry.core)
        entry.move(PAUSED, now)
        entry.backlog.running -= 1

    def _dequeue(self, entry: Entry) -> None:
        entry.backlog.remove(entry)
        self._waiting -= 1

    # How it waits for its calls and its reader.

    def _wait(self, entry: Entry, cause: int, now: float) -> None:
        if not entry.awaited:
            if entry.status is RUNNING:
                self._leave_core(entry, now)
            else:
                self._dequeue(entry)
                entry.move(PAUSED, now)
            self._actions.append(events.Wait(entry.request.id))
        entry.awaited |= {cause}

    def _wake(self, entry: Entry, cause: int, now: float) -> None:
        """End one cause of a request's waiting. After the last, it is next in line for a core."""
        if entry.awaited == {cause}:
            entry.move(PAUSED, now)
            entry.backlog.put(entry, SUSPENDED)
            self._waiting += 1
            self._actions.append(events.Wake(entry.request.id))
        entry.awaited -= {cause}

    def _renew(self, entry: Entry, deadline: float, now: float) -> None:
        """Give a generator its next deadline. Its kind is measured by its first result."""
        entry.request = replace(entry.request, deadline=deadline)
        self.alarm = min(self.alarm, deadline)
        if entry.estimate is not None:
            entry.move(entry.status, now)
            entry.measure(FINISHED, now)

    # How it ends.

    def _stop(self, entry: Entry, outcome: RequestStatus, now: float) -> None:
        """End a request early: at once, unless it is running and may yet end by itself."""
        if entry.status is PENDING:
            self._end(entry, outcome, now)
        elif entry.status is PAUSED:
            self._kill(entry, outcome, now)
        elif entry.pending_outcome is None:
            entry.pending_outcome, entry.kill_at = outcome, now + INTERRUPT_GRACE_S
            self.alarm = min(self.alarm, entry.kill_at)
            self._actions.append(events.Interrupt(entry.request.id))

    def _kill(self, entry: Entry, outcome: RequestStatus, now: float) -> None:
        self._actions.append(events.Kill(entry.request.id))
        self._end(entry, outcome, now)

    def _end(
        self, entry: Entry, status: RequestStatus, now: float, failure: Failure | None = None
    ) -> None:
        request, backlog, timings = entry.request, entry.backlog, entry.timings
        if self.helpers.wishers:
            self.helpers.core_left(entry, True, now)
        if entry.status is RUNNING:
            self._cores.give_back(entry.core)
            backlog.running -= 1
        elif entry.tier is not None:
            self._dequeue(entry)
        entry.move(entry.pending_outcome or status, now)
        if not self._started.pop(request.id, None):
            backlog.deadlines.discard(request.id)
        elif entry.estimate is not None:
            entry.measure(entry.status, now)
        backlog.order.ended(request, timings.run_s + timings.helper_s)
        del self._entries[request.id]
        if not request.parent:
            backlog.forget(request)
        else:
            backlog.calls -= 1
        if not self._entries:
            self.alarm = math.inf
        self._actions.append(Report(request.id, entry.status, None, timings, failure))
        if request.parent and (parent := self._started.get(request.parent)):
            self._wake(parent, request.id, now)
        if entry.awaited:
            self._stop_calls(entry, now)

    def _stop_calls(self, parent: Entry, now: float) -> None:
        outcome = TIMED_OUT if parent.status is TIMED_OUT else CANCELLED
        for call in sorted(parent.awaited - {READER}):
            self._stop(self._entries[call], outcome, now)
