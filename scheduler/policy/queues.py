"""The order in which the queued requests of one priority start."""

from __future__ import annotations

from collections.abc import Callable

from trilane.scheduler.heap import IdHeap
from trilane.scheduler.policy.events import Request

_TURN_S = 0.0001
"""This is charged for each start, so that clients that have had equal time take turns."""


class Fifo:
    """Starts the oldest request, which has the lowest id. Other orders override its hooks."""

    def __init__(self) -> None:
        self._heap = IdHeap()

    def __len__(self) -> int:
        return len(self._heap)

    def put(self, request: Request) -> None:
        self._heap.put(request.id, self.rank(request))

    def discard(self, request: Request) -> None:
        self._heap.discard(request.id)

    def first(self) -> int | None:
        return self._heap.first()

    def rank(self, request: Request) -> float:
        """Return what orders the request. Of equal ranks, the oldest request comes first."""
        return request.id

    def ahead_of(self, request: Request) -> int | None:
        """Return a request that precedes this one, which is queued elsewhere, whatever its rank."""
        return None

    def for_one_client(self) -> Fifo:
        """Return an empty queue that has this order for the requests of a single client."""
        return type(self)()

    def started(self, request: Request) -> None:
        """Note that a request got a core, whether or not it had to queue."""

    def ended(self, request: Request, run_s: float) -> None:
        """Note that a request ended, after it had a core for this long."""

    def forget(self, client: int) -> None:
        """Note that a client has left."""


class EarliestDeadline(Fifo):
    """Starts the request whose deadline is first, and among equal deadlines the oldest."""

    def rank(self, request: Request) -> float:
        return request.deadline


class BestChance(Fifo):
    """Starts the request that has the most time left."""

    def rank(self, request: Request) -> float:
        return -request.deadline


class DeepestFirst(Fifo):
    """Starts the most deeply nested call, so that few requests wait, each with a worker."""

    def rank(self, request: Request) -> float:
        return -request.depth


class Fair(Fifo):
    """Starts the oldest request of the client that has had a core for the least time.

    A client that was idle has saved nothing up: its count is raised to that of the last to start.
    """

    def __init__(self) -> None:
        super().__init__()  # Here the heap holds the clients that have something queued.
        self._queues: dict[int, Fifo] = {}
        self._served_s: dict[int, float] = {}
        self._floor_s = 0.0

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def put(self, request: Request) -> None:
        if request.client not in self._queues:
            self._queues[request.client] = Fifo()
            self._heap.put(request.client, self._catch_up(request))
        self._queues[request.client].put(request)

    def discard(self, request: Request) -> None:
        queue = self._queues[request.client]
        queue.discard(request)
        if not queue:
            del self._queues[request.client]
            self._heap.discard(request.client)

    def first(self) -> int | None:
        client = super().first()
        return None if client is None else self._queues[client].first()

    def rank(self, request: Request) -> float:
        return max(self._served_s.get(request.client, 0.0), self._floor_s)

    def ahead_of(self, request: Request) -> int | None:
        oldest = self._queues[request.client].first() if request.client in self._queues else None
        return oldest if oldest is not None and oldest < request.id else None

    def for_one_client(self) -> Fifo:
        return Fifo()

    def started(self, request: Request) -> None:
        self._floor_s = self._catch_up(request)
        self.ended(request, _TURN_S)

    def ended(self, request: Request, run_s: float) -> None:
        if request.client in self._served_s:
            self._served_s[request.client] += run_s
            if request.client in self._queues:
                self._heap.put(request.client, self._served_s[request.client])

    def forget(self, client: int) -> None:
        self._served_s.pop(client, None)

    def _catch_up(self, request: Request) -> float:
        served_s = self._served_s[request.client] = self.rank(request)
        return served_s


QUEUES: dict[str, Callable[[], Fifo]] = {"fifo": Fifo, "deadline": EarliestDeadline, "fair": Fair}
