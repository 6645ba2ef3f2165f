"""The open requests of one priority, and whose turn it is among those that wait."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator

from msgspec import Struct

from trilane.runtime.constraints import RequestStatus
from trilane.scheduler.cores import Claim
from trilane.scheduler.heap import IdHeap
from trilane.scheduler.policy.estimates import Estimate, Estimates
from trilane.scheduler.policy.events import Cap, Request, Timings
from trilane.scheduler.policy.queues import QUEUES, BestChance, DeepestFirst, Fifo

PENDING, RUNNING, PAUSED = RequestStatus.PENDING, RequestStatus.RUNNING, RequestStatus.PAUSED

SUSPENDED, CALLED, OWED, QUEUED, PASSED = range(5)
"""Where a request can wait, in the order in which they get cores.

A call is CALLED, since it goes on with the work of a request that has had its turn.
One that is too late to finish when its turn comes is PASSED, and starts only if nothing else waits.
The next request of its kind to arrive is OWED that turn, so that overload shuts no kind out.
"""
READER = 0
"""What a generator awaits while its reader is behind. No request has this id."""


class Entry(Struct, gc=False):
    """An open request, which has had its ``status`` from the time ``since``."""

    request: Request
    backlog: Backlog
    timings: Timings
    since: float
    status: RequestStatus = PENDING
    tier: int | None = None  # It has one while it waits for a core.
    core: int = -1
    pending_outcome: RequestStatus | None = None  # It is decided, but the worker is still busy.
    kill_at: float = math.inf
    estimate: Estimate | None = None  # It has one if it has a deadline, and had to queue.
    wish: int = 1
    claim: Claim = Claim.NONE  # It is that of its helpers.
    borrowed: tuple[int, ...] = ()
    borrowed_at: float = 0.0
    awaited: frozenset[int] = frozenset()
    """Its open calls, and perhaps READER. While there are any it is PAUSED, and in no queue."""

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


class Backlog:
    """Holds a queue for each tier. Requests with a cap have their own, so that others pass them."""

    def __init__(self, order: str, entries: dict[int, Entry]) -> None:
        self._entries = entries
        self.order = QUEUES[order]()
        self._queues: dict[Cap | None, list[Fifo]] = {None: _queues_around(self.order)}
        self._estimates = Estimates()
        self._owed: set[Estimate] = set()
        self.open = self.waiting = self.running = 0
        self.calls = 0
        """How many calls are open. They are not in ``open`` or ``by_client``, nor in any limit."""
        self._followers = Counter[int]()
        self.caps = 0
        """How many caps have requests waiting."""
        self.by_client: dict[int, dict[int, Entry]] = {}
        self.departed: set[int] = set()
        """The clients that have left, and whose requests are not all cancelled yet."""
        self.deadlines = IdHeap()
        """The deadlines of the requests that have not started."""

    @property
    def queued(self) -> int:
        suspended = sum(len(queues[SUSPENDED]) for queues in self._queues.values())
        return self.waiting - suspended + self._followers.total()

    def open_of(self, client: int) -> int:
        return len(self.by_client.get(client, ())) + self._followers[client]

    def count_followers(self, client: int, change: int) -> None:
        self.open += change
        self._followers[client] += change
        if not self._followers[client]:
            del self._followers[client]

    def forget(self, request: Request) -> None:
        """Stop counting a request that has ended."""
        self.open -= 1
        if request.followers:
            self.count_followers(request.client, -request.followers)
        own = self.by_client[request.client]
        del own[request.id]
        if not own:
            del self.by_client[request.client]
            self.departed.discard(request.client)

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

    def put(self, entry: Entry, tier: int) -> None:
        request = entry.request
        if request.cap not in self._queues:
            self._queues[request.cap] = _queues_around(self.order.for_one_client())
            self.caps += 1
        self._queues[request.cap][tier].put(request)
        entry.tier = tier
        self.waiting += 1

    def remove(self, entry: Entry) -> None:
        assert entry.tier is not None
        cap = entry.request.cap
        self._queues[cap][entry.tier].discard(entry.request)
        entry.tier = None
        self.waiting -= 1
        if cap is not None and not any(self._queues[cap]):
            del self._queues[cap]
            self.caps -= 1
        if self._owed and not self.waiting:
            self._owed.clear()

    def pass_over(self, entry: Entry) -> None:
        """Put a late request behind all others. A turn that was owed is not owed again."""
        assert entry.estimate is not None and entry.tier is not None
        queues = self._queues[entry.request.cap]
        queues[entry.tier].discard(entry.request)
        queues[PASSED].put(entry.request)
        if entry.tier == QUEUED:
            self._owed.add(entry.estimate)
        entry.tier = PASSED

    def first(self, full: Container[Cap | None]) -> Entry | None:
        """Return the request whose turn it is, leaving out those whose cap is ``full``."""
        if not self.caps:
            return self._first_of(self._queues[None])
        allowed = (queues for cap, queues in self._queues.items() if cap not in full)
        first = min(filter(None, map(self._first_of, allowed)), key=self._rank, default=None)
        ahead = self.order.ahead_of(first.request) if first and first.tier == QUEUED else None
        return first if ahead is None else self._entries[ahead]

    def overdue(self, now: float) -> Iterator[Entry]:
        """Yield the requests that are to end without starting. End each before taking the next."""
        while self.deadlines.lowest <= now and (expired := self.deadlines.first()) is not None:
            yield self._entries[expired]
        while self.departed:
            own = self.by_client.get(client := next(iter(self.departed)), {})
            if pending := next((e for e in own.values() if e.status is PENDING), None):
                yield pending
            else:
                self.departed.remove(client)

    def _first_of(self, queues: list[Fifo]) -> Entry | None:
        for queue in queues:
            if (first := queue.first()) is not None:
                return self._entries[first]
        return None

    def _rank(self, entry: Entry) -> tuple[int, float, int]:
        assert entry.tier is not None
        return entry.tier, self._queues[None][entry.tier].rank(entry.request), entry.request.id


def _queues_around(queued: Fifo) -> list[Fifo]:
    return [Fifo(), DeepestFirst(), Fifo(), queued, BestChance()]
