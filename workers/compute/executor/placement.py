"""Places a plan's tensors in the arena."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence

from trilane.workers.compute.executor.stages import Stage
from trilane.workers.compute.ir.program import Step


def place(
    stage: Stage, steps: Sequence[Step], owners: Mapping[int, int], sizes: Mapping[int, int]
) -> tuple[dict[int, int], int]:
    """Give each owner of bytes an offset, and return those with the total size.

    The space of a tensor is reused once none of the later ``steps`` reads it.
    """
    last_use = {
        owners[slot]: index
        for index, step in enumerate(steps)
        for slot in step.outputs + step.inputs
        if slot is not None and slot in owners
    }
    for slot in stage.outputs:
        last_use.pop(owners.get(slot, -1), None)
    freed: list[list[int]] = [[] for _ in steps]
    for owner, index in last_use.items():
        freed[index].append(owner)
    space, offsets = _FirstFit(), dict.fromkeys(owners, 0)  # An empty tensor can be anywhere.
    offsets.update((slot, space.allocate(sizes[slot])) for slot in stage.inputs if slot in owners)
    for step, unused in zip(steps, freed, strict=True):
        for slot in step.outputs:
            offsets[slot] = space.allocate(sizes[slot])
        for owner in unused:
            space.free(offsets[owner], sizes[owner])
    return offsets, space.size


class _FirstFit:
    """Allocates offsets by first fit, from a sorted list of the gaps as (start, end)."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        if not size:
            return 0
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size or end == self.size:
                self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
                self.size = max(self.size, start + size)
                return start
        self.size += size
        return self.size - size

    def free(self, start: int, size: int) -> None:
        if not size:
            return
        gaps, end = self._gaps, start + size
        index = bisect.bisect(gaps, (start, end))
        if index < len(gaps) and gaps[index][0] == end:
            end = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        gaps.insert(index, (start, end))
