"""Winograd's minimal filtering, which convolves with up to four times fewer multiplications.

A block of results is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, for a filter g and the square d of inputs that the
block reads. Summed over the channels, each place of the square is one matrix product. The
transforms evaluate and interpolate polynomials at 0, at infinity and at pairs of points ±p, and
the two points of a pair share their even and their odd part.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from trilane.runtime.tensors import Array
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.formula import Formula, finish
from trilane.workers.compute.native.vector.control import Extent, loop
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
    Value,
    at_most,
    vector_of,
    where,
)
from trilane.workers.compute.native.vector.writer import lanes

PAIRS = {4: (1.0,), 6: (0.625, 1.5)}
"""The points p, by the side of the square. These round less than the usual 1 and 2."""


def filter_transform(side: int, taps: int) -> Array:
    """Make the matrix G, which also takes the denominators of the interpolation."""
    points = np.array([0, *(sign * p for p in PAIRS[side] for sign in (1, -1))])
    denominators = (points[:, None] - points + np.eye(len(points))).prod(axis=1, keepdims=True)
    return np.vstack([np.vander(points, taps, increasing=True) / denominators, np.eye(taps)[-1]])


def _weighted(values: Sequence[Value], factors: Sequence[float]) -> Value:
    terms = [v if f == 1 else v * float(f) for v, f in zip(values, factors, strict=False)]
    return sum(reversed(terms[:-1]), terms[-1])


def _transform_inputs(d: Sequence[Value]) -> list[Value]:
    """Compute Bᵀ d along one axis."""
    squares, middle = [p * p for p in PAIRS[len(d)]], []
    for p in PAIRS[len(d)]:
        others = polyfromroots([square for square in squares if square != p * p]).tolist()
        even, odd = _weighted(d[2::2], others), _weighted(d[1::2], others)
        middle += [_weighted([odd, even], [sign * p, 1]) for sign in (1, -1)]
    every = polyfromroots(squares).tolist()
    return [_weighted(d[::2], every), *middle, _weighted(d[1::2], every)]


def _transform_results(m: Sequence[Value], block: int) -> list[Value]:
    """Compute Aᵀ m along one axis."""
    pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
    parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
    ends = {0: [m[0]], block - 1: [m[-1]]}
    return [
        _weighted([*parts[j % 2], *ends.get(j, ())], [*(p**j for p in PAIRS[len(m)]), 1])
        for j in range(block)
    ]


def _blocks(block: int) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loop over the blocks: each one's number in this call, its image, its first row and column."""
    across, down = argument("across"), argument("down")
    for number in loop(0, argument("count")):
        place = argument("first") + number
        row = place // across
        image = row // down
        yield number, image, (row - image * down) * block, (place - row * across) * block


def _locate_row(addresses: Pointer, image: Value, y: Value, x: Value, count: int) -> None:
    """Store the addresses of some pixels of a row. Outside the image, they are the filling's."""
    width, size = argument("width"), argument("pixel_bytes")
    limit = where(y.to("uint64") < argument("height", "uint64"), width, 0)
    for first in range(0, count, lanes() // 2):
        gaps = vector_of(range(first, first + lanes() // 2), INDEX)
        inside = (gaps + x >= 0) & (gaps + x < limit)
        found = gaps * size + (image + (y * width + x) * size)
        addresses[Span(first, gaps.lanes)] = where(inside, found, argument("filling"))


@kernel
def transform_inputs(side: int, block: int, channels: Extent) -> None:
    """Transform the inputs, into a plane of (block, channel) for each place of the square."""
    one, plane = lanes(), argument("plane")
    addresses, half = on_stack(INDEX, side * side + one), on_stack(FLOAT, side * side * one)
    for number, image, y, x in _blocks(block):
        pixels = argument("x") + image * argument("image_bytes")
        top, left = y - argument("top"), x - argument("left")
        for row in loop(0, side):
            _locate_row(addresses + row * side, pixels, top + row, left, side)
        out = pointer("planes", FLOAT) + number * argument("block_step")
        for span in channels.spans():
            for row in loop(0, side):
                d = [pointer_at((addresses + row * side)[j], FLOAT)[span] for j in range(side)]
                for j, value in enumerate(_transform_inputs(d)):
                    (half + row * one)[Span(j * side * one, one)] = value
            for column in loop(0, side):
                d = [(half + column * (side * one))[Span(i * one, one)] for i in range(side)]
                for i, value in enumerate(_transform_inputs(d)):
                    (out + span.start + column * plane)[Span(plane * (i * side), one)] = value


@kernel
def transform_results(side: int, block: int, filters: Extent, formula: Formula) -> None:
    """Transform the products back into pixels, add the bias, and apply the epilogue.

    The planes hold some of the filters, from ``column`` on.
    """
    one, plane = lanes(), argument("plane")
    half, step = on_stack(FLOAT, block * side * one), argument("out_step")
    height, width = argument("height"), argument("width")
    for number, image, y, x in _blocks(block):
        products = pointer("planes", FLOAT) + number * argument("block_step")
        # Results past the row's end land on its last pixel, whose own result is stored after.
        offsets = [at_most(x + j, width - 1) * step for j in reversed(range(block))]
        for span in filters.spans():
            for column in loop(0, side):
                start = products + span.start + column * plane
                m = [start[Span(plane * (i * side), one)] for i in range(side)]
                for i, value in enumerate(_transform_results(m, block)):
                    (half + column * one)[Span(i * side * one, one)] = value
            placed = span._replace(start=argument("column") + span.start)
            bias = pointer("bias", FLOAT)[placed]
            for row in loop(0, at_most(height - y, block)):
                m = [(half + row * (side * one))[Span(j * one, one)] for j in range(side)]
                origin = (image * height + y + row) * width * step
                results = [[value + bias] for value in reversed(_transform_results(m, block))]
                finish(formula, [origin + offset for offset in offsets], [placed], results)
