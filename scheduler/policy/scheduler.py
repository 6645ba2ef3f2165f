"""The policy's state machine. Events and the time go in, and decisions about requests come out."""

from __future__ import annotations

import collections
import itertools
import math
from operator import attrgetter

from msgspec.structs import replace

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.scheduler.cores import Cores
from trilane.scheduler.policy import events
from trilane.scheduler.policy.backlog import (
    OWED,
    PAUSED,
    PENDING,
    QUEUED,
    READER,
    RUNNING,
    Backlog,
    Entry,
)
from trilane.scheduler.policy.events import Action, Cap, Report, Request, Timings
from trilane.scheduler.policy.lifecycle import CANCELLED, FINISHED, TIMED_OUT, Lifecycle
from trilane.scheduler.policy.placement import clear_a_better_core, move_to_better_cores, precedence

BATCH = 8
"""The most queued requests that one step ends or passes over. The rest wait for the next."""
MASS, REST_S = 1024, 0.004
"""With so many open and a higher request running, steps are this far apart, to leave it the CPU."""

REJECTED = RequestStatus.REJECTED
_HIGHEST_FIRST = tuple(reversed(Priority))
_running_of = attrgetter("running")


class Scheduler(Lifecycle):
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
        self._levels = [(p, self._backlogs[p], self._backlogs[:p]) for p in _HIGHEST_FIRST]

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
        if self._waiting:
            self._dispatch(now)
        if (helpers := self.helpers).wishers:
            if helpers.due_at <= now or (helpers.due_at < math.inf and not self._cores.free):
                helpers.lend(now)
                self._dispatch(now)  # A request that was suspended for a helper may move.
            self.alarm = min(self.alarm, helpers.due_at)
            self._cores.are_contested = bool(self._waiting or self._backlogs[Priority.LOW].running)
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
        return self._backlogs[priority].waiting

    def queue_length(self, priority: Priority) -> int:
        return self._backlogs[priority].queued

    def open_of(self, client: int) -> list[int]:
        """Count a client's open requests of each priority."""
        return [backlog.open_of(client) for backlog in self._backlogs]

    def progress(self, request_id: int, now: float) -> tuple[RequestStatus, Timings]:
        """Return an open request's status, and its timings so far."""
        entry = self._entries[request_id]
        view = replace(entry, timings=replace(entry.timings))
        view.move(entry.status, now)
        view.borrow(entry.borrowed, now)
        return RUNNING if entry.awaited - {READER} else entry.status, view.timings

    # How requests arrive.

    def _admit(self, request: Request, held: bool, now: float) -> None:
        backlog = self._backlogs[request.priority]
        if request.deadline <= now:
            waited = Timings(queue_s=now - request.submitted_at)
            self._actions.append(Report(request.id, TIMED_OUT, timings=waited))
            return
        entry = Entry(request, backlog, Timings(), request.submitted_at)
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
        if self._cores.free and not (self._waiting or held or request.cap or self.helpers.wishers):
            self._give_core(entry, now)
            return
        if request.deadline < math.inf:
            backlog.deadlines.put(request.id, request.deadline)
        if not held:
            backlog.add(entry)
            self._waiting += 1

    def _refusal(self, request: Request, now: float) -> Report | None:
        """Reject a request that meets a limit, unless ending overdue ones makes room for it."""
        backlog = self._backlogs[request.priority]
        self._end_batch(backlog, now)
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
            self._end(entry, FINISHED, now)
        elif isinstance(event, events.Failed):
            self._end(entry, RequestStatus.FAILED, now, event.failure)
        elif isinstance(event, events.Cancelled):
            self._stop(entry, CANCELLED, now)
        elif isinstance(event, events.Wished) and entry.status is not PENDING:
            self.helpers.wish(entry, event.cores, now)
        elif isinstance(event, events.Disbanded):
            entry.backlog.count_followers(entry.request.client, -entry.request.followers)
            entry.request = replace(entry.request, followers=0)
        elif isinstance(event, events.Compiled) and entry.status is PENDING and entry.tier is None:
            entry.request = replace(entry.request, model=event.model)
            entry.backlog.add(entry)
            self._waiting += 1
        elif entry.status is PENDING or entry.pending_outcome is not None:
            return
        elif isinstance(event, events.ReaderReady):
            self._renew(entry, event.deadline, now)
            self._wake(entry, READER, now)
        elif isinstance(event, events.ReaderBehind):
            self._renew(entry, math.inf, now)
            self._wait(entry, READER, now)

    def _cancel_client(self, client: int, now: float) -> None:
        """Stop the client's started requests. Its others are overdue from now on."""
        for entry in [e for e in self._started.values() if e.request.client == client]:
            if not entry.request.parent:  # A call ends with its parent.
                self._stop(entry, CANCELLED, now)
        for backlog in self._backlogs:
            backlog.order.forget(client)
            if client in backlog.by_client:
                backlog.departed.add(client)
                self.alarm = min(self.alarm, now)

    def _fire_alarms(self, now: float) -> None:
        """Time out each started request that is past its deadline, or kill it after its grace."""
        for entry in [e for e in self._started.values() if _alarm_of(e) <= now]:
            if entry.request.id not in self._started:  # It has ended with its parent.
                continue
            if entry.pending_outcome is None:
                self._stop(entry, TIMED_OUT, now)
            elif entry.kill_at <= now:
                self._kill(entry, entry.pending_outcome, now)

    def _end_overdue(self, now: float) -> None:
        """End a batch of each priority's overdue requests, and work out the next alarm."""
        for priority in _HIGHEST_FIRST:
            self._end_batch(self._backlogs[priority], now)
        self.alarm = min(map(_alarm_of, self._started.values()), default=math.inf)
        for priority, backlog in zip(Priority, self._backlogs, strict=True):
            if backlog.departed or backlog.deadlines.lowest <= now:
                self._come_back(priority, now)
            else:
                self.alarm = min(self.alarm, backlog.deadlines.lowest)

    def _end_batch(self, backlog: Backlog, now: float) -> None:
        for entry in itertools.islice(backlog.overdue(now), BATCH):
            self._end(entry, TIMED_OUT if entry.request.deadline <= now else CANCELLED, now)

    def _come_back(self, priority: Priority, now: float) -> None:
        """Set the alarm for the rest of a priority's work."""
        is_mass = self._backlogs[priority].open > MASS
        rests = is_mass and any(entry.request.priority > priority for entry in self._running)
        self.alarm = min(self.alarm, now + REST_S * rests)

    # How they get cores.

    def _dispatch(self, now: float) -> None:
        """Give cores to waiting requests, the highest first, for as long as one can be had."""
        skipped = 0
        while self._waiting and (entry := self._next_turn()):
            request, backlog, estimate = entry.request, entry.backlog, entry.estimate
            if skipped == BATCH:
                self._come_back(request.priority, now)
                return
            if request.deadline <= now or request.client in backlog.departed:
                self._stop(entry, TIMED_OUT if request.deadline <= now else CANCELLED, now)
                skipped += 1
            elif entry.tier in (OWED, QUEUED) and estimate and estimate.is_late(request, now):
                backlog.pass_over(entry)
                self._actions.append(events.PassOver(request.id, estimate.longest_s))
                skipped += 1
            elif request.priority is not Priority.LOW or not self.helpers.lend_to_urgent(now):
                if self._cores.helpers or request.cap or not self._cores.free:
                    self._make_room(entry, now)
                self._dequeue(entry)
                backlog.deadlines.discard(request.id)
                self.alarm = min(self.alarm, request.deadline)
                if estimate and entry.status is PENDING:
                    estimate.started(request, now)
                self._give_core(entry, now)

    def _next_turn(self) -> Entry | None:
        """Return the request that gets a core next, if there is one for it."""
        cores = self._cores
        for priority, backlog, lower in self._levels:
            if backlog.waiting:
                can_have_one = cores.free or (cores.helpers and self.helpers.yield_to(priority))
                if not (can_have_one or any(map(_running_of, lower))):
                    return None
                if entry := backlog.first(self._full_caps(priority) if backlog.caps else ()):
                    return entry
        return None

    @property
    def _running(self) -> list[Entry]:
        return list(map(self._entries.__getitem__, self._cores.holders.values()))

    def _full_caps(self, priority: Priority) -> set[Cap]:
        """Return the caps none of whose cores a request of this priority could take."""
        caps = [e.request.cap for e in self._running if e.request.priority >= priority]
        caps += self.helpers.held_against(priority)
        return {cap for cap, held in collections.Counter(caps).items() if cap and held >= cap.cores}

    def _make_room(self, entry: Entry, now: float) -> None:
        """Free a core for a request if none is: a helper's, or else a lower request's."""
        cores, request = self._cores, entry.request
        if request.cap:  # At its cap, it displaces what shares that, even if a core is free.
            self.helpers.make_room(request, now)
            if self.helpers.room_under(request.cap) <= 0:
                sharing = [other for other in self._running if other.request.cap == request.cap]
                self._displace(sharing, entry, now)
        if cores.helpers:
            self.helpers.clear_best_core(request, now)
        if not cores.free:
            self._displace(self._running, entry, now)

    def _displace(self, candidates: list[Entry], newcomer: Entry, now: float) -> None:
        """Take the core of the lowest of these running requests, and of those the youngest."""
        cores, victim = self._cores, max(candidates, key=precedence)
        self._preempt(victim, newcomer, now)
        if cores.grade(victim.core) != cores.best_grade:
            lower = (e for e in self._running if e.request.priority < newcomer.request.priority)
            self._announce_moves(clear_a_better_core(cores, victim.core, lower), now)

    def _give_core(self, entry: Entry, now: float) -> None:
        request, cores = entry.request, self._cores
        if (
            entry.status is PAUSED and entry.core in cores.free
        ):  # It was suspended there, and would need no moving.
            cores.prefer(entry.core)
        core = entry.core = cores.take(request.id)
        if cores.helpers and cores.share_physical_cores:
            self.helpers.check(now)
        entry.backlog.running += 1
        if entry.status is PENDING:
            self._started[request.id] = entry
            entry.backlog.order.started(request)
            self._actions.append(events.Start(request.id, core, request))
        else:
            self._actions.append(events.Resume(request.id, core))
            if entry.wish > 1:
                self.helpers.due_at = now
        entry.move(RUNNING, now)

    def _on_crowded(self, crowded: frozenset[int], now: float) -> None:
        cores = self._cores
        cores.crowded = crowded
        self._fire_alarms(now)
        for entry in self._running if cores.helpers else ():
            self.helpers.clear_better_than(entry, now)
        self._announce_moves(move_to_better_cores(cores, self._running, now), now)

    def _announce_moves(self, moved: list[Entry], now: float) -> None:
        """A worker moves with all its threads, so its helpers need new loans afterwards."""
        for entry in moved:
            self.helpers.recall(entry, entry.borrowed, now)
            self._actions.append(events.Move(entry.request.id, entry.core))
        if moved:
            self.helpers.check(now)


def _alarm_of(entry: Entry) -> float:
    return entry.request.deadline if entry.pending_outcome is None else entry.kill_at
