"""Layers of a large image that run together, a band of rows at a time, to stay in the cache.

Only the last layer's result is a whole tensor. Each other layer writes to a buffer of a few rows,
and the rows that the next band reads again are moved to its top.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.steps.base import STEPS, Arguments, Native, register
from trilane.workers.compute.native.steps.copies import copy
from trilane.workers.compute.native.table import Table
from trilane.workers.compute.ops.base import Operand
from trilane.workers.compute.ops.layers.windows import Windowed
from trilane.workers.compute.ops.structure.movement import Concat, Transpose
from trilane.workers.compute.shapes import Shape, TensorMeta


class Member(msgspec.Struct):
    """One step within a ``Banded``: a window, a concatenation of channels or a transposition.

    Its shapes are static.
    """

    step: Any
    operands: tuple[int | None, ...]
    """Indices into the operands of the ``Banded``, followed by the results of its members."""

    def __post_init__(self) -> None:
        if isinstance(self.step, dict):
            self.step = msgspec.convert(self.step, STEPS[self.step["type"]])

    def reads(self, rows: range) -> Iterator[tuple[int, int, range]]:
        """Yield the position, index and needed rows of each operand that is read by rows."""
        step, needed = self.step, {}
        if isinstance(step.head, Concat):
            needed = dict.fromkeys(range(len(self.operands)), rows)
        elif isinstance(step.head, Windowed):
            terms, down = enumerate(step.formula.tensors, step.own), step.axes(step.assumed[0])[0]
            needed = {position: rows for position, (_, kind) in terms if kind == "full"}
            top = rows.start * down.stride - down.before
            needed[0] = range(max(top, 0), min(top + down.span(len(rows)), step.assumed[0][1]))
        for position, number in enumerate(self.operands):
            if number is not None and position in needed:
                yield position, number, needed[position]

    def record(self, table: Table, rows: range, out: Array, arrays: Sequence[Any]) -> None:
        """Record the calls for these rows. An array that is read by rows has only those needed."""
        head = self.step.head
        if isinstance(head, Transpose):
            source = arrays[0].transpose(head.perm)[:, rows.start : rows.stop]
            copy(table, out, source, self.step.transposers)
            return
        if isinstance(head, Windowed):
            down, across = self.step.axes(self.step.assumed[0])
            _, height, width, _ = arrays[0].shape
            above = max(down.before - rows.start * down.stride, 0)
            below, (left, right) = down.span(len(rows)) - above - height, across.margins(width)
            head = replace(head, pads=(above, left, below, right), auto_pad="NOTSET")
        replace(self.step, head=head).record(table, out, *arrays)


class _Band(NamedTuple):
    """What one band does with a member's result."""

    first: int
    """The row at the top of its buffer."""
    new: range
    """The rows that this band computes."""


@register
class Banded(Native, kw_only=True):
    """A chain of steps that run together, one band of rows after another."""

    members: list[Member]
    rows: int
    """How many rows of the last result one band computes."""

    def operand(self, position: int) -> Operand:
        return Operand("tensor")

    def unchecked_shapes(self, operands: Sequence[TensorMeta | None]) -> list[Shape]:
        return [self.members[-1].step.assumed[-1]]

    def schedule(self, table: Table, epilogue: Arguments, out: Array, *operands: Array) -> None:
        count, bands = len(operands), list(self._bands(len(operands)))
        tensors, tops = list(operands), [0] * (count + len(self.members))
        for index, member in enumerate(self.members[:-1]):
            height = max(band[index].new.stop - band[index].first for band in bands)
            dtype, (*_, width, channels) = member.step.result_types[0], member.step.assumed[-1]
            tensors.append(table.scratch(np.dtype(dtype), 1, height, width, channels))
        tensors.append(out)

        def view(number: int, rows: range) -> Array:
            return tensors[number][:, rows.start - tops[number] : rows.stop - tops[number]]

        for band in bands:
            for number, (first, new) in enumerate(band, count):
                member, image = self.members[number - count], tensors[number][0]
                if member is not self.members[-1] and (shift := first - tops[number]):
                    for row in range(new.start - first):  # Source and target must not overlap.
                        copy(table, image[row], image[row + shift])
                    tops[number] = first
                if new:
                    arrays = [None if n is None else tensors[n] for n in member.operands]
                    for position, source, rows in member.reads(new):
                        arrays[position] = view(source, rows)
                    with table.returning_scratch():
                        member.record(table, new, view(number, new), arrays)

    def _bands(self, count: int) -> Iterator[list[_Band]]:
        """Work back from the last result's rows to those that each member must add and keep."""
        height, done = self.members[-1].step.assumed[-1][1], [0] * len(self.members)
        for stop in range(self.rows, height + self.rows, self.rows):
            firsts, stops = done[:], [*done[:-1], min(stop, height)]
            for index, member in reversed(list(enumerate(self.members))):
                new = range(done[index], stops[index])
                for _, number, rows in member.reads(new):
                    if (source := number - count) >= 0:
                        firsts[source] = min(firsts[source], rows.start)
                        stops[source] = max(stops[source], rows.stop if new else 0)
            yield list(map(_Band, firsts, map(range, done, stops)))
            done = stops
