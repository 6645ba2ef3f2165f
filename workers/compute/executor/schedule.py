"""Turns a plan's steps into actions, which are the functions that a run calls in order."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple, TypeAlias, cast

from trilane.runtime.tensors import Array
from trilane.workers.compute.executor import templates
from trilane.workers.compute.executor.memo import REMEMBERED_PER_CHECKPOINT
from trilane.workers.compute.executor.outside import Pointers, is_stand_in, resolved
from trilane.workers.compute.executor.templates import Template, Templates
from trilane.workers.compute.ir.program import Step
from trilane.workers.compute.native.library import Library
from trilane.workers.compute.native.steps.base import Native
from trilane.workers.compute.native.table import Table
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


class Span(NamedTuple):
    """The steps that one action runs."""

    first: int
    last: int
    is_native: bool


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
        self.starts = [0]
        """Where each step's calls start in the table, and where the last one's end."""
        self.templates: list[Template | None] = []
        for index, (bound, known) in enumerate(zip(self.steps, self._known, strict=True)):
            if not index % REMEMBERED_PER_CHECKPOINT:
                self._work.checkpoint()
            self._add(bound, known)
            if not shares and self.table and self.table.cycles >= phases.LEAST_SHARED_CYCLES:
                return False
        return True

    def _add(self, bound: BoundStep, known: Templates) -> None:
        """Record the next step, if it is native."""
        template = None
        if (table := self.table) and isinstance(op := bound.step.op, Native):
            if table.shares not in known:
                self._work.checkpoint()
            template = templates.add(table, op, bound.arrays, known)
        self.templates.append(template)
        self.starts.append(len(table.words) if table else 0)

    def pointers(self) -> Pointers | None:
        """Find the words of the table that point outside the arena."""
        found = (
            start + template.places()
            for start, template, bound in zip(self.starts, self.templates, self.steps, strict=False)
            if template and any(map(is_stand_in, bound.arrays))
        )
        return Pointers.among(self.table, found)

    @property
    def is_long(self) -> bool:
        """Whether the run is well past the length from which it is shared."""
        return self.table is not None and self.table.cycles >= 2 * phases.LEAST_SHARED_CYCLES

    @cached_property
    def spans(self) -> list[Span]:
        """One span for each numpy step, and one for each sequence of native steps."""
        spans: list[Span] = []
        for native, run in groupby(range(len(self.steps)), self._is_native):
            indices = list(run)
            if native:
                spans.append(Span(indices[0], indices[-1], is_native=True))
            else:
                spans += (Span(index, index, is_native=False) for index in indices)
        return spans

    @property
    def actions(self) -> list[Action]:
        """One action for each span. They keep only the steps that they need, not the schedule."""
        needed = {
            index: bound
            for index, bound in enumerate(self.steps)
            if not self._is_native(index) or cast(Native, bound.step.op).checks
        }
        return make_actions(self.spans, self.table, self.starts, needed.__getitem__, self._work)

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
        return self.templates[index] is not None

    def action(self, index: int) -> Action:
        """Make the action for one step."""
        span = Span(index, index, self._is_native(index))
        return make_actions([span], self.table, self.starts, self.steps.__getitem__, self._work)[0]


def make_actions(
    spans: Iterable[Span],
    table: Table | None,
    starts: Sequence[int],
    step_at: Callable[[int], BoundStep],
    work: Workspace,
) -> list[Action]:
    """Make an action for each span. ``step_at`` is asked for a native step only if that fails."""
    explain, actions = partial(_explain_failure, work, starts, step_at), list[Action]()
    for first, last, is_native in spans:
        if is_native:
            assert table
            actions.append(table.runner(starts[first], starts[last + 1], explain))
        else:
            actions.append(partial(_run_with_numpy, work, step_at(first)))
    return actions


def _real_arrays(work: Workspace, bound: BoundStep) -> Sequence[Array | None]:
    return [resolved(x, work.outside) for x in bound.arrays] if work.outside else bound.arrays


def _run_with_numpy(work: Workspace, bound: BoundStep, checkpoint: Checkpoint) -> None:
    checkpoint()
    try:
        bound.step.op.run(work, *_real_arrays(work, bound))
    except OperandError as error:
        raise StepError(bound.step, error) from None


def _explain_failure(
    work: Workspace, starts: Sequence[int], step_at: Callable[[int], BoundStep], place: int
) -> StepError:
    """Find out why the kernel that is called at this place in the table has failed."""
    bound = step_at(bisect.bisect(starts, place) - 1)
    assert isinstance(bound.step.op, Native)
    try:
        bound.step.op.explain(*_real_arrays(work, bound))
    except OperandError as error:
        return StepError(bound.step, error)
    return StepError(bound.step, OperandError("got an index that is out of range"))
