"""Uses quantised weights as they are stored, without making floats of them all."""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np

from trilane.workers.compute.importers.from_onnx.tensors import bits_in
from trilane.workers.compute.ir.emitter import Emitter, ints
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Mul, Sub
from trilane.workers.compute.ops.arithmetic.quantisation import DequantizeLinear
from trilane.workers.compute.ops.layers.blockwise import (
    Bits,
    BlockwiseMatMul,
    PackBits,
    unpack_bits,
)
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Expand, Shape
from trilane.workers.compute.ops.structure.padding import Pad
from trilane.workers.compute.shapes import resolve_axis

_BLOCK_SIZES = range(16, 1025, 16)


def unpacked(node: Emitter, packed: Value, bits: int, count: int) -> Value:
    """Split the bytes on the last axis into ``count`` numbers of this many bits, lowest first."""
    if bits == 8:
        return packed
    table = constant(unpack_bits(np.arange(256, dtype=np.uint8)[:, None], bits))
    numbers = node.emit(Gather(), table, node.cast(packed, np.int32))
    *others, length = packed.meta.shape
    whole = cast(int, length) * 8 // bits
    numbers = node.reshape(numbers, *[0] * len(others), whole)
    return numbers if count == whole else node.cut(numbers, -1, 0, count)


def lengthened(node: Emitter, x: Value, count: int) -> Value:
    """Add this many zeros to the last axis."""
    return node.emit(Pad(), x, ints([0, count]), None, ints([-1])) if count else x


class QuantisedWeights(NamedTuple):
    """A tensor of static shape, with what dequantises it."""

    op: DequantizeLinear
    stored: Value
    scale: Value
    zero: Value | None

    @classmethod
    def behind(cls, real: Value) -> QuantisedWeights | None:
        """Find the constants that a tensor is dequantised from, if it is."""
        if not real.node or not isinstance(op := real.node.op, DequantizeLinear):
            return None
        stored, scale, zero = real.node.inputs
        if not (stored and scale and stored.rank) or stored.dtype.itemsize > 1:
            return None
        known = all(x.array is not None and x.array.size for x in (stored, scale, zero) if x)
        return cls(op, stored, scale, zero) if known else None

    def multiply(self, node: Emitter, x: Value, *, transposed: bool) -> Value | None:
        """Multiply floats by the matrix or by its transpose, if its columns are cut into blocks."""
        size, dtype, axis = self.op.block_size, self.stored.dtype, int(transposed)
        if self.stored.rank != 2 or self.op.axis % 2 != axis or size not in _BLOCK_SIZES:
            return None
        if x.dtype != np.float32:
            return None
        bits, missing = cast(Bits, bits_in(dtype)), -self._size(axis) % size
        pack = PackBits(bits)
        zero = self.zero or node.emit(Expand(), constant(0, dtype), node.emit(Shape(), self.scale))
        numbers, scales, zeros = (
            y if transposed else node.transpose(y, 1, 0) for y in (self.stored, self.scale, zero)
        )
        blocks = node.reshape(lengthened(node, numbers, missing), 0, -1, size)
        operands = node.emit(pack, blocks), node.cast(scales, np.float32), node.emit(pack, zeros)
        return node.emit(BlockwiseMatMul(bits), lengthened(node, x, missing), *operands)

    def _size(self, axis: int) -> int:
        return cast(int, self.stored.meta.shape[axis])

    def gather(self, node: Emitter, op: Gather, indices: Value, bits: int = 8) -> Value | None:
        """Pick from the stored numbers, and dequantise only those.

        With under 8 ``bits``, the numbers and the zero points are packed along their last axis.
        """
        rank, size = self.stored.meta.rank, self.op.block_size
        axis, along = resolve_axis(op.axis, rank), self.op.axis % rank
        sizes = [*map(self._size, range(rank - 1)), self._size(-1) * 8 // bits]
        whole = not size and all(x.shape in ((), (1,)) for x in (self.scale, self.zero) if x)
        if not (size or whole) and along < axis:
            return None
        blocks = ints(np.arange(sizes[along]) // size) if size else None

        def spread(parameter: Value, bits: int) -> Value:
            """Pick scales or zero points, and shape them to broadcast with the picked numbers."""
            if not size:
                parameter = node.reshape(parameter, *[-1, *[1] * (rank - 1 - along)] * (not whole))
                picks = along == axis and parameter.meta.shape[:1] == (sizes[axis],)
                return node.emit(Gather(), parameter, indices) if picks else parameter
            places = node.emit(Gather(), blocks, indices) if along == axis else indices
            picked = node.emit(Gather(axis), parameter, places)
            picked = unpacked(node, picked, bits, cast(int, self.scale.meta.shape[-1]))
            place = along if along < axis else along - rank
            return picked if along == axis else node.emit(Gather(place), picked, blocks)

        stored = unpacked(node, node.emit(op, self.stored, indices), bits, sizes[-1])
        steps = node.cast(stored, np.float32)
        if self.zero:
            steps = node.emit(Sub(), steps, node.cast(spread(self.zero, bits), np.float32))
        return node.emit(Mul(), steps, node.cast(spread(self.scale, 8), np.float32))
