"""The one allocator of cores.

A core here is a place for one worker to run. With ``cores_per_worker`` it stands for a group of
CPUs, and has the number of the first.
"""

from __future__ import annotations

from collections.abc import Iterable


class Cores:
    """Each core is held by a request, or is free. A free core may be on loan to a worker.

    The policy takes cores for requests, and the pool borrows them for work that no request waits
    for. To the policy a core on loan is as good as free: when it takes one, the pool must
    ``recall`` the loan before the request runs there.
    """

    def __init__(self, cores: Iterable[int]) -> None:
        self.free = list(cores)
        """A stack, since the core that was freed last has the warmest caches."""
        self.count = len(self.free)
        self.holders: dict[int, int] = {}
        """The id of the request on each core that is not free."""
        self.loans: dict[int, int] = {}
        """The id of the worker on each core that is on loan."""

    def lendable(self) -> list[int]:
        """List the free cores that are not on loan."""
        return [core for core in self.free if core not in self.loans]

    def take(self, request: int) -> int:
        """Give a free core to a request, sparing those on loan if there is a choice."""
        if self.loans:
            self.free.sort(key=lambda core: core not in self.loans)
        core = self.free.pop()
        self.holders[core] = request
        return core

    def give_back(self, core: int) -> None:
        del self.holders[core]
        self.free.append(core)

    def lend(self, core: int, worker: int) -> None:
        assert core not in self.holders and core not in self.loans, f"core {core} is in use"
        self.loans[core] = worker

    def recall(self, core: int) -> int:
        """End the loan of a core, and return the worker that had it."""
        return self.loans.pop(core)

    def end_loans(self, worker: int) -> None:
        """Take back whatever a worker has borrowed."""
        self.loans = {core: other for core, other in self.loans.items() if other != worker}
