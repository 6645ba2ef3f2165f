"""A priority queue of ids from which any member can be withdrawn cheaply."""

from __future__ import annotations

import heapq
import math


class IdHeap:
    """Gives the lowest rank first. Withdrawn entries stay until they outnumber the rest."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []
        """The entry on top is never one that was withdrawn."""
        self._ranks: dict[int, float] = {}
        self.lowest = math.inf
        """The lowest rank, or infinity while there is no member."""

    def __len__(self) -> int:
        return len(self._ranks)

    def first(self) -> int | None:
        """Return the member with the lowest rank."""
        return self._heap[0][1] if self._heap else None

    def put(self, member: int, rank: float) -> None:
        """Add a member, or change its rank."""
        if member in self._ranks:
            self.discard(member)
        self._ranks[member] = rank
        heapq.heappush(self._heap, (rank, member))
        self.lowest = self._heap[0][0]

    def discard(self, member: int) -> None:
        heap, ranks = self._heap, self._ranks
        ranks.pop(member, None)
        if not ranks:
            heap.clear()
            self.lowest = math.inf
        elif heap[0][1] == member:
            heapq.heappop(heap)
            while ranks.get((top := heap[0])[1]) != top[0]:
                heapq.heappop(heap)
            self.lowest = top[0]
        elif len(heap) > 2 * len(ranks) + 64:
            heap[:] = zip(ranks.values(), ranks, strict=True)
            heapq.heapify(heap)
