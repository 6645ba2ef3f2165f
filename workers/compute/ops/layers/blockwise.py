"""Products with weights of a few bits, which have a scale and a zero point for each block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import BYTES, SINGLE, Operand, Operator, register
from trilane.workers.compute.shapes import (
    OperandError,
    Shape,
    TensorMeta,
    check_same,
    differ,
    resolve_axis,
)
from trilane.workers.compute.workspace import DType, Workspace

Bits: TypeAlias = Literal[2, 4, 8]

_UINT8 = frozenset([np.dtype(np.uint8)])
_PIECE = 1 << 20
"""How many weights the numpy kernel dequantises at a time."""


def unpack_bits(packed: Array, bits: int) -> Array:
    """Split each byte on the last axis into numbers of this many bits, the lowest bits first."""
    fields = np.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


def pack_bits(numbers: Array, bits: int) -> Array:
    """Undo ``unpack_bits``."""
    packed = np.zeros((*numbers.shape[:-1], -(-numbers.shape[-1] * bits // 8)), np.uint8)
    for place, shift in enumerate(range(0, 8, bits)):
        fields = numbers[..., place :: 8 // bits]
        packed[..., : fields.shape[-1]] |= fields << shift
    return packed


def zero_points(zeros: Array, bits: int, blocks: int) -> Array:
    """Return the zero points of ``BlockwiseMatMul`` as (column, block)."""
    return unpack_bits(zeros, bits)[:, :blocks] if zeros.dtype == np.uint8 else zeros


@register
class PackBits(Operator):
    """Packs numbers along the last axis. Signed ones are first raised by half their range."""

    bits: Bits

    types = BYTES
    in_onnx = False
    result_type = np.dtype(np.uint8)

    def shape(self, x: TensorMeta) -> Shape:
        last = x.shape[resolve_axis(-1, x.rank)]
        return (*x.shape[:-1], (last * self.bits + 7) // 8)

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        shift = 2 ** (self.bits - 1) if x.dtype == np.int8 else 0
        out[...] = pack_bits(x.view(np.uint8) + np.uint8(shift), self.bits)


@register
class BlockwiseMatMul(Operator):
    """``x`` times a matrix whose columns are cut into blocks of packed, unsigned numbers.

    The weights are (column, block, byte), and the scales are (column, block). The zero points
    are floats as the scales are, or else are packed as the weights are.
    """

    bits: Bits
    float_zeros: bool = False
    rounds: bool = False
    """Whether each block of ``x`` is first rounded to whole steps from -127 to 127."""

    operands = (
        Operand("x"),
        Operand("weights", _UINT8),
        Operand("scales"),
        Operand("zero points", _UINT8 | SINGLE),
    )
    types = SINGLE
    in_onnx = False

    def result_dtypes(self, dtypes: Sequence[DType | None]) -> list[DType]:
        results = super().result_dtypes(dtypes)
        if (dtypes[3] in SINGLE) != self.float_zeros:
            raise OperandError(f"cannot take zero points of {dtypes[3]}")
        return results

    def shape(
        self, x: TensorMeta, weights: TensorMeta, scales: TensorMeta, zeros: TensorMeta
    ) -> Shape:
        if weights.rank != 3 or not x.rank:
            raise OperandError(f"cannot multiply shape {x.shape} by blocks of {weights.shape}")
        columns, blocks, size = weights.shape
        if differ(x.shape[-1], depth := blocks * size * (8 // self.bits)):
            raise OperandError(f"cannot multiply shape {x.shape} by {depth} rows of weights")
        check_same(scales.shape, (columns, blocks), "tensor of scales")
        count = blocks if self.float_zeros else (blocks * self.bits + 7) // 8
        check_same(zeros.shape, (columns, count), "tensor of zero points")
        return (*x.shape[:-1], columns)

    def run(
        self, work: Workspace, out: Array, x: Array, weights: Array, scales: Array, zeros: Array
    ) -> None:
        if self.rounds and x.size:
            blocks = x.reshape(-1, x.shape[-1] // weights.shape[1])
            largest = abs(blocks).max(1, keepdims=True)
            steps = np.rint(blocks * np.where(largest == 0, 0, 127 / largest))
            x = (steps * (largest / 127)).reshape(x.shape)
        zeros = zero_points(zeros, self.bits, weights.shape[1])
        count = _PIECE // max(x.shape[-1], 1) + 1
        for first in range(0, len(weights), count):
            work.checkpoint()
            part = slice(first, first + count)
            steps = unpack_bits(weights[part], self.bits).astype(np.float32) - zeros[part, :, None]
            out[..., part] = x @ (steps * scales[part, :, None]).reshape(len(steps), -1).T
