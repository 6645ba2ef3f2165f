"""Reuses the calls that one step has recorded for another step of the same kind and shapes.

Recording is most of the cost of a plan, and a model repeats its layers. Two such steps differ only
in the addresses of their tensors, so the second copies the first one's words and moves those.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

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


def record(table: Table, op: Native, tensors: Sequence[Array | None]) -> Template | None:
    """Record a step, and return its template unless that is too large or cannot be moved."""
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
    # If two operands are one tensor, nothing tells which of them a word points into.
    overlaps = any(
        begin < spans[position][1] and spans[position][0] < end and other != position
        for position in places
        for other, (begin, end) in spans.items()
    )
    size = 8 * len(words) + sum(x.nbytes for x in held)
    if overlaps or size > MAX_TEMPLATE_BYTES or table.scratch_bytes > KEPT_BYTES:
        return None
    return Template(words, pointers, held, *own)
