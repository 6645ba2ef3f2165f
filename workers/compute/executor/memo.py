"""Remembers what planning a step came to, for the next step of the same kind and operands.

That next step may be in a later layer of the same plan, or in a plan for other input shapes.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from trilane.workers.compute.executor.stages import Stage
from trilane.workers.compute.executor.templates import Templates
from trilane.workers.compute.ir.program import Program
from trilane.workers.compute.limits import MAX_PRECOMPUTED_ELEMENTS, MAX_RANK
from trilane.workers.compute.native.steps.base import Native
from trilane.workers.compute.shapes import TensorMeta

REMEMBERED_PER_CHECKPOINT = 32
"""Reusing a step takes little longer than a checkpoint, so this many steps share one."""

Role: TypeAlias = Literal["precomputed", "view", "empty", "run"]
Result: TypeAlias = tuple[TensorMeta, Hashable, int]
"""A tensor, with its facts and its bytes in the arena."""


class Outcome(NamedTuple):
    """What becomes of a step in a plan."""

    role: Role
    results: list[Result]
    templates: Templates


def facts_of(tensor: TensorMeta) -> Hashable:
    """Return all that a plan knows of a tensor, as a key. A large known one equals no other."""
    if tensor.data is None:
        return tensor.shape
    return object() if _is_bulky(tensor) else (tensor.shape, tensor.data.tobytes())


def _is_bulky(tensor: TensorMeta) -> bool:
    return tensor.data is not None and tensor.data.size > MAX_PRECOMPUTED_ELEMENTS


class Digest(NamedTuple):
    """What all the plans of a stage start from."""

    kinds: list[int]
    """A number for each step, which is equal for steps that differ only in their slots."""
    constants: dict[int, TensorMeta]
    facts: dict[int | None, Hashable]


class Memo:
    """The latest outcomes of a program's steps, by their kinds and the facts of their operands."""

    def __init__(self, program: Program) -> None:
        self._dtypes, self._capacity = program.dtypes, len(program.steps)
        self._kinds: dict[Hashable, int] = {}
        self._digests: dict[int, Digest] = {}
        self.outcomes: OrderedDict[Hashable, Outcome] = OrderedDict()

    def remember(self, key: Hashable, outcome: Outcome) -> None:
        if not any(_is_bulky(tensor) for tensor, _, _ in outcome.results):
            self.outcomes[key] = outcome
            if len(self.outcomes) > self._capacity:
                self.outcomes.popitem(last=False)

    def digest(self, stage: Stage) -> Digest:
        if id(stage) not in self._digests:
            self._digests[id(stage)] = self._digest(stage)
        return self._digests[id(stage)]

    def clear(self) -> None:
        for part in (self.outcomes, self._digests, self._kinds):
            part.clear()

    def _digest(self, stage: Stage) -> Digest:
        kinds, inspected, dtypes = [], set(stage.deciding), self._dtypes
        for op, inputs, outputs, _ in stage.steps:
            types = (None if slot is None else dtypes[slot].char for slot in inputs + outputs)
            kind = msgspec.msgpack.encode(op), stage.deciding.isdisjoint(outputs), *types
            kinds.append(self._kinds.setdefault(kind, len(self._kinds)))
            # A native step may turn out to be a view, whose elements are its first operand's.
            read = inputs[:1] if isinstance(op, Native) else inputs
            inspected.update(slot for slot in read if slot is not None)
        constants = {slot: TensorMeta(x.shape, x) for slot, x in stage.constants.items()}
        facts: dict[int | None, Hashable] = {None: None}
        for slot, x in stage.constants.items():
            if x.size <= 2 * MAX_RANK:
                facts[slot] = facts_of(constants[slot])
            else:  # A native step's calls depend only on the shape of its weights.
                facts[slot] = slot if slot in inspected else x.shape
        return Digest(kinds, constants, facts)
