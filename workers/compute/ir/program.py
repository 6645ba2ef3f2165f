"""A compiled model: a flat list of steps over numbered slots.

Slots are numbered in order: the inputs, the constants, then each step's results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trilane.runtime.protocol.records import Variables
from trilane.runtime.tensors import Array, Signature, without_hidden
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.workspace import DType


class Step(NamedTuple):
    """One operator of a program, with the slots that it reads and writes."""

    op: Operator
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    sources: tuple[str, ...]
    """The nodes of the model file whose work this step does."""

    @property
    def reads(self) -> list[int]:
        return [slot for slot in self.inputs if slot is not None]


class Tie(NamedTuple):
    """Inputs that the compiler took to have one size on an axis.

    Only files from earlier releases have any, for the dimensions to which the model gave one name.
    """

    axis: int
    inputs: tuple[int, ...]


class Entry(NamedTuple):
    """Where a kernel starts in the code, and the names of its arguments in their order."""

    offset: int
    arguments: tuple[str, ...]


class Code(NamedTuple):
    """A model's kernels, as position-independent machine code."""

    text: memoryview
    entries: Sequence[Entry]


@dataclass(frozen=True)
class Program:
    """A compiled model, as an image stores it and the executor runs it."""

    signature: Signature
    ties: Sequence[Tie]
    constants: dict[int, Array]
    steps: Sequence[Step]
    outputs: Sequence[int]
    dtypes: Sequence[DType]
    """The element type of each slot."""
    code: Code | None = None
    """The machine code of its native steps, if it has any."""
    variables: Variables | None = None
    """The hidden ones are the last of the signature's inputs, and the last of its outputs."""

    @property
    def declared(self) -> Signature:
        """The signature that callers see."""
        return without_hidden(self.signature, self.variables)


def describe(op: Operator, sources: Sequence[str]) -> str:
    """Name a node or a step in an error."""
    if len(sources) == 1:
        return f"node '{sources[0]}' ({op.name})"
    return f"{op.name}, fused from nodes '{sources[0]}' to '{sources[-1]}'," if sources else op.name
