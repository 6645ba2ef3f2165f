"""Dense layers of floats and of bytes, and products of two tensors."""

import itertools

import numpy as np

from tests.workers.compute.native.cases.base import case
from tests.workers.compute.native.support.epilogues import expect_with_epilogue
from trilane.workers.compute.native.lowering.tiling import weights as tiled_weights
from trilane.workers.compute.ops.layers.integers import IntegerMatMul
from trilane.workers.compute.ops.layers.matmul import Linear, MatMul

BYTE_PAIRS = {"-by-".join(pair): pair for pair in itertools.product(["int8", "uint8"], repeat=2)}
"""The types of the activations and of the weights."""


def draw_byte_weights(draw, shape, dtype):
    """Some are so small that an instruction which saturates at 16 bits may multiply them."""
    if draw.chance(0.4):
        return draw.constant(shape, dtype)
    ends = np.array([-64, 64]) + _middle(dtype)
    small = draw.sprinkled(draw.rng.integers(*ends, shape, dtype, endpoint=True), ends, 0.3)
    if draw.chance():  # It may also do so if few weights are large.
        limits = np.iinfo(dtype)
        small = draw.sprinkled(small, np.array([limits.min, limits.max]), 0.003)
    return draw.constant(shape, data=small)


def _middle(dtype):
    return 128 if dtype == "uint8" else 0


def draw_zero_points(draw, types, columns):
    """The weights have the middle of their range, any one zero point, or one for each column."""
    middle = np.array(_middle(types[1]), types[1])
    anything = draw.data((), types[1])
    zeros = draw.choice([middle, anything, anything, draw.data([columns], types[1])])
    return draw.operand((), types[0]), draw.constant((), data=zeros)


def _rows(draw):
    """The leading sizes of a left matrix, of which a vector has none."""
    return draw.choice([(), *[draw.dims(1, 1, 70)] * 2, draw.dims(2, 1, 7), draw.dims(3, 1, 3)])


def some_ones(draw, dims):
    """Some of the sizes become 1."""
    return tuple(draw.dim(1) if draw.chance(0.25) else size for size in dims)


@case("Layer", 4)
def linear(draw):
    depth, columns = draw.number(1, draw.choice([9, 90])), draw.width(9)
    x, weights = draw.input((*_rows(draw), draw.dim(depth))), draw.constant((depth, columns))
    bias = draw.operand([columns]) if draw.chance(0.8) else None
    expect_with_epilogue(draw, draw.emit(Linear(), x, weights, bias))


@case("Layer", 2, {"bfloat16": 8, "float16": 11, "float32": 12})
def linear_with_weights_of_few_bits(draw, bits):
    """Weights of up to 8 or 11 significant bits are stored in half the space, and lose nothing."""
    draw.patches.append((tiled_weights, "_FEWEST_WEIGHTS", 0))
    depth, columns = 2 * draw.number(1, 15) + draw.chance(0.1), draw.width(9)
    weights = draw.rng.integers(-(2**bits), 2**bits, (depth, columns)).astype(np.float32) / 512
    weights[0] = draw.data([columns])  # The first row has fewer bits than the others.
    x = draw.input((*_rows(draw), draw.dim(depth)))
    y = draw.emit(Linear(), x, draw.constant((), data=weights), draw.constant([columns]))
    expect_with_epilogue(draw, y)


def _multiply_bytes(draw, x, weights, zeros):
    left, right = (
        draw.reference(stored).astype(np.int64) - draw.reference(zero)
        for stored, zero in zip((x, weights), zeros, strict=True)
    )
    return draw.emit(IntegerMatMul(), x, weights, *zeros), left @ right


@case("Layer", 1, BYTE_PAIRS, multiplies_bytes=True)
def integer_product(draw, types):
    depth, columns = draw.number(1, draw.choice([9, 150])), draw.width(6)
    x = draw.input((*_rows(draw), draw.dim(depth)), types[0])
    weights = draw_byte_weights(draw, (depth, columns), types[1])
    y, exact = _multiply_bytes(draw, x, weights, draw_zero_points(draw, types, columns))
    expect_with_epilogue(draw, y, oracle=exact)


