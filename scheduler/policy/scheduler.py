"""The policy's state machine. Events and the time go in, and decisions about requests come out."""

from __future__ import annotations

import math

from msgspec import Struct
from msgspec.structs import replace

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.runtime.protocol.client import Failure
from trilane.scheduler.cores import Cores
from trilane.scheduler.heap import IdHeap
from trilane.scheduler.policy import events
from trilane.scheduler.policy.events import Action, Report, Request, Timings
from trilane.scheduler.policy.queues import QUEUES, Fifo

INTERRUPT_GRACE_S = 0.015
"""How long an interrupted request may take to end before its worker is killed."""

PENDING, RUNNING, PAUSED = RequestStatus.PENDING, RequestStatus.RUNNING, RequestStatus.PAUSED
FINISHED = RequestStatus.FINISHED


class _Entry(Struct, gc=False):
    """An open request, which has had its ``status`` from the time ``since``."""

    request: Request
    backlog: _Backlog
    timings: Timings
    since: float
    status: RequestStatus = PENDING
    queued: bool = False
    core: int = -1
    pending_outcome: RequestStatus | None = None  # It is decided, but the worker is still busy.

    def move(self, status: RequestStatus, now: float) -> None:
        """Change the status, and add the time spent in the old one to the timings."""
        if self.status is RUNNING:
            self.timings.run_s += now - self.since
        elif self.status is PENDING:
            self.timings.queue_s += now - self.since
        else:
            self.timings.paused_s += now - self.since
        self.status, self.since = status, now


class _Backlog:
    """The open requests of one priority."""

    def __init__(self, queued: Fifo) -> None:
        self.suspended = Fifo()
        self.queued = queued
        self.open = 0
        self.open_by_client: dict[int, int] = {}


