"""Reuses the calls that one step has recorded for another step of the same kind and shapes.

Recording is most of the cost of a plan, and a model repeats its layers. Two such steps differ only
in the addresses of their tensors, so the second copies the first one's words and moves those.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.limits import KEPT_BYTES, MAX_TEMPLATE_BYTES
from trilane.workers.compute.native import loader
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import Native
from trilane.workers.compute.native.table import Table


class Template(NamedTuple):
    """What one step added to a table."""

    words: array[int]
    pointers: list[tuple[int, int, list[int]]]
    """For each tensor that the words point into: its position, its address and those words."""
    held: list[Array]
    cycles: int
    phases: Counter[tuple[int, int]]
    scratch_bytes: int
    is_ambiguous: bool
    """Whether two operands were one tensor, so that nothing tells which a word points into."""

    def places(self) -> Array:
        """Return where the words are that point into tensors."""
        return np.array([place for *_, places in self.pointers for place in places], np.int64)

    def moved(self, addresses: Array) -> list[bytes]:
        """Return the words for many steps at once. A row has the addresses of one's tensors."""
        moves = [(place, i, address) for i, address, places in self.pointers for place in places]
        places, positions, origins = np.array(moves, np.int64).reshape(-1, 3).T
        rows = np.frombuffer(self.words, np.int64)[None].repeat(len(addresses), 0)
        rows[:, places] += addresses[:, positions] - origins
        return [row.tobytes() for row in rows]

    def replay(self, table: Table, tensors: Sequence[Array | None]) -> None:
        """Add the same calls to a table, for other tensors of the same shapes."""
        words, start = table.words, len(table.words)
        words.extend(self.words)
        for position, address, places in self.pointers:
            shift = address_of(tensors[position]) - address  # type: ignore[arg-type]
            for place in places:
                words[start + place] += shift
        table.held += self.held
        table.cycles += self.cycles
        table.scratch_bytes = max(table.scratch_bytes, self.scratch_bytes)
        for phase, count in self.phases.items():
            table.phases[phase] += count


Templates: TypeAlias = dict[bool, Template]
"""The templates that steps of one kind and shapes can reuse, by whether a table has phases."""


def add(table: Table, op: Native, tensors: Sequence[Array | None], known: Templates) -> Template:
    """Add a step's calls to a table: from a known template, or else by recording one."""
    table.start_step(tensors)
    if template := known.get(table.shares):
        template.replay(table, tensors)
        return template
    template = record(table, op, tensors)
    size = 8 * len(template.words) + sum(x.nbytes for x in template.held)
    is_small = size <= MAX_TEMPLATE_BYTES and template.scratch_bytes <= KEPT_BYTES
    if is_small and not template.is_ambiguous:
        known[table.shares] = template
    return template


def record(table: Table, op: Native, tensors: Sequence[Array | None]) -> Template:
    """Record a step, and return its template."""
    start, first_held, cycles = len(table.words), len(table.held), table.cycles
    phases, scratch_bytes = table.phases, table.scratch_bytes
    table.phases, table.scratch_bytes, table.pointers = Counter(), 0, []
    spans = {
        position: (address := address_of(x), address + x.nbytes)
        for position, x in enumerate(tensors)
        if x is not None and x.size
    }
    with loader.marking(spans):
        op.record(table, *tensors)
    places: dict[int, list[int]] = {}
    for place, position in table.pointers:
        places.setdefault(position, []).append(place - start)
    pointers = [(position, spans[position][0], found) for position, found in places.items()]
    words, held = table.words[start:], table.held[first_held:]
    own = table.cycles - cycles, table.phases, table.scratch_bytes
    phases.update(table.phases)
    table.phases, table.scratch_bytes = phases, max(scratch_bytes, table.scratch_bytes)
    overlaps = any(
        begin < spans[position][1] and spans[position][0] < end and other != position
        for position in places
        for other, (begin, end) in spans.items()
    )
    return Template(words, pointers, held, *own, overlaps)
