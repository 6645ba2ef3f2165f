"""Runs a program: finds the plan for the inputs' shapes, copies them in, and calls the kernels."""

from __future__ import annotations

import contextvars
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from weakref import WeakSet

import numpy as np

from trilane.runtime.errors import InvalidDataError, ResourceExhaustedError, TrilaneError
from trilane.runtime.tensors import Array
from trilane.workers.compute.executor.loops import StageRunner, nest
from trilane.workers.compute.executor.memo import Memo
from trilane.workers.compute.executor.plan import BoundPlan, Plan
from trilane.workers.compute.executor.schedule import Checkpoint, StepError
from trilane.workers.compute.executor.stages import Stage, split_stages
from trilane.workers.compute.ir.program import Program, describe
from trilane.workers.compute.limits import KEPT_BYTES, MAX_PLANS, SMALL_PLAN_BYTES, SPARED_PLANS
from trilane.workers.compute.native.table import Library
from trilane.workers.compute.native.team import TEAM
from trilane.workers.compute.shapes import TooLargeError
from trilane.workers.compute.workspace import Workspace

WORKSPACE = Workspace()
_open_stages: WeakSet[_PlannedStage] = WeakSet()
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")  # Done once, since an errstate for each run is slow.


class _PlannedStage:
    """A stage and its most recently used plans."""

    def __init__(
        self, program: Program, stage: Stage, library: Library | None, threads: int, memo: Memo
    ) -> None:
        self._memo, self._was_long = memo, False
        self.program, self.stage, self._library, self._threads = program, stage, library, threads
        self.plans: OrderedDict[Hashable, BoundPlan] = OrderedDict()
        self._elements = 0
        """How many elements the inputs of the last new plan had."""
        self._roomy: Plan | None = None
        """The plan to revise, while each new request is a little larger than the one before."""
        self._deciding = [slot for slot in stage.inputs if slot in stage.deciding]

    def run(
        self, slots: Mapping[int, Array], checkpoint: Checkpoint, stage_runner: StageRunner | None
    ) -> BoundPlan:
        """Run the stage. Plans are cached by the inputs' shapes and the data that decides any."""
        shapes = [slots[slot].shape if slot in slots else None for slot in self.stage.inputs]
        key: tuple[Hashable, ...] = tuple(shapes)
        for slot in self._deciding:
            key += (slots[slot].tobytes() if slot in slots else None,)
        if not stage_runner and (bound := self.plans.get(key)):
            self.plans.move_to_end(key)
        else:
            bound = self._plan(key, slots, stage_runner)
        try:
            if bound.wish > 1 and self._library:  # The helpers wake while the inputs are copied.
                TEAM.begin(bound.wish, self._threads, self._library.assist)
            # Copying the inputs fixes their addresses, and stops a client changing them mid-run.
            for slot, target in bound.inputs:
                target[...] = slots[slot]
            for action in bound.actions:
                action(checkpoint)
        finally:
            if bound.wish > 1:
                TEAM.end()
        return bound

    def extend(
        self, slots: dict[int, Array], checkpoint: Checkpoint, stage_runner: StageRunner | None
    ) -> None:
        """Run the stage, and put copies of its results in ``slots``, as the arena is reused."""
        bound = self.run(slots, checkpoint, stage_runner)
        for slot, result in zip(bound.output_slots, bound.outputs, strict=True):
            slots[slot] = result.copy()

    def _plan(
        self, key: Hashable, slots: Mapping[int, Array], stage_runner: StageRunner | None
    ) -> BoundPlan:
        before, self._elements = (
            self._elements,
            sum(slots[slot].size for slot in self.stage.inputs if slot in slots),
        )
        grows = self._was_long and 0 < self._elements - before <= before // 8
        if grows and self._roomy and not stage_runner and (bound := self._roomy.revise(slots)):
            return self._keep(key, bound)
        plan = Plan(self.program, self.stage, slots, WORKSPACE, self._memo, grows=grows)
        memory = WORKSPACE.tensors.take(plan.size)
        bound, schedule = plan.bind(memory, self._library, is_long=self._was_long)
        self._was_long = schedule.is_long
        can_revise = plan.has_room and schedule.is_long and bound.fits(KEPT_BYTES)
        self._roomy = plan if can_revise else None
        self._keep(key, bound)
        return bound._replace(actions=[partial(stage_runner, schedule)]) if stage_runner else bound

    def _keep(self, key: Hashable, bound: BoundPlan) -> BoundPlan:
        """Cache a plan, unless it is too large for the arenas and so would keep its own memory."""
        if bound.fits(KEPT_BYTES):
            self.plans[key] = bound
            if len(self.plans) > MAX_PLANS:
                self.plans.popitem(last=False)
        return bound

    def drop_plans(self, spared: int) -> Iterator[None]:
        """Drop one plan for each item, and spare this many of the latest small ones."""
        self._roomy = None
        small = [key for key, bound in self.plans.items() if bound.fits(SMALL_PLAN_BYTES)]
        for key in self.plans.keys() - small[::-1][:spared]:
            self.plans.pop(key, None)
            yield


