"""Runs a program: finds the plan for the inputs' shapes, copies them in, and calls the kernels."""

from __future__ import annotations

import contextvars
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from weakref import WeakSet

import numpy as np

from trilane.runtime.errors import InvalidDataError, ResourceExhaustedError, TrilaneError
from trilane.runtime.tensors import Array, initial_value
from trilane.workers.compute.executor.loops import StageRunner, nest
from trilane.workers.compute.executor.memo import Memo
from trilane.workers.compute.executor.outcomes import Outcomes
from trilane.workers.compute.executor.plan import BoundPlan, Plan
from trilane.workers.compute.executor.revision import Reviser
from trilane.workers.compute.executor.schedule import Checkpoint, StepError
from trilane.workers.compute.executor.stages import Stage, split_stages
from trilane.workers.compute.ir.program import Program, describe
from trilane.workers.compute.limits import (
    KEPT_BYTES,
    MAX_PLANS,
    MAX_REVISERS,
    SMALL_PLAN_BYTES,
    SPARED_PLANS,
)
from trilane.workers.compute.native.library import Library
from trilane.workers.compute.native.team import TEAM
from trilane.workers.compute.shapes import TooLargeError
from trilane.workers.compute.workspace import Pairs, Places, Workspace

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
        self._revisers: list[Reviser] = []
        """The plans that can be revised, with the most recently useful one first."""
        self._deciding = [slot for slot in stage.inputs if slot in stage.deciding]

    def run(
        self, slots: Mapping[int, Array], checkpoint: Checkpoint, stage_runner: StageRunner | None
    ) -> tuple[BoundPlan, list[Array]]:
        """Run the stage, and return its plan and its outputs."""
        if not stage_runner and (bound := self.plans.get(key := self._key(slots))):
            self.plans.move_to_end(key)
        else:
            bound = self._plan(slots, stage_runner)
        outputs, outside = bound.outputs, bound.outside
        try:
            if bound.wish > 1 and self._library:  # The helpers wake while the inputs are copied.
                TEAM.begin(bound.wish, self._threads, self._library.assist)
            # Copying the inputs fixes their addresses, and stops a client changing them mid-run.
            for slot, target in bound.inputs:
                target[...] = slots[slot]
            if outside:
                WORKSPACE.outside = outside.attach(slots, WORKSPACE.places)
                outputs = outside.complete(outputs, WORKSPACE.outside)
            for action in bound.actions:
                action(checkpoint)
        finally:
            if bound.wish > 1:
                TEAM.end()
            WORKSPACE.outside = ()
        return bound, outputs

    def extend(
        self, slots: dict[int, Array], checkpoint: Checkpoint, stage_runner: StageRunner | None
    ) -> None:
        """Run the stage, and put its results in ``slots``. Those in the arena are copied."""
        bound, results = self.run(slots, checkpoint, stage_runner)
        for slot, planned, result in zip(bound.output_slots, bound.outputs, results, strict=True):
            slots[slot] = result.copy() if result is planned else result

    def _key(self, slots: Mapping[int, Array]) -> Hashable:
        """Plans are cached by the inputs' shapes, the data that decides any, and what is state."""
        key: list[Hashable] = [slots[x].shape if x in slots else None for x in self.stage.inputs]
        for slot in self._deciding:
            key.append(slots[slot].tobytes() if slot in slots else None)
        return tuple(key), WORKSPACE.state

    def _plan(self, slots: Mapping[int, Array], stage_runner: StageRunner | None) -> BoundPlan:
        # The plan must be the one for its key, even if a client changes an input meanwhile.
        slots = {**slots, **{x: slots[x].copy() for x in self._deciding if x in slots}}
        key, state, before = self._key(slots), WORKSPACE.state, self._elements
        self._elements = sum(slots[slot].size for slot in self.stage.inputs if slot in slots)
        grows = bool(state) or (self._was_long and 0 < self._elements - before <= before // 8)
        if grows and not stage_runner and (bound := self._revise(slots, state)):
            return self._keep(key, bound)
        plan = Plan(
            self.program, self.stage, slots, WORKSPACE, self._memo, state=state, grows=grows
        )
        bound, schedule = plan.bind(self._library, is_long=self._was_long)
        self._was_long = schedule.is_long
        if plan.has_room and schedule.table and bound.fits(KEPT_BYTES):
            self._revisers[:] = Reviser(plan, schedule), *self._revisers[: MAX_REVISERS - 1]
        self._keep(key, bound)
        return bound._replace(actions=[partial(stage_runner, schedule)]) if stage_runner else bound

    def _revise(self, slots: Mapping[int, Array], state: Pairs) -> BoundPlan | None:
        for index, reviser in enumerate(self._revisers):
            outcomes = Outcomes(self.program, self.stage, WORKSPACE, self._memo)
            if reviser.state == state and (bound := reviser.revise(slots, outcomes)):
                self._revisers.insert(0, self._revisers.pop(index))
                return bound
        return None

    def _keep(self, key: Hashable, bound: BoundPlan) -> BoundPlan:
        """Cache a plan, unless it is too large for the arenas and so would keep its own memory."""
        if bound.fits(KEPT_BYTES):
            self.plans[key] = bound
            if len(self.plans) > MAX_PLANS:
                self.plans.popitem(last=False)
        return bound

    def drop_plans(self, spared: int) -> Iterator[None]:
        """Drop one plan for each item, and spare this many of the latest small ones."""
        self._revisers.clear()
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
        hidden = program.variables.hidden if program.variables else ()
        self._initial = list(map(initial_value, hidden))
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
        """Compute the outputs. Hidden variables that are left out take their initial values."""
        if self._initial and len(inputs) < len(self._inputs):
            outputs = self.run([*inputs, *self._initial], checkpoint, stage_runner)
            return outputs[: -len(self._initial)]
        if self._ties:
            self._check_ties(inputs)
        WORKSPACE.checkpoint = checkpoint
        try:
            return _QUIET.run(self._run_stages, dict(enumerate(inputs)), checkpoint, stage_runner)
        except StepError as failure:
            raise self._explain(failure, inputs) from None

    def step(
        self, inputs: Sequence[Array], places: Places, checkpoint: Checkpoint
    ) -> Sequence[Array]:
        """Do as ``run``, but read a session's state where it lies, and write it to its places."""
        WORKSPACE.places = places
        WORKSPACE.state = tuple([(out, index) for out, (index, _) in places.items()])
        try:
            return self.run(inputs, checkpoint)
        finally:
            WORKSPACE.places, WORKSPACE.state = {}, ()

    def _run_stages(
        self, slots: dict[int, Array], checkpoint: Checkpoint, stage_runner: StageRunner | None
    ) -> list[Array]:
        for part in self._earlier:
            part.extend(slots, checkpoint, stage_runner)
        return self._stages[-1].run(slots, checkpoint, stage_runner)[1]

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
