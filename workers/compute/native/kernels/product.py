"""Matrix products, of which dense and convolutional layers, attention and recurrences are made.

The right matrix is packed in panels: a few vectors of columns, one row after another. A row of the
left matrix is found through a list of offsets, and may consist of several segments, as the patch
of a convolution does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.formula import Formula, finish, prefetch
from trilane.workers.compute.native.steps.products import UNROLL
from trilane.workers.compute.native.target import Dot
from trilane.workers.compute.native.vector.control import Extent, loop, repeat
from trilane.workers.compute.native.vector.memory import (
    BYTE,
    LINE_BYTES,
    Pointer,
    Span,
    argument,
    pointer,
)
from trilane.workers.compute.native.vector.values import (
    FLOAT,
    INDEX,
    INT32,
    Index,
    Value,
    constant,
    dot_add,
)
from trilane.workers.compute.native.vector.writer import lanes
from trilane.workers.compute.workspace import DType

_BUSY_SUMS = 8
"""How many independent sums keep two multipliers busy, at a latency of four cycles."""

HalfType: TypeAlias = Literal["bfloat16", "float16"]


class Tile(NamedTuple):
    """The block of results that is summed in registers, and the form of its operands."""

    rows: int
    vectors: int
    """The width of a panel, in vectors."""
    leftover: int | None
    """How many steps of a segment unrolling leaves over, or ``None`` if that is dynamic."""
    segmented: bool = False
    biased: bool = False
    """Whether a panel starts with a row of biases; for integers, with the sums of its columns."""
    dot: Dot | None = None
    row_terms: bool = False
    """Whether each row's integer sums start from a term of that row."""
    remainders: bool = False
    """Whether a panel of bytes ends with the further steps of ``tiling/remainders.py``."""
    prefetches: bool = False
    """Whether it fetches the lines of its results and their residuals while it sums."""
    half_type: HalfType | None = None
    """The type of a panel's floats, if they have 16 bits. Two rows of bfloat16 are interleaved."""
    widens: bool = False
    """Whether a panel holds bytes, although the instruction takes weights of 16 bits."""


