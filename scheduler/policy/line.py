"""The requests of one priority that want cores, or one accelerator, and whose turn it is."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from trilane.runtime.constraints import RequestStatus
from trilane.scheduler.cores import Claim
from trilane.scheduler.policy.estimates import Estimate, Estimates
from trilane.scheduler.policy.events import Cap, Request, Timings
from trilane.scheduler.policy.joinable import Joinable
from trilane.scheduler.policy.queues import QUEUES, BestChance, DeepestFirst, Fifo
from trilane.scheduler.slots import Slots

PENDING, RUNNING, PAUSED = RequestStatus.PENDING, RequestStatus.RUNNING, RequestStatus.PAUSED

SUSPENDED, CALLED, OWED, QUEUED, PASSED = range(5)
"""Where a request can wait, in the order in which they get cores.

A call is CALLED, since it goes on with the work of a request that has had its turn.
One that is too late to finish when its turn comes is PASSED, and starts only if nothing else waits.
The next request of its kind to arrive is OWED that turn, so that overload shuts no kind out.
"""
READER = 0
"""What a generator awaits while its reader is behind. No request has this id."""


class Pipeline(NamedTuple):
    """A model whose requests make calls, at one depth of calls."""

    model: int
    depth: int


class Deferral(NamedTuple):
    """One client's requests that wait for earlier ones of their pipeline to hear from calls."""

    pipeline: Pipeline
    client: int
    cap: Cap | None


class Entry(Struct, gc=False):
    """An open request, which has had its ``status`` from the time ``since``."""

    request: Request
    line: Line
    timings: Timings
    since: float
    status: RequestStatus = PENDING
    tier: int | None = None  # It has one while it waits for a core.
    core: int = -1  # On an accelerator, this is its slot.
    pending_outcome: RequestStatus | None = None  # It is decided, but the worker is still busy.
    kill_at: float = math.inf
    estimate: Estimate | None = None  # It has one if it has a deadline, and had to queue.
    wish: int = 1
    claim: Claim = Claim.NONE  # It is that of its helpers.
    borrowed: tuple[int, ...] = ()
    borrowed_at: float = 0.0
    awaited: frozenset[int] = frozenset()
    """Its open calls, and perhaps READER. While there are any it is PAUSED, and in no queue."""
    batch: Batch | None = None  # As a member it counts as RUNNING, and the batch has the core.
    group: Cap | Deferral | None = None  # This names the queues in which it waits.

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.request.model, self.request.depth)

    def timings_at(self, now: float) -> Timings:
        """Return its timings so far. A member has its batch's, apart from its wait in the queue."""
        if self.batch is None:
            view = replace(self, timings=replace(self.timings))
            view.move(self.status, now)
            if self.borrowed:
                view.borrow(self.borrowed, now)
            return view.timings
        timings = self.batch.timings_at(now)
        timings.queue_s = self.timings.queue_s
        timings.preemptions_caused = self.timings.preemptions_caused
        return timings

    def borrow(self, cores: tuple[int, ...], now: float) -> None:
        """Change its helpers' cores, and add the time that they had the old ones to the timings."""
        self.timings.helper_s += len(self.borrowed) * (now - self.borrowed_at)
        self.timings.cores = max(self.timings.cores, 1 + len(cores))
        self.borrowed, self.borrowed_at = cores, now

    def move(self, status: RequestStatus, now: float) -> None:
        """Change the status, and add the time spent in the old one to the timings."""
        if self.status is RUNNING:
            self.timings.run_s += now - self.since
        elif self.status is PENDING:
            self.timings.queue_s += now - self.since
        elif self.awaited:
            self.timings.waiting_s += now - self.since
        else:
            self.timings.paused_s += now - self.since
        self.status, self.since = status, now

    def measure(self, outcome: RequestStatus, now: float) -> None:
        """Tell its estimate, once, how long it has taken."""
        estimate, self.estimate, timings = self.estimate, None, self.timings
        took_s = timings.run_s + timings.paused_s + timings.waiting_s
        if estimate and outcome is RequestStatus.FINISHED:
            estimate.finished(took_s, now)
        elif estimate and outcome is RequestStatus.TIMED_OUT:
            estimate.missed(took_s, timings.queue_s, now)


