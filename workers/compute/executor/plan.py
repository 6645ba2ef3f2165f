"""Plans a stage for one set of input shapes: every tensor's shape, and its place in the arena."""

from __future__ import annotations

import copy
import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from trilane.runtime.system.shm import aligned
from trilane.runtime.tensors import Array
from trilane.workers.compute.executor.memo import (
    REMEMBERED_PER_CHECKPOINT,
    Memo,
    Outcome,
    Role,
    Templates,
    facts_of,
)
from trilane.workers.compute.executor.placement import place
from trilane.workers.compute.executor.schedule import Action, BoundStep, Schedule, StepError
from trilane.workers.compute.executor.stages import Stage
from trilane.workers.compute.ir.program import Program, Step
from trilane.workers.compute.limits import KEPT_BYTES, MIB
from trilane.workers.compute.native.table import Library
from trilane.workers.compute.ops.structure.branches import Route
from trilane.workers.compute.ops.structure.views import Identity
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, TooLargeError, is_small
from trilane.workers.compute.workspace import Workspace


class BoundPlan(NamedTuple):
    """A plan whose tensors are arrays in real memory. It is all that a run needs."""

    inputs: list[tuple[int, Array]]
    actions: Sequence[Action]
    outputs: list[Array]
    output_slots: list[int]
    tensor_bytes: int
    scratch_bytes: int
    wish: int
    """The most threads that a run uses well."""

    def fits(self, size: int) -> bool:
        """Whether arenas of this size hold its tensors and its scratch space."""
        return max(self.tensor_bytes, self.scratch_bytes) <= size


