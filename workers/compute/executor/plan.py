"""Plans a stage for one set of input shapes: every tensor's shape, and its place in the arena."""

from __future__ import annotations

import bisect
import math
import mmap
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from trilane.runtime.system.shm import aligned
from trilane.runtime.tensors import Array
from trilane.workers.compute.executor.schedule import Action, BoundStep, Schedule, StepError
from trilane.workers.compute.executor.stages import Stage
from trilane.workers.compute.ir.program import Program, Step
from trilane.workers.compute.limits import KEPT_BYTES, MIB
from trilane.workers.compute.native.table import Library
from trilane.workers.compute.ops.structure.branches import Route
from trilane.workers.compute.ops.structure.views import Identity, View
from trilane.workers.compute.shapes import OperandError, TensorMeta, TooLargeError, is_small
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
    The slots of a branch that is not taken get no tensor.
    """

    def __init__(
        self, program: Program, stage: Stage, slots: Mapping[int, Array], work: Workspace
    ) -> None:
        self._program, self._stage = program, stage
        self._tensors = {slot: TensorMeta(a.shape, a) for slot, a in stage.constants.items()}
        self._owners: dict[int, int] = {}
        """For each slot in the arena, the slot that owns its bytes: itself, unless it is a view."""
        self._steps: list[Step] = []
        self._precomputed_bytes = 0
        self._inputs = [slot for slot in stage.inputs if slot in slots]
        for slot in self._inputs:
            data = slots[slot].copy() if slot in stage.deciding else None
            self._tensors[slot] = TensorMeta(slots[slot].shape, data)
            self._owners[slot] = slot
        for step in stage.steps:
            work.checkpoint()
            try:
                if taken := self._resolve_branch(step):
                    self._add(taken, work)
            except OperandError as error:
                raise StepError(step, error) from None
        self._offsets, self.size = self._place()

    def bind(
        self, memory: mmap.mmap, library: Library | None, work: Workspace
    ) -> tuple[BoundPlan, Schedule]:
        """Lay the plan over ``memory``, and record the calls of its steps."""
        dtypes = self._program.dtypes
        known = {slot: x.data for slot, x in self._tensors.items() if x.data is not None}
        arrays = known | {
            slot: np.ndarray(self._shape(slot), dtypes[slot], memory, self._offsets[owner])
            for slot, owner in self._owners.items()
        }
        # Scheduling reads the inputs that decide shapes before they are in the arena: use copies.
        operands = arrays | known
        steps = [
            BoundStep(
                step, tuple(None if s is None else operands[s] for s in step.outputs + step.inputs)
            )
            for step in self._steps
            if any(arrays[slot].size for slot in step.outputs)
        ]
        inputs = [(slot, arrays[slot]) for slot in self._inputs]
        outputs = [slot for slot in self._stage.outputs if slot in arrays]
        schedule = Schedule(steps, library, work)
        results = [arrays[slot] for slot in outputs]
        scratch = schedule.table.scratch_bytes if schedule.table else 0
        sizes = self.size, scratch, schedule.wish
        return BoundPlan(inputs, schedule.actions, results, outputs, *sizes), schedule

    def _shape(self, slot: int) -> tuple[int, ...]:
        return cast("tuple[int, ...]", self._tensors[slot].shape)

    def _bytes(self, slot: int) -> int:
        return aligned(math.prod(self._shape(slot)) * self._program.dtypes[slot].itemsize)

    def _resolve_branch(self, step: Step) -> Step | None:
        """Return the step to run, or ``None`` if it is in a branch that is not taken.

        A ``Gate`` or ``Merge`` that lets an operand through becomes an ``Identity`` of that
        operand.
        """
        if isinstance(step.op, Route) and step.reads[0] in self._tensors:
            position = step.op.passes(self._tensors[step.reads[0]])
            if position is None:
                return None
            step = step._replace(op=Identity(), inputs=(step.reads[position],))
        return step if all(slot in self._tensors for slot in step.reads) else None

    def _add(self, step: Step, work: Workspace) -> None:
        """Infer a step's shapes, then make it a view, compute it at once or keep it for the run."""
        op, tensors = step.op, self._tensors
        operands = [None if slot is None else tensors[slot] for slot in step.inputs]
        shapes = op.result_shapes(operands)
        tensors.update(zip(step.outputs, map(TensorMeta, shapes), strict=True))
        if isinstance(op, View):
            (view,), source = step.outputs, step.reads[0]
            if (data := tensors[source].data) is not None:
                tensors[view].data = data.reshape(self._shape(view))
            else:
                self._owners[view] = self._owners[source]
        elif self._precomputes(step):
            dtypes = [self._program.dtypes[slot] for slot in step.outputs]
            for slot, data in zip(
                step.outputs, op.evaluate(work, operands, shapes, dtypes), strict=True
            ):
                tensors[slot].data = data
        else:
            self._owners.update((slot, slot) for slot in step.outputs)
            self._steps.append(step)

    def _precomputes(self, step: Step) -> bool:
        """Whether to compute a step now, once, and keep its results in the plan."""
        if not step.op.reads_data:
            return True
        if not self._stage.deciding.isdisjoint(step.outputs):
            self._precomputed_bytes += sum(map(self._bytes, step.outputs))
            if self._precomputed_bytes > KEPT_BYTES:
                raise TooLargeError(f"needs over {KEPT_BYTES // MIB} MiB just to compute a shape")
            return True
        known = all(self._tensors[slot].data is not None for slot in step.reads)
        return known and step.op.foldable and all(map(is_small, map(self._shape, step.outputs)))

    def _place(self) -> tuple[dict[int, int], int]:
        """Give each owner an offset, and return those with the total size.

        The space of a tensor is reused once no later step reads it.
        """
        owners, space = self._owners, _FirstFit()
        last_use = {
            owners[slot]: step
            for step in self._steps
            for slot in step.outputs + step.inputs
            if slot in owners
        }
        for slot in self._stage.outputs:
            last_use.pop(owners.get(slot, -1), None)
        offsets = {slot: space.allocate(self._bytes(slot)) for slot in self._inputs}
        for step in self._steps:
            for slot in step.outputs:
                offsets[slot] = space.allocate(self._bytes(slot))
            for owner in {owners[slot] for slot in step.outputs + step.inputs if slot in owners}:
                if last_use.get(owner) is step:
                    space.free(offsets[owner], self._bytes(owner))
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
