"""Who runs where: a state machine with events and the time in, and actions out."""

from __future__ import annotations

import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.scheduler.heap import IdHeap
from trilane.scheduler.policy.events import (
    Action,
    Cancelled,
    ClientLeft,
    Event,
    Failed,
    Finished,
    Interrupt,
    Kill,
    News,
    Report,
    Request,
    Resume,
    Start,
    Submitted,
    Suspend,
    Ticked,
    Timings,
)
from trilane.scheduler.policy.queues import QUEUES, Fifo

STOP_GRACE_S = 0.015

PENDING, RUNNING, PAUSED = RequestStatus.PENDING, RequestStatus.RUNNING, RequestStatus.PAUSED
FINISHED = RequestStatus.FINISHED
_ABOUT_NO_REQUEST = ClientLeft, Ticked


class _Entry(Struct, gc=False):
    request: Request
    level: _Level
    timings: Timings
    since: float
    status: RequestStatus = PENDING
    queued: bool = False
    core: int = -1
    pending_outcome: RequestStatus | None = None  # decided, but the worker has yet to let go

    def move(self, status: RequestStatus, now: float) -> None:
        if self.status is RUNNING:
            self.timings.run_s += now - self.since
        elif self.status is PENDING:
            self.timings.queue_s += now - self.since
        else:
            self.timings.paused_s += now - self.since
        self.status, self.since = status, now


class _Level:
    """The open requests of one priority."""

    def __init__(self, queued: Fifo) -> None:
        self.suspended = Fifo()
        self.queued = queued
        self.open = 0
        self.open_by_client: dict[int, int] = {}


