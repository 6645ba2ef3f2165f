"""Who runs where: a state machine with events and the time in, and actions out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.scheduler.events import (
    Account,
    Action,
    Cancelled,
    ClientLeft,
    Event,
    Failed,
    Finished,
    Interrupt,
    Kill,
    News,
    Released,
    Report,
    Request,
    Resume,
    Start,
    Submitted,
    Suspend,
    Ticked,
)
from trilane.scheduler.heap import IdHeap

STOP_GRACE_S = 0.015

PENDING, RUNNING, PAUSED = RequestStatus.PENDING, RequestStatus.RUNNING, RequestStatus.PAUSED
FINISHED = RequestStatus.FINISHED


@dataclass(slots=True)
class _Entry:
    request: Request
    since: float
    status: RequestStatus = PENDING
    held: bool = False
    core: int = -1
    verdict: RequestStatus | None = None  # decided, but the worker has yet to let go
    account: Account = field(default_factory=Account)

    def move(self, status: RequestStatus, now: float) -> None:
        spent = now - self.since
        if self.status is PENDING:
            self.account.queue_s += spent
        elif self.status is RUNNING:
            self.account.run_s += spent
        else:
            self.account.paused_s += spent
        self.status, self.since = status, now


class _Level:
    """The open requests of one priority. Ids grow with time, so the lowest is the oldest."""

    def __init__(self) -> None:
        self.suspended = IdHeap()
        self.queued = IdHeap()
        self.open = 0
        self.open_by_client: dict[int, int] = {}

    def count(self, client: int, change: int) -> None:
        self.open += change
        if count := self.open_by_client.pop(client, 0) + change:
            self.open_by_client[client] = count


class Scheduler:
    """Strict priorities with preemption, deadlines, cancellation and admission limits.

    Actions must be carried out in order. Events about a request that has ended are ignored: the
    first event wins. At most one request per core of each priority is running or suspended.
    """

    def __init__(
        self,
        cores: Iterable[int],
        *,
        max_requests: float = math.inf,
        max_client_requests: float = math.inf,
    ) -> None:
        self.free_cores = list(cores)  # a stack: the core freed last has the warmest caches
        self._max_requests = max_requests
        self._max_client_requests = max_client_requests
        self._entries: dict[int, _Entry] = {}
        self._running: dict[int, _Entry] = {}
        self._levels = [_Level() for _ in Priority]
        self._waiting = 0
        self._alarms = IdHeap()  # a request's deadline, or the end of its grace once it is stopping
        self._actions: list[Action] = []

    def handle(self, event: Event, now: float) -> list[Action]:
        self._actions = []
        if isinstance(event, Submitted):
            self._ring_alarms(now)  # what has expired must not count against the limits
            self._admit(event, now)
        else:
            self._apply(event, now)
            self._ring_alarms(now)
        if self._waiting:
            self._dispatch(now)
        return self._actions

    def next_alarm(self) -> float:
        """When the scheduler needs ``Ticked``, if nothing else happens first."""
        alarm = self._alarms.first()
        return math.inf if alarm is None else alarm[0]

    def queue_length(self, priority: Priority) -> int:
        return len(self._levels[priority].queued)

    def progress(self, request_id: int, now: float) -> tuple[RequestStatus, Account]:
        entry = self._entries[request_id]
        past = entry.account
        account = Account(past.queue_s, past.run_s, past.paused_s, past.preemptions)
        view = _Entry(entry.request, entry.since, entry.status, account=account)
        view.move(entry.status, now)
        return view.status, view.account

    def _apply(self, event: News | ClientLeft | Ticked, now: float) -> None:
        if isinstance(event, ClientLeft):
            for left in [e for e in self._entries.values() if e.request.client == event.client]:
                self._stop(left, RequestStatus.CANCELLED, now)
        elif isinstance(event, Ticked) or (entry := self._entries.get(event.id)) is None:
            return
        elif isinstance(event, Finished):
            self._end(entry, FINISHED, now)
        elif isinstance(event, Failed):
            self._end(entry, RequestStatus.FAILED, now)
        elif isinstance(event, Cancelled):
            self._stop(entry, RequestStatus.CANCELLED, now)
        elif isinstance(event, Released) and entry.held:
            self._enqueue(entry)

    def _admit(self, event: Submitted, now: float) -> None:
        request = event.request
        level = self._levels[request.priority]
        if request.deadline <= now:
            waited = Account(queue_s=now - request.submitted_at)
            self._actions.append(Report(request.id, RequestStatus.TIMED_OUT, account=waited))
        elif level.open_by_client.get(request.client, 0) >= self._max_client_requests:
            self._actions.append(Report(request.id, RequestStatus.REJECTED, "client"))
        elif level.open >= self._max_requests:
            self._actions.append(Report(request.id, RequestStatus.REJECTED, "total"))
        else:
            entry = self._entries[request.id] = _Entry(request, request.submitted_at, held=True)
            level.count(request.client, +1)
            if request.deadline < math.inf:
                self._alarms.put(request.id, request.deadline)
            if not event.held:
                self._enqueue(entry)

    def _enqueue(self, entry: _Entry) -> None:
        entry.held = False
        self._levels[entry.request.priority].queued.put(entry.request.id, entry.request.id)
        self._waiting += 1

    def _ring_alarms(self, now: float) -> None:
        while (alarm := self._alarms.first()) and alarm[0] <= now:
            entry = self._entries[alarm[1]]
            if entry.verdict is None:
                self._stop(entry, RequestStatus.TIMED_OUT, now)
            else:
                self._kill(entry, entry.verdict, now)

    def _stop(self, entry: _Entry, verdict: RequestStatus, now: float) -> None:
        if entry.status is PENDING:
            self._end(entry, verdict, now)
        elif entry.status is PAUSED:
            self._kill(entry, verdict, now)
        elif entry.verdict is None:
            entry.verdict = verdict
            self._alarms.put(entry.request.id, now + STOP_GRACE_S)
            self._actions.append(Interrupt(entry.request.id))

    def _kill(self, entry: _Entry, verdict: RequestStatus, now: float) -> None:
        self._actions.append(Kill(entry.request.id))
        self._end(entry, verdict, now)

    def _end(self, entry: _Entry, status: RequestStatus, now: float) -> None:
        request = entry.request
        self._leave(entry, entry.verdict or status, now)
        del self._entries[request.id]
        self._alarms.discard(request.id)
        self._levels[request.priority].count(request.client, -1)
        self._actions.append(Report(request.id, entry.status, None, entry.account))

    def _leave(self, entry: _Entry, status: RequestStatus, now: float) -> None:
        """Give up the core or the place in line, for a new status."""
        if entry.status is RUNNING:
            del self._running[entry.core]
            self.free_cores.append(entry.core)
        elif not entry.held:
            level = self._levels[entry.request.priority]
            line = level.suspended if entry.status is PAUSED else level.queued
            line.discard(entry.request.id)
            self._waiting -= 1
        entry.move(status, now)

    def _dispatch(self, now: float) -> None:
        while self._waiting:
            entry = self._next_in_line()
            if not self.free_cores and not self._make_room(entry, now):
                return
            entry.core = self.free_cores.pop()
            verb = Resume if entry.status is PAUSED else Start
            self._actions.append(verb(entry.request.id, entry.core))
            self._leave(entry, RUNNING, now)
            self._running[entry.core] = entry

    def _next_in_line(self) -> _Entry:
        for level in reversed(self._levels):
            if level.open and (first := level.suspended.first() or level.queued.first()):
                return self._entries[first[1]]
        raise AssertionError("a waiting request is in no line")

    def _make_room(self, entry: _Entry, now: float) -> bool:
        """Take the core of the lowest, youngest running request, if it is below this one."""
        victim = min(self._running.values(), key=lambda e: (e.request.priority, -e.request.id))
        if victim.request.priority >= entry.request.priority:
            return False
        if victim.verdict is not None:
            self._kill(victim, victim.verdict, now)
            return True
        self._leave(victim, PAUSED, now)
        self._levels[victim.request.priority].suspended.put(victim.request.id, victim.request.id)
        self._waiting += 1
        victim.account.preemptions += 1
        entry.account.preemptions_caused += 1
        self._actions.append(Suspend(victim.request.id))
        return True