@case("Layer", 1, BYTE_PAIRS, multiplies_bytes=True)
def integer_product_that_widens_as_it_reads(draw, types):
    draw.patches.append((tiled_weights, "_FEWEST_WEIGHTS", 0))
    depth, columns = draw.number(1, 150), draw.width(6)
    x = draw.input((*_rows(draw), draw.dim(depth)), types[0])
    middle = draw.constant((), data=np.array(_middle(types[1]), types[1]))
    zeros = draw.operand((), types[0]), middle
    y, exact = _multiply_bytes(draw, x, draw.constant((depth, columns), types[1]), zeros)
    expect_with_epilogue(draw, y, oracle=exact)


@case("Layer", multiplies_bytes=True)
def integer_products_of_extremes(draw):
    """Pairs of products that just fit 16 bits, that just do not, and that are the largest.

    The sums end far beyond what float32 holds exactly.
    """
    depth = draw.number(1025, 2048) * 4 + 1
    spans = (-64, 64), (-64, 65), (-65, 64), (-128, 127)
    for types, span in itertools.product(BYTE_PAIRS.values(), spans):
        left = np.array([np.iinfo(types[0]).min, np.iinfo(types[0]).max], types[0])
        right = (np.array(span) + _middle(types[1])).astype(types[1])
        x = draw.input((2, depth), data=np.repeat(left[:, None], depth, 1))
        weights = draw.constant((), data=np.tile(right, (depth, 1)))
        for zeros in [*itertools.product(left, right), (draw.choice(left), right[::-1])]:
            given = draw.input((), data=zeros[0]), draw.constant((), data=zeros[1])
            y, exact = _multiply_bytes(draw, x, weights, given)
            draw.expect(y, oracle=exact)


@case("Layer", 1, BYTE_PAIRS, multiplies_bytes=True)
def integer_product_with_outliers(draw, types):
    """A few pairs of weights would saturate: in the first step, in the last, and in any panel."""
    depth, columns = draw.number(100, 150) * 2, draw.width(6)
    steps = draw.rng.integers(-30, 31, (depth, columns))
    for first in (0, depth - 2, 2 * draw.number(1, 49)):
        steps[first : first + 2, draw.number(0, columns - 1)] = draw.choice([-128, -65, 65, 127])
    highest = np.iinfo(types[0]).max
    x = draw.input((9, depth), data=draw.sprinkled(draw.data((9, depth), types[0]), [highest], 0.7))
    weights = draw.constant((), data=(steps + _middle(types[1])).astype(types[1]))
    zeros = draw.operand((), types[0]), draw.constant((), types[1])
    y, exact = _multiply_bytes(draw, x, weights, zeros)
    draw.expect(y, oracle=exact)


@case("Matrices", 1, {f"{a}d-by-{b}d": (a, b) for a, b in [(2, 2), (4, 3), (3, 4), (3, 2)]})
def matrix_product(draw, ranks):
    stack, (rows,) = draw.dims(2, 1, 3), draw.dims(1, 1, 30)
    depth, columns = draw.dim(draw.number(1, 40)), draw.dim(draw.width())
    a = draw.input((*some_ones(draw, stack), rows, depth)[-ranks[0] :])
    b = draw.operand((*some_ones(draw, stack), depth, columns)[-ranks[1] :])
    expect_with_epilogue(draw, draw.emit(MatMul(), a, b))


@case("Matrices", 1, {f"{a}d-by-{b}d": (a, b) for a, b in [(1, 1), (1, 3), (3, 1)]})
def vector_product(draw, ranks):
    stack, rows, depth, columns = *draw.dims(3, 1, 19), draw.dim(draw.width())
    a = draw.input((stack, rows, depth)[-ranks[0] :])
    b = draw.input((stack, depth, columns) if ranks[1] > 1 else [depth])
    expect_with_epilogue(draw, draw.emit(MatMul(), a, b), columns=ranks[1] > 1)


@case("Matrices")
def product_over_nothing(draw):
    """The inner size is 0, so every sum is."""
    stack, depth = draw.dims(draw.number(0, 1), 1, 3), draw.dim(0)
    a = draw.input((*stack, *draw.dims(1, 1, 9), depth))
    b = draw.input((*stack, depth, draw.dim(draw.width(2))))
    expect_with_epilogue(draw, draw.emit(MatMul(), a, b))
