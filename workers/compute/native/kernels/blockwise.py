"""Products with weights of 2, 4 or 8 bits, which stay packed in memory.

A panel holds one block after another: its scales, its zero points, and then rows of 32-bit words,
with one word for each column. In a word, the weight ``4 * plane + byte`` starts at the bit
``8 * byte + bits * plane``. So one shift and one mask give a plane: four neighbours, as bytes.

A prepared row of the left matrix also holds one block after another: its elements, as floats or as
bytes, then their sum, and then their scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.formula import Formula, finish
from trilane.workers.compute.native.target import Dot
from trilane.workers.compute.native.vector.control import loop, repeat
from trilane.workers.compute.native.vector.memory import (
    BYTE,
    LINE_BYTES,
    Pointer,
    Span,
    argument,
    on_stack,
    pointer,
)
from trilane.workers.compute.native.vector.values import (
    FLOAT,
    INDEX,
    INT32,
    Index,
    Value,
    add_pairs,
    constant,
    dot_add,
    maximum,
    pair_products,
    vector_of,
    where,
)
from trilane.workers.compute.native.vector.writer import lanes
from trilane.workers.compute.workspace import DType

VECTORS = 2
"""The width of a panel."""
SHORTEST_RUN = 16
"""The size of a block must be a multiple of this, which fills words of any weights."""

_LONGEST_RUN = 32
"""16 bits hold the sum of 16 products of a byte and 4 bits, which is half a run of this length."""
_BUSY_SUMS = 8
_AHEAD_BYTES = 2048


class Blocks(NamedTuple):
    """The form of a product's operands."""

    bits: int
    size: int
    zero_type: DType
    rounds: bool = False
    """Whether the left matrix is rounded to 8 bits."""
    dot: Dot | None = None
    """The instruction that multiplies the rounded matrix as bytes. Without one, it stays floats."""

    @property
    def left_type(self) -> DType:
        return np.dtype(np.int8) if self.dot else FLOAT

    @property
    def left_bytes(self) -> int:
        """The size of one block of a prepared row."""
        return self.size * self.left_type.itemsize + 8

    @property
    def column_bytes(self) -> int:
        """The size of one block of one column."""
        return 4 + self.zero_type.itemsize + self.size * self.bits // 8

    @property
    def run(self) -> int:
        """How many steps along the depth are unrolled."""
        return SHORTEST_RUN if self.size % _LONGEST_RUN else _LONGEST_RUN

    def place(self, step: int) -> tuple[int, int]:
        """Return the row of words that holds a weight, and the weight's lowest bit in its word."""
        row, within = divmod(step, 32 // self.bits)
        return row, 8 * (within % 4) + self.bits * (within // 4)


class _Block:
    """One block of a panel."""

    def __init__(self, form: Blocks, number: Value) -> None:
        self._form, self._width = form, VECTORS * lanes()
        self._start = pointer("panel", BYTE) + number * (self._width * form.column_bytes)

    def scales(self, vector: int) -> Value:
        return self._start.of(FLOAT)[Span(vector * lanes(), lanes())]

    def zeros(self, vector: int) -> Value:
        zeros = (self._start + 4 * self._width).of(self._form.zero_type)
        return zeros[Span(vector * lanes(), lanes())].to(FLOAT)

    def run(self, first: Index) -> Pointer:
        """Return the words of the run that starts at this step, and prefetch a later run's."""
        form, width = self._form, self._width
        start = (
            self._start + width * (4 + form.zero_type.itemsize) + first * (width * form.bits // 8)
        )
        for line in range(0, width * form.column_bytes * form.run // form.size, LINE_BYTES):
            (start + (_AHEAD_BYTES + line)).prefetch()
        return start.of(INT32)


def _words(run: Pointer, row: int, vector: int) -> Value:
    return run[Span((row * VECTORS + vector) * lanes(), lanes())]


def _shifted_weights(form: Blocks, run: Pointer, step: int, vector: int) -> Value:
    """Return weights as floats, times ``1 / _unit``. That saves a shift for most of them."""
    row, bit = form.place(step)
    words = _words(run, row, vector)
    return ((words >> 16 if bit >= 16 else words) & ((1 << form.bits) - 1 << bit % 16)).to(FLOAT)


def _unit(form: Blocks, step: int) -> float:
    return 0.5 ** (form.place(step)[1] % 16)


@kernel
def dequantise_panel(form: Blocks) -> None:
    """Write a panel as floats, in the form that ``product.multiply`` takes."""
    width = VECTORS * lanes()
    for number in loop(0, argument("blocks")):
        block = _Block(form, number)
        parameters = [(block.scales(j), -block.zeros(j)) for j in range(VECTORS)]
        for first in loop(0, form.size, form.run):
            run = block.run(first)
            out = pointer("floats", FLOAT) + (number * form.size + first) * width
            for step in range(form.run):
                for j, (scales, offsets) in enumerate(parameters):
                    weights = _shifted_weights(form, run, step, j)
                    steps = weights.multiply_add(_unit(form, step), offsets)
                    out[Span(step * width + j * lanes(), lanes())] = steps * scales


@kernel
def prepare_blocks(form: Blocks) -> None:
    """Prepare blocks of the left matrix. Floats are multiplied by their weights' ``_unit``."""
    units = vector_of((_unit(form, step) for step in range(form.run)), FLOAT)
    for number in loop(0, argument("count")):
        x = pointer("x", FLOAT) + number * form.size
        out = (pointer("left", BYTE) + number * form.left_bytes).of(form.left_type)
        largest, sums = ([constant(0, FLOAT, lanes())] for _ in range(2))
        if form.rounds:
            for first in loop(0, form.size, form.run, largest):
                sizes = abs(x[Span(first, form.run)]).folded(maximum, lanes())
                largest[0] = maximum(largest[0], sizes)
            top = largest[0].folded(maximum)
            factor = where(top.equals(0), 0, 127 / top)
            (out + form.size).of(FLOAT)[1] = top / 127
        for first in loop(0, form.size, form.run, sums):
            values = x[span := Span(first, form.run)]
            if form.rounds:
                values = (values * factor).apply("roundeven")
            out[span] = values if form.dot else values * units
            sums[0] += values.folded(Value.__add__, lanes())
        (out + form.size).of(FLOAT)[0] = sums[0].folded(Value.__add__)


@kernel
def multiply_blocks(form: Blocks, tile_rows: int, columns: int, formula: Formula) -> None:
    """Multiply any number of prepared rows by this many columns of one packed panel."""
    one, state = lanes(), [constant(0, INDEX)]
    counts: list[Any] = [None] * (columns // one) + [columns % one] * bool(columns % one)
    for height in dict.fromkeys((tile_rows, 1)):
        with repeat(state) as keep_going:
            (row,) = state
            keep_going(row + height <= argument("rows"))
            totals = _sum_tile(form, row, height, len(counts))
            spans = [Span(argument("column") + j * one, one, n) for j, n in enumerate(counts)]
            origins = [argument("origin") + (row + i) * argument("out_step") for i in range(height)]
            finish(formula, origins, spans, totals)
            state[0] = row + height


def _sum_tile(form: Blocks, row: Value, height: int, vectors: int) -> list[list[Value]]:
    """Sum a tile over all blocks. Within a block, Σ x (w - z) is Σ xw less z Σ x."""
    blocks, size = argument("blocks"), height * vectors
    step = blocks * form.left_bytes
    rows = [pointer("left", BYTE) + (row + i) * step for i in range(height)]
    # The totals are kept in memory, which leaves the registers to the sums of a block.
    totals, spans = (
        on_stack(FLOAT, size * lanes()),
        [Span(i * lanes(), lanes()) for i in range(size)],
    )
    for span in spans:
        totals[span] = 0
    for number in loop(0, blocks):
        block = _Block(form, number)
        lefts = [(start + number * form.left_bytes).of(form.left_type) for start in rows]
        sums: list[Any] = [None] * size
        if form.size > form.run:
            sums = [constant(0, INT32 if form.dot else FLOAT, lanes())] * size
        for first in loop(0, form.size, form.run, sums) if form.size > form.run else [0]:
            multiply = _multiply_bytes if form.dot else _multiply_floats
            parts = multiply(form, [left + first for left in lefts], block.run(first), vectors)
            sums[:] = map(_added, sums, parts)
        for j in range(vectors):
            scales, offsets = block.scales(j), -block.zeros(j)
            for i, left in enumerate(lefts):
                facts, place = (left + form.size).of(FLOAT), i * vectors + j
                steps = offsets.multiply_add(facts[0], sums[place].to(FLOAT))
                scale = scales * facts[1] if form.rounds else scales
                totals[spans[place]] = steps.multiply_add(scale, totals[spans[place]])
    return [[totals[spans[i * vectors + j]] for j in range(vectors)] for i in range(height)]


def _added(total: Value | None, term: Value) -> Value:
    return term if total is None else total + term


def _multiply_floats(
    form: Blocks, lefts: Sequence[Pointer], run: Pointer, vectors: int
) -> list[Value]:
    """Sum the products of one run. A small tile has separate sums for alternate steps."""
    size = len(lefts) * vectors
    sums: list[Any] = [None] * (size * min(max(_BUSY_SUMS // size, 1), 4))
    for step in range(form.run):
        weights = [_shifted_weights(form, run, step, j) for j in range(vectors)]
        for i, left in enumerate(lefts):
            x = left[step].broadcast(lanes())
            for place, w in enumerate(weights, (step * size + i * vectors) % len(sums)):
                sums[place] = _added(sums[place], x * w)
    return [sum(sums[place + size :: size], sums[place]) for place in range(size)]


def _multiply_bytes(
    form: Blocks, lefts: Sequence[Pointer], run: Pointer, vectors: int
) -> list[Value]:
    """Sum the products of one run, with the weights as the instruction's unsigned operand.

    Weights of 8 bits go as two digits of 4 bits, unless the instruction can take them whole.
    """
    dot = form.dot
    assert dot
    digit = min(form.bits, 4 if dot.saturates or dot.activations == "int8" else 8)
    zeros = constant(0, INT32, lanes())
    totals = [zeros] * (len(lefts) * vectors)
    mask = int(np.full(4, 2**digit - 1, BYTE).view(INT32)[0])
    for low in range(0, form.bits, digit):
        sums = [constant(0, "int16", 2 * lanes()) if dot.saturates else zeros] * len(totals)
        # Were this loop unrolled, LLVM would reorder it and spill the registers.
        for first in loop(0, form.run, turn := max(8, 32 // form.bits), sums):
            words = (run.of(BYTE) + first * (VECTORS * lanes() * form.bits // 8)).of(INT32)
            for step in range(0, turn, 4):
                row, bit = form.place(step)
                planes = [(_words(words, row, j) >> bit + low) & mask for j in range(vectors)]
                for i, left in enumerate(lefts):
                    x = (left + first + step).of(INT32)[0].broadcast(lanes()).bits_as(dot.weights)
                    for place, plane in enumerate(planes, i * vectors):
                        weights = plane.bits_as(dot.activations)
                        if dot.saturates:
                            sums[place] += pair_products(dot, weights, x)
                        else:
                            sums[place] = dot_add(dot, sums[place], weights, x)
        totals = [
            add_pairs(total, part, 1 << low) if dot.saturates else total + (part << low)
            for total, part in zip(totals, sums, strict=True)
        ]
    return totals
