"""Translators for quantised operators, and for products, which may read dequantised bytes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.importers.from_onnx.operators.spatial import convolve
from trilane.workers.compute.importers.from_onnx.tensors import bits_in, element_type, stored_type
from trilane.workers.compute.importers.from_onnx.weights import QuantisedWeights
from trilane.workers.compute.ir.emitter import rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Div, Max, Min, Mul
from trilane.workers.compute.ops.arithmetic.quantisation import DequantizeLinear, QuantizeLinear
from trilane.workers.compute.ops.base import limits_of
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.layers.integers import IntegerConv, IntegerMatMul, sums_fit
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Expand, Shape
from trilane.workers.compute.shapes import OperandError, check_same


@translates("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(node: SourceNode) -> Value:
    node.attributes.pop("saturate", None)  # Only for float8.
    node.accept("precision", 0, TensorProto.FLOAT)
    code = node.attributes.pop("output_dtype", 0)
    scale, zero = node.input(1), node.optional_input(2)
    dtype = stored_type(code) if code else zero.dtype if zero else np.dtype(np.uint8)
    if zero and zero.dtype != dtype:
        raise OperandError(f"has a zero point of {zero.dtype} for a result of {dtype}")
    zero = zero or node.emit(Expand(), constant(0, dtype), node.emit(Shape(), scale))
    stored = node.emit(node.operator(), node.input(0), scale, zero)
    if (spare := 8 - bits_in(dtype)) <= 0:
        return stored
    low, high = (constant(end >> spare, dtype) for end in limits_of(dtype))
    return node.emit(Min(), node.emit(Max(), stored, low), high)


@translates("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(node: SourceNode) -> Value:
    code = node.attributes.pop("output_dtype", 0)
    real = node.emit(node.operator(), *node.inputs)
    return node.cast(real, element_type(code) if code else node.input(1).dtype)


def along(node: SourceNode, parameter: Value, axes_after: int) -> Value:
    """Shape a scale or zero point to broadcast along the axis that has ``axes_after`` after it."""
    if parameter.shape in ((), (1,)):
        return node.reshape(parameter)
    return node.reshape(parameter, -1, *[1] * axes_after) if parameter.rank == 1 else parameter


def _zero(node: SourceNode, x: Value, zero: Value | None, axes_after: int) -> Value:
    return along(node, zero, axes_after) if zero else constant(0, x.dtype)


def integer_product(
    node: SourceNode, x: Value, weights: Value, zero: Value | None, weights_zero: Value | None
) -> Value:
    """Emit the exact integer convolution or matrix product, whichever the node is."""
    zero, weights_zero = _zero(node, x, zero, 1), _zero(node, weights, weights_zero, 0)
    if "Conv" in node.op_type:
        return convolve(node, IntegerConv, x, weights, node.reshape(zero), weights_zero)
    return node.emit(IntegerMatMul(), x, weights, zero, weights_zero)


@translates("MatMulInteger", "ConvInteger")
def _integer_product(node: SourceNode) -> Value:
    return integer_product(node, node.input(0), node.input(1), *map(node.optional_input, (2, 3)))


@translates("QLinearMatMul", "QLinearConv")
def _quantised_product(node: SourceNode) -> Value:
    total = integer_product(node, node.input(0), node.input(3), *map(node.optional_input, (2, 5)))
    after = rank_of(total) - 2 if node.op_type == "QLinearConv" else 0
    if bias := node.optional_input(8):
        total = node.emit(Add(), total, along(node, bias, after))
    x_scale, weights_scale, scale = (
        node.cast(along(node, node.input(position), axes), np.float32)
        for position, axes in ((1, 1), (4, after), (6, 1))
    )
    factor = node.emit(Div(), node.emit(Mul(), x_scale, weights_scale), scale)
    steps = node.emit(Mul(), node.cast(total, np.float32), factor)
    return node.quantise(steps, along(node, node.input(7), 1))


class _Dequantised(NamedTuple):
    """The operands of a ``DequantizeLinear``."""

    stored: Value
    scale: Value
    zero: Value | None

    @classmethod
    def of(cls, real: Value, axis: int | None) -> _Dequantised | None:
        """Find the bytes behind a float32 tensor, if they have one scale or one along this axis."""
        if not real.node or not isinstance(op := real.node.op, DequantizeLinear) or op.block_size:
            return None
        stored, scale, zero = real.node.inputs
        if not (stored and scale and stored.rank) or stored.dtype.itemsize > 1:
            return None
        whole = all(x.shape in ((), (1,)) for x in (scale, zero) if x)
        return cls(stored, scale, zero) if whole or op.axis % stored.rank == axis else None


def _through_integers(node: SourceNode, x: Value, weights: Value, filters: int) -> Value | None:
    """Multiply as integers, if a tensor and constant weights are both dequantised from bytes."""
    a, b = _Dequantised.of(x, None), _Dequantised.of(weights, filters)
    if not a or not b or not _is_constant(b.stored):
        return None
    if not sums_fit(b.stored.meta, b.zero.array if b.zero else np.zeros(1, np.int8), filters):
        return None
    is_conv = node.op_type == "Conv"
    stored = b.stored if filters or is_conv else node.transpose(b.stored, 1, 0)
    total = node.cast(integer_product(node, a.stored, stored, a.zero, b.zero), np.float32)
    after = rank_of(total) - 2 if is_conv else 0
    scales = (node.cast(along(node, y.scale, after), np.float32) for y in (a, b))
    return node.emit(Mul(), total, node.emit(Mul(), *scales))


def _is_constant(stored: Value) -> bool:
    """Whether bytes are constant, or are quantised or picked from constants within the graph.

    An export after quantisation-aware training quantises its weights, and a recurrent layer picks
    those of one direction.
    """
    derived = stored.node and isinstance(stored.node.op, QuantizeLinear | Gather)
    sources = stored.node.inputs if stored.node and derived else [stored]
    return all(value.array is not None for value in sources if value)


def multiply(node: SourceNode, a: Value, b: Value, *, transposed: bool = False) -> Value:
    """Emit ``a @ b``, or ``a @ b.T`` if ``transposed``, keeping quantised weights as they are."""
    exact = _through_integers(node, a, b, int(not transposed)) if b.rank == 2 else None
    weights = QuantisedWeights.behind(b)
    y = exact or (weights and weights.multiply(node, a, transposed=transposed))
    return y or node.emit(MatMul(), a, node.transpose(b, 1, 0) if transposed else b)


def gather(node: SourceNode, op: Gather, table: Value, indices: Value) -> Value:
    """Emit a gather. A table of quantised embeddings stays quantised."""
    y, weights = node.emit(op, table, indices), QuantisedWeights.behind(table)
    return (weights and weights.gather(node, op, indices)) or y


@translates("Gather")
def _gather(node: SourceNode) -> Value:
    return gather(node, node.options(Gather), node.input(0), node.input(1))


@translates("MatMul")
def _matmul(node: SourceNode) -> Value:
    if len(node.inputs) > 2:
        raise OperandError(f"takes 2 operands, got {len(node.inputs)}")
    return multiply(node, node.input(0), node.input(1))


@translates("Conv")
def _conv(node: SourceNode) -> Value:
    x, weights, bias = node.input(0), node.input(1), node.optional_input(2)
    if not (y := _through_integers(node, x, weights, 0)):
        return convolve(node, Conv, x, weights, bias)
    if not bias:
        return y
    check_same(bias.shape or (), weights.meta.shape[:1], "bias")
    return node.emit(Add(), y, along(node, bias, rank_of(y) - 2))
