"""Whose turn it is: how waiting requests get cores and slots, alone or in batches."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from operator import attrgetter

from trilane.runtime.constraints import Priority
from trilane.scheduler.cores import Cores
from trilane.scheduler.policy import events
from trilane.scheduler.policy.events import Action, Cap, Request
from trilane.scheduler.policy.lifecycle import CANCELLED, TIMED_OUT, Lifecycle
from trilane.scheduler.policy.line import (
    OWED,
    PAUSED,
    PENDING,
    QUEUED,
    RUNNING,
    Entry,
    Line,
    Pipeline,
)
from trilane.scheduler.policy.placement import clear_a_better_core, precedence
from trilane.scheduler.slots import Slots

STEP = 8
"""The most queued requests that one step ends or passes over. The rest wait for the next."""
MASS, REST_S = 1024, 0.004
"""With so many open and a higher request running, steps are this far apart, to leave it the CPU."""

SPARE_CALLERS = 4
"""A pipeline is *full* once a request for each core, and so many more, wait for their calls.

Each of them holds a worker. Calls on the cores come before new requests, so they never fill one.
Those on an accelerator, or in a batch, leave cores free for ever more requests to start on.
"""

HIGHEST_FIRST = tuple(reversed(Priority))
_running_of = attrgetter("running")


class Turns(Lifecycle):
    """Gives out what is free, and takes cores from lower requests. ``Scheduler`` says when."""

    def __init__(self, cores: Cores, order: str) -> None:
        super().__init__(cores, order)
        self._max_callers = cores.count + SPARE_CALLERS
        self._levels = [(p, self._lines[p], self._lines[:p]) for p in HIGHEST_FIRST]

    def _come_back(self, priority: Priority, now: float) -> None:
        """Set the alarm for the rest of a priority's work."""
        is_mass = self._backlogs[priority].open > MASS
        rests = is_mass and any(entry.request.priority > priority for entry in self._running)
        self.alarm = min(self.alarm, now + REST_S * rests)

    def _skip(self, entry: Entry, now: float) -> bool:
        """End, pass over or defer a request whose turn it is, if that is due. Say if it was."""
        request, estimate = entry.request, entry.estimate
        if request.deadline <= now or request.client in self._backlogs[request.priority].departed:
            self._stop(entry, TIMED_OUT if request.deadline <= now else CANCELLED, now)
        elif entry.tier in (OWED, QUEUED) and estimate and estimate.is_late(request, now):
            entry.line.pass_over(entry)
            self._actions.append(events.PassOver(request.id, estimate.longest_s))
        elif self._callers and self._must_defer(entry):
            entry.line.defer(entry)
            self._actions.append(events.Defer(request.id))
        else:
            return False
        return True

    def _must_defer(self, entry: Entry) -> bool:
        return entry.status is PENDING and entry.pipeline in self._full_pipelines(entry.line)

    def _full_pipelines(self, line: Line) -> set[Pipeline]:
        if len(self._callers) < self._max_callers:
            return set()
        callers = collections.Counter(e.pipeline for e in self._callers.values() if e.line is line)
        return {pipeline for pipeline, count in callers.items() if count >= self._max_callers}

    def _take_turn(self, entry: Entry, now: float) -> Entry:
        """Take a request from its line, and return it, or its batch if like ones are queued."""
        self._leave_line(entry, now)
        if entry.request.rows is None or entry.status is not PENDING:
            return entry
        ids = entry.line.joinable.companions(entry.request, lambda r: self._may_start(r, now))
        companions = [self._entries[each] for each in ids]
        for companion in companions:
            self._leave_line(companion, now)
        return self._join([entry, *companions], now) if companions else entry

    def _leave_line(self, entry: Entry, now: float) -> None:
        request = entry.request
        self._dequeue(entry)
        self._backlogs[request.priority].deadlines.discard(request.id)
        self.alarm = min(self.alarm, request.deadline)
        if entry.estimate and entry.status is PENDING:
            entry.estimate.started(request, now)

    def _may_start(self, request: Request, now: float) -> bool:
        estimate = self._entries[request.id].estimate
        if request.deadline <= now or (estimate and estimate.is_late(request, now)):
            return False
        return request.client not in self._backlogs[request.priority].departed

    # How they get slots.

    def _dispatch_to(self, slots: Slots, lines: list[Line], now: float) -> None:
        """Give an accelerator's free slots to the requests that wait for it, the highest first."""
        skipped = 0
        while slots.free and (entry := self._next_for(slots, lines)):
            if skipped == STEP:
                self._come_back(entry.request.priority, now)
                return
            if self._skip(entry, now):
                skipped += 1
                continue
            request = (entry := self._take_turn(entry, now)).request
            entry.core = slots.take(request.id, request.priority, request.model)
            self._begin(entry, events.StartOnSlot(request.id, entry.core, request), now)

    def _next_for(self, slots: Slots, lines: list[Line]) -> Entry | None:
        for priority in HIGHEST_FIRST:
            if (line := lines[priority]).waiting and slots.is_open_to(priority):
                held = (self._entries[request].request.cap for request in slots.holders.values())
                if entry := line.first(_full(held) if line.groups else ()):
                    return entry
        return None

    # How they get cores.

    def _dispatch(self, now: float) -> None:
        """Give cores to waiting requests, the highest first, for as long as one can be had."""
        skipped = 0
        while self._waiting and (entry := self._next_turn()):
            request = entry.request
            if skipped == STEP:
                self._come_back(request.priority, now)
                return
            if self._skip(entry, now):
                skipped += 1
            elif request.priority is not Priority.LOW or not self.helpers.lend_to_urgent(now):
                if self._cores.helpers or request.cap or not self._cores.free:
                    self._make_room(entry, now)
                self._give_core(self._take_turn(entry, now), now)

    def _next_turn(self) -> Entry | None:
        """Return the request that gets a core next, if there is one for it."""
        cores = self._cores
        for priority, line, lower in self._levels:
            if line.waiting:
                can_have_one = cores.free or (cores.helpers and self.helpers.yield_to(priority))
                if not (can_have_one or any(map(_running_of, lower))):
                    return None
                full = self._full_caps(priority) | self._full_pipelines(line) if line.groups else ()
                if entry := line.first(full):
                    return entry
        return None

    @property
    def _running(self) -> list[Entry]:
        return list(map(self._entries.__getitem__, self._cores.holders.values()))

    def _full_caps(self, priority: Priority) -> set[Cap]:
        """Return the caps none of whose cores a request of this priority could take."""
        caps = [e.request.cap for e in self._running if e.request.priority >= priority]
        return _full([*caps, *self.helpers.held_against(priority)])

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
        if entry.status is PAUSED and entry.core in cores.free:  # There it needs no moving.
            cores.prefer(entry.core)
        core = entry.core = cores.take(request.id)
        if cores.helpers and cores.share_physical_cores:
            self.helpers.check(now)
        if entry.status is PENDING:
            self._begin(entry, events.Start(request.id, core, request), now)
            return
        self._actions.append(events.Resume(request.id, core))
        if entry.wish > 1:
            self.helpers.due_at = now
        entry.line.running += 1
        entry.move(RUNNING, now)

    def _begin(self, entry: Entry, start: Action, now: float) -> None:
        self._started[start.id] = entry
        entry.line.running += 1
        if not entry.request.is_batch:
            entry.line.order.started(entry.request)
        self._actions.append(start)
        entry.move(RUNNING, now)

    def _announce_moves(self, moved: list[Entry], now: float) -> None:
        """A worker moves with all its threads, so its helpers need new loans afterwards."""
        for entry in moved:
            self.helpers.recall(entry, entry.borrowed, now)
            self._actions.append(events.Move(entry.request.id, entry.core))
        if moved:
            self.helpers.check(now)


def _full(held: Iterable[Cap | None]) -> set[Cap]:
    """Return the caps that are reached, given the cap of each core or slot that is held."""
    return {cap for cap, count in collections.Counter(held).items() if cap and count >= cap.cores}
