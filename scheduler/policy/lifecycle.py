"""What can happen to one open request: it joins a batch, loses its core, waits, and ends."""

from __future__ import annotations

import math

from msgspec.structs import replace

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.scheduler.cores import Cores
from trilane.scheduler.policy import events
from trilane.scheduler.policy.backlog import Backlog
from trilane.scheduler.policy.events import Action, Report, Timings
from trilane.scheduler.policy.helpers import Helpers
from trilane.scheduler.policy.line import (
    PAUSED,
    PENDING,
    READER,
    RUNNING,
    SUSPENDED,
    Batch,
    Entry,
    Line,
)

INTERRUPT_GRACE_S = 0.015
"""How long an interrupted request may take to end before it is killed or abandoned."""
BATCH_PATIENCE_S = 2.0
"""A batch that has lost a member is looked at this often, since that one's input may hang it."""

FINISHED, TIMED_OUT = RequestStatus.FINISHED, RequestStatus.TIMED_OUT
CANCELLED, FAILED = RequestStatus.CANCELLED, RequestStatus.FAILED


class Lifecycle:
    """The open requests, and the steps that change one. ``Scheduler`` decides when to take each."""

    def __init__(self, cores: Cores, order: str) -> None:
        self._cores = cores
        self._entries: dict[int, Entry] = {}
        self._started: dict[int, Entry] = {}
        self._backlogs = [Backlog(self._entries) for _ in Priority]
        self._lines = [Line(order, self._entries) for _ in Priority]
        self._callers: dict[int, Entry] = {}
        """The requests that wait for calls."""
        self._waiting = 0
        """How many requests are in line for a core."""
        self.alarm = math.inf
        """``Ticked`` is due at this time. It may be early, if its request has ended since."""
        self._actions: list[Action] = []
        low = self._lines[Priority.LOW]
        self.helpers = Helpers(
            cores, self._entries, low, lambda lend: self._actions.append(lend), self._preempt
        )

    def _preempt(self, victim: Entry, newcomer: Entry, now: float) -> None:
        if victim.pending_outcome is not None:
            self._kill(victim, victim.pending_outcome, now)
            return
        self._leave_core(victim, now)
        victim.line.put(victim, SUSPENDED)
        self._waiting += 1
        victim.timings.preemptions += 1
        newcomer.timings.preemptions_caused += 1
        self._actions.append(events.Suspend(victim.request.id))

    def _leave_core(self, entry: Entry, now: float) -> None:
        if self.helpers.wishers:
            self.helpers.core_left(entry, False, now)
        self._cores.give_back(entry.core)
        entry.move(PAUSED, now)
        entry.line.running -= 1

    def _enqueue(self, entry: Entry) -> None:
        entry.line.add(entry)
        self._waiting += entry.line.slots is None

    def _dequeue(self, entry: Entry) -> None:
        entry.line.remove(entry)
        self._waiting -= entry.line.slots is None

    # How it is a member of a batch.

    def _join(self, members: list[Entry], now: float) -> Batch:
        """Make a batch of requests that have left the queue, and return it, yet to start."""
        first = members[0]
        request = replace(first.request, id=first.request.id + 1, client=0, is_batch=True)
        request.submitted_at, request.deadline = now, math.inf
        request.parent, request.inputs, request.rows = 0, (), None
        timings = Timings(cores=first.timings.cores, batch_size=len(members))
        batch = self._entries[request.id] = Batch(request, first.line, timings, now)
        first.line.order.started(first.request)  # The others have not waited for a turn.
        for member in members:
            batch.members[member.request.id] = self._started[member.request.id] = member
            member.batch = batch
            member.move(RUNNING, now)
        self._actions.append(events.Join(request.id, tuple(batch.members)))
        return batch

    def _stop_member(self, entry: Entry, batch: Batch, outcome: RequestStatus, now: float) -> None:
        """End a member at once, unless it is the last or its buffers may be being written."""
        if batch.is_delivering or len(batch.members) == 1:
            entry.pending_outcome = entry.pending_outcome or outcome
            self._stop(batch, entry.pending_outcome, now)
            return
        self._end(entry, outcome, now)
        if batch.allowed_s == math.inf:
            spent_s = _spent_s(batch, now)
            batch.allowed_s = spent_s + max(spent_s, BATCH_PATIENCE_S / 2)
            self._renew(batch, now + BATCH_PATIENCE_S, now)

    def _expire(self, entry: Entry, now: float) -> None:
        """Act on a started request's deadline. A batch's is only the time to look at it."""
        if isinstance(entry, Batch) and _spent_s(entry, now) < entry.allowed_s:
            self._renew(entry, now + BATCH_PATIENCE_S, now)
        else:
            self._stop(entry, TIMED_OUT, now)

    def _settle(self, batch: Batch, event: events.RequestEvent | None, now: float) -> None:
        """End the members of a batch that has ended, or queue them again."""
        delivered = event.delivered if isinstance(event, events.Finished) else ()
        is_shared = isinstance(event, events.Failed) and not event.is_crash
        members = list(batch.members.values())
        for member in members:
            if not (is_shared or member.pending_outcome or member.request.id in delivered):
                self._requeue(member, batch)
        for member in members:
            if member.batch is batch:
                self._end(member, FAILED if is_shared else FINISHED, now, event)

    def _requeue(self, entry: Entry, batch: Batch) -> None:
        """Take a member back to its queue. It will run alone, unless it only lacked room.

        Its time in the batch counts as spent in the queue.
        """
        rows, count = entry.request.rows, batch.left_out.get(entry.request.id)
        rows = replace(rows, count=count) if rows and count else None
        request = entry.request = replace(entry.request, rows=rows)
        del batch.members[request.id], self._started[request.id]
        entry.batch, entry.status = None, PENDING
        self._enqueue(entry)
        if request.deadline < math.inf:
            self._backlogs[request.priority].deadlines.put(request.id, request.deadline)
        self._actions.append(events.Requeue(request.id))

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
        if cause != READER:
            self._callers[entry.request.id] = entry

    def _wake(self, entry: Entry, cause: int, now: float) -> None:
        """End one cause of a request's waiting. After the last, it is next in line for a core."""
        if entry.awaited == {cause}:
            entry.move(PAUSED, now)
            entry.line.put(entry, SUSPENDED)
            self._waiting += 1
            self._actions.append(events.Wake(entry.request.id))
        entry.awaited -= {cause}
        if entry.awaited <= {READER}:
            self._callers.pop(entry.request.id, None)

    def _renew(self, entry: Entry, deadline: float, now: float) -> None:
        """Give a generator or a batch its next deadline. A generator's first result is measured."""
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
        elif entry.batch is not None:
            self._stop_member(entry, entry.batch, outcome, now)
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
        self,
        entry: Entry,
        status: RequestStatus,
        now: float,
        event: events.RequestEvent | None = None,
    ) -> None:
        """Report a request's outcome. ``event`` is what its worker said, if that has ended it."""
        request, line = entry.request, entry.line
        self._vacate(entry, now)
        entry.move(entry.pending_outcome or status, now)
        timings, backlog = entry.timings, self._backlogs[request.priority]
        if not self._started.pop(request.id, None):
            backlog.deadlines.discard(request.id)
        elif entry.estimate is not None:
            entry.measure(entry.status, now)
        del self._entries[request.id]
        if not self._entries:
            self.alarm = math.inf
        failure = event.failure if type(event) is events.Failed else None
        self._actions.append(Report(request.id, entry.status, None, timings, failure))
        if type(entry) is Batch:
            self._settle(entry, event, now)
        else:
            line.order.ended(request, (timings.run_s + timings.helper_s) / timings.batch_size)
            if not request.parent:
                backlog.forget(request)
            else:
                backlog.calls -= 1
                if parent := self._started.get(request.parent):
                    self._wake(parent, request.id, now)
        if entry.awaited:
            self._callers.pop(request.id, None)
            self._stop_calls(entry, now)

    def _vacate(self, entry: Entry, now: float) -> None:
        """Take a request that ends from its batch, its queue, its core or its slot."""
        line = entry.line
        if entry.batch is not None:
            del entry.batch.members[entry.request.id]
            entry.timings, entry.since, entry.batch = entry.timings_at(now), now, None
            return
        if self.helpers.wishers and line.slots is None:
            self.helpers.core_left(entry, True, now)
        if entry.tier is not None:
            self._dequeue(entry)
        elif entry.status is RUNNING:
            line.running -= 1
            if line.slots is None:
                self._cores.give_back(entry.core)
            else:
                del line.slots.holders[entry.core]

    def _stop_calls(self, parent: Entry, now: float) -> None:
        outcome = TIMED_OUT if parent.status is TIMED_OUT else CANCELLED
        for call in sorted(parent.awaited - {READER}):
            if call in self._entries:  # It may have ended with another member of its batch.
                self._stop(self._entries[call], outcome, now)


def _spent_s(batch: Batch, now: float) -> float:
    timings = batch.timings_at(now)
    return timings.run_s + timings.waiting_s
