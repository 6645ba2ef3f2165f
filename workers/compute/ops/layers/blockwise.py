"""Products with weights of a few bits, which have a scale and a zero point for each block."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import SINGLE, Operand, Operator, register
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, check_same, differ
from trilane.workers.compute.workspace import Workspace

Bits: TypeAlias = Literal[2, 4, 8]

_UINT8 = frozenset([np.dtype(np.uint8)])
_PIECE = 1 << 20
"""How many weights the numpy kernel dequantises at a time."""


def unpack_bits(packed: Array, bits: int) -> Array:
    """Split each byte on the last axis into numbers of this many bits, the lowest bits first."""
    fields = np.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


def pack_bits(numbers: Array, bits: int) -> Array:
    """Undo ``unpack_bits``. The last axis must fill its bytes."""
    packed = np.zeros((*numbers.shape[:-1], numbers.shape[-1] * bits // 8), np.uint8)
    for place, shift in enumerate(range(0, 8, bits)):
        packed |= numbers[..., place :: 8 // bits] << shift
    return packed


@register
class BlockwiseMatMul(Operator):
    """``x`` times a matrix whose columns are cut into blocks of packed, unsigned numbers.

    The weights are (column, block, byte), and the scales and zero points are (column, block).
    """

    bits: Bits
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

    def shape(self, x: TensorMeta, weights: TensorMeta, *parameters: TensorMeta) -> Shape:
        if weights.rank != 3 or not x.rank:
            raise OperandError(f"cannot multiply shape {x.shape} by blocks of {weights.shape}")
        columns, blocks, size = weights.shape
        if differ(x.shape[-1], depth := blocks * size * (8 // self.bits)):
            raise OperandError(f"cannot multiply shape {x.shape} by {depth} rows of weights")
        for given in parameters:
            check_same(given.shape, (columns, blocks), "scale and a zero point")
        return (*x.shape[:-1], columns)

    def run(
        self, work: Workspace, out: Array, x: Array, weights: Array, scales: Array, zeros: Array
    ) -> None:
        if self.rounds and x.size:
            blocks = x.reshape(-1, x.shape[-1] // weights.shape[1])
            largest = abs(blocks).max(1, keepdims=True)
            steps = np.rint(blocks * np.where(largest == 0, 0, 127 / largest))
            x = (steps * (largest / 127)).reshape(x.shape)
        count = _PIECE // max(x.shape[-1], 1) + 1
        for first in range(0, len(weights), count):
            work.checkpoint()
            part = slice(first, first + count)
            steps = unpack_bits(weights[part], self.bits).astype(np.float32) - zeros[part, :, None]
            out[..., part] = x @ (steps * scales[part, :, None]).reshape(len(steps), -1).T
