"""Moving running requests to better cores. Each function returns the requests that it moved."""

from __future__ import annotations

from collections.abc import Iterable

from trilane.scheduler.cores import Cores
from trilane.scheduler.policy.line import Entry

SETTLE_S = 0.002
"""A request that has had its core for less than this is not worth a swap."""


def precedence(entry: Entry) -> tuple[int, int]:
    """Sort the highest requests first, and within a priority the oldest."""
    return -entry.request.priority, entry.request.id


def clear_a_better_core(cores: Cores, freed: int, lower: Iterable[Entry]) -> list[Entry]:
    """If a lower request has a better core than the one that was freed, move it there."""
    best = max(lower, key=lambda entry: cores.grade(entry.core), default=None)
    if best is None or cores.grade(best.core) <= cores.grade(freed):
        return []
    cores.swap(best.core, freed)
    best.core = freed
    return [best]


def move_to_better_cores(cores: Cores, running: Iterable[Entry], now: float) -> list[Entry]:
    """Let each running request, the highest and oldest first, have the best core that is left.

    It takes a free one, or swaps with a request that comes after it.
    """
    order = sorted(running, key=precedence)
    before = [entry.core for entry in order]
    for index, entry in enumerate(order):
        if cores.grade(entry.core) == cores.best_grade:
            continue
        may_swap = now - entry.since >= SETTLE_S
        later = {other.core: other for other in order[:index:-1] if may_swap}
        best = max((entry.core, *cores.free, *later), key=cores.grade)
        if best != entry.core:
            cores.swap(entry.core, best)
            if best in later:
                later[best].core = entry.core
            entry.core = best
    return [entry for entry, core in zip(order, before, strict=True) if entry.core != core]