class Scheduler:
    """Strict priorities with preemption, deadlines, cancellation and admission limits.

    Actions must be carried out in order. Events about a request that has ended are ignored: the
    first event wins. At most one request per core of each priority is running or suspended.
    """

    def __init__(
        self,
        cores: Iterable[int],
        *,
        order: str = "fifo",
        max_requests: float = math.inf,
        max_client_requests: float = math.inf,
    ) -> None:
        self.free_cores = list(cores)  # a stack: the core freed last has the warmest caches
        self._max_requests = max_requests
        self._max_client_requests = max_client_requests
        self._entries: dict[int, _Entry] = {}
        self._running: dict[int, _Entry] = {}
        self._levels = [_Level(QUEUES[order]()) for _ in Priority]
        self._waiting = 0
        self._alarms = IdHeap()  # a request's deadline, or the end of its grace once it is stopping
        self._quiet_until = math.inf  # no alarm is before this
        self._actions: list[Action] = []

    def handle(self, event: Event, now: float) -> list[Action]:
        self._actions = []
        if not isinstance(event, Submitted):
            self._apply(event, now)
        if now >= self._quiet_until:
            self._ring_alarms(now)
        if isinstance(event, Submitted):  # only now: what has expired counts against no limit
            self._admit(event.request, event.held, now)
        if self._waiting:
            self._dispatch(now)
        return self._actions

    def next_alarm(self) -> float:
        """When the scheduler needs ``Ticked``, if nothing else happens first."""
        alarm = self._alarms.first()
        return math.inf if alarm is None else alarm[0]

    def queue_length(self, priority: Priority) -> int:
        return len(self._levels[priority].queued)

    def open_of(self, client: int) -> list[int]:
        """By priority."""
        return [level.open_by_client.get(client, 0) for level in self._levels]

    def progress(self, request_id: int, now: float) -> tuple[RequestStatus, Timings]:
        entry = self._entries[request_id]
        view = replace(entry, timings=replace(entry.timings))
        view.move(entry.status, now)
        return view.status, view.timings

    def _apply(self, event: News | ClientLeft | Ticked, now: float) -> None:
        if isinstance(event, _ABOUT_NO_REQUEST):
            if isinstance(event, ClientLeft):
                self._dismiss(event.client, now)
        elif (entry := self._entries.get(event.id)) is None:
            return
        elif isinstance(event, Finished):
            self._end(entry, FINISHED, now)
        elif isinstance(event, Failed):
            self._end(entry, RequestStatus.FAILED, now)
        elif isinstance(event, Cancelled):
            self._stop(entry, RequestStatus.CANCELLED, now)
        elif entry.status is PENDING and not entry.queued:
            self._line_up(entry, entry.level.queued)

    def _dismiss(self, client: int, now: float) -> None:
        for entry in [e for e in self._entries.values() if e.request.client == client]:
            self._stop(entry, RequestStatus.CANCELLED, now)
        for level in self._levels:
            level.queued.forget(client)

    def _admit(self, request: Request, held: bool, now: float) -> None:
        level = self._levels[request.priority]
        own = level.open_by_client.get(request.client, 0)
        if request.deadline <= now:
            waited = Timings(queue_s=now - request.submitted_at)
            self._actions.append(Report(request.id, RequestStatus.TIMED_OUT, timings=waited))
        elif own >= self._max_client_requests:
            self._actions.append(Report(request.id, RequestStatus.REJECTED, "client"))
        elif level.open >= self._max_requests:
            self._actions.append(Report(request.id, RequestStatus.REJECTED, "total"))
        else:
            entry = self._entries[request.id] = _Entry(
                request, level, Timings(), request.submitted_at
            )
            level.open += 1
            level.open_by_client[request.client] = own + 1
            if request.deadline < math.inf:
                self._set_alarm(request.id, request.deadline)
            if held:
                return
            if self.free_cores and not self._waiting:
                self._give_core(entry, now)
            else:
                self._line_up(entry, level.queued)

    def _line_up(self, entry: _Entry, line: Fifo) -> None:
        line.put(entry.request)
        entry.queued = True
        self._waiting += 1

    def _leave_line(self, entry: _Entry) -> None:
        level = entry.level
        (level.suspended if entry.status is PAUSED else level.queued).discard(entry.request)
        entry.queued = False
        self._waiting -= 1

    def _set_alarm(self, request_id: int, at: float) -> None:
        self._alarms.put(request_id, at)
        if at < self._quiet_until:
            self._quiet_until = at

    def _ring_alarms(self, now: float) -> None:
        while (alarm := self._alarms.first()) and alarm[0] <= now:
            entry = self._entries[alarm[1]]
            if entry.pending_outcome is None:
                self._stop(entry, RequestStatus.TIMED_OUT, now)
            else:
                self._kill(entry, entry.pending_outcome, now)
        self._quiet_until = self.next_alarm()

    def _stop(self, entry: _Entry, pending_outcome: RequestStatus, now: float) -> None:
        if entry.status is PENDING:
            self._end(entry, pending_outcome, now)
        elif entry.status is PAUSED:
            self._kill(entry, pending_outcome, now)
        elif entry.pending_outcome is None:
            entry.pending_outcome = pending_outcome
            self._set_alarm(entry.request.id, now + STOP_GRACE_S)
            self._actions.append(Interrupt(entry.request.id))

    def _kill(self, entry: _Entry, pending_outcome: RequestStatus, now: float) -> None:
        self._actions.append(Kill(entry.request.id))
        self._end(entry, pending_outcome, now)

    def _end(self, entry: _Entry, status: RequestStatus, now: float) -> None:
        request, level = entry.request, entry.level
        if entry.status is RUNNING:
            self._take_core(entry)
        elif entry.queued:
            self._leave_line(entry)
        entry.move(entry.pending_outcome or status, now)
        del self._entries[request.id]
        self._alarms.discard(request.id)
        level.queued.ended(request, entry.timings.run_s)
        level.open -= 1
        if own := level.open_by_client.pop(request.client) - 1:
            level.open_by_client[request.client] = own
        self._actions.append(Report(request.id, entry.status, None, entry.timings))

    def _give_core(self, entry: _Entry, now: float) -> None:
        core = entry.core = self.free_cores.pop()
        self._running[core] = entry
        if entry.status is PENDING:
            entry.level.queued.started(entry.request)
        self._actions.append((Start if entry.status is PENDING else Resume)(entry.request.id, core))
        entry.move(RUNNING, now)

    def _take_core(self, entry: _Entry) -> None:
        del self._running[entry.core]
        self.free_cores.append(entry.core)

    def _dispatch(self, now: float) -> None:
        while self._waiting:
            entry = self._next_in_line()
            if not self.free_cores and not self._make_room(entry, now):
                return
            self._leave_line(entry)
            self._give_core(entry, now)

    def _next_in_line(self) -> _Entry:
        for level in reversed(self._levels):
            for line in (level.suspended, level.queued) if level.open else ():
                if (first := line.first()) is not None:
                    return self._entries[first]
        raise AssertionError("a waiting request is in no line")

    def _make_room(self, entry: _Entry, now: float) -> bool:
        """Take the core of the lowest, youngest running request, if it is below this one."""
        victim = min(self._running.values(), key=lambda e: (e.request.priority, -e.request.id))
        if victim.request.priority >= entry.request.priority:
            return False
        if victim.pending_outcome is not None:
            self._kill(victim, victim.pending_outcome, now)
            return True
        self._take_core(victim)
        victim.move(PAUSED, now)
        self._line_up(victim, victim.level.suspended)
        victim.timings.preemptions += 1
        entry.timings.preemptions_caused += 1
        self._actions.append(Suspend(victim.request.id))
        return True
