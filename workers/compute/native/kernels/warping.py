"""Kernels that sample an image between its pixels. Vectors run along the channels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from trilane.workers.compute.limits import MAX_WINDOW
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.vector.control import Extent, leave_if, loop, when
from trilane.workers.compute.native.vector.memory import (
    Pointer,
    Span,
    argument,
    on_stack,
    pointer,
    pointer_at,
)
from trilane.workers.compute.native.vector.values import (
    FLOAT,
    INDEX,
    INT32,
    Value,
    at_least,
    at_most,
    clamp,
    constant,
    where,
)
from trilane.workers.compute.native.vector.writer import lanes
from trilane.workers.compute.ops.layers.warping import FARTHEST
from trilane.workers.compute.workspace import DType


class Sampling(NamedTuple):
    """The attributes of a ``GridSample``."""

    mode: str
    padding_mode: str
    align_corners: int
    in_pixels: bool


def _times(a: Value, b: Value) -> Value:
    """Multiply, and round before any addition: the last bit can decide which pixel is read."""
    return a.multiply_add(b, 0)


def _blend(
    channels: Extent, out: Pointer, pixels: Sequence[tuple[Pointer, Value]], *, adds: bool = False
) -> None:
    """Store the weighted sum of some pixels, or add it to what is there."""
    for span in channels.spans(2):
        total = out[span] if adds else constant(0, FLOAT, span.lanes)
        for pixel, weight in pixels:
            total = pixel[span].multiply_add(weight, total)
        out[span] = total


def _neighbours(how: Sampling, place: Value, size: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Yield each neighbour along an axis: its index, its weight and whether it is in the image."""
    length = size.to(FLOAT)
    if not how.in_pixels:
        place = _times(place + 1, (length - how.align_corners) / 2) - (1 - how.align_corners) / 2
    place = where(
        abs(place) < FARTHEST, place, -2 if how.in_pixels else (how.align_corners - 1) / 2
    )
    first = place.apply("roundeven" if how.mode == "nearest" else "floor")
    share = place - first
    weights = [constant(1, FLOAT, place.lanes)] if how.mode == "nearest" else [1 - share, share]
    for offset, weight in enumerate(weights):
        index = first + offset
        if how.padding_mode == "reflection":
            period = at_least((length - how.align_corners) * 2, 1)
            index = index - (index / period).apply("floor") * period
            index = at_most(index, period - (1 - how.align_corners) - index)
        whole = clamp(index, -1, 2**30).to(INT32)
        nearest = clamp(whole, 0, at_most(size - 1, 2**30).to(INT32))
        yield nearest.to(INDEX), weight, nearest.equals(whole)


@kernel
def sample_points(channels: Extent, how: Sampling) -> None:
    """Sample images at their points. A vector of points is located at once, and then blended."""
    count, taps, depth = lanes(), 1 if how.mode == "nearest" else 4, argument("channels")
    addresses, weights = on_stack(INDEX, taps * count), on_stack(FLOAT, taps * count)
    height, width, total = argument("height"), argument("width"), argument("count")
    for image in loop(0, argument("images")):
        x = (pointer("x", FLOAT) + image * height * width * depth).address()
        for span in Extent("count", count, None).spans():
            first, live = image * total + span.start, count if span.live is None else span.live
            pairs = Span(first * 2, 2 * count, None if span.live is None else live * 2)
            points = pointer("points", FLOAT)[pairs]
            across, down = (points.pick(range(axis, 2 * count, 2)) for axis in (0, 1))
            corners = product(_neighbours(how, down, height), _neighbours(how, across, width))
            for tap, ((row, high, within), (column, wide, between)) in enumerate(corners):
                address = (row * width + column) * (depth * 4) + x
                if how.padding_mode == "zeros":
                    address = where(within & between, address, argument("zeros"))
                addresses[Span(tap * count, count)] = address
                weights[Span(tap * count, count)] = high * wide
            for lane in loop(0, live):
                places = [lane + tap * count for tap in range(taps)]
                pixels = [(pointer_at(addresses[i], FLOAT), weights[i]) for i in places]
                _blend(channels, pointer("out", FLOAT) + (first + lane) * depth, pixels)


class _Bins(NamedTuple):
    """One axis of a region: where it starts, how large a bin is, and how many samples one has."""

    start: Value
    size: Value
    samples: Value
    pixels: Value
    adaptive: bool

    def neighbours(self, bin_: Value) -> Iterator[list[tuple[Value, Value]]]:
        """Loop over a bin's samples within the image, and give their two (index, weight) pairs."""
        start, length = self.start + _times(bin_.to(FLOAT), self.size), self.pixels.to(FLOAT)
        begin, end = constant(0, FLOAT), self.samples
        if self.adaptive:  # A bin may be far larger than the image, which then bounds the work.
            edges = ((edge - start) * self.samples / self.size for edge in (-3, length + 3))
            begin, end = (at_most(where(edge > 0, edge, 0), self.samples) for edge in edges)
        for sample in loop(begin.to(INDEX), end.to(INDEX)):
            place = start + (sample.to(FLOAT) + 0.5) * self.size / self.samples
            with when((place >= -1) & (place <= length)):
                place = clamp(place, 0, length - 1)
                low, share = place.to(INDEX), place - place.apply("floor")
                indices = (at_most(index, self.pixels - 1) for index in (low, low + 1))
                yield list(zip(indices, (1 - share, share), strict=True))


def _bins(region: Pointer, name: str, samples: int, centred: bool) -> _Bins:
    start, end = (_times(region[i], argument("scale", FLOAT)) - centred / 2 for i in (0, 2))
    size = (end - start if centred else at_least(end - start, 1)) / argument(f"out_{name}").to(
        FLOAT
    )
    if not samples:
        leave_if(~(size <= MAX_WINDOW), 1)
    count = constant(samples, FLOAT) if samples else at_least(size, 0).apply("ceil")
    return _Bins(start, size, count, argument(name), not samples)


@kernel
def align_regions(channels: Extent, index_type: DType, samples: int, centred: bool) -> None:
    """Average the samples of some rows of bins, or fail on a region that cannot be pooled."""
    depth, width, top = argument("channels"), argument("width"), argument("top")
    for index in loop(0, argument("count")):
        image, region = pointer("images", index_type)[index].to(INDEX), pointer("regions", FLOAT)
        leave_if((image < 0) | (image >= argument("batch")), 1)
        x = pointer("x", FLOAT) + image * argument("height") * width * depth
        across = _bins(region + index * 4, "width", samples, centred)
        down = _bins(region + (index * 4 + 1), "height", samples, centred)
        each = 1 / (across.samples * down.samples)
        for row in loop(top, top + argument("rows")):
            for column in loop(0, argument("out_width")):
                place = (index * argument("out_height") + row) * argument("out_width") + column
                out = pointer("out", FLOAT) + place * depth
                _blend(channels, out, [])
                for rows in down.neighbours(row):
                    for columns in across.neighbours(column):
                        pixels = [
                            (x + (i * width + j) * depth, high * wide * each)
                            for (i, high), (j, wide) in product(rows, columns)
                        ]
                        _blend(channels, out, pixels, adds=True)