class Plan:
    """The shapes of a stage's tensors, and their offsets in the arena.

    Making a plan runs the shape rules and the model's arithmetic on shapes, and touches no arena.
    The slots of a branch that is not taken get no tensor. If the inputs are seen to grow, as a
    language model's cache does, ``grows`` leaves each tensor room to be a quarter larger.
    """

    def __init__(
        self,
        program: Program,
        stage: Stage,
        slots: Mapping[int, Array],
        work: Workspace,
        memo: Memo,
        *,
        grows: bool = False,
    ) -> None:
        self._program, self._stage, self._work, self._memo = program, stage, work, memo
        kinds, constants, facts = memo.digest(stage)
        self._tensors, self._facts = constants.copy(), facts.copy()
        self._owners: dict[int, int] = {}
        """For each slot in the arena, the slot that owns its bytes: itself, unless it is a view."""
        self._sizes: dict[int, int] = {}
        self._steps: list[tuple[Step, Templates]] = []
        self._roles: list[tuple[Step, int, Role, int]] = []
        """Each step as the stage has it, its kind, its role, and its place among those that run."""
        self._precomputed_bytes = 0
        self._take(slots)
        for index, (listed, kind) in enumerate(zip(stage.steps, kinds, strict=True)):
            if not index % REMEMBERED_PER_CHECKPOINT:
                work.checkpoint()
            self._roles.append((listed, kind, self._add(listed, kind), len(self._steps) - 1))
        steps = [step for step, _ in self._steps]
        self.has_room = grows and not any(isinstance(step.op, Route) for step in stage.steps)
        """Whether its tensors can grow in their places, so that it can be revised."""
        if self.has_room:
            sizes = {slot: _with_room(size) for slot, size in self._sizes.items()}
            self._offsets, self.size = place(stage, steps, self._owners, sizes)
            self.has_room = self.size <= KEPT_BYTES
        if not self.has_room:
            self._offsets, self.size = place(stage, steps, self._owners, self._sizes)

    def bind(
        self, memory: mmap.mmap, library: Library | None, *, is_long: bool
    ) -> tuple[BoundPlan, Schedule]:
        """Lay the plan over ``memory``, and record the calls of its steps."""
        self._memory, self._arrays, self._operands = memory, dict[int, Array](), dict[Any, Array]()
        self._lay_out(self._tensors)
        steps = [self._bound(step) for step, _ in self._steps]
        known_calls = [templates for _, templates in self._steps]
        self._schedule = Schedule(steps, library, self._work, known_calls, is_long=is_long)
        return self._finish(self._schedule), self._schedule

    def revise(self, slots: Mapping[int, Array]) -> BoundPlan | None:
        """Derive the plan for larger inputs from this one, which has room and has been bound.

        Only the steps whose operands differ are planned again. That fails, with ``None``, if a
        step gets another role, or if a tensor shrinks or outgrows its place.
        """
        return copy.copy(self)._grow(slots)  # noqa: SLF001

    def _grow(self, slots: Mapping[int, Array]) -> BoundPlan | None:
        """Revise a shallow copy of a plan, leaving what it shares with the original as it is."""
        inputs, facts, sizes = self._inputs, self._facts, self._sizes
        self._facts, self._sizes = facts.copy(), sizes.copy()
        self._tensors, self._owners = self._tensors.copy(), self._owners.copy()
        self._steps, self._precomputed_bytes, positions = [], 0, []
        self._take(slots)
        if self._inputs != inputs:
            return None
        changed = {slot for slot in inputs if self._facts[slot] != facts[slot]}
        for step, kind, role, position in self._roles:
            if not changed.isdisjoint(step.inputs):
                if self._add(step, kind) != role:
                    return None
                changed.update(slot for slot in step.outputs if self._facts[slot] != facts[slot])
                positions += [position] * (role == "run")
        placed = changed & self._owners.keys()
        if not all(sizes[slot] <= self._sizes[slot] <= _with_room(sizes[slot]) for slot in placed):
            return None
        self._arrays, self._operands = self._arrays.copy(), self._operands.copy()
        self._lay_out(changed)
        steps = ((self._bound(step), templates) for step, templates in self._steps)
        return self._finish(self._schedule.revised(dict(zip(positions, steps, strict=True))))

    def _take(self, slots: Mapping[int, Array]) -> None:
        """Note what is known of the stage's inputs."""
        self._inputs = [slot for slot in self._stage.inputs if slot in slots]
        for slot in self._inputs:
            data = slots[slot].copy() if slot in self._stage.deciding else None
            self._tensors[slot] = tensor = TensorMeta(slots[slot].shape, data)
            self._owners[slot], self._facts[slot] = slot, facts_of(tensor)
            self._sizes[slot] = aligned(slots[slot].size * self._program.dtypes[slot].itemsize)

    def _lay_out(self, slots: Iterable[int]) -> None:
        """Make the arrays of these slots."""
        dtypes, owners = self._program.dtypes, self._owners
        for slot in slots:
            tensor = self._tensors[slot]
            array: Any = tensor.data
            if slot in owners:
                offset = self._offsets[owners[slot]]
                array = np.ndarray(tensor.shape, dtypes[slot], self._memory, offset)  # type: ignore[arg-type]
            self._arrays[slot] = array
            # Scheduling reads an input that decides a shape before it is in the arena: use a copy.
            self._operands[slot] = array if tensor.data is None else tensor.data

    def _bound(self, step: Step) -> BoundStep:
        return BoundStep(step, tuple(map(self._operands.get, step.outputs + step.inputs)))

    def _finish(self, schedule: Schedule) -> BoundPlan:
        inputs = [(slot, self._arrays[slot]) for slot in self._inputs]
        outputs = [slot for slot in self._stage.outputs if slot in self._arrays]
        results = [self._arrays[slot] for slot in outputs]
        scratch = schedule.table.scratch_bytes if schedule.table else 0
        sizes = self.size, scratch, schedule.wish
        return BoundPlan(inputs, schedule.actions, results, outputs, *sizes)

    def _bytes(self, slot: int, shape: Shape) -> int:
        return aligned(
            math.prod(cast("tuple[int, ...]", shape)) * self._program.dtypes[slot].itemsize
        )

    def _follow(self, step: Step) -> Step | None:
        """Turn a ``Gate`` or ``Merge`` into an ``Identity`` of the operand that it lets through."""
        assert isinstance(step.op, Route)
        condition = self._tensors.get(step.reads[0])
        if condition is None or (position := step.op.passes(condition)) is None:
            return None
        return step._replace(op=Identity(), inputs=(step.reads[position],))

    def _work_out(self, step: Step, work: Workspace) -> Outcome:
        """Infer a step's shapes, then make it a view, compute it at once or keep it for the run."""
        op = step.op
        role: Role = "precomputed"
        operands = [None if slot is None else self._tensors[slot] for slot in step.inputs]
        shapes = op.result_shapes(operands)
        x = operands[0] if operands else None
        is_view = x is not None and op.is_view(x.shape, shapes[0])
        if is_view and x and x.data is not None:
            results = [TensorMeta(shapes[0], x.data.reshape(shapes[0]))]  # type: ignore[arg-type]
        elif not is_view and self._precomputes(step, operands, shapes):
            dtypes = [self._program.dtypes[slot] for slot in step.outputs]
            results = list(map(TensorMeta, shapes, op.evaluate(work, operands, shapes, dtypes)))
        else:
            is_empty = all(0 in shape for shape in shapes)
            role = "view" if is_view else "empty" if is_empty else "run"
            results = list(map(TensorMeta, shapes))
        sizes = list(map(self._bytes, step.outputs, shapes))
        return Outcome(role, list(zip(results, map(facts_of, results), sizes, strict=True)), {})

    def _precomputes(
        self, step: Step, operands: list[TensorMeta | None], shapes: list[Shape]
    ) -> bool:
        """Whether to compute a step now, once, and keep its results in the plan."""
        if not step.op.reads_data:
            return True
        if not self._stage.deciding.isdisjoint(step.outputs):
            self._precomputed_bytes += sum(map(self._bytes, step.outputs, shapes))
            if self._precomputed_bytes > KEPT_BYTES:
                raise TooLargeError(f"needs over {KEPT_BYTES // MIB} MiB just to compute a shape")
            return True
        known = step.op.foldable and all(x.data is not None for x in operands if x)
        return known and all(map(is_small, shapes))

    def _add(self, listed: Step, kind: int) -> Role:
        """Plan a step, as the memo has it if it can. One in a branch that is not taken is empty."""
        facts, memo = self._facts, self._memo
        try:
            step = self._follow(listed) if isinstance(listed.op, Route) else listed
            if not step or not all(map(facts.__contains__, step.inputs)):
                return "empty"
            key = kind, *map(facts.__getitem__, step.inputs)
            if outcome := memo.outcomes.get(key):
                memo.outcomes.move_to_end(key)
            else:
                self._work.checkpoint()
                memo.remember(key, outcome := self._work_out(step, self._work))
        except OperandError as error:
            raise StepError(listed, error) from None
        role, results, templates = outcome
        for slot, result in zip(step.outputs, results, strict=True):
            self._tensors[slot], facts[slot], self._sizes[slot] = result
            if role != "precomputed":
                self._owners[slot] = self._owners[step.inputs[0]] if role == "view" else slot  # type: ignore[index]
        if role == "run":
            self._steps.append((step, templates))
        return role


def _with_room(size: int) -> int:
    return aligned(size + size // 4)
