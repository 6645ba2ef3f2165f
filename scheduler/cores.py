"""The one allocator of cores.

A core here is a place for one worker to run. With ``cores_per_worker`` it stands for a group of
CPUs, and has the number of the first.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from trilane.runtime.constraints import Priority

Grade: TypeAlias = tuple[bool, int]


class Claim(enum.IntEnum):
    """What a core is borrowed for. A stronger claim takes it from a weaker one.

    *Work* is a request or a warm-up, of the LOW lane or of a higher one.
    """

    NONE = enum.auto()
    POLLING = enum.auto()
    BURST_HELPER = enum.auto()
    LOW_HELPER = enum.auto()
    MID_HELPER = enum.auto()
    LOW_WORK = enum.auto()
    HIGH_HELPER = enum.auto()
    HIGHER_WORK = enum.auto()


def claim_of_work(lane: Priority) -> Claim:
    return Claim.LOW_WORK if lane is Priority.LOW else Claim.HIGHER_WORK


class Helper(NamedTuple):
    request: int
    claim: Claim


class Cores:
    """Each core is held by a request, has a helper, or is free. It may also be on loan to a worker.

    The policy takes cores for requests and their helpers, and the pool borrows them for work that
    no request waits for. To a request a free core on loan is simply free: when the policy takes
    one, the pool must ``recall`` the loan before the request runs there.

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
        self.helpers: dict[int, Helper] = {}
        self.are_contested = False
        """Whether a request would take any core that a HIGH helper gave up to a warm-up."""
        self.loans: dict[int, int] = {}
        """The id of the worker on each core that is on loan."""
        self._loan_claims: dict[int, Claim] = {}
        self.crowded: frozenset[int] = frozenset()
        """The cores that other programs keep busy."""
        self._speeds = {core: (speeds or {}).get(core, 0) for core in self.free}
        self.siblings = {core: (siblings or {}).get(core, ()) for core in self.free}
        self.best_grade = True, max(self._speeds.values())
        self._best_appeal = True, True, True, self.best_grade[1]
        self.differ_in_speed = len(set(self._speeds.values())) > 1
        self.share_physical_cores = any(self.siblings.values())
        self._differ = self.differ_in_speed or self.share_physical_cores

    def grade(self, core: int) -> Grade:
        """Rank a core by what is worth moving running work for: to be alone on it, and speed."""
        return core not in self.crowded, self._speeds[core]

    def is_better(self, core: int, than: int) -> bool:
        """Whether a free core is worth moving to, and would be chosen, from one that is on loan."""
        crowded, _, *rest = self._appeal(than)
        return self.grade(core) > self.grade(than) and self._appeal(core) > (crowded, True, *rest)

    def lendable(self, claim: Claim) -> list[int]:
        """List the cores that a warm-up may borrow: the free ones, then those of weaker helpers."""
        claim = min(claim, Claim.LOW_WORK) if self.are_contested else claim
        weaker = [core for core, helper in self.helpers.items() if helper.claim < claim]
        return self.open_to(Claim.POLLING) + sorted(weaker, key=lambda c: self.helpers[c].claim)

    def open_to(self, claim: Claim) -> list[int]:
        """List the free cores without as strong a loan: the best first, then the longest free."""
        if not (self.loans or self._differ or self.crowded):
            return self.free.copy()
        weaker = (core for core in self.free if self.loan_claim(core) < claim)
        return sorted(weaker, key=self._appeal, reverse=True)

    def loan_claim(self, core: int) -> Claim:
        return self._loan_claims[core] if core in self.loans else Claim.NONE

    def take(self, request: int) -> int:
        """Give the best free core to a request."""
        free = self.free
        top = free[-1]
        may_be_beaten = self._differ or top in self.crowded or top in self.loans
        if may_be_beaten and len(free) > 1 and self._appeal(top) != self._best_appeal:
            free.sort(key=self._appeal)
        core = free.pop()
        self.holders[core] = request
        return core

    def prefer(self, core: int) -> None:
        """Let a free core be taken next, unless another is better."""
        self.free.remove(core)
        self.free.append(core)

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

    def help(self, core: int, helper: Helper) -> None:
        self.free.remove(core)
        self.helpers[core] = helper

    def end_help(self, core: int) -> None:
        del self.helpers[core]
        self.free.append(core)

    def lend(self, core: int, worker: int, claim: Claim) -> None:
        """Lend a core to a worker. If a helper had it, the policy must hear of that."""
        assert core not in self.loans, f"core {core} is on loan already"
        if core in self.helpers:
            self.end_help(core)
        self.loans[core], self._loan_claims[core] = worker, claim

    def recall(self, core: int) -> int:
        """End the loan of a core, and return the worker that had it."""
        return self.loans.pop(core)

    def end_loans(self, worker: int) -> None:
        """Take back whatever a worker has borrowed."""
        self.loans = {core: other for core, other in self.loans.items() if other != worker}

    def _appeal(self, core: int) -> tuple[bool, bool, bool, int]:
        """Rank a free core: no other program on it, no loan, no busy sibling, and then speed."""
        is_whole = True
        for sibling in self.siblings[core]:  # A generator would cost each request 2 µs.
            if sibling in self.holders or sibling in self.helpers or sibling in self.crowded:
                is_whole = False
        return core not in self.crowded, core not in self.loans, is_whole, self._speeds[core]
