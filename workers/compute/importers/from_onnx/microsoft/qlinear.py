"""Translators for the operators that static quantisation emits, which take and give bytes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from trilane.workers.compute.importers.from_onnx.microsoft.standard import OPSET, standard_node
from trilane.workers.compute.importers.from_onnx.node import (
    Options,
    SourceNode,
    translate,
    translates,
)
from trilane.workers.compute.importers.from_onnx.operators.quantised import along, integer_product
from trilane.workers.compute.ir.emitter import rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Div, Floor, Mul, Reciprocal
from trilane.workers.compute.ops.arithmetic.logic import Where
from trilane.workers.compute.ops.arithmetic.quantisation import DequantizeLinear


class _Gemm(Options, rename="camel"):
    alpha: float = 1
    trans_a: int = 0
    trans_b: int = 0


def _number(node: SourceNode, position: int) -> Value:
    return node.reshape(node.input(position))


def _real(node: SourceNode, position: int) -> Value:
    """Dequantise an input with the scale and the zero point that follow it."""
    zero = node.optional_input(position + 2)
    parameters = _number(node, position + 1), zero and node.reshape(zero)
    return node.emit(DequantizeLinear(), node.input(position), *parameters)


def _stored(node: SourceNode, steps: Value, position: int) -> Value:
    """Round, and add the zero point at this position. It defaults to 0 of the input's type."""
    given = node.optional_input(position)
    return node.quantise(steps, node.reshape(given) if given else constant(0, node.input(0).dtype))


def _quantised(node: SourceNode, y: Value, position: int) -> Value:
    """Quantise with the scale at this position, and the zero point that follows it."""
    return _stored(node, node.emit(Div(), y, _number(node, position)), position + 1)


def _as_standard(
    node: SourceNode, *inputs: Value | None, name: str = "", opset: int = OPSET
) -> Value:
    """Apply an operator of the specification, with this node's attributes.

    By default it is the one of this node's name, less "QLinear".
    """
    name = name or node.op_type.removeprefix("QLinear")
    return translate(standard_node(node, name, inputs, opset=opset))[0]


def _on_image(node: SourceNode, x: Value, apply: Callable[[Value], Value]) -> Value:
    """Apply a function that wants channels first to an image that may have them last."""
    if not node.attributes.pop("channels_last", 0):
        return apply(x)
    rank = rank_of(x)
    y = apply(node.transpose(x, 0, rank - 1, *range(1, rank - 1)))
    return node.transpose(y, 0, *range(2, rank), 1)


@translates("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(node: SourceNode) -> Value:
    return _quantised(node, _as_standard(node, _real(node, 0), _real(node, 3)), 6)


@translates(
    *(
        f"com.microsoft.QLinear{name}"
        for name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
    )
)
def _unary(node: SourceNode) -> Value:
    y = _on_image(node, _real(node, 0), lambda x: _as_standard(node, x))
    return _quantised(node, y, 3)


@translates("com.microsoft.QLinearSoftmax")
def _softmax(node: SourceNode) -> Value:
    """onnxruntime takes a whole number of steps for a probability of 1."""
    flattens = node.attributes.pop("opset", OPSET) in range(13)
    y = _as_standard(node, _real(node, 0), opset=12 if flattens else OPSET)
    steps = node.emit(Floor(), node.emit(Reciprocal(), _number(node, 3)))
    return _stored(node, node.emit(Mul(), y, steps), 4)


@translates("com.microsoft.QLinearWhere")
def _where(node: SourceNode) -> Value:
    y = node.emit(Where(), node.input(0), _real(node, 1), _real(node, 4))
    return _quantised(node, y, 7)


@translates("com.microsoft.QLinearConcat")
def _concat(node: SourceNode) -> Value:
    positions = range(2, len(node.inputs), 3)
    return _as_standard(node, *(_quantised(node, _real(node, i), 0) for i in positions))


@translates("com.microsoft.QLinearConv")
def _conv(node: SourceNode) -> Value:
    others = node.inputs[1:]
    return _on_image(
        node, node.input(0), lambda x: _as_standard(node, x, *others, name=node.op_type)
    )


@translates("com.microsoft.NhwcMaxPool")
def _max_pool(node: SourceNode) -> Value:
    node.attributes["channels_last"] = 1
    return _on_image(node, node.input(0), lambda x: _as_standard(node, x, name="MaxPool"))


@translates("com.microsoft.QGemm")
def _gemm(node: SourceNode) -> Value:
    """The result stays floats unless it has a scale."""
    how = node.options(_Gemm)
    a, b = (
        node.transpose(node.input(position), *((1, 0) if transposed else (0, 1)))
        for position, transposed in ((0, how.trans_a), (3, how.trans_b))
    )
    total = integer_product(node, a, b, *map(node.optional_input, (2, 5)))
    if bias := node.optional_input(6):
        total = node.emit(Add(), total, bias)
    factor = node.emit(
        Mul(), node.times(_number(node, 1), how.alpha), along(node, node.input(4), 0)
    )
    if not node.optional_input(7):
        return node.emit(Mul(), node.cast(total, np.float32), factor)
    factor = node.emit(Div(), factor, _number(node, 7))
    return _stored(node, node.emit(Mul(), node.cast(total, np.float32), factor), 8)