class Batch(Entry, gc=False):
    """Requests that run as one. It has no client and is in no limit, and no member outlives it."""

    members: dict[int, Entry] = field(default_factory=dict)
    left_out: dict[int, int] = field(default_factory=dict)
    is_delivering: bool = False  # Its worker may be writing to the members' buffers.
    allowed_s: float = math.inf  # Once a member has left, it may take only this long.


class Line:
    """Holds a queue for each tier. With ``slots``, it is the line for an accelerator.

    The requests of a cap, or of a deferral, have queues of their own, so that others pass them.
    """

    def __init__(self, order: str, entries: dict[int, Entry], slots: Slots | None = None) -> None:
        self._entries, self.slots = entries, slots
        self.order = QUEUES[order]()
        self._queues: dict[Cap | Deferral | None, list[Fifo]] = {None: _queues_around(self.order)}
        self._estimates = Estimates()
        self._owed: set[Estimate] = set()
        self.joinable = Joinable()
        self.waiting = self.running = 0
        self.groups = 0
        """How many caps and deferrals have requests waiting."""

    @property
    def queued(self) -> int:
        return self.waiting - sum(len(queues[SUSPENDED]) for queues in self._queues.values())

    def add(self, entry: Entry) -> None:
        """Queue a request that has not started."""
        tier = QUEUED
        if entry.request.parent:
            tier = CALLED
        elif entry.request.deadline < math.inf:
            entry.estimate = self._estimates.of(entry.request)
            if entry.estimate in self._owed:
                self._owed.remove(entry.estimate)
                tier = OWED
        self.put(entry, tier)
        if entry.request.rows:
            self.joinable.add(entry.request)

    def put(self, entry: Entry, tier: int, deferral: Deferral | None = None) -> None:
        group = entry.group = deferral or entry.request.cap
        if group not in self._queues:
            self._queues[group] = _queues_around(self.order.for_one_client())
            self.groups += 1
        self._queues[group][tier].put(entry.request)
        entry.tier = tier
        self.waiting += 1

    def defer(self, entry: Entry) -> None:
        """Let others pass a request for as long as its pipeline is full."""
        request, tier = entry.request, entry.tier
        assert tier is not None
        self._withdraw(entry)
        self.put(entry, tier, Deferral(entry.pipeline, request.client, request.cap))

    def _withdraw(self, entry: Entry) -> None:
        assert entry.tier is not None
        queues = self._queues[entry.group]
        queues[entry.tier].discard(entry.request)
        entry.tier = None
        self.waiting -= 1
        if entry.group is not None and not any(queues):
            del self._queues[entry.group]
            self.groups -= 1

    def remove(self, entry: Entry) -> None:
        self._withdraw(entry)
        if entry.request.rows:
            self.joinable.discard(entry.request)
        if self._owed and not self.waiting:
            self._owed.clear()

    def pass_over(self, entry: Entry) -> None:
        """Put a late request behind all others. A turn that was owed is not owed again."""
        assert entry.estimate is not None and entry.tier is not None
        queues = self._queues[entry.group]
        queues[entry.tier].discard(entry.request)
        queues[PASSED].put(entry.request)
        if entry.request.rows:
            self.joinable.discard(entry.request)
        if entry.tier == QUEUED:
            self._owed.add(entry.estimate)
        entry.tier = PASSED

    def first(self, full: Container[Cap | Pipeline]) -> Entry | None:
        """Return the request whose turn it is, apart from those of ``full`` caps and pipelines."""
        if not self.groups:
            return self._first_of(self._queues[None])
        allowed = (queues for group, queues in self._queues.items() if _may_go(group, full))
        first = min(filter(None, map(self._first_of, allowed)), key=self._rank, default=None)
        ahead = self.order.ahead_of(first.request) if first and first.tier == QUEUED else None
        return first if ahead is None else self._entries[ahead]

    def _first_of(self, queues: list[Fifo]) -> Entry | None:
        for queue in queues:
            if (first := queue.first()) is not None:
                return self._entries[first]
        return None

    def _rank(self, entry: Entry) -> tuple[int, float, int]:
        assert entry.tier is not None
        return entry.tier, self._queues[None][entry.tier].rank(entry.request), entry.request.id


def _may_go(group: Cap | Deferral | None, full: Container[Cap | Pipeline]) -> bool:
    if isinstance(group, Deferral):
        return group.pipeline not in full and group.cap not in full
    return group not in full


def _queues_around(queued: Fifo) -> list[Fifo]:
    return [Fifo(), DeepestFirst(), Fifo(), queued, BestChance()]
