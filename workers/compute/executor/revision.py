"""Derives the plan for other input shapes from one that has room, as a growing cache needs.

A model repeats its layers, so a plan has only a few dozen *sorts* of tensor, by their type and
their facts, and as few *groups* of steps, by their kind and the sorts of their tensors. A revision
plans one step of each group whose operands have changed, and copies its calls for all the others.
So its cost depends neither on the length of the cache nor, to speak of, on the number of layers.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Hashable, Mapping
from itertools import accumulate, count, pairwise
from typing import NamedTuple

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.executor import templates
from trilane.workers.compute.executor.memo import Outcome, Result
from trilane.workers.compute.executor.outcomes import Outcomes
from trilane.workers.compute.executor.outside import Pointers, is_stand_in
from trilane.workers.compute.executor.plan import BoundPlan, Plan, PlannedStep, with_room
from trilane.workers.compute.executor.schedule import BoundStep, Schedule, make_actions
from trilane.workers.compute.executor.templates import Template
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.steps.base import Native
from trilane.workers.compute.native.table import Table
from trilane.workers.compute.native.team import phases
from trilane.workers.compute.shapes import OperandError, TensorMeta


class _Group(NamedTuple):
    """Steps of one kind, whose tensors are of the same sorts."""

    first: PlannedStep
    operands: tuple[int, ...]
    results: tuple[int, ...]
    positions: list[int]
    """Where its members are among the steps that run."""
    addresses: Array
    """A row for each native member, with the addresses of its results and its operands."""
    reaches_outside: bool


class Reviser:
    """Revises one plan, which it leaves as it is."""

    def __init__(self, plan: Plan, schedule: Schedule) -> None:
        table = schedule.table
        assert table
        self._plan, self._schedule, self._table, self.state = plan, schedule, table, plan.state
        numbers: dict[Hashable, int] = defaultdict(count().__next__)
        dtypes, constants = plan.program.dtypes, plan.stage.constants
        self._sorts = {
            slot: numbers[facts, slot is not None and dtypes[slot], slot in constants]
            for slot, facts in plan.facts.items()
        }
        self._facts = {self._sorts[slot]: facts for slot, facts in plan.facts.items()}
        self._conditions = {self._sorts[slot] for slot in plan.conditions}
        self._room = {self._sorts[slot]: with_room(plan.sizes[slot]) for slot in plan.placed}
        inputs = defaultdict(list)
        for slot in plan.inputs:
            inputs[self._sorts[slot], slot in plan.stage.deciding and (slot,)].append(slot)
        self._inputs, self._groups = list(inputs.values()), self._group_steps()
        self._native = [
            (index, group, template)
            for index, group in enumerate(self._groups)
            if group.positions[0] >= 0 and (template := schedule.templates[group.positions[0]])
        ]
        words = table.words.tobytes()
        self._calls = [words[8 * begin : 8 * end] for begin, end in pairwise(schedule.starts)]
        """The records of each step that runs."""

    def _group_steps(self) -> list[_Group]:
        members = defaultdict(list)
        positions, sort = count(), self._sorts.__getitem__
        for planned in self._plan.steps:
            step, kind, outcome = planned
            position = next(positions) if outcome.role == "run" else -1
            arrays = self._schedule.steps[position].arrays if position >= 0 else ()
            addresses = [0 if x is None else address_of(x) for x in arrays]
            # The calls of a step that has one tensor twice cannot be told apart for other steps.
            is_alone = len(set(addresses) - {0}) < len(addresses) - addresses.count(0)
            sorts = tuple(map(sort, step.inputs)), tuple(map(sort, step.outputs))
            member = planned, position, addresses, any(map(is_stand_in, arrays))
            members[sorts, kind, is_alone and step.outputs].append(member)
        groups = []
        for (sorts, _, _), found in members.items():
            steps, places, rows, outside = zip(*found, strict=True)
            matrix = np.array(rows, np.int64)
            groups.append(_Group(steps[0], *sorts, list(places), matrix, any(outside)))
        return groups

    def revise(self, slots: Mapping[int, Array], outcomes: Outcomes) -> BoundPlan | None:
        """Return the plan for these inputs, or ``None`` if they need one of their own.

        They do if a step gets another role or refuses its operands, if tensors of one sort turn
        out to differ or outgrow their room, or if an ``If`` may take its other branch.
        """
        if [slot for slot in self._plan.stage.inputs if slot in slots] != self._plan.inputs:
            return None
        try:
            inferred = self._infer(slots, outcomes)
        except OperandError:
            return None
        return inferred and self._link(*inferred)

    def _infer(
        self, slots: Mapping[int, Array], outcomes: Outcomes
    ) -> tuple[dict[int, TensorMeta], dict[int, Outcome]] | None:
        """Return the sorts of tensor that change, and the new outcomes of groups by their index."""
        plan, sorts, before = self._plan, self._sorts, self._facts
        facts: dict[int, Hashable] = {}
        changed: dict[int, TensorMeta] = {}

        def settle(sort: int, result: Result) -> bool:
            tensor, now, size = result
            if sort in facts:
                return facts[sort] == now
            facts[sort] = now
            if now != before[sort]:
                changed[sort] = tensor
            return size <= self._room.get(sort, size)

        for alike in self._inputs:
            first, shape = alike[0], slots[alike[0]].shape
            is_alike = all(slots[slot].shape == shape for slot in alike)
            if not is_alike or not settle(sorts[first], plan.describe(first, slots[first])):
                return None
        revised = {}
        for index, group in enumerate(self._groups):
            step, kind, outcome = group.first
            if not changed.keys().isdisjoint(group.operands):
                key = kind, *(facts.get(sort, before[sort]) for sort in group.operands)
                tensors = {x: changed.get(sorts[x]) or plan.tensors[x] for x in step.reads}
                role, outcome = outcome.role, outcomes.of(step, key, tensors)
                if outcome.role != role:
                    return None
                revised[index] = outcome
            if not all(map(settle, group.results, outcome.results)):
                return None
        return (changed, revised) if self._conditions.isdisjoint(changed) else None

    def _link(
        self, changed: dict[int, TensorMeta], revised: dict[int, Outcome]
    ) -> BoundPlan | None:
        """Make a table from the old one's calls, and new ones for the groups that were revised."""
        plan, sorts, schedule, old = self._plan, self._sorts, self._schedule, self._table

        def tensor_of(slot: int) -> TensorMeta:
            return changed.get(sorts[slot]) or plan.tensors[slot]

        def step_at(position: int) -> BoundStep:
            return plan.bound(schedule.steps[position].step, tensor_of)

        results = plan.results_outside(tensor_of)
        table = Table(old.library, plan.work.temporaries, shares=old.shares, base=old)
        calls, cycles, reaching = self._calls.copy(), old.cycles, []
        for index, group, before in self._native:
            template: Template | None = before
            if index in revised:
                first = step_at(group.positions[0])
                template = self._copy_calls(group, first, revised[index], table, calls)
            if not template:
                return None
            cycles += (template.cycles - before.cycles) * len(group.positions)
            if group.reaches_outside:
                reaching.append((group.positions, template))
        if not self._is_like_before(cycles):
            return None
        table.words = array("q", b"".join(calls))
        starts = np.fromiter(accumulate(map(len, calls), initial=0), np.int64) // 8
        pointers = Pointers.among(table, (starts[x, None] + y.places() for x, y in reaching))
        actions = make_actions(schedule.spans, table, starts.tolist(), step_at, plan.work)
        return plan.finish(tensor_of, actions, table, schedule.wish, results, pointers)

    def _copy_calls(
        self, group: _Group, bound: BoundStep, outcome: Outcome, table: Table, calls: list[bytes]
    ) -> Template | None:
        """Record a group's first step, and put the calls of all its members among ``calls``."""
        op, start, (first, *others) = bound.step.op, len(table.words), group.positions
        assert isinstance(op, Native)
        template = templates.add(table, op, bound.arrays, outcome.templates)
        calls[first] = table.words[start:].tobytes()
        if others:
            if template.is_ambiguous:
                return None
            # Only a tensor that the plan has computed moves, and then all members share it.
            now = np.array([0 if x is None else address_of(x) for x in bound.arrays])
            addresses = np.where(now == group.addresses[0], group.addresses[1:], now)
            for position, words in zip(others, template.moved(addresses), strict=True):
                calls[position] = words
        return template

    def _is_like_before(self, cycles: int) -> bool:
        """Whether a new plan would be shared if the old one is, and by about as many threads."""
        before, least = self._table.cycles, phases.LEAST_SHARED_CYCLES
        if not self._table.shares:
            return cycles < least
        return max(min(before, 2 * least), before // 2) <= cycles <= 2 * before