@kernel
def multiply(tile: Tile, columns: int | None, formula: Formula) -> None:
    """Multiply any number of rows by this many columns of one panel.

    If ``columns`` is ``None``, their number is an argument, and may be up to one vector's.
    """
    one = lanes()
    counts: list[Any] = (
        [argument("columns")]
        if columns is None
        else [None] * (columns // one) + [columns % one] * bool(columns % one)
    )
    state: list[Any] = [constant(0, INDEX), pointer("ahead", BYTE)]
    for height in sorted({tile.rows, *(h for h in (4, 2, 1) if h < tile.rows)}, reverse=True):
        with repeat(state) as keep_going:
            row, ahead = state
            keep_going(row + height <= argument("rows"))
            if tile.prefetches:
                prefetch(formula, _origins(row, height), argument("column"), len(counts) * one)
            sums, ahead = _sum_tile(tile, row, height, len(counts), ahead)
            column = argument("column")
            spans = [Span(column + j * one, one, count) for j, count in enumerate(counts)]
            finish(formula, _origins(row, height), spans, sums)
            state[:] = row + height, ahead


def _origins(row: Value, height: int) -> list[Value]:
    step = argument("out_step")
    first = argument("origin") + row * step
    return [first + step * i for i in range(height)]


def _sum_tile(
    tile: Tile, row: Value, height: int, vectors: int, ahead: Pointer
) -> tuple[list[list[Value]], Pointer]:
    """Sum one tile over the whole depth. Return the sums, and the next address to prefetch.

    A tile of few rows keeps separate sums for alternate steps, so that no multiplication waits for
    the one before.
    """
    dot, size = tile.dot, height * vectors
    chains = min(max(_BUSY_SUMS // (height * tile.vectors), 1), UNROLL)
    stored = dot.weights if dot else np.float16 if tile.half_type else FLOAT
    panel = pointer("panel", np.int8 if tile.widens else stored)
    width = tile.vectors * lanes() * (dot.depth if dot else 1)
    first = _first_sums(tile, panel, row, height, vectors)
    zeros = [constant(0, first[0].dtype, lanes())] * (size * (chains - 1))
    weights = (panel.of(INT32) + tile.vectors * lanes() * tile.biased).of(panel.dtype)
    state: list[Any] = [*first, *zeros, weights, ahead]
    offsets, depth = pointer("offsets", INDEX) + row, argument("depth")
    unit = np.dtype(f"i{dot.depth * np.dtype(dot.activations).itemsize}") if dot else FLOAT
    tiles = 1 if tile.half_type or tile.widens else 2  # So many prefetch all of the next panel.

    def advance(starts: Sequence[Pointer], k: Index, steps: int) -> None:
        for step in range(steps):
            chain = slice(step % chains * size, (step % chains + 1) * size)
            lefts = [start + k + step for start in starts]
            rights = _panel_row(tile, state[-2], step, width, vectors)
            state[chain] = _add_products(dot, state[chain], lefts, rights)
        state[-2] += steps * width

    for segment in loop(0, argument("segments"), 1, state) if tile.segmented else [None]:
        a = pointer("a", BYTE) + (
            0 if segment is None else pointer("segment_offsets", INDEX)[segment]
        )
        starts, unrolled = [(a + offsets[i]).of(unit) for i in range(height)], depth & -UNROLL
        for k in loop(0, unrolled, UNROLL, state):
            for line in range(-(-UNROLL * width * panel.dtype.itemsize // (tiles * LINE_BYTES))):
                (state[-1] + line * LINE_BYTES).prefetch()
            state[-1] += argument("ahead_step")
            advance(starts, k, UNROLL)
        if tile.leftover is not None:
            advance(starts, unrolled, tile.leftover)
        else:
            for k in loop(unrolled, depth, 1, state):
                advance(starts, k, 1)
    if tile.remainders:
        with repeat(state) as keep_going:
            number = state[-2].of(INT32)[0].to(INDEX)
            keep_going(number > 0)
            state[-2] += width
            advance(starts, number - 1, 1)
    sums = [sum(state[place + size : -2 : size], state[place]) for place in range(size)]
    return [sums[i * vectors : (i + 1) * vectors] for i in range(height)], state[-1]


def _panel_row(tile: Tile, start: Pointer, step: int, width: int, vectors: int) -> list[Value]:
    """Load the first vectors of a panel's row, which is ``step`` rows of this width further on."""
    one = width // tile.vectors
    spans = [Span(j * one, one) for j in range(vectors)]
    if tile.half_type == "bfloat16":
        # A word holds the upper halves of two rows. The first row's are loaded from two bytes
        # earlier, so that both rows need only a mask, which does not compete with multiplications.
        words = (start + (step - step % 2) * width + (step % 2 - 1)).of(INT32)
        return [(words[span] & -(1 << 16)).bits_as(FLOAT) for span in spans]
    row = start + step * width
    if tile.widens:
        return [row[span].to(np.dtype(np.int16)) for span in spans]
    return [row[span].to(FLOAT) if tile.half_type else row[span] for span in spans]


def _add_products(
    dot: Dot | None, sums: Sequence[Value], lefts: Sequence[Pointer], weights: Sequence[Value]
) -> list[Value]:
    """Add one step to the sums: the outer product of a left column and a right row."""
    vectors, results = len(weights), []
    for i, left in enumerate(lefts):
        x = left[0].broadcast(lanes())
        for total, w in zip(sums[i * vectors :], weights, strict=False):
            if dot:
                results.append(dot_add(dot, total, x.bits_as(dot.activations), w))
            else:
                results.append(x.multiply_add(w, total))
    return results


def _first_sums(tile: Tile, panel: Pointer, row: Value, height: int, vectors: int) -> list[Value]:
    """Start a tile's sums from zero, from the biases, or from the terms for the zero points.

    For bytes, Σ (a - zₐ)(w - z) is Σ aw, less zₐ Σ w, less the row's term z Σ (a - zₐ).
    """
    dtype, one = INT32 if tile.dot else FLOAT, lanes()
    if not tile.biased:
        return [constant(0, dtype, one)] * (height * vectors)
    biases = [panel.of(dtype)[Span(j * one, one)] for j in range(vectors)]
    if not tile.dot:
        return biases * height
    zero = pointer("packed_zero", INT32)[0]
    biases = [total * -zero for total in biases]
    if not tile.row_terms:
        return biases * height
    terms = pointer("row_terms", INT32) + row
    return [bias - terms[i] for i in range(height) for bias in biases]


@kernel
def pack_rows(dot: Dot, dtype: DType, length: Extent, row_terms: bool) -> None:
    """Copy rows of bytes, segment after segment, into the form that the instruction multiplies.

    If they are widened to 16 bits, their zero point is subtracted here. If they stay bytes, they
    keep it, and are shifted to the instruction's signed or unsigned range.
    """
    packed, zero = np.dtype(dot.activations), pointer("zero", dtype)[0]

    def converted(x: Value) -> Value:
        if packed.itemsize > 1:
            return x.to(packed) - zero.to(packed)
        return x if packed == dtype else x.to(packed) ^ -128

    pointer("packed_zero", INT32)[0] = packed_zero = converted(zero).to(INT32)
    segments, size = argument("segments"), argument(length.name)
    for row in loop(0, argument("rows")):
        start = pointer("a", dtype) + pointer("offsets", INDEX)[row]
        out = pointer("packed", packed) + row * argument("packed_step")
        sums = [constant(0, INT32, lanes())] * row_terms
        for segment in loop(0, segments, 1, sums):
            source = start + pointer("segment_offsets", INDEX)[segment]
            target = out + segment * size
            for span in length.spans(1, sums):
                # The next segment overwrites what a whole vector stores past the end of this one.
                target[span._replace(live=None)] = x = converted(source[span])
                ones = constant(1, dot.weights, x.lanes)
                sums[:] = [dot_add(dot, total, span.padded(x, 0), ones) for total in sums]
        for total in sums:
            steps = total.folded(Value.__add__) - packed_zero * (segments * size).to(INT32)
            pointer("row_terms", INT32)[row] = steps * argument("weights_zero", INT32)
