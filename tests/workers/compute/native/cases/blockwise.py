"""Products with weights of a few bits."""

import itertools

import numpy as np

from tests.workers.compute.native.cases.base import case
from tests.workers.compute.native.support.epilogues import expect_with_epilogue
from trilane.workers.compute.ops.layers.blockwise import BlockwiseMatMul

_BITS = {f"{bits}-bits": bits for bits in (2, 4, 8)}


def _packed(numbers, width):
    bits = np.unpackbits(numbers[..., None], axis=-1, count=width, bitorder="little")
    return np.packbits(bits.reshape(*numbers.shape[:-1], -1), axis=-1, bitorder="little")


def _multiply(draw, op, x, numbers, scales, zeros):
    """``numbers`` is (column, block, place). Also give the exact result, were nothing rounded."""
    weights = (numbers.astype(float) - zeros[..., None]) * scales[..., None]
    op.float_zeros = zeros.dtype == np.float32
    zeros = zeros if op.float_zeros else _packed(zeros, op.bits)
    operands = (draw.constant((), data=y) for y in (_packed(numbers, op.bits), scales, zeros))
    return draw.emit(op, x, *operands), draw.reference(x) @ weights.reshape(len(scales), -1).T


def _expect_product(draw, op, rows, draw_left):
    """The scales are powers of two, so all sums are exact."""
    columns, blocks, size = draw.width(5), draw.number(1, 3), draw.choice([16, 32, 48, 64])
    left = draw_left((*rows, blocks, size)).reshape(*rows, -1)
    x = draw.input((*rows, draw.dim(blocks * size)), data=left)
    numbers = draw.data((columns, blocks, size), np.uint8) >> 8 - op.bits
    scales = draw.rng.choice(np.float32([-0.5, 0.5, 1]), (columns, blocks))
    whole = draw.data(scales.shape, np.uint8) >> 8 - op.bits
    zeros = draw.choice([whole, whole, whole + np.float32(0.5)])
    y, exact = _multiply(draw, op, x, numbers, scales, zeros)
    expect_with_epilogue(draw, y, oracle=exact)


@case("BlockwiseLayer", 1, _BITS)
def few_rows_by_blocks(draw, bits):
    rows = draw.choice([(), draw.dims(1, 1, 8), draw.dims(2, 1, 2)])
    _expect_product(draw, BlockwiseMatMul(bits), rows, draw.data)


@case("BlockwiseLayer", 1, _BITS)
def many_rows_by_blocks(draw, bits):
    rows = draw.choice([draw.dims(1, 9, 130), draw.dims(2, 3, 7)])
    _expect_product(draw, BlockwiseMatMul(bits), rows, draw.data)


@case("BlockwiseLayer", 1, _BITS, multiplies_bytes=True)
def rounded_rows_by_blocks(draw, bits):
    def whole_steps(shape):
        """Each block reaches 127 steps or is all zeros, so rounding changes nothing."""
        steps = draw.rng.integers(-127, 128, shape)
        steps[..., draw.number(0, shape[-1] - 1)] = draw.choice([-127, 127])
        return np.float32(steps * draw.rng.choice([0, 0.5, 1, 1], (*shape[:-1], 1)))

    _expect_product(draw, BlockwiseMatMul(bits, rounds=True), draw.dims(1, 1, 23), whole_steps)


@case("BlockwiseLayer", multiplies_bytes=True)
def blocks_of_extremes(draw):
    """The largest sums that 16 bits have to hold."""
    x = draw.input((2, 64), data=np.float32([[127], [-127]]).repeat(64, 1))
    for bits, zero in itertools.product((4, 8), (0, 15)):
        numbers, scales = np.full((3, 1, 64), 2**bits - 1, np.uint8), np.ones((3, 1), np.float32)
        zeros = np.full((3, 1), zero, np.uint8)
        y, exact = _multiply(draw, BlockwiseMatMul(bits, rounds=True), x, numbers, scales, zeros)
        draw.expect(y, oracle=exact)
