"""Lays a plan's steps over memory: native steps become one table of calls, and others numpy calls."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeAlias

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.steps.base import Native
from trilane.workers.compute.native.table import Library, Table
from trilane.workers.compute.program import Step
from trilane.workers.compute.shapes import OperandError
from trilane.workers.compute.workspace import Workspace

Checkpoint: TypeAlias = Callable[[], None]
Action: TypeAlias = Callable[[Checkpoint], None]


class StepError(Exception):
    """A step refused its operands, for the reason in ``error``."""

    def __init__(self, step: Step, error: OperandError) -> None:
        self.step, self.error = step, error


class Call(NamedTuple):
    """A step with its results and then its operands."""

    step: Step
    arrays: tuple[Array | None, ...]


class Schedule:
    """All that a stage does in a run. Native steps that follow each other are one action."""

    def __init__(self, calls: Sequence[Call], library: Library | None, work: Workspace) -> None:
        self.calls, self._work, self._starts = calls, work, [0] * (len(calls) + 1)
        self.table = library and Table(library, work.temporaries)
        for index, (step, arrays) in enumerate(calls if self.table else ()):
            assert self.table
            if isinstance(step.op, Native):
                self.table.start_step()
                step.op.record(self.table, *arrays)
            self._starts[index + 1] = len(self.table.words)
        self.actions: list[Action] = []
        for native, run in groupby(range(len(calls)), self._is_native):
            indices = list(run)
            self.actions += (
                [self._action(indices[0], indices[-1] + 1)] if native else self.singly(indices)
            )

    def singly(self, indices: Sequence[int]) -> list[Action]:
        """An action for each of these calls."""
        return [self._action(index, index + 1) for index in indices]

    def _is_native(self, index: int) -> bool:
        return isinstance(self.calls[index].step.op, Native)

    def _action(self, first: int, stop: int) -> Action:
        if not self.table or not self._is_native(first):
            return partial(_run_with_numpy, self._work, self.calls[first])
        refuse = partial(_refuse, self.calls, self._starts)
        return self.table.runner(self._starts[first], self._starts[stop], refuse)


def _run_with_numpy(work: Workspace, call: Call, checkpoint: Checkpoint) -> None:
    checkpoint()
    try:
        call.step.op.run(work, *call.arrays)
    except OperandError as error:
        raise StepError(call.step, error) from None


def _refuse(calls: Sequence[Call], starts: Sequence[int], place: int) -> StepError:
    """Find out why the kernel at a place of the table has failed."""
    step, arrays = calls[bisect.bisect(starts, place) - 1]
    assert isinstance(step.op, Native)
    try:
        step.op.explain(*arrays)
    except OperandError as error:
        return StepError(step, error)
    return StepError(step, OperandError("got an index that is out of range"))
