"""Quantised operators. Their products are computed in floats, and so by BLAS."""

from __future__ import annotations

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.emitter import rank_of
from trilane.workers.compute.graph import Value, constant
from trilane.workers.compute.importers.from_onnx.images import convolve, window_rank
from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.importers.from_onnx.tensors import element_type
from trilane.workers.compute.ops.activations import Clamp
from trilane.workers.compute.ops.elementwise import Add, Div, Mul, Round, Sub
from trilane.workers.compute.ops.matmul import MatMul
from trilane.workers.compute.ops.movement import Expand, Shape
from trilane.workers.compute.shapes import (
    OperandError,
)

_EXACT_IN_FLOAT32 = 2**24


@translates("QuantizeLinear")
def _quantize(node: SourceNode) -> Value:
    node.attributes.pop("saturate", None)  # Only for float8.
    node.accept("precision", 0)
    code, scale, zero = (
        node.attributes.pop("output_dtype", 0),
        node.input(1),
        node.optional_input(2),
    )
    dtype = element_type(code) if code else zero.dtype if zero else np.dtype(np.uint8)
    if zero and zero.dtype != dtype:
        raise OperandError(f"has a zero point of {zero.dtype} for a result of {dtype}")
    zero = zero or node.emit(Expand(), constant(0, dtype), node.emit(Shape(), scale))
    return node.emit(node.operator(), node.input(0), scale, zero)


@translates("DequantizeLinear")
def _dequantize(node: SourceNode) -> Value:
    code = node.attributes.pop("output_dtype", 0)
    real = node.emit(node.operator(), *node.inputs)
    return node.cast(real, element_type(code) if code else node.input(1).dtype)


def _along(node: SourceNode, parameter: Value, axes_after: int) -> Value:
    """A scale or zero point, for the whole tensor or for each place on one of its axes."""
    if parameter.shape in ((), (1,)):
        return node.reshape(parameter)
    return node.reshape(parameter, -1, *[1] * axes_after) if parameter.rank == 1 else parameter


def _steps(node: SourceNode, x: Value, zero: Value | None, axes_after: int, dtype: type) -> Value:
    """The stored integers less their zero point."""
    if x.dtype.kind not in "iu" or x.dtype.itemsize > 1:
        raise NotSupportedError(f"type {x.dtype}")
    if zero is None:
        return node.cast(x, dtype)
    return node.emit(Sub(), node.cast(x, dtype), node.cast(_along(node, zero, axes_after), dtype))


def _exact_type(weights: Value, zero: Value | None, *, filters_first: bool) -> type:
    """float32 if the weights show that no sum can pass the integers that it holds."""
    offsets = np.zeros(1) if zero is None else zero.array
    if weights.array is None or offsets is None or weights.array.ndim < 2:
        return np.float64
    if not offsets.size or weights.dtype.itemsize > 1:
        return np.float64
    low, high = int(offsets.min()), int(offsets.max())
    sizes = np.abs(weights.array.astype(np.int32) - low) + (high - low)
    sums = sizes.sum(tuple(range(1, sizes.ndim)) if filters_first else -2)
    return np.float32 if 255 * int(sums.max(initial=0)) <= _EXACT_IN_FLOAT32 else np.float64


def _product(node: SourceNode, x: int, x_zero: int, weights: int, weights_zero: int) -> Value:
    """The exact integer product of the operands at these positions, in floats."""
    a, b, b_zero = node.input(x), node.input(weights), node.optional_input(weights_zero)
    is_conv = "Conv" in node.op_type
    dtype = _exact_type(b, b_zero, filters_first=is_conv)
    if not is_conv:
        a = _steps(node, a, node.optional_input(x_zero), 1, dtype)
        return node.emit(MatMul(), a, _steps(node, b, b_zero, 0, dtype))
    b = _steps(node, b, b_zero, window_rank(node, a, b) - 1, dtype)
    a_zero, node.attributes["exact"] = node.optional_input(x_zero), True
    return convolve(node, _steps(node, a, a_zero and node.reshape(a_zero), 0, dtype), b, None)


@translates("MatMulInteger", "ConvInteger")
def _integer_product(node: SourceNode) -> Value:
    return node.cast(_product(node, 0, 2, 1, 3), np.int32)


@translates("QLinearMatMul", "QLinearConv")
def _quantised_product(node: SourceNode) -> Value:
    total = _product(node, 0, 2, 3, 5)
    after = rank_of(total) - 2 if node.op_type == "QLinearConv" else 0
    if bias := node.optional_input(8):
        total = node.emit(Add(), total, node.cast(_along(node, bias, after), total.dtype))
    x_scale, weights_scale, scale, zero = (
        node.cast(_along(node, node.input(position), axes), total.dtype)
        for position, axes in ((1, 1), (4, after), (6, 1), (7, 1))
    )
    factor = node.emit(Div(), node.emit(Mul(), x_scale, weights_scale), scale)
    steps = node.emit(Round(), node.emit(Mul(), total, factor))
    dtype = node.input(7).dtype
    if dtype.kind not in "iu":
        raise NotSupportedError(f"type {dtype}")
    limits = Clamp(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return node.cast(node.emit(limits, node.emit(Add(), steps, zero)), dtype)
