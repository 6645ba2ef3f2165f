"""Lending cores to the helper threads of running requests, and taking them back."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from trilane.runtime.constraints import Priority
from trilane.scheduler.cores import Claim, Cores, Grade, Helper
from trilane.scheduler.policy.events import Action, Cap, Lend, Request
from trilane.scheduler.policy.line import RUNNING, Entry, Line

DELAY_S = 0.001
"""A core that a request has left is lent only after this long, as the next one often follows."""

_CLAIMS = Claim.LOW_HELPER, Claim.MID_HELPER, Claim.HIGH_HELPER
_Offer: TypeAlias = tuple[int, Entry | None]
"""A core, and the request that would lose it."""


class Helpers:
    """Gives each running request as many cores as it wishes for, as far as its claim reaches.

    Equal claims share the cores evenly. ``suspend`` takes a victim and the request that displaces
    it, and ``low`` is the line of the requests that can be such victims.
    """

    def __init__(
        self,
        cores: Cores,
        entries: Mapping[int, Entry],
        low: Line,
        decide: Callable[[Action], None],
        suspend: Callable[[Entry, Entry, float], None],
    ) -> None:
        self._cores, self._entries, self._low = cores, entries, low
        self._decide, self._suspend = decide, suspend
        self.wishers: dict[int, Entry] = {}
        """The started requests that could use more than one core."""
        self._urgent: dict[int, Entry] = {}
        self._borrowers: dict[int, Entry] = {}
        self._reserved: dict[int, float] = {}
        """The cores that requests have just left, and until when they are not lent."""
        self.due_at = math.inf
        """When ``lend`` should be called next."""

    def wish(self, entry: Entry, cores: int, now: float) -> None:
        """Note a wish. A burst is mostly idle, so its claim is the weakest."""
        entry.wish = max(entry.wish, cores)
        entry.claim = (
            Claim.BURST_HELPER if entry.request.is_burst else _CLAIMS[entry.request.priority]
        )
        self.wishers[entry.request.id], self.due_at = entry, now
        if entry.claim is Claim.HIGH_HELPER:
            self._urgent[entry.request.id] = entry

    def core_left(self, entry: Entry, has_ended: bool, now: float) -> None:
        """Note that a request has lost its core, and so its helpers too."""
        self.recall(entry, entry.borrowed, now)
        if has_ended:
            if entry.status is RUNNING:
                self._reserved[entry.core] = now + DELAY_S
            self.wishers.pop(entry.request.id, None)
            self._urgent.pop(entry.request.id, None)
        self.due_at = min(self.due_at, now + DELAY_S) if self.wishers else math.inf

    # Taking cores back.

    def yield_to(self, priority: Priority) -> bool:
        """Whether some helper would give its core to a request of this priority."""
        return any(_yields(entry, priority) for entry in self._borrowers.values())

    def held_against(self, priority: Priority) -> Iterable[Cap | None]:
        """Yield the cap of each helper that would not."""
        for entry in self._borrowers.values():
            if not _yields(entry, priority):
                yield from [entry.request.cap] * len(entry.borrowed)

    def make_room(self, request: Request, now: float) -> None:
        """Recall the weakest helper, if a request needs its place under a cap."""
        if request.cap and self.room_under(request.cap) <= 0:
            sharing = [e for e in self._yielding_to(request) if e.request.cap == request.cap]
            self._recall_one(sharing, (False, -1), now)

    def clear_best_core(self, request: Request, now: float) -> None:
        """Recall the weakest helper, if a request needs its core: none is free, or none as good."""
        best = max(map(self._cores.grade, self._cores.free), default=(False, -1))
        self._recall_one(self._yielding_to(request), best, now)

    def _yielding_to(self, request: Request) -> list[Entry]:
        return [entry for entry in self._borrowers.values() if _yields(entry, request.priority)]

    def clear_better_than(self, entry: Entry, now: float) -> None:
        """Recall a helper from a core that a running request would rather be on."""
        priority = entry.request.priority
        yielding = [e for e in self._borrowers.values() if e is entry or _yields(e, priority)]
        self._recall_one(yielding, self._cores.grade(entry.core), now)

    def check(self, now: float) -> None:
        """End the loans that a warm-up has taken over, or that have come to be in the way."""
        helpers = self._cores.helpers
        for entry in list(self._borrowers.values()):
            unfit = [c for c in entry.borrowed if c not in helpers or not self._suits(c, entry)]
            self.recall(entry, unfit, now)
        self.due_at = now if self.wishers else math.inf

    def recall(self, entry: Entry, cores: Iterable[int], now: float) -> None:
        if leaving := set(cores):
            for core in sorted(leaving & self._cores.helpers.keys()):
                self._cores.end_help(core)
            self._announce(entry, tuple(c for c in entry.borrowed if c not in leaving), now)

    def _recall_one(self, borrowers: list[Entry], to_beat: Grade, now: float) -> None:
        """Free the best of these requests' borrowed cores, if its grade beats a given one."""
        cores, best = self._cores, None
        for entry in sorted(borrowers, key=_strength) if to_beat < cores.best_grade else ():
            if cores.grade(core := max(entry.borrowed, key=cores.grade)) > to_beat:
                to_beat, best = cores.grade(core), (entry, core)
            if to_beat == cores.best_grade:
                break
        if best:
            self.recall(best[0], best[1:], now)
            self.due_at = now

    # Lending them.

    def lend_to_urgent(self, now: float) -> bool:
        """Serve HIGH wishes, which come before LOW requests. Return whether any got a core."""
        if self._urgent:
            self._reserved.clear()
        return bool(self._urgent) and self._serve(self._urgent.values(), now)

    def lend(self, now: float) -> None:
        cores, reserved = self._cores, self._reserved
        self._reserved = {c: at for c in cores.free if (at := reserved.get(c, 0)) > now}
        if cores.free or cores.helpers or (self._urgent and self._low.running):
            while self._serve(self.wishers.values(), now):
                pass
        self.due_at = min(self._reserved.values(), default=math.inf)

    def _serve(self, wishers: Iterable[Entry], now: float) -> bool:
        """Find cores for the strongest claim that can have some, and say if there was one."""
        needy = [e for e in wishers if e.status is RUNNING and len(e.borrowed) + 1 < e.wish]
        for entry in sorted(needy, key=_strength, reverse=True):
            if entry.pending_outcome is None:
                offers = self._offers_for(entry)
                if (first := next(offers, None)) is None:  # Nor are there any for weaker ones.
                    break
                if self._take(entry, itertools.chain([first], offers), now):
                    return True
        return False

    def _offers_for(self, entry: Entry) -> Iterator[_Offer]:
        """Yield the cores that a request's claim reaches, those with the weakest use first."""
        cores, claim, borrowers = self._cores, entry.claim, self._borrowers.values()
        yield from ((core, None) for core in cores.open_to(claim) if core not in self._reserved)
        yield from _borrowed_by([other for other in borrowers if other.claim < claim])
        if claim > Claim.LOW_WORK and self._low.running:
            for request in sorted(cores.holders.values(), reverse=True):
                other = self._entries[request]
                is_victim = other.line is self._low and other.pending_outcome is None
                if is_victim and cores.loan_claim(other.core) < claim:
                    yield other.core, other
        kept = len(entry.borrowed) + 1
        richer = [e for e in borrowers if e.claim is claim and len(e.borrowed) > kept]
        yield from _borrowed_by(richer)

    def _take(self, entry: Entry, offers: Iterable[_Offer], now: float) -> bool:
        """Take the offers that suit a request, up to its wish and its cap."""
        cap, claim = entry.request.cap, entry.claim
        room = self.room_under(cap) if cap else math.inf
        taken: list[_Offer] = []
        losses = Counter[int]()
        for core, other in offers:
            count = len(entry.borrowed) + len(taken)
            is_new = other is None or other.request.cap != cap
            if (is_new and room <= 0) or not self._suits(core, entry):
                continue
            if other and other.claim is claim:
                if len(other.borrowed) - losses[other.request.id] <= count + 1:
                    continue
                losses[other.request.id] += 1
            taken.append((core, other))
            room -= is_new
            if count + 2 == entry.wish:
                break
        self._clear(taken, entry, now)
        for core, _ in taken:
            self._cores.help(core, Helper(entry.request.id, claim))
        if taken:
            self._announce(entry, (*entry.borrowed, *(core for core, _ in taken)), now)
        return bool(taken)

    def _clear(self, taken: list[_Offer], newcomer: Entry, now: float) -> None:
        """Recall the helpers, and suspend the requests, that are on these cores."""
        cores = {core for core, _ in taken}
        for other in {other.request.id: other for _, other in taken if other}.values():
            if other.core in cores:
                self._suspend(other, newcomer, now)
            else:
                self.recall(other, cores.intersection(other.borrowed), now)

    def _suits(self, core: int, entry: Entry) -> bool:
        """Whether a helper on a core would slow no request of its priority or above beside it."""
        cores, request = self._cores, entry.request
        for sibling in cores.siblings[core]:
            holder = cores.holders.get(sibling, request.id)
            if holder != request.id and self._entries[holder].request.priority >= request.priority:
                return False
        return True

    def room_under(self, cap: Cap) -> int:
        running = map(self._entries.__getitem__, self._cores.holders.values())
        return cap.cores - sum(1 + len(e.borrowed) for e in running if e.request.cap == cap)

    def _announce(self, entry: Entry, cores: tuple[int, ...], now: float) -> None:
        entry.borrow(cores, now)
        if cores:
            self._borrowers[entry.request.id] = entry
        else:
            del self._borrowers[entry.request.id]
        self._decide(Lend(entry.request.id, cores))


def _strength(entry: Entry) -> tuple[int, int, int]:
    """Sort by claim, and among equal claims put those with fewer helpers, then older ones, last."""
    return entry.claim, -len(entry.borrowed), -entry.request.id


def _borrowed_by(borrowers: list[Entry]) -> Iterator[_Offer]:
    """Offer borrowed cores, first of the requests that have most, so as to leave the rest even."""
    places = [(e.claim, -n, core, e) for e in borrowers for n, core in enumerate(e.borrowed)]
    return ((core, entry) for *_, core, entry in sorted(places))


def _yields(borrower: Entry, priority: Priority) -> bool:
    return priority > Priority.LOW or borrower.claim < Claim.LOW_WORK