def _trim_arenas() -> Iterator[None]:
    """Shrink the arenas to what the cached plans of all the open models need."""
    plans = [bound for planned in _open_stages for bound in planned.plans.values()]
    TEAM.trim()
    yield from WORKSPACE.tensors.trim_in_steps(max((x.tensor_bytes for x in plans), default=0))
    yield from WORKSPACE.temporaries.trim_in_steps(max((x.scratch_bytes for x in plans), default=0))


class Runner:
    """Runs one model, on this many of the process's own CPUs and on any that it can borrow.

    Its results are views of the process's arena, so they are valid only until any runner is called
    again.
    """

    def __init__(self, program: Program, threads: int = 1) -> None:
        self._inputs, self._ties = program.signature.inputs, program.ties
        self.constants = set(program.constants)
        self._memo = Memo(program)
        library = program.code and Library(program.code)
        items = [
            _PlannedStage(program, x, library, threads, self._memo) if isinstance(x, Stage) else x
            for x in split_stages(program)
        ]
        self._stages = [x for x in items if isinstance(x, _PlannedStage)]
        self._earlier, _ = nest(program, iter(items[:-1]))
        _open_stages.update(self._stages)

    def run(
        self,
        inputs: Sequence[Array],
        checkpoint: Checkpoint,
        stage_runner: StageRunner | None = None,
    ) -> Sequence[Array]:
        if self._ties:
            self._check_ties(inputs)
        WORKSPACE.checkpoint = checkpoint
        try:
            return _QUIET.run(self._run_stages, dict(enumerate(inputs)), checkpoint, stage_runner)
        except StepError as failure:
            raise self._explain(failure, inputs) from None

    def _run_stages(
        self, slots: dict[int, Array], checkpoint: Checkpoint, stage_runner: StageRunner | None
    ) -> list[Array]:
        for part in self._earlier:
            part.extend(slots, checkpoint, stage_runner)
        return self._stages[-1].run(slots, checkpoint, stage_runner).outputs

    def trim_in_steps(self) -> Iterator[None]:
        """Drop the large plans and the old ones, and give back the pages that only they used."""
        self._memo.outcomes.clear()
        for planned in self._stages:
            yield from planned.drop_plans(SPARED_PLANS)
        yield from _trim_arenas()

    def close_in_steps(self) -> Iterator[None]:
        """Drop the plans, and shrink the arenas to what the other open models need."""
        self._memo.clear()
        for planned in self._stages:
            yield from planned.drop_plans(spared=0)
        _open_stages.difference_update(self._stages)
        self._stages, self._earlier = [], []
        yield from _trim_arenas()

    def trim(self) -> None:
        list(self.trim_in_steps())

    def close(self) -> None:
        list(self.close_in_steps())

    def _check_ties(self, inputs: Sequence[Array]) -> None:
        for axis, tied in self._ties:
            if len({inputs[index].shape[axis] for index in tied}) > 1:
                raise InvalidDataError(
                    f"the model needs one size on axis {axis} of these inputs, "
                    f"got {self._list(tied, inputs)}."
                )

    def _explain(self, failure: StepError, inputs: Sequence[Array]) -> TrilaneError:
        """Turn a step's failure into an error that names the node and the request's inputs."""
        step = failure.step
        direct = [slot for slot in step.reads if slot < len(inputs)]
        message = f"{describe(step.op, step.sources)} {failure.error}."
        if direct:
            message += f" It reads input {self._list(direct, inputs)}."
        elif inputs:
            message += f" The inputs were {self._list(range(len(inputs)), inputs)}."
        too_large = isinstance(failure.error, TooLargeError)
        return ResourceExhaustedError(message) if too_large else InvalidDataError(message)

    def _list(self, indices: Sequence[int], inputs: Sequence[Array]) -> str:
        return ", ".join(f"'{self._inputs[i].name}' of shape {inputs[i].shape}" for i in indices)
