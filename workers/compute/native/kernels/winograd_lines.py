"""Winograd's minimal filtering along one axis, for the long and dilated filters of audio models.

A block is four results, a dilation apart. A long filter is cut into pieces that start four taps
apart, so its second piece reads the inputs that the first piece reads for the following block. Each
block's inputs are therefore transformed once, and one matrix product sums all the pieces.

The blocks of a line are numbered in the order of their first results. A line ends with the further
blocks that only its last pieces read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.formula import Formula, finish
from trilane.workers.compute.native.steps.winograd import LINE_BLOCK
from trilane.workers.compute.native.vector.control import Extent, loop, when
from trilane.workers.compute.native.vector.memory import Span, argument, pointer, pointer_at
from trilane.workers.compute.native.vector.values import FLOAT, Value, where
from trilane.workers.compute.native.vector.writer import lanes

_POINTS = {
    5: (0.375, -0.375, 1.25, -1.25),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.25, -0.25, 0.75, -0.75, 1.75, -1.75),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}
"""Where the polynomials are evaluated, besides at infinity, by the number of a block's inputs.

Of the short binary fractions, these round least.
"""


class Transforms(NamedTuple):
    """The matrices Bᵀ, G and Aᵀ, as ``winograd.py`` names them."""

    inputs: Array
    filters: Array
    results: Array

    @classmethod
    def of(cls, side: int) -> Transforms:
        points = np.array(_POINTS[side], float)
        others = [np.append(polyfromroots(np.delete(points, i)), 0) for i in range(side - 1)]
        denominators = (points[:, None] - points + np.eye(side - 1)).prod(axis=1)

        def powers(count: int) -> Array:
            return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

        filters = powers(side - LINE_BLOCK + 1) / np.append(denominators, 1)[:, None]
        return cls(np.vstack([*others, polyfromroots(points)]), filters, powers(LINE_BLOCK).T)


def _times(matrix: Array, values: Sequence[Value]) -> list[Value]:
    """Multiply a constant matrix by a list of vectors, leaving out its zeros and ones."""
    results = []
    for row in matrix.tolist():
        pairs = sorted(zip(row, values, strict=True), key=lambda pair: pair[0] != 1)
        terms = [value if factor == 1 else value * factor for factor, value in pairs if factor]
        results.append(sum(terms[1:], terms[0]))
    return results


def _blocks(dilation: int) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the blocks: each one's number in this call, its line, and its first result."""
    for number in loop(0, argument("count")):
        place = argument("first") + number
        line = place // argument("blocks")
        block = place - line * argument("blocks")
        yield number, line, block + block // dilation * (dilation * (LINE_BLOCK - 1))


@kernel
def transform_line_inputs(side: int, dilation: int, channels: Extent) -> None:
    """Transform the inputs, into a plane of (block, channel) for each place."""
    plane, length, size = argument("plane"), argument("length"), argument("channels") * 4
    for number, line, first in _blocks(dilation):
        pixels = []
        for j in range(side):
            place = first + j * dilation - argument("before")
            inside = place.to("uint64") < length.to("uint64")
            found = argument("x") + (line * length + place) * size
            pixels.append(pointer_at(where(inside, found, argument("filling")), FLOAT))
        out = pointer("planes", FLOAT) + number * argument("block_step")
        for span in channels.spans():
            values = _times(Transforms.of(side).inputs, [pixel[span] for pixel in pixels])
            for i, value in enumerate(values):
                (out + span.start)[Span(plane * i, lanes())] = value


@kernel
def transform_line_results(side: int, dilation: int, filters: Extent, formula: Formula) -> None:
    """Transform the products back, add the bias, and apply the epilogue.

    The planes hold some of the filters, from ``column`` on.
    """
    plane, length = argument("plane"), argument("length")
    for number, line, first in _blocks(dilation):
        with when(first < length):
            products = pointer("planes", FLOAT) + number * argument("block_step")
            # Results past the line's end land on the block's first, whose own is stored after.
            places = [first + j * dilation for j in reversed(range(LINE_BLOCK))]
            inside = [where(place < length, place, first) for place in places]
            origins = [(line * length + place) * argument("out_step") for place in inside]
            for span in filters.spans():
                m = [(products + span.start)[Span(plane * i, lanes())] for i in range(side)]
                placed = span._replace(start=argument("column") + span.start)
                bias = pointer("bias", FLOAT)[placed]
                results = [[value + bias] for value in _times(Transforms.of(side).results, m)]
                finish(formula, origins, [placed], results[::-1])
