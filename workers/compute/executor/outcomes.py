"""Works out what becomes of one step, from what a plan knows of its operands."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import cast

from trilane.runtime.system.shm import aligned
from trilane.workers.compute.executor.memo import Memo, Outcome, Role, facts_of
from trilane.workers.compute.executor.stages import Stage
from trilane.workers.compute.ir.program import Program, Step
from trilane.workers.compute.limits import KEPT_BYTES, MIB
from trilane.workers.compute.shapes import Shape, TensorMeta, TooLargeError, is_small
from trilane.workers.compute.workspace import Workspace


class Outcomes:
    """Serves one plan or one revision, whose arithmetic on shapes it keeps within a limit."""

    def __init__(self, program: Program, stage: Stage, work: Workspace, memo: Memo) -> None:
        self._dtypes, self._stage, self._work, self._memo = program.dtypes, stage, work, memo
        self._precomputed_bytes = 0

    def of(self, step: Step, key: Hashable, tensors: Mapping[int, TensorMeta]) -> Outcome:
        """Return a step's outcome. ``key`` is its kind and the facts of its operands."""
        if outcome := self._memo.outcomes.get(key):
            self._memo.outcomes.move_to_end(key)
        else:
            self._work.checkpoint()
            self._memo.remember(key, outcome := self._work_out(step, tensors))
        return outcome

    def _work_out(self, step: Step, tensors: Mapping[int, TensorMeta]) -> Outcome:
        """Infer a step's shapes, then make it a view, compute it at once or keep it for the run."""
        op, work = step.op, self._work
        role: Role = "precomputed"
        operands = [None if slot is None else tensors[slot] for slot in step.inputs]
        shapes = op.result_shapes(operands)
        x = operands[0] if operands else None
        is_view = x is not None and op.is_view(x.shape, shapes[0])
        if is_view and x and x.data is not None:
            results = [TensorMeta(shapes[0], x.data.reshape(shapes[0]))]  # type: ignore[arg-type]
        elif not is_view and self._precomputes(step, operands, shapes):
            dtypes = [self._dtypes[slot] for slot in step.outputs]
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

    def _bytes(self, slot: int, shape: Shape) -> int:
        return aligned(math.prod(cast("tuple[int, ...]", shape)) * self._dtypes[slot].itemsize)
