"""Phases, which are the parts of a table that threads share, and how many threads can gain.

A phase is a set of tasks that may run in any order, all of which end before the next record begins.
Its records are those that one thread would walk through anyway. Before them come a ``Head`` and an
index, in which a thread finds the task of any number. That is a tree of ``Entry``, parents first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trilane.workers.compute.native.team.board import MAX_THREADS

PHASE_MARK = 1

LEAST_SHARED_CYCLES = 2_000_000
"""A run with less in its phases, about a millisecond, would not repay a loan and a wake-up."""
_CYCLES_PER_THREAD = 800_000
"""A thread is only wished for if the phases have this much for each."""
_WAKE_CYCLES, _PHASE_CYCLES = 50_000, 3000
"""What it costs the owner to wake one helper, and every thread to start and end a phase."""
_LEAST_YIELD = 0.35
"""Each further thread must add this share of one thread's speed."""
_SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, MAX_THREADS)


class Head(NamedTuple):
    """The first words of a phase."""

    mark: int
    cycles: int
    tasks: int
    batch: int
    """How many tasks one claim covers. Tiny ones are not worth a claim each."""
    depth: int
    """How many counters the loops around the phase have."""
    body: int
    """The words from here to the first record."""
    end: int
    """The words from here to the record after the phase."""


class Entry(NamedTuple):
    """The words of one node of an index."""

    tasks: int
    words: int
    """The length of this entry and of all those under it."""
    level: int
    """The level of the loop that it stands for, or else 0."""
    turn: int
    """The tasks in one turn of that loop."""
    begin: int
    """Where its records are, from the phase's first. With no children, they are a task. Otherwise
    they prepare a thread's private scratch space for the children."""
    end: int


class Node(NamedTuple):
    """A node of an index while it is recorded. ``longest`` is the cycles of its longest task."""

    tasks: int
    longest: int
    begin: int = 0
    end: int = 0
    level: int = 0
    children: Sequence[Node] = ()

    @classmethod
    def over(cls, children: Sequence[Node], turns: int = 1, level: int = 0) -> Node:
        longest = max((child.longest for child in children), default=0)
        return cls(turns * sum(child.tasks for child in children), longest, 0, 0, level, children)

    def words(self) -> list[int]:
        below = [word for child in self.children for word in child.words()]
        turn, length = sum(child.tasks for child in self.children), len(Entry._fields) + len(below)
        return [self.tasks, length, self.level, turn, self.begin, self.end, *below]


def wish(cycles: int, phases: Counter[tuple[int, int]]) -> int:
    """Return the most threads that a run of so many cycles uses well.

    ``phases`` counts its phases, by their claims and their cycles.
    """
    shared = sum(count * cost for (_, cost), count in phases.items())
    if shared < LEAST_SHARED_CYCLES:
        return 1
    best, best_speed = 1, 1.0
    for threads in _SIZES:
        spread = sum(_spread(phases, threads)) + (threads - 1) * _WAKE_CYCLES
        speed = cycles / (cycles - shared + spread)
        if threads * _CYCLES_PER_THREAD > shared:
            break
        if speed - best_speed >= _LEAST_YIELD * (threads - best):
            best, best_speed = threads, speed
    return best


def _spread(phases: Counter[tuple[int, int]], threads: int) -> Iterator[int]:
    for (claims, cycles), count in phases.items():
        yield count * (-(-claims // threads) * cycles // claims + _PHASE_CYCLES)