class Scheduler:
    """Applies strict priorities with preemption, deadlines, cancellation and admission limits.

    Actions must be carried out in order. Events about a request that has ended are ignored: the
    first event wins. At most one request per core of each priority is running or suspended.
    """

    def __init__(
        self,
        cores: Cores,
        *,
        order: str = "fifo",
        max_requests: float = math.inf,
        max_client_requests: float = math.inf,
    ) -> None:
        self._cores = cores
        self._max_requests = max_requests
        self._max_client_requests = max_client_requests
        self._entries: dict[int, _Entry] = {}
        self._backlogs = [_Backlog(QUEUES[order]()) for _ in Priority]
        self._waiting = 0
        self.alarms = IdHeap()
        """Each request's deadline, or once it is interrupted the end of its grace.

        ``Ticked`` is due at the lowest of them.
        """
        self._actions: list[Action] = []

    def handle(self, event: events.Event, now: float) -> list[Action]:
        """Apply an event, and return the decisions. An outcome beats an alarm that is due."""
        self._actions = []
        if isinstance(event, events.Submitted):
            if self.alarms.lowest <= now:  # Requests that have expired count against no limit.
                self._fire_alarms(now)
            self._admit(event.request, event.held, now)
        else:
            self._apply(event, now)
            if self.alarms.lowest <= now:
                self._fire_alarms(now)
        if self._waiting:
            self._dispatch(now)
        return self._actions

    def queue_length(self, priority: Priority) -> int:
        return len(self._backlogs[priority].queued)

    def open_of(self, client: int) -> list[int]:
        """Count a client's open requests of each priority."""
        return [backlog.open_by_client.get(client, 0) for backlog in self._backlogs]

    def progress(self, request_id: int, now: float) -> tuple[RequestStatus, Timings]:
        """Return an open request's status, and its timings so far."""
        entry = self._entries[request_id]
        view = replace(entry, timings=replace(entry.timings))
        view.move(entry.status, now)
        return view.status, view.timings

    def _apply(self, event: events.Event, now: float) -> None:
        if not isinstance(event, events.RequestEvent):
            if isinstance(event, events.ClientLeft):
                self._cancel_client(event.client, now)
        elif (entry := self._entries.get(event.id)) is None:
            return
        elif isinstance(event, events.Finished):
            self._end(entry, FINISHED, now)
        elif isinstance(event, events.Failed):
            self._end(entry, RequestStatus.FAILED, now, event.failure)
        elif isinstance(event, events.Cancelled):
            self._stop(entry, RequestStatus.CANCELLED, now)
        elif isinstance(event, events.Compiled) and entry.status is PENDING and not entry.queued:
            entry.request = replace(entry.request, model=event.model)
            self._enqueue(entry, entry.backlog.queued)

    def _cancel_client(self, client: int, now: float) -> None:
        for entry in [e for e in self._entries.values() if e.request.client == client]:
            self._stop(entry, RequestStatus.CANCELLED, now)
        for backlog in self._backlogs:
            backlog.queued.forget(client)

    def _admit(self, request: Request, held: bool, now: float) -> None:
        backlog = self._backlogs[request.priority]
        own = backlog.open_by_client.get(request.client, 0)
        if request.deadline <= now:
            waited = Timings(queue_s=now - request.submitted_at)
            self._actions.append(Report(request.id, RequestStatus.TIMED_OUT, timings=waited))
        elif own >= self._max_client_requests:
            self._actions.append(Report(request.id, RequestStatus.REJECTED, "client"))
        elif backlog.open >= self._max_requests:
            self._actions.append(Report(request.id, RequestStatus.REJECTED, "total"))
        else:
            entry = self._entries[request.id] = _Entry(
                request, backlog, Timings(), request.submitted_at
            )
            backlog.open += 1
            backlog.open_by_client[request.client] = own + 1
            if request.deadline < math.inf:
                self.alarms.put(request.id, request.deadline)
            if held:
                return
            if self._cores.free and not self._waiting:
                self._give_core(entry, now)
            else:
                self._enqueue(entry, backlog.queued)

    def _enqueue(self, entry: _Entry, queue: Fifo) -> None:
        queue.put(entry.request)
        entry.queued = True
        self._waiting += 1

    def _dequeue(self, entry: _Entry) -> None:
        backlog = entry.backlog
        (backlog.suspended if entry.status is PAUSED else backlog.queued).discard(entry.request)
        entry.queued = False
        self._waiting -= 1

    def _fire_alarms(self, now: float) -> None:
        """Time out each request that is past its deadline, and kill each that is past its grace."""
        while self.alarms.lowest <= now and (request_id := self.alarms.first()) is not None:
            entry = self._entries[request_id]
            if entry.pending_outcome is None:
                self._stop(entry, RequestStatus.TIMED_OUT, now)
            else:
                self._kill(entry, entry.pending_outcome, now)

    def _stop(self, entry: _Entry, outcome: RequestStatus, now: float) -> None:
        """End a request early: at once, unless it is running and may yet end by itself."""
        if entry.status is PENDING:
            self._end(entry, outcome, now)
        elif entry.status is PAUSED:
            self._kill(entry, outcome, now)
        elif entry.pending_outcome is None:
            entry.pending_outcome = outcome
            self.alarms.put(entry.request.id, now + INTERRUPT_GRACE_S)
            self._actions.append(events.Interrupt(entry.request.id))

    def _kill(self, entry: _Entry, outcome: RequestStatus, now: float) -> None:
        self._actions.append(events.Kill(entry.request.id))
        self._end(entry, outcome, now)

    def _end(
        self, entry: _Entry, status: RequestStatus, now: float, failure: Failure | None = None
    ) -> None:
        request, backlog = entry.request, entry.backlog
        if entry.status is RUNNING:
            self._cores.give_back(entry.core)
        elif entry.queued:
            self._dequeue(entry)
        entry.move(entry.pending_outcome or status, now)
        del self._entries[request.id]
        self.alarms.discard(request.id)
        backlog.queued.ended(request, entry.timings.run_s)
        backlog.open -= 1
        if own := backlog.open_by_client.pop(request.client) - 1:
            backlog.open_by_client[request.client] = own
        self._actions.append(Report(request.id, entry.status, None, entry.timings, failure))

    def _give_core(self, entry: _Entry, now: float) -> None:
        request = entry.request
        core = entry.core = self._cores.take(request.id)
        if entry.status is PENDING:
            entry.backlog.queued.started(request)
            self._actions.append(events.Start(request.id, core, request))
        else:
            self._actions.append(events.Resume(request.id, core))
        entry.move(RUNNING, now)

    def _dispatch(self, now: float) -> None:
        """Give cores to waiting requests, the highest first, for as long as one can be had."""
        while self._waiting:
            entry = self._next_waiting()
            if not self._cores.free and not self._preempt_for(entry, now):
                return
            self._dequeue(entry)
            self._give_core(entry, now)

    def _next_waiting(self) -> _Entry:
        for backlog in reversed(self._backlogs):
            for queue in (backlog.suspended, backlog.queued) if backlog.open else ():
                if (first := queue.first()) is not None:
                    return self._entries[first]
        raise AssertionError("a waiting request is in no queue")

    def _preempt_for(self, entry: _Entry, now: float) -> bool:
        """Free the core of the lowest, youngest running request, if its priority is lower."""
        running = map(self._entries.__getitem__, self._cores.holders.values())
        victim = min(running, key=lambda e: (e.request.priority, -e.request.id))
        if victim.request.priority >= entry.request.priority:
            return False
        if victim.pending_outcome is not None:
            self._kill(victim, victim.pending_outcome, now)
            return True
        self._cores.give_back(victim.core)
        victim.move(PAUSED, now)
        self._enqueue(victim, victim.backlog.suspended)
        victim.timings.preemptions += 1
        entry.timings.preemptions_caused += 1
        self._actions.append(events.Suspend(victim.request.id))
        return True
