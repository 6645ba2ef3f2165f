"""Cuts a program into stages, each of which can be planned before any of it runs.

Most models are one stage: all their shapes follow from the inputs' shapes. Where a shape depends
on elements that the model computes, a stage ends, and the next is planned with those in hand. A
stage also ends at each end of a loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.program import Program, Step
from trilane.workers.compute.ops.structure.loops import Bracket


class Stage(NamedTuple):
    """Consecutive steps that are planned together."""

    steps: Sequence[Step]
    inputs: Sequence[int]
    """The slots that it takes from the caller or from earlier stages."""
    outputs: Sequence[int]
    """The slots that it gives to later stages or to the caller."""
    deciding: frozenset[int]
    """The slots whose elements decide some shape, and so must be known to make a plan."""
    constants: Mapping[int, Array]
    """Those of the program's constants that it reads."""


def split_stages(program: Program) -> list[Stage | Step]:
    """List the stages, and between them the steps that start and end loops. A stage is last."""
    parts: list[Stage | Step] = []
    wanted = set(program.outputs)
    for steps in reversed(_cut(program)):
        made = {slot for step in steps for slot in step.outputs}
        # The last stage gives all the model's outputs, even those that only pass through it.
        outputs = sorted(wanted & made) if parts else program.outputs
        read = {slot for step in steps for slot in step.reads}.union(outputs)
        inputs = sorted(read - made - program.constants.keys())
        wanted.update(inputs)
        if steps and isinstance(steps[0].op, Bracket):
            parts.append(steps[0])
        elif steps or not parts:
            constants = {slot: program.constants[slot] for slot in read & program.constants.keys()}
            parts.append(Stage(steps, inputs, outputs, _deciding(steps), constants))
    return parts[::-1]


def _shape_operands(step: Step) -> list[int]:
    slots = enumerate(step.inputs)
    return [slot for i, slot in slots if slot is not None and step.op.operand(i).decides_shape]


def _cut(program: Program) -> list[list[Step]]:
    """Start a new group at each step whose shape needs data that the current group computes.

    Each end of a loop is a group of its own.
    """
    groups: list[list[Step]] = [[]]
    from_shapes = set(program.constants)
    computed: set[int] = set()
    for step in program.steps:
        if isinstance(step.op, Bracket):
            groups += [step], []
            computed.clear()
            continue
        if computed.intersection(_shape_operands(step)):
            groups.append([])
            computed.clear()
        groups[-1].append(step)
        if not step.op.reads_data or (from_shapes.issuperset(step.reads) and not step.op.varies):
            from_shapes.update(step.outputs)
        else:
            computed.update(step.outputs)
    return groups


def _deciding(steps: Sequence[Step]) -> frozenset[int]:
    slots: set[int] = set()
    for step in reversed(steps):
        slots.update(_shape_operands(step))
        if step.op.reads_data and slots.intersection(step.outputs):
            slots.update(step.reads)
    return frozenset(slots)
