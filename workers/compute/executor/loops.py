"""Runs the stages of a loop's body again and again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.executor.schedule import Checkpoint, Schedule, StepError
from trilane.workers.compute.ir.program import Program, Step
from trilane.workers.compute.ops.structure.loops import LoopEnd, LoopStart
from trilane.workers.compute.shapes import OperandError, check_limits
from trilane.workers.compute.workspace import check_memory

StageRunner: TypeAlias = Callable[[Schedule, Checkpoint], None]
"""Runs a stage's schedule in place of the plan's own actions, as the profiler does."""


class Part(Protocol):
    """A stage or a loop."""

    def extend(
        self, slots: dict[int, Array], checkpoint: Checkpoint, stage_runner: StageRunner | None
    ) -> None:
        """Run on the tensors in ``slots``, and add its results, in memory of their own."""


def nest(program: Program, items: Iterator[Part | Step]) -> tuple[list[Part], Step | None]:
    """Gather stages into loops, up to the end of the present one. Return that step too."""
    parts: list[Part] = []
    for item in items:
        if not isinstance(item, Step):
            parts.append(item)
        elif isinstance(item.op, LoopEnd):
            return parts, item
        else:
            body, end = nest(program, items)
            assert end
            parts.append(Loop(program, item, body, end))
    return parts, None


class Loop(NamedTuple):
    """A loop of a program, with the steps that start and end it."""

    program: Program
    start: Step
    body: Sequence[Part]
    end: Step

    def extend(
        self, slots: dict[int, Array], checkpoint: Checkpoint, stage_runner: StageRunner | None
    ) -> None:
        constants = self.program.constants
        outer = slots | {
            x: constants[x] for x in self.start.reads + self.end.reads if x in constants
        }
        if outer.keys() >= set(self.start.reads):  # Or its branch is not taken.
            try:
                results = self._repeat(outer, checkpoint, stage_runner)
            except OperandError as error:
                raise StepError(self.start, error) from None
            slots.update(zip(self.end.outputs, results, strict=False))

    def _repeat(
        self, slots: dict[int, Array], checkpoint: Checkpoint, stage_runner: StageRunner | None
    ) -> list[Array]:
        assert isinstance(self.start.op, LoopStart) and isinstance(self.end.op, LoopEnd)
        count, wanted = self.end.op.carried, self.end.reads
        operands = [slots[slot] for slot in self.start.reads]
        (most, goes_on), carried, sliced = operands[:2], operands[2:][:count], operands[2:][count:]
        if len({x.shape[:1] for x in sliced}) > 1 or not all(x.ndim for x in sliced):
            shapes = [x.shape for x in sliced]
            raise OperandError(f"needs scanned inputs of one length, got shapes {shapes}")
        stacks = [*map(_Stack, self.end.op.rows), *(_Join(()) for _ in range(self.end.op.joined))]
        held = 0
        for number in range(min([_only(most), *map(len, sliced)])):
            if not _only(goes_on):
                break
            checkpoint()
            given = [np.array(number), *carried, *[x[number, ...] for x in sliced]]
            inner = slots | dict(zip(self.start.outputs, given, strict=True))
            for part in self.body:
                part.extend(inner, checkpoint, stage_runner)
            if len(results := [inner[slot] for slot in wanted if slot in inner]) < len(wanted):
                return []  # The body reads from a branch that is not taken.
            goes_on, carried = results[1], results[2 + count : 2 + 2 * count]
            if rows := results[2 + 2 * count :]:
                check_memory(held := held + sum([x.nbytes for x in rows]))
                for stack, row in zip(stacks, rows, strict=True):
                    stack.push(row)
        dtypes = (self.program.dtypes[slot] for slot in self.end.outputs[count:])
        return [
            *carried,
            *(np.ndarray(x.shape, y, x.data) for x, y in zip(stacks, dtypes, strict=True)),
        ]


def _only(array: Array) -> int:
    if array.size != 1:
        raise OperandError(f"needs one number as its count or condition, got shape {array.shape}")
    return int(array.item())


class _Stack:
    """Rows of one shape, in memory that grows in place."""

    def __init__(self, row: tuple[int, ...]) -> None:
        self.shape, self.data = (0, *row), bytearray()
        check_limits(self.shape)

    def push(self, row: Array) -> None:
        if self.shape[0] and row.shape != self.shape[1:]:
            raise OperandError(f"cannot stack rows of shapes {self.shape[1:]} and {row.shape}")
        self.shape = self.shape[0] + 1, *row.shape
        self.data += row.tobytes()


class _Join(_Stack):
    """Vectors of any lengths, end to end."""

    def push(self, row: Array) -> None:
        self.shape = (self.shape[0] + row.size,)
        self.data += row.tobytes()
