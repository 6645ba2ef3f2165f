"""Windows that slide over each channel alone: depthwise convolutions and pools."""

from __future__ import annotations

import itertools
import math
from operator import add
from typing import Literal, NamedTuple

from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.formula import Formula, finish
from trilane.workers.compute.native.vector.control import Extent, loop
from trilane.workers.compute.native.vector.memory import (
    Pointer,
    Span,
    argument,
    pointer,
    pointer_at,
)
from trilane.workers.compute.native.vector.values import (
    FLOAT,
    INDEX,
    Index,
    Value,
    at_most,
    constant,
    maximum,
    where,
)
from trilane.workers.compute.workspace import DType


class Window(NamedTuple):
    """The form of a sliding window's kernel, which computes ``pixels`` neighbours together.

    Each input is then loaded once for them all. A window is a list of segments, each of which is
    ``taps`` taps of one of its rows.
    """

    combine: Literal["weigh", "max", "sum", "mean"]
    dtype: DType
    pixels: int
    taps: int
    stride: int
    dilation: int
    channels: int | None
    margins: tuple[int, int] | None
    """How far the window may reach past the row's start and past its end, if that is known."""

    def column(self, pixel: int, tap: int) -> int:
        return pixel * self.stride + tap * self.dilation

    @property
    def columns(self) -> list[int]:
        """The inputs of a segment, counted from the first."""
        return sorted({self.column(p, t) for p in range(self.pixels) for t in range(self.taps)})

    @property
    def outer_columns(self) -> list[int]:
        """The columns that may be padding. The others lie at fixed distances from the first."""
        columns, (before, after) = self.columns, self.margins or (math.inf, 0)
        return [column for column in columns if not before <= column <= columns[-1] - after]


@kernel
def slide(window: Window, channels: Extent, formula: Formula) -> None:
    """Compute a rectangle of results. Bytes are computed on as floats, which hold them exactly.

    A last block of pixels that would pass the row's end is moved back, onto the block before it.
    """
    addresses, size = pointer("addresses", INDEX), window.channels or argument(channels.name)
    first_row, first = argument("first_row"), argument("first_column")
    for y in loop(first_row, first_row + argument("rows")):
        for unmoved in loop(first, first + argument("columns"), window.pixels):
            x = at_most(unmoved, argument("last_block"))
            _locate(window, addresses, y * argument("row_stride"), x * window.stride, size)
            origin = argument("origin") + y * argument("out_row_step") + x * size
            for span in channels.spans():
                totals = _combine(window, addresses, span, size)
                if window.combine == "mean":
                    high = pointer("row_counts", FLOAT)[y]
                    wide = pointer("column_counts", FLOAT) + x
                    totals = [total / (high * wide[pixel]) for pixel, total in enumerate(totals)]
                origins = [origin + size * pixel for pixel in range(window.pixels)]
                finish(formula, origins, [span], [[total] for total in totals])


def _locate(window: Window, addresses: Pointer, top: Value, left: Value, size: Index) -> None:
    """For each segment, store the address of its first input and of each outer one.

    In the padding, that is the address of the filling: pixels that stand for the padding, enough
    for a whole segment.
    """
    outer, filling, width = window.outer_columns, argument("filling"), argument("width", "uint64")
    for segment in loop(0, argument("segments")):
        place = pointer("segment_places", INDEX) + 2 * segment
        y, x, stored = top + place[0], left + place[1], addresses + segment * (1 + len(outer))
        inside = y.to("uint64") < argument("height", "uint64")
        start = pointer("x", window.dtype) + (y * width.to(INDEX) + x) * size
        stored[0] = where(inside, start.address(), filling)
        for index, column in enumerate(outer, 1):
            valid = inside & ((x + column).to("uint64") < width)
            stored[index] = where(valid, (start + size * column).address(), filling)


def _combine(window: Window, addresses: Pointer, span: Span, size: Index) -> list[Value]:
    """Combine the taps for one vector of channels, and return the total of each pixel.

    That vector's weights lie together: the biases, and then each tap's.
    """
    one, outer, segments = span.lanes, window.outer_columns, argument("segments")
    start = constant(-math.inf if window.combine == "max" else 0, FLOAT, one)
    if weighs := window.combine == "weigh":
        block = pointer("weights", FLOAT) + (segments * window.taps + 1) * span.start
        start = block[Span(0, one)]
        if window.dtype != FLOAT:  # The bias is then minus the sum of the weights.
            start *= pointer("filling", window.dtype)[0].to(FLOAT)
    totals = [start] * window.pixels
    for segment in loop(0, segments, 1, totals):
        stored = addresses + segment * (1 + len(outer))
        inputs = pointer_at(stored[0], window.dtype) + span.start
        if weighs:
            row = block + segment * (window.taps * one)
            weights = [row[Span((tap + 1) * one, one)] for tap in range(window.taps)]
        for column in window.columns:
            if column in outer:
                x = pointer_at(stored[1 + outer.index(column)], window.dtype)[span].to(FLOAT)
            else:
                x = inputs[span._replace(start=size * column)].to(FLOAT)
            for pixel, tap in itertools.product(range(window.pixels), range(window.taps)):
                if window.column(pixel, tap) == column and weighs:
                    totals[pixel] = x.multiply_add(weights[tap], totals[pixel])
                elif window.column(pixel, tap) == column:
                    totals[pixel] = (maximum if window.combine == "max" else add)(totals[pixel], x)
    return totals
