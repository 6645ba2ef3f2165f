"""Turns a plan's steps into actions, which are the functions that a run calls in order."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby, starmap
from typing import NamedTuple, TypeAlias, cast

from trilane.runtime.tensors import Array
from trilane.workers.compute.executor import templates
from trilane.workers.compute.executor.memo import REMEMBERED_PER_CHECKPOINT, Templates
from trilane.workers.compute.ir.program import Step
from trilane.workers.compute.native.steps.base import Native
from trilane.workers.compute.native.table import Library, Table
from trilane.workers.compute.native.team import phases
from trilane.workers.compute.shapes import OperandError
from trilane.workers.compute.workspace import Workspace

Checkpoint: TypeAlias = Callable[[], None]
Action: TypeAlias = Callable[[Checkpoint], None]

_NUMPY_STEP_CYCLES = 15_000
"""A numpy step is taken to cost this much, and a cycle for each byte that it reads or writes."""


class StepError(Exception):
    """A step refused its operands, for the reason in ``error``."""

    def __init__(self, step: Step, error: OperandError) -> None:
        self.step, self.error = step, error


class BoundStep(NamedTuple):
    """A step with the arrays that it works on: first its results, and then its operands."""

    step: Step
    arrays: tuple[Array | None, ...]


class Schedule:
    """All that a stage does in a run, with the calls of its native steps recorded in one table.

    ``known`` has the templates of each step, to which it adds those that are missing. ``is_long``
    is a guess that the run is long enough to share, which saves time and changes no outcome.
    """

    def __init__(
        self,
        steps: Sequence[BoundStep],
        library: Library | None,
        work: Workspace,
        known: Sequence[Templates] = (),
        *,
        is_long: bool = False,
    ) -> None:
        self.steps, self._work, self._known = list(steps), work, known or [{} for _ in steps]
        if is_long and self._record(library, shares=True) and self.is_long:
            return
        # A short run is never shared, so it is spared the finer tasks that sharing needs.
        if not self._record(library, shares=False):
            self._record(library, shares=True)

    def _record(self, library: Library | None, *, shares: bool) -> bool:
        """Fill a new table. Without phases, give up as soon as the run is long enough to share."""
        self.table = Table(library, self._work.temporaries, shares=shares) if library else None
        self._starts = [0]
        for index, (bound, known) in enumerate(zip(self.steps, self._known, strict=True)):
            if not index % REMEMBERED_PER_CHECKPOINT:
                self._work.checkpoint()
            self._add(bound, known)
            if not shares and self.table and self.table.cycles >= phases.LEAST_SHARED_CYCLES:
                return False
        return True

    def _add(self, bound: BoundStep, known: Templates) -> None:
        """Record the next step, if it is native."""
        if (table := self.table) and isinstance(op := bound.step.op, Native):
            table.start_step(bound.arrays)
            if template := known.get(table.shares):
                template.replay(table, bound.arrays)
            else:
                self._work.checkpoint()
                known[table.shares] = templates.record(table, op, bound.arrays)
        self._starts.append(len(table.words) if table else 0)

    def revised(self, changes: Mapping[int, tuple[BoundStep, Templates]]) -> Schedule:
        """Return a schedule in which the steps at these places, which ascend, are replaced.

        This one must be long. The new one keeps its wish, which is only an estimate.
        """
        return copy.copy(self)._replace_steps(changes, self.wish)  # noqa: SLF001

    def _replace_steps(
        self, changes: Mapping[int, tuple[BoundStep, Templates]], wish: int
    ) -> Schedule:
        old, starts = self.table, self._starts
        assert old
        self.table = table = Table(old.library, self._work.temporaries, base=old)
        self.steps, self._starts, self.wish = list(self.steps), [0], wish

        def copy_steps_before(end: int) -> None:
            first = len(self._starts) - 1
            shift = len(table.words) - starts[first]
            table.words += old.words[starts[first] : starts[end]]
            self._starts += [start + shift for start in starts[first + 1 : end + 1]]

        for index, (bound, known) in changes.items():
            copy_steps_before(index)
            self.steps[index] = bound
            self._add(bound, known)
        copy_steps_before(len(self.steps))
        return self

    @property
    def is_long(self) -> bool:
        """Whether the run is well past the length from which it is shared."""
        return self.table is not None and self.table.cycles >= 2 * phases.LEAST_SHARED_CYCLES

    @property
    def actions(self) -> list[Action]:
        """One action for each numpy step, and one for each sequence of native steps.

        They hold no reference to the schedule, so a cached plan does not keep it alive.
        """
        actions: list[Action] = []
        for native, run in groupby(range(len(self.steps)), self._is_native):
            indices = list(run)
            spans = [(indices[0], indices[-1])] if native else [(i, i) for i in indices]
            actions += starmap(self.action, spans)
        return actions

    @cached_property
    def wish(self) -> int:
        """The most threads that a run uses well."""
        if not self.table or not self.table.phases:
            return 1
        others = [arrays for step, arrays in self.steps if not isinstance(step.op, Native)]
        moved = sum(x.nbytes for arrays in others for x in arrays if x is not None)
        cycles = self.table.cycles + len(others) * _NUMPY_STEP_CYCLES + moved
        return phases.wish(cycles, self.table.phases)

    def _is_native(self, index: int) -> bool:
        return isinstance(self.steps[index].step.op, Native)

    def action(self, first: int, last: int) -> Action:
        """Make the action for these steps, which are all native or else one numpy step."""
        if not self.table or not self._is_native(first):
            return partial(_run_with_numpy, self._work, self.steps[first])
        ends = zip(self._starts[first + 1 : last + 2], self.steps[first : last + 1], strict=True)
        fallible = [(end, bound) for end, bound in ends if cast(Native, bound.step.op).checks]
        explain = partial(_explain_failure, fallible)
        return self.table.runner(self._starts[first], self._starts[last + 1], explain)


def _run_with_numpy(work: Workspace, bound: BoundStep, checkpoint: Checkpoint) -> None:
    checkpoint()
    try:
        bound.step.op.run(work, *bound.arrays)
    except OperandError as error:
        raise StepError(bound.step, error) from None


def _explain_failure(fallible: Sequence[tuple[int, BoundStep]], place: int) -> StepError:
    """Find out why the kernel that is called at this place in the table has failed."""
    step, arrays = next(bound for end, bound in fallible if place < end)
    assert isinstance(step.op, Native)
    try:
        step.op.explain(*arrays)
    except OperandError as error:
        return StepError(step, error)
    return StepError(step, OperandError("got an index that is out of range"))
