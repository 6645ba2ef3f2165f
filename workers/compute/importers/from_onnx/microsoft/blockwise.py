"""Translators for the operators whose weights have a scale for each block of a few bits."""

from __future__ import annotations

import math
from typing import Annotated, Literal, TypeAlias, cast

import numpy as np
from msgspec import Meta

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import Options, SourceNode, translates
from trilane.workers.compute.importers.from_onnx.operators.attention import in_float32
from trilane.workers.compute.importers.from_onnx.tensors import bits_in
from trilane.workers.compute.importers.from_onnx.weights import (
    QuantisedWeights,
    lengthened,
    unpacked,
)
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.limits import MAX_ELEMENTS
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Mul, Sub
from trilane.workers.compute.ops.arithmetic.logic import And, GreaterOrEqual, Less, Where
from trilane.workers.compute.ops.arithmetic.quantisation import DequantizeLinear, RoundToBytes
from trilane.workers.compute.ops.layers.blockwise import Bits, BlockwiseMatMul
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.ops.structure.indexing import Gather, Lookup
from trilane.workers.compute.ops.structure.movement import Expand
from trilane.workers.compute.shapes import (
    OperandError,
    Shape,
    check_same,
    is_static,
    resolve_axis,
    with_dim,
)

_Size: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_ELEMENTS)]
_BlockSize: TypeAlias = Annotated[int, Meta(ge=16, le=MAX_ELEMENTS, multiple_of=16)]

_LONGEST_ROUNDED = 256
"""onnxruntime gives the input a scale for at most this many elements."""
_FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
    *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1),
]
"""What the sixteen codes of bitsandbytes' two formats stand for."""


class _Matrix(Options, rename={"depth": "K", "columns": "N", "transposed": "transB"}):
    depth: _Size
    columns: _Size
    block_size: _BlockSize


class _Integers(_Matrix):
    bits: Bits = 4
    accuracy_level: int = 0
    weight_prepacked: Literal[0] = 0


class _Codes(_Matrix):
    quant_type: Literal[0, 1]
    transposed: int = 1
    training_mode: int = 0


class _Table(Options):
    bits: Bits = 4
    block_size: _BlockSize = 128
    gather_axis: int = 0
    quantize_axis: int = 1


def _shaped(node: SourceNode, x: Value, *sizes: int) -> Value:
    """Older files have their scales and zero points as flat lists."""
    return x if x.shape == sizes else node.reshape(x, *sizes)


def _middles(node: SourceNode, bits: int, shape: Shape) -> Value:
    """Make packed zero points in the middle of their range."""
    byte = np.uint8(sum(1 << shift + bits - 1 for shift in range(0, 8, bits)))
    return node.emit(Expand(), constant(byte), ints(cast(tuple[int, ...], shape)))


