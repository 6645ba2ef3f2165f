"""Windows that slide over each channel alone: depthwise convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.formula import Formula, finish
from trilane.workers.compute.native.vector.control import Extent, loop
from trilane.workers.compute.native.vector.function import lanes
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
    Value,
    at_most,
    constant,
    maximum,
    vector_of,
    where,
)
from trilane.workers.compute.workspace import DType


class Window(NamedTuple):
    """Neighbouring results are computed together, so that each input is loaded once for them all.

    A window is a list of segments, each of which is ``taps`` taps of one of its rows.
    """

    combine: Literal["weigh", "max", "sum", "mean"]
    dtype: DType
    pixels: int
    taps: int
    stride: int
    dilation: int

    def column(self, pixel: int, tap: int) -> int:
        return pixel * self.stride + tap * self.dilation

    @property
    def columns(self) -> list[int]:
        """The inputs of a segment, counted from the first."""
        return sorted({self.column(p, t) for p in range(self.pixels) for t in range(self.taps)})


def locate_pixels(
    addresses: Pointer, image: Value, y: Value, x: Value, columns: Sequence[int]
) -> None:
    """Store the addresses of some pixels of a row. Outside the image, they are the filling's."""
    width, size = argument("width"), argument("pixel_bytes")
    inside = y.to("uint64") < argument("height", "uint64")
    limit, start = where(inside, width, 0), image + (y * width + x) * size
    for first in range(0, len(columns), lanes() // 2):
        gaps = vector_of(columns[first : first + lanes() // 2], INDEX)
        gaps = gaps.resized(lanes() // 2)
        valid = (gaps + x >= 0) & (gaps + x < limit)
        found = gaps * size + start
        addresses[Span(first, gaps.lanes)] = where(valid, found, argument("filling"))


@kernel
def slide(window: Window, channels: Extent, formula: Formula) -> None:
    """Compute a rectangle of results. Bytes are computed on as floats, which hold them exactly."""
    addresses, columns = pointer("addresses", INDEX), window.columns
    segments, places = argument("segments"), pointer("segment_places", INDEX)
    first_row, first = argument("first_row"), argument("first_column")
    end = first + argument("columns")
    for y in loop(first_row, first_row + argument("rows")):
        top = y * argument("row_stride")
        for x in loop(first, end, window.pixels):
            for segment in loop(0, segments):
                down, across = (
                    top + places[2 * segment],
                    x * window.stride + places[2 * segment + 1],
                )
                locate_pixels(
                    addresses + segment * len(columns), argument("x"), down, across, columns
                )
            # Results past the row's end are stored onto its last one, before that is itself.
            xs = [at_most(x + pixel, end - 1) for pixel in reversed(range(window.pixels))]
            row, step = argument("origin") + y * argument("out_row_step"), argument(channels.name)
            origins = [row + at * step for at in xs]
            for span in channels.spans():
                totals = _combine(window, addresses, segments, span)[::-1]
                if window.combine == "mean":
                    high, wide = pointer("row_counts", FLOAT)[y], pointer("column_counts", FLOAT)
                    totals = [
                        total / (high * wide[at]) for total, at in zip(totals, xs, strict=True)
                    ]
                finish(formula, origins, [span], [[total] for total in totals])


def _combine(window: Window, addresses: Pointer, segments: Value, span: Span) -> list[Value]:
    """A vector of channels has its weights together: the biases, and then each tap's."""
    one, columns = span.lanes, window.columns
    start = constant(-math.inf if window.combine == "max" else 0, FLOAT, one)
    if weighs := window.combine == "weigh":
        block = pointer("weights", FLOAT) + (segments * window.taps + 1) * span.start
        start = block[Span(0, one)]
        if window.dtype != FLOAT:  # The bias is then minus the sum of the weights.
            start *= pointer("filling", window.dtype)[0].to(FLOAT)
    totals = [start] * window.pixels
    for segment in loop(0, segments, 1, totals):
        pixels = addresses + segment * len(columns)
        if weighs:
            row = block + segment * (window.taps * one)
            weights = [row[Span((tap + 1) * one, one)] for tap in range(window.taps)]
        for index, column in enumerate(columns):
            x = pointer_at(pixels[index], window.dtype)[span].to(FLOAT)
            for pixel, total in enumerate(totals):
                for tap in (t for t in range(window.taps) if window.column(pixel, t) == column):
                    if weighs:
                        totals[pixel] = x.multiply_add(weights[tap], total)
                    else:
                        totals[pixel] = maximum(total, x) if window.combine == "max" else total + x
    return totals
