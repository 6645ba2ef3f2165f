"""Translators for the operators that dynamic quantisation emits: floats, with weights of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
from msgspec.structs import asdict

from trilane.workers.compute.importers.from_onnx.microsoft.attention import attend_to_self
from trilane.workers.compute.importers.from_onnx.microsoft.normalisation import embed_and_normalise
from trilane.workers.compute.importers.from_onnx.microsoft.standard import standard_node
from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.importers.from_onnx.operators.quantised import along, integer_product
from trilane.workers.compute.importers.from_onnx.operators.recurrent import recur
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Mul
from trilane.workers.compute.ops.arithmetic.quantisation import (
    DequantizeLinear,
    DynamicQuantizeLinear,
)
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.ops.layers.recurrent import QuantisedLstmLayer, Recurrent
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Expand, Shape

_Quantised = Sequence[Value | None]
"""Bytes, their scale and their zero point, which may be left out."""


def _real_product(node: SourceNode, a: _Quantised, b: _Quantised, bias: Value | None) -> Value:
    (x, x_scale, x_zero), (weights, scale, zero) = a, b
    assert x and x_scale and weights and scale
    total = node.cast(integer_product(node, x, weights, x_zero, zero), np.float32)
    y = node.emit(Mul(), total, node.emit(Mul(), along(node, x_scale, 0), along(node, scale, 0)))
    return node.emit(Add(), y, bias) if bias else y


def _operands(node: SourceNode, stored: int, scale: int, zero: int) -> _Quantised:
    return node.input(stored), node.input(scale), node.optional_input(zero)


@translates("com.microsoft.MatMulIntegerToFloat")
def _integers_to_float(node: SourceNode) -> Value:
    a, b = _operands(node, 0, 2, 4), _operands(node, 1, 3, 5)
    return _real_product(node, a, b, node.optional_input(6))


@translates("com.microsoft.DynamicQuantizeMatMul")
def _quantise_and_multiply(node: SourceNode) -> Value:
    a = node.emit_all(DynamicQuantizeLinear(), [node.input(0)])
    return _real_product(node, a, _operands(node, 1, 2, 3), node.optional_input(4))


@translates("com.microsoft.MatMulInteger16")
def _multiply_words(node: SourceNode) -> Value:
    return node.emit(MatMul(), *(node.cast(node.input(i), np.int32) for i in range(2)))


@translates("com.microsoft.QAttention")
def _attention(node: SourceNode) -> Sequence[Value]:
    def project(start: int, end: int) -> Value:
        *weights, bias = (
            x if not x or x.shape in ((), (1,)) else node.cut(x, -1, start, end)
            for x in (*_operands(node, 1, 4, 7), node.input(2))
        )
        return _real_product(node, _operands(node, 0, 3, 6), weights, bias)

    return attend_to_self(node, project, *map(node.optional_input, (5, 8)))


@translates("com.microsoft.QEmbedLayerNormalization")
def _embed(node: SourceNode) -> Sequence[Value]:
    def real(position: int) -> Value | None:
        if not node.optional_input(position):
            return None
        parameters = (node.reshape(node.input(position + offset)) for offset in (6, 11))
        return node.emit(DequantizeLinear(), node.input(position), *parameters)

    node.inputs = [*node.inputs[:2], *map(real, range(2, 7)), node.optional_input(7)]
    return cast(Sequence[Value], embed_and_normalise(node))[:2]


@translates("com.microsoft.DynamicQuantizeLSTM")
def _lstm(node: SourceNode) -> Sequence[Value]:
    """The input is quantised as a whole, and the state anew at each time."""

    def matrix(_: SourceNode, position: int, direction: int) -> Value:
        places = position, 6 + 2 * position, 7 + 2 * position
        parts = (node.emit(Gather(), node.input(place), ints(direction)) for place in places)
        return node.emit(DequantizeLinear(), *parts)

    x = node.emit(DequantizeLinear(), *node.emit_all(DynamicQuantizeLinear(), [node.input(0)]))
    weights = (node.transpose(node.input(position), 0, 2, 1) for position in (1, 2))
    plain = standard_node(node, "LSTM", [x, *weights, *node.inputs[3:8]])
    return recur(plain, matrix, _quantised_layer)


def _quantised_layer(
    node: SourceNode, op: Recurrent, operands: list[Value | None]
) -> Sequence[Value]:
    x, real, *others = operands
    assert real and real.node
    stored, *parameters = real.node.inputs
    columns = node.emit(Shape(1), stored)
    parameters = [node.emit(Expand(), parameter, columns) for parameter in parameters]
    return node.emit_all(QuantisedLstmLayer(**asdict(op)), [x, stored, *others, *parameters])
