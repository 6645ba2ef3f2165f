"""Plans a stage for one set of input shapes: every tensor's shape, and its place in the arena."""

from __future__ import annotations

import bisect
import math
import mmap
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, cast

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
    The slots of a branch that is not taken get no tensor.
    """

    def __init__(
        self,
        program: Program,
        stage: Stage,
        slots: Mapping[int, Array],
        work: Workspace,
        memo: Memo,
    ) -> None:
        self._program, self._stage = program, stage
        kinds, constants, facts = memo.digest(stage)
        self._tensors, facts = constants.copy(), facts.copy()
        self._owners: dict[int, int] = {}
        """For each slot in the arena, the slot that owns its bytes: itself, unless it is a view."""
        self._sizes: dict[int, int] = {}
        self._steps: list[tuple[Step, Templates]] = []
        self._precomputed_bytes = 0
        self._inputs = [slot for slot in stage.inputs if slot in slots]
        for slot in self._inputs:
            data = slots[slot].copy() if slot in stage.deciding else None
            self._tensors[slot] = tensor = TensorMeta(slots[slot].shape, data)
            self._owners[slot], facts[slot] = slot, facts_of(tensor)
            self._sizes[slot] = aligned(slots[slot].size * program.dtypes[slot].itemsize)
        for index, (listed, kind) in enumerate(zip(stage.steps, kinds, strict=True)):
            if not index % REMEMBERED_PER_CHECKPOINT:
                work.checkpoint()
            try:
                step = self._follow(listed) if isinstance(listed.op, Route) else listed
                if not step or not all(map(facts.__contains__, step.inputs)):
                    continue  # It is in a branch that is not taken.
                key = kind, *map(facts.__getitem__, step.inputs)
                if outcome := memo.outcomes.get(key):
                    memo.outcomes.move_to_end(key)
                else:
                    work.checkpoint()
                    memo.remember(key, outcome := self._work_out(step, work))
            except OperandError as error:
                raise StepError(listed, error) from None
            self._add(step, outcome, facts)
        self._offsets, self.size = self._place()

    def bind(
        self, memory: mmap.mmap, library: Library | None, work: Workspace, *, is_long: bool
    ) -> tuple[BoundPlan, Schedule]:
        """Lay the plan over ``memory``, and record the calls of its steps."""
        dtypes, tensors, offsets = self._program.dtypes, self._tensors, self._offsets
        known = {slot: x.data for slot, x in tensors.items() if x.data is not None}
        arrays = known | {
            slot: np.ndarray(tensors[slot].shape, dtypes[slot], memory, offsets[owner])  # type: ignore[arg-type]
            for slot, owner in self._owners.items()
        }
        # Scheduling reads the inputs that decide shapes before they are in the arena: use copies.
        operands: dict[int | None, Array] = {**arrays, **known}  # type: ignore[dict-item]
        steps = [
            BoundStep(step, tuple(map(operands.get, step.outputs + step.inputs)))
            for step, _ in self._steps
        ]
        inputs = [(slot, arrays[slot]) for slot in self._inputs]
        outputs = [slot for slot in self._stage.outputs if slot in arrays]
        known_calls = [templates for _, templates in self._steps]
        schedule = Schedule(steps, library, work, known_calls, is_long=is_long)
        results = [arrays[slot] for slot in outputs]
        scratch = schedule.table.scratch_bytes if schedule.table else 0
        sizes = self.size, scratch, schedule.wish
        return BoundPlan(inputs, schedule.actions, results, outputs, *sizes), schedule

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

    def _add(self, step: Step, outcome: Outcome, facts: dict[int | None, Hashable]) -> None:
        role, results, templates = outcome
        for slot, result in zip(step.outputs, results, strict=True):
            self._tensors[slot], facts[slot], self._sizes[slot] = result
            if role != "precomputed":
                self._owners[slot] = self._owners[step.inputs[0]] if role == "view" else slot  # type: ignore[index]
        if role == "run":
            self._steps.append((step, templates))

    def _place(self) -> tuple[dict[int, int], int]:
        """Give each owner an offset, and return those with the total size.

        The space of a tensor is reused once no later step reads it.
        """
        owners, sizes, space = self._owners, self._sizes, _FirstFit()
        last_use = {
            owners[slot]: index
            for index, (step, _) in enumerate(self._steps)
            for slot in step.outputs + step.inputs
            if slot in owners
        }
        for slot in self._stage.outputs:
            last_use.pop(owners.get(slot, -1), None)
        freed: list[list[int]] = [[] for _ in self._steps]
        for owner, index in last_use.items():
            freed[index].append(owner)
        offsets = dict.fromkeys(owners, 0)  # An empty tensor can be anywhere.
        offsets.update((slot, space.allocate(sizes[slot])) for slot in self._inputs)
        for (step, _), unused in zip(self._steps, freed, strict=True):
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
