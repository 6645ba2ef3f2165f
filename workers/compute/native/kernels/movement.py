"""Kernels that move elements, or blend a few neighbours."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import pairwise

from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.formula import Formula, finish
from trilane.workers.compute.native.vector.control import Extent, leave_if, loop, when
from trilane.workers.compute.native.vector.memory import BYTE, Pointer, Span, argument, pointer
from trilane.workers.compute.native.vector.values import (
    FLOAT,
    INDEX,
    Value,
    at_least,
    at_most,
    constant,
    joined,
    where,
)
from trilane.workers.compute.native.vector.writer import lanes
from trilane.workers.compute.workspace import DType


def _copy_runs(source_row: Callable[[Value], Value]) -> None:
    """Copy a (planes, rows) grid of runs of bytes, in the widest moves that fit a run.

    There is one loop for each width. The last move of a run overlaps the one before, so that none
    passes its end.
    """
    size, widest = argument("bytes"), 4 * lanes()
    for width in (1 << power for power in range(widest.bit_length())):
        with when((size >= width) & ((size < 2 * width) | (width == widest))):
            for target, source in _runs(source_row):
                last = size - width
                if width > 1:
                    for start in loop(0, last, width):
                        target[Span(start, width)] = source[Span(start, width)]
                target[Span(last, width)] = source[Span(last, width)]


def _runs(source_row: Callable[[Value], Value]) -> Iterator[tuple[Pointer, Pointer]]:
    out_step, x_step, rows = argument("out_step"), argument("x_step"), argument("rows")
    for plane in loop(0, argument("planes")):
        out = pointer("out", BYTE) + plane * argument("out_plane")
        x = pointer("x", BYTE) + plane * argument("x_plane")
        for row in loop(0, rows):
            yield out + row * out_step, x + source_row(row) * x_step


@kernel
def copy() -> None:
    _copy_runs(lambda row: row)


@kernel
def gather(index_type: DType) -> None:
    """Copy the rows that indices name, or fail. ``wrap`` is added to a negative index."""
    indices, size, wrap = pointer("indices", index_type), argument("size"), argument("wrap")

    def checked(row: Value) -> Value:
        given = indices[row].to(INDEX)
        index = where(given < 0, given + wrap, given)
        leave_if((index < 0) | (index >= size), 1)
        return index

    _copy_runs(checked)


@kernel
def extend_cache(index_type: DType) -> None:
    """Fill some positions of one head: from the past, then from the new ones, then with zeros.

    It fails if more positions are to be kept than ``most``.
    """
    kept, depth, width = pointer("kept", index_type)[0].to(INDEX), argument("depth"), 2 * lanes()
    leave_if((kept < 0) | (kept > argument("most")), 1)
    out, first = pointer("out", FLOAT), argument("first")
    last, filled = first + argument("rows"), kept + argument("count")
    sources = pointer("past", FLOAT), pointer("new", FLOAT) + -kept * depth, None
    bounds = pairwise([first, kept, filled, last])
    for source, (lower, upper) in zip(sources, bounds, strict=True):
        begin = at_least(first, lower) * depth
        end = at_least(at_most(last, upper) * depth, begin)
        tail = begin + (end - begin & -width)
        for start in loop(begin, tail, width):
            out[Span(start, width)] = source[Span(start, width)] if source else 0
        for place in loop(tail, end):
            out[place] = source[place] if source else 0


@kernel
def map_bytes() -> None:
    """Replace each byte by its entry in a table. The results are stored eight at a time."""
    x, out, table = (pointer(name, BYTE) for name in ("x", "out", "table"))
    size = argument("size")
    for first in loop(0, size & -8, 8):
        entries = [table[(x + first)[i].to(INDEX)].to(INDEX) << 8 * i for i in range(8)]
        (out + first).of(INDEX)[0] = reduce(operator.or_, entries)
    for place in loop(size & -8, size):
        out[place] = table[x[place].to(INDEX)]


@kernel
def transpose(height: int, width: int) -> None:
    """Transpose a matrix of 32-bit elements, in blocks of this height and width.

    A last block that would pass the matrix's edge is moved back, onto the block before it.
    """
    x_step, out_step = argument("x_step"), argument("out_step")
    last_row, last_column = argument("rows") - height, argument("columns") - width
    for top in loop(0, argument("rows"), height):
        for left in loop(0, argument("columns"), width):
            row, column = at_most(top, last_row), at_most(left, last_column)
            x = pointer("x", FLOAT) + (row * x_step + column)
            out = pointer("out", FLOAT) + (column * out_step + row)
            rows = [(x + x_step * i)[Span(0, width)] for i in range(height)]
            if height < width:  # The result's rows follow each other, as a picture's pixels do.
                order = (i * width + j for j in range(width) for i in range(height))
                out[Span(0, height * width)] = joined(rows).pick(order)
                continue
            for _ in range(width.bit_length() - 1):
                pairs = zip(rows, rows[width // 2 :], strict=False)
                rows = [_interleaved(a, b, half) for a, b in pairs for half in (0, width // 2)]
            for j, values in enumerate(rows):
                (out + out_step * j)[Span(0, height)] = values


def _interleaved(a: Value, b: Value, first: int) -> Value:
    return a.pick((first + lane // 2 + lane % 2 * a.lanes for lane in range(a.lanes)), b)


@kernel
def blend(columns: Extent, formula: Formula) -> None:
    """Compute each row of the result as a weighted sum of the few rows that a table names."""
    taps, step = argument("taps"), argument("row_step")
    for row in loop(0, argument("rows")):
        neighbours = pointer("neighbours", INDEX) + row * taps
        weights = pointer("weights", FLOAT) + row * taps
        for span in columns.spans(4):
            totals = [constant(0, FLOAT, span.lanes)]
            for tap in loop(0, taps, 1, totals):
                source = pointer("x", FLOAT) + neighbours[tap] * step
                totals[0] = source[span].multiply_add(weights[tap], totals[0])
            finish(formula, [argument("origin") + row * step], [span], [totals])
