"""A priority queue of ids from which any member can be withdrawn cheaply."""

from __future__ import annotations

import heapq


class IdHeap:
    """Gives the lowest rank first. Withdrawn entries stay until they outnumber the rest."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []
        self._ranks: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._ranks)

    def put(self, member: int, rank: float) -> None:
        """Add a member, or change its rank."""
        self._ranks[member] = rank
        heapq.heappush(self._heap, (rank, member))
        if len(self._heap) > 2 * len(self._ranks) + 64:
            self._heap = [(rank, member) for member, rank in self._ranks.items()]
            heapq.heapify(self._heap)

    def discard(self, member: int) -> None:
        self._ranks.pop(member, None)
        if not self._ranks:
            self._heap.clear()

    def first(self) -> tuple[float, int] | None:
        """Return the lowest rank and its member."""
        heap = self._heap
        while heap:
            rank, member = heap[0]
            if self._ranks.get(member) == rank:
                return heap[0]
            heapq.heappop(heap)
        return None
