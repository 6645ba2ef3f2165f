"""Plans a stage for one set of input shapes: every tensor's shape, and its place in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trilane.runtime.system.shm import aligned
from trilane.runtime.tensors import Array
from trilane.workers.compute.executor.memo import (
    REMEMBERED_PER_CHECKPOINT,
    Memo,
    Outcome,
    Result,
    facts_of,
)
from trilane.workers.compute.executor.outcomes import Outcomes
from trilane.workers.compute.executor.outside import (
    Outside,
    Pointers,
    stand_in,
    tolerates_changes,
)
from trilane.workers.compute.executor.placement import place
from trilane.workers.compute.executor.schedule import Action, BoundStep, Schedule, StepError
from trilane.workers.compute.executor.stages import Stage
from trilane.workers.compute.ir.program import Program, Step
from trilane.workers.compute.limits import KEPT_BYTES, LEAST_OUTSIDE_BYTES, LEAST_ROOM_BYTES
from trilane.workers.compute.native.library import Library
from trilane.workers.compute.native.table import Table
from trilane.workers.compute.ops.structure.branches import Route
from trilane.workers.compute.ops.structure.views import Identity
from trilane.workers.compute.shapes import OperandError, TensorMeta
from trilane.workers.compute.workspace import Pairs, Workspace, check_memory

_TensorOf: TypeAlias = Callable[[int], TensorMeta]


class BoundPlan(NamedTuple):
    """A plan whose tensors are arrays in real memory, or stand-ins. It is all that a run needs."""

    inputs: list[tuple[int, Array]]
    """Where to copy each input that lies in the arena."""
    actions: Sequence[Action]
    outputs: list[Array]
    """It has ``None`` for those that lie outside."""
    output_slots: list[int]
    tensor_bytes: int
    scratch_bytes: int
    wish: int
    """The most threads that a run uses well."""
    outside: Outside | None

    def fits(self, size: int) -> bool:
        """Whether arenas of this size hold its tensors and its scratch space."""
        return max(self.tensor_bytes, self.scratch_bytes) <= size


class PlannedStep(NamedTuple):
    step: Step
    kind: int
    outcome: Outcome


class Plan:
    """The shapes of a stage's tensors, and where each lies.

    Making a plan runs the shape rules and the model's arithmetic on shapes, and touches no arena.
    The slots of a branch that is not taken get no tensor. If the inputs may grow, as a language
    model's cache does, ``grows`` leaves each tensor room for that.
    """

    def __init__(
        self,
        program: Program,
        stage: Stage,
        slots: Mapping[int, Array],
        work: Workspace,
        memo: Memo,
        *,
        state: Pairs = (),
        grows: bool = False,
    ) -> None:
        self.program, self.stage, self.work, self.state = program, stage, work, state
        kinds, constants, facts = memo.digest(stage)
        self.tensors, self.facts = constants.copy(), facts.copy()
        self.sizes: dict[int, int] = {}
        self.steps: list[PlannedStep] = []
        self.conditions: set[int] = set()
        """The slots that have decided which branches are taken."""
        self.inputs = [slot for slot in stage.inputs if slot in slots]
        self._owners = {slot: slot for slot in self.inputs}
        """For each slot that a run holds, the one that owns its bytes: itself, or what it views."""
        for slot in self.inputs:
            described = self.describe(slot, slots[slot])
            self.tensors[slot], self.facts[slot], self.sizes[slot] = described
        outcomes = Outcomes(program, stage, work, memo)
        for index, (step, kind) in enumerate(zip(stage.steps, kinds, strict=True)):
            if not index % REMEMBERED_PER_CHECKPOINT:
                work.checkpoint()
            try:
                self._add(step, kind, outcomes)
            except OperandError as error:
                raise StepError(step, error) from None
        self._running = [planned for planned in self.steps if planned.outcome.role == "run"]
        self._read, self._written = self._choose_outside() if state else ([], {})
        self._numbers = {slot: i for i, slot in enumerate([*self._read, *self._written])}
        self._place(grows=grows)

    def describe(self, slot: int, array: Array) -> Result:
        """Return what a plan knows of one of the stage's inputs."""
        tensor = TensorMeta(array.shape, array.copy() if slot in self.stage.deciding else None)
        return tensor, facts_of(tensor), aligned(array.size * self.program.dtypes[slot].itemsize)

    def _add(self, step: Step, kind: int, outcomes: Outcomes) -> None:
        """Plan a step, unless it is in a branch that is not taken."""
        facts = self.facts
        if isinstance(step.op, Route):  # It becomes an Identity of the operand that passes.
            if (condition := self.tensors.get(step.reads[0])) is None:
                return
            self.conditions.add(step.reads[0])
            if (position := step.op.passes(condition)) is None:
                return
            step = step._replace(op=Identity(), inputs=(step.reads[position],))
        if not all(map(facts.__contains__, step.inputs)):
            return
        outcome = outcomes.of(step, (kind, *map(facts.__getitem__, step.inputs)), self.tensors)
        role, owners = outcome.role, self._owners
        for slot, result in zip(step.outputs, outcome.results, strict=True):
            self.tensors[slot], facts[slot], self.sizes[slot] = result
            if role != "precomputed":
                owners[slot] = owners[step.inputs[0]] if role == "view" else slot  # type: ignore[index]
        self.steps.append(PlannedStep(step, kind, outcome))

    def _choose_outside(self) -> tuple[list[int], dict[int, int]]:
        """Return the inputs to read where they lie, and the results to write to an output's place.

        Those inputs are state, or come from earlier stages. Small tensors are quicker to copy.
        """
        owners, given = self._owners, set(self.inputs)
        passed_on = {owners.get(slot) for slot in self.stage.outputs} & given
        wanted = {x for x in owners.values() if self.sizes[x] >= LEAST_OUTSIDE_BYTES} | passed_on
        wanted -= self.stage.deciding
        wanted -= set(range(len(self.program.signature.inputs))) - {i for _, i in self.state}
        for step, _, _ in self._running:
            for position, slot in (*enumerate(step.inputs), *((None, x) for x in step.outputs)):
                if slot in owners and not tolerates_changes(step.op, position):
                    wanted.discard(owners[slot])
        made, outputs = wanted - given, self.program.outputs
        written = {owners[outputs[i]]: i for i, _ in self.state if owners.get(outputs[i]) in made}
        return [slot for slot in self.inputs if slot in wanted], written

    def _place(self, *, grows: bool) -> None:
        """Give each tensor that is not outside an offset in the arena."""
        stage, steps = self.stage, [planned.step for planned in self._running]
        self.placed = set(self._owners.values()) - self._numbers.keys()
        sizes = self.sizes | dict.fromkeys(self._numbers, 0)
        self.has_room = grows
        """Whether its tensors can grow in their places, so that it can be revised."""
        if grows:
            roomy = sizes | {slot: with_room(sizes[slot]) for slot in self.placed}
            self._offsets, self.size = place(stage, steps, self._owners, roomy)
            self.has_room = self.size <= KEPT_BYTES
        if not self.has_room:
            self._offsets, self.size = place(stage, steps, self._owners, sizes)

    def results_outside(self, tensor_of: _TensorOf) -> list[tuple[int, int]]:
        """List them for ``Outside``. They count against the limit on a run's memory too."""
        dtypes = self.program.dtypes
        results: list[tuple[int, Any]] = [
            (index, math.prod(tensor_of(slot).shape) * dtypes[slot].itemsize)
            for slot, index in self._written.items()
        ]
        check_memory(self.size + sum([size for _, size in results]))
        return results

    def bind(self, library: Library | None, *, is_long: bool) -> tuple[BoundPlan, Schedule]:
        """Lay the plan over the arena, and record the calls of its steps."""
        results = self.results_outside(tensor_of := self.tensors.__getitem__)
        self._memory = self.work.tensors.take(self.size)
        operands = {slot: self._operand(slot, x) for slot, x in self.tensors.items()}
        steps = [
            BoundStep(step, tuple(map(operands.get, step.outputs + step.inputs)))  # type: ignore[arg-type]
            for step, _, _ in self._running
        ]
        known = [planned.outcome.templates for planned in self._running]
        schedule = Schedule(steps, library, self.work, known, is_long=is_long)
        pointers = schedule.pointers() if self._numbers else None
        recorded = schedule.actions, schedule.table, schedule.wish
        return self.finish(tensor_of, *recorded, results, pointers), schedule

    def bound(self, step: Step, tensor_of: _TensorOf) -> BoundStep:
        """Make the arrays of one step, for the shapes of a revision."""
        slots = step.outputs + step.inputs
        arrays = [None if x is None else self._operand(x, tensor_of(x)) for x in slots]
        return BoundStep(step, tuple(arrays))

    def finish(
        self,
        tensor_of: _TensorOf,
        actions: Sequence[Action],
        table: Table | None,
        wish: int,
        results: list[tuple[int, int]],
        pointers: Pointers | None,
    ) -> BoundPlan:
        """Gather what a run needs, for this plan's shapes or those of a revision."""
        inputs = [(x, self._array(x, tensor_of(x))) for x in self.inputs if x in self.placed]
        slots = [slot for slot in self.stage.outputs if slot in self.tensors]
        outputs, views = list[Any](), []
        for position, slot in enumerate(slots):
            if (number := self._numbers.get(self._owners.get(slot, -1))) is None:
                outputs.append(self._array(slot, tensor_of(slot)))
            else:
                outputs.append(None)
                views.append((position, number, tensor_of(slot).shape, self.program.dtypes[slot]))
        outside = Outside(self._read, results, views, pointers) if self._numbers else None
        scratch = table.scratch_bytes if table else 0
        return BoundPlan(inputs, actions, outputs, slots, self.size, scratch, wish, outside)

    def _array(self, slot: int, tensor: TensorMeta) -> Any:
        if (owner := self._owners.get(slot)) is None:
            return tensor.data
        if owner in self._numbers:
            return stand_in(self._numbers[owner], tensor.shape, self.program.dtypes[slot])
        dtype, offset = self.program.dtypes[slot], self._offsets[owner]
        return np.ndarray(tensor.shape, dtype, self._memory, offset)  # type: ignore[arg-type]

    def _operand(self, slot: int, tensor: TensorMeta) -> Any:
        """Scheduling reads an input that decides a shape before it is in the arena: use a copy."""
        return self._array(slot, tensor) if tensor.data is None else tensor.data


def with_room(size: int) -> int:
    """Return the bytes to which a tensor may grow in a plan with room. An empty one gets none."""
    return size and aligned(size + max(size // 4, LEAST_ROOM_BYTES))