@translates("com.microsoft.MatMulNBits")
@in_float32
def _multiply_by_bits(node: SourceNode) -> Value:
    how, x = node.options(_Integers), node.input(0)
    zeros, groups, bias = map(node.optional_input, (3, 4, 5))
    columns, blocks = how.columns, -(-how.depth // how.block_size)
    weights = _shaped(node, node.input(1), columns, blocks, how.block_size * how.bits // 8)
    scales, packed = _shaped(node, node.input(2), columns, blocks), -(-blocks * how.bits // 8)
    if groups and (how.bits != 4 or (zeros and zeros.dtype == np.uint8)):
        # onnxruntime ignores the one or the other, against its own description.
        raise NotSupportedError("g_idx with packed zero points, or with other than 4 bits")
    zeros = zeros or _middles(node, how.bits, (columns, packed))
    is_whole = zeros.dtype == np.uint8
    zeros = _shaped(node, zeros, columns, packed if is_whole else blocks)
    if groups:  # Each row of the weights names its own block.
        zeros = unpacked(node, zeros, how.bits, blocks) if is_whole else zeros
        numbers = unpacked(node, node.reshape(weights, columns, -1), how.bits, how.depth)
        zeros, scales = (
            node.emit(Lookup(1), node.cast(y, np.float32), node.cut(groups, 0, 0, how.depth))
            for y in (zeros, scales)
        )
        real = node.emit(Mul(), node.emit(Sub(), node.cast(numbers, np.float32), zeros), scales)
        y = node.emit(MatMul(), x, node.transpose(real, 1, 0))
    else:
        x, size = lengthened(node, x, -how.depth % how.block_size), how.block_size
        rounds = how.accuracy_level == 4 and is_whole and (how.bits > 2 or 32 <= size <= 128)
        if rounds and size > _LONGEST_ROUNDED:
            parts = node.emit(RoundToBytes(1, True), node.reshape(x, -1, _LONGEST_ROUNDED))
            x, rounds = node.reshape_like(parts, x), False
        y = node.emit(BlockwiseMatMul(how.bits, not is_whole, rounds), x, weights, scales, zeros)
    return node.emit(Add(), y, _shaped(node, bias, columns)) if bias else y


@translates("com.microsoft.MatMulBnb4")
@in_float32
def _multiply_by_codes(node: SourceNode) -> Value:
    """The weights become floats. In each byte, the upper half comes first."""
    how = node.options(_Codes)
    count, codes = how.columns * how.depth, np.array(_NF4 if how.quant_type else _FP4, np.float32)
    pairs = constant(np.stack(np.broadcast_arrays(codes[:, None], codes), -1).reshape(256, 2))
    packed = node.reshape(node.input(1), -(-count // 2))
    packed = lengthened(node, packed, -count % how.block_size // 2)
    blocks = node.emit(Lookup(), pairs, node.cast(packed, np.int32))
    scales = node.reshape(node.input(2), -(-count // how.block_size), 1)
    real = node.emit(Mul(), node.reshape(blocks, -1, how.block_size), scales)
    matrix = node.reshape(node.cut(node.reshape(real, -1), 0, 0, count), how.columns, how.depth)
    matrix = node.transpose(matrix, 1, 0) if how.transposed else matrix
    return node.emit(MatMul(), node.input(0), matrix)


@translates("com.microsoft.GatherBlockQuantized")
@in_float32
def _gather_blocks(node: SourceNode) -> Value:
    """An index that is out of range gives zeros."""
    how, table, indices, scales = node.options(_Table), *map(node.input, range(3))
    zeros, shape = node.optional_input(3), table.meta.shape
    if not is_static(shape) or not all(is_static(x.meta.shape) for x in (scales, zeros) if x):
        raise NotSupportedError("a table of dynamic shape")
    axis, along = (resolve_axis(each, len(shape)) for each in (how.gather_axis, how.quantize_axis))
    bits = how.bits if bits_in(table.dtype) == 8 else 8
    if bits < 8 and axis in (along, len(shape) - 1):
        raise OperandError("cannot gather along an axis that is packed or cut into blocks")
    full = (*shape[:-1], shape[-1] * 8 // bits)
    *outer, last = blocks = with_dim(full, along, math.ceil(full[along] / how.block_size))
    check_same(scales.meta.shape, blocks, "tensor of scales")
    blocks = (*outer, -(-cast(int, last) * bits // 8))
    if not zeros and bits_in(table.dtype) == 8:
        zeros = _middles(node, bits, blocks)
    if zeros:
        check_same(zeros.meta.shape, blocks, "tensor of zero points")
    indices = node.cast(indices, np.int64)
    from_start = node.emit(GreaterOrEqual(), indices, ints(-shape[axis]))
    valid = node.emit(And(), from_start, node.emit(Less(), indices, ints(shape[axis])))
    weights = QuantisedWeights(DequantizeLinear(along, how.block_size), table, scales, zeros)
    y = weights.gather(node, Gather(axis), node.emit(Where(), valid, indices, ints(0)), bits)
    valid = node.unsqueeze(valid, *range(axis + 1 - len(shape), 0))
    return node.emit(Where(), valid, y, constant(0, np.float32))
