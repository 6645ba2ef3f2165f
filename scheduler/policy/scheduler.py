"""The policy's state machine. Events and the time go in, and decisions about requests come out."""

from __future__ import annotations

import itertools
import math

from msgspec.structs import replace

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.scheduler.cores import Cores
from trilane.scheduler.policy import events, turns
from trilane.scheduler.policy.backlog import Backlog
from trilane.scheduler.policy.events import Action, Report, Request, Timings
from trilane.scheduler.policy.lifecycle import CANCELLED, FAILED, FINISHED, TIMED_OUT
from trilane.scheduler.policy.line import PENDING, READER, RUNNING, Batch, Entry, Line
from trilane.scheduler.policy.placement import move_to_better_cores
from trilane.scheduler.slots import Slots

SLOT_READER_S = 1.0
"""A generator cannot give up its slot, so its reader may be behind for only this long."""

REJECTED = RequestStatus.REJECTED


class Scheduler(turns.Turns):
    """Applies strict priorities with preemption, deadlines, cancellation and admission limits.

    Actions must be carried out in order. Events about a request that has ended are ignored: the
    first event wins. The work for one event does not grow with the number of queued requests.
    """

    def __init__(
        self,
        cores: Cores,
        *,
        order: str = "fifo",
        max_requests: float = math.inf,
        max_client_requests: float = math.inf,
    ) -> None:
        super().__init__(cores, order)
        self._max_requests = max_requests
        self._max_client_requests = max_client_requests
        self._max_either = min(max_requests, max_client_requests)
        self._order = order
        self._accelerators: dict[str, tuple[Slots, list[Line]]] = {}

    def add_accelerator(self, slots: Slots) -> None:
        lines = [Line(self._order, self._entries, slots) for _ in Priority]
        self._accelerators[slots.name] = slots, lines

    def handle(self, event: events.Event, now: float) -> list[Action]:
        """Apply an event, and return the decisions. An outcome beats an alarm that is due."""
        self._actions = []
        if isinstance(event, events.Submitted):
            if self.alarm <= now:
                self._fire_alarms(now)
            self._admit(event.request, event.held, now)
        else:
            self._apply(event, now)
            if self.alarm <= now:
                self._fire_alarms(now)
                if isinstance(event, events.Ticked | events.ClientLeft):
                    self._end_overdue(now)
        if self._accelerators:
            for slots, lines in self._accelerators.values():
                self._dispatch_to(slots, lines, now)
        if self._waiting:
            self._dispatch(now)
        if (helpers := self.helpers).wishers:
            if helpers.due_at <= now or (helpers.due_at < math.inf and not self._cores.free):
                helpers.lend(now)
                self._dispatch(now)  # A request that was suspended for a helper may move.
            self.alarm = min(self.alarm, helpers.due_at)
            self._cores.are_contested = bool(self._waiting or self._lines[Priority.LOW].running)
        return self._actions

    def count_open(self) -> int:
        return sum(backlog.open + backlog.calls for backlog in self._backlogs)

    def has_room(self, client: int, priority: Priority, count: int) -> bool:
        """Whether so many more requests would be within the limits."""
        backlog = self._backlogs[priority]
        is_within_own = backlog.open_of(client) + count <= self._max_client_requests
        return is_within_own and backlog.open + count <= self._max_requests

    def count_waiting(self, priority: Priority) -> int:
        """Count the requests that wait for a core, with each convoy as one."""
        return self._lines[priority].waiting

    def queue_length(self, priority: Priority, accelerator: str | None = None) -> int:
        """Count the requests that have not started: those for one accelerator, or else all."""
        if accelerator is not None:
            return self._accelerators[accelerator][1][priority].queued
        for_slots = sum(lines[priority].queued for _, lines in self._accelerators.values())
        return self._lines[priority].queued + self._backlogs[priority].followers.total() + for_slots

    def open_of(self, client: int) -> list[int]:
        """Count a client's open requests of each priority."""
        return [backlog.open_of(client) for backlog in self._backlogs]

    def progress(self, request_id: int, now: float) -> tuple[RequestStatus, Timings]:
        """Return an open request's status, and its timings so far."""
        entry = self._entries[request_id]
        runner = entry.batch or entry
        return RUNNING if runner.awaited - {READER} else runner.status, entry.timings_at(now)

    # How requests arrive.

    def _admit(self, request: Request, held: bool, now: float) -> None:
        backlog = self._backlogs[request.priority]
        if request.deadline <= now:
            waited = Timings(queue_s=now - request.submitted_at)
            self._actions.append(Report(request.id, TIMED_OUT, timings=waited))
            return
        entry = Entry(request, self._lines[request.priority], Timings(), request.submitted_at)
        if request.parent:
            parent = self._started.get(request.parent)
            if parent is None or parent.pending_outcome is not None:
                self._actions.append(Report(request.id, CANCELLED))
                return
            self._wait(parent, request.id, now)
            backlog.calls += 1
        elif backlog.open >= self._max_either and (refusal := self._refusal(request, now)):
            self._actions.append(refusal)
            return
        else:
            backlog.by_client.setdefault(request.client, {})[request.id] = entry
            backlog.open += 1
        self._entries[request.id] = entry
        if request.followers:
            backlog.count_followers(request.client, request.followers)
        if request.deadline < self.alarm:
            self.alarm = request.deadline
        may_be_deferred = len(self._callers) >= self._max_callers
        may_wait = held or request.cap or request.accelerator or may_be_deferred
        if self._cores.free and not (may_wait or self._waiting or self.helpers.wishers):
            self._give_core(entry, now)
            return
        if request.deadline < math.inf:
            backlog.deadlines.put(request.id, request.deadline)
        if not held:
            self._line_up(entry)

    def _line_up(self, entry: Entry) -> None:
        """Queue a request whose model is compiled, and whose device is therefore known."""
        if (accelerator := entry.request.accelerator) is not None:
            entry.line = self._accelerators[accelerator][1][entry.request.priority]
            entry.timings.cores = 0
        self._enqueue(entry)

    def _refusal(self, request: Request, now: float) -> Report | None:
        """Reject a request that meets a limit, unless ending overdue ones makes room for it."""
        backlog = self._backlogs[request.priority]
        self._end_some(backlog, now)
        if backlog.open_of(request.client) >= self._max_client_requests:
            return Report(request.id, REJECTED, "client")
        return Report(request.id, REJECTED, "total") if backlog.open >= self._max_requests else None

    # What events and time do to them.

    def _apply(self, event: events.Event, now: float) -> None:
        if isinstance(event, events.RequestEvent):
            if entry := self._entries.get(event.id):
                self._apply_to(entry, event, now)
        elif isinstance(event, events.ClientLeft):
            self._cancel_client(event.client, now)
        elif isinstance(event, events.Crowded):
            self._on_crowded(event.cores, now)
        elif isinstance(event, events.LoansChanged):
            self.helpers.check(now)

    def _apply_to(self, entry: Entry, event: events.RequestEvent, now: float) -> None:
        if isinstance(event, events.Finished):
            self._end(entry, FINISHED, now, event)
        elif isinstance(event, events.Failed):
            self._end(entry, FAILED, now, event)
        elif isinstance(event, events.Cancelled):
            self._stop(entry, CANCELLED, now)
        elif isinstance(event, events.Disbanded):
            backlog, request = self._backlogs[entry.request.priority], entry.request
            backlog.count_followers(request.client, -request.followers)
            entry.request = replace(request, followers=0)
        elif entry.status is not PENDING:
            self._apply_to_started(entry, event, now)
        elif isinstance(event, events.Compiled) and entry.tier is None:
            entry.request = replace(entry.request, model=event.model, accelerator=event.accelerator)
            self._line_up(entry)

    def _apply_to_started(self, entry: Entry, event: events.RequestEvent, now: float) -> None:
        if isinstance(event, events.Wished):
            self.helpers.wish(entry, event.cores, now)
        elif entry.pending_outcome is not None:
            return
        elif isinstance(event, events.Computed) and isinstance(entry, Batch):
            entry.is_delivering, entry.timings.batch_size = True, event.size
            entry.left_out = event.left_out
            self._actions.append(events.Deliver(event.id, tuple(entry.members)))
        elif isinstance(event, events.ReaderReady):
            self._renew(entry, event.deadline, now)
            self._wake(entry, READER, now)
        elif isinstance(event, events.ReaderBehind) and entry.line.slots is None:
            self._renew(entry, math.inf, now)
            self._wait(entry, READER, now)
        elif isinstance(event, events.ReaderBehind):
            self._renew(entry, min(entry.request.deadline, now + SLOT_READER_S), now)

    def _cancel_client(self, client: int, now: float) -> None:
        """Stop the client's started requests. Its others are overdue from now on."""
        for entry in [e for e in self._started.values() if e.request.client == client]:
            # A call ends with its parent, and a member may have ended with its batch.
            if not entry.request.parent and entry.request.id in self._entries:
                self._stop(entry, CANCELLED, now)
        for lines in (self._lines, *(lines for _, lines in self._accelerators.values())):
            for line in lines:
                line.order.forget(client)
        for backlog in self._backlogs:
            if client in backlog.by_client:
                backlog.departed.add(client)
                self.alarm = min(self.alarm, now)

    def _fire_alarms(self, now: float) -> None:
        """Time out each started request that is past its deadline, or kill it after its grace."""
        for entry in [e for e in self._started.values() if _alarm_of(e) <= now]:
            if entry.request.id not in self._started:  # It went with its parent or its batch.
                continue
            if entry.pending_outcome is None:
                self._expire(entry, now)
            elif entry.kill_at <= now:
                self._kill(entry, entry.pending_outcome, now)

    def _end_overdue(self, now: float) -> None:
        """End some of each priority's overdue requests, and work out the next alarm."""
        for priority in turns.HIGHEST_FIRST:
            self._end_some(self._backlogs[priority], now)
        self.alarm = min(map(_alarm_of, self._started.values()), default=math.inf)
        for priority, backlog in zip(Priority, self._backlogs, strict=True):
            if backlog.departed or backlog.deadlines.lowest <= now:
                self._come_back(priority, now)
            else:
                self.alarm = min(self.alarm, backlog.deadlines.lowest)

    def _end_some(self, backlog: Backlog, now: float) -> None:
        for entry in itertools.islice(backlog.overdue(now), turns.STEP):
            self._end(entry, TIMED_OUT if entry.request.deadline <= now else CANCELLED, now)

    def _on_crowded(self, crowded: frozenset[int], now: float) -> None:
        cores = self._cores
        cores.crowded = crowded
        self._fire_alarms(now)
        for entry in self._running if cores.helpers else ():
            self.helpers.clear_better_than(entry, now)
        self._announce_moves(move_to_better_cores(cores, self._running, now), now)


def _alarm_of(entry: Entry) -> float:
    return entry.request.deadline if entry.pending_outcome is None else entry.kill_at
