"""The one allocator of cores.

A core here is a place for one worker to run. With ``cores_per_worker`` it stands for a group of
CPUs, and has the number of the first.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

Grade: TypeAlias = tuple[bool, int]


class Cores:
    """Each core is held by a request, or is free. A core may also be on loan to a worker.

    The policy takes cores for requests, and the pool borrows them for work that no request waits
    for. To the policy a free core on loan is simply free: when it takes one, the pool must
    ``recall`` the loan before the request runs there.

    ``speeds`` ranks the cores, and ``siblings`` has those that share each one's physical core.
    """

    def __init__(
        self,
        cores: Iterable[int],
        speeds: Mapping[int, int] | None = None,
        siblings: Mapping[int, Collection[int]] | None = None,
    ) -> None:
        self.free = list(cores)
        """A stack, since the core that was freed last has the warmest caches."""
        self.count = len(self.free)
        self.holders: dict[int, int] = {}
        """The id of the request on each core that is not free."""
        self.loans: dict[int, int] = {}
        """The id of the worker on each core that is on loan."""
        self.crowded: frozenset[int] = frozenset()
        """The cores that other programs keep busy."""
        self._speeds = {core: (speeds or {}).get(core, 0) for core in self.free}
        self._siblings = {core: (siblings or {}).get(core, ()) for core in self.free}
        self.best_grade = True, max(self._speeds.values())
        self.differ_in_speed = len(set(self._speeds.values())) > 1
        self._differ = self.differ_in_speed or any(self._siblings.values())

    def grade(self, core: int) -> Grade:
        """Rank a core by what is worth moving running work for: to be alone on it, and speed."""
        return core not in self.crowded, self._speeds[core]

    def lendable(self) -> list[int]:
        """List the free cores that are not on loan: the best first, and then the longest free."""
        return sorted((c for c in self.free if c not in self.loans), key=self._appeal, reverse=True)

    def take(self, request: int) -> int:
        """Give the best free core to a request."""
        free = self.free
        uneven = self.loans or self.crowded or self._differ
        if uneven and self._appeal(free[-1]) != (True, True, True, self.best_grade[1]):
            free.sort(key=self._appeal)
        core = free.pop()
        self.holders[core] = request
        return core

    def give_back(self, core: int) -> None:
        del self.holders[core]
        self.free.append(core)

    def swap(self, held: int, other: int) -> None:
        """Move a core's request to another core. That one's request, if any, takes its place."""
        if other in self.holders:
            self.holders[held], self.holders[other] = self.holders[other], self.holders[held]
        else:
            self.free[self.free.index(other)] = held
            self.holders[other] = self.holders.pop(held)

    def lend(self, core: int, worker: int) -> None:
        assert core not in self.loans, f"core {core} is on loan already"
        self.loans[core] = worker

    def recall(self, core: int) -> int:
        """End the loan of a core, and return the worker that had it."""
        return self.loans.pop(core)

    def end_loans(self, worker: int) -> None:
        """Take back whatever a worker has borrowed."""
        self.loans = {core: other for core, other in self.loans.items() if other != worker}

    def _appeal(self, core: int) -> tuple[bool, bool, bool, int]:
        """Rank a free core: no other program on it, no loan, no busy sibling, and then speed."""
        is_whole = not any(s in self.holders or s in self.crowded for s in self._siblings[core])
        return core not in self.crowded, core not in self.loans, is_whole, self._speeds[core]
