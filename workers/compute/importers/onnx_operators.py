"""Translates one ONNX node into the core's operators.

Most are the operator of the same name. The rest have a function here, which consumes each
attribute that it understands: one that is left over gets the node refused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.graph import Value, constant, make_node
from trilane.workers.compute.importers.onnx_tensors import element_type
from trilane.workers.compute.ops.base import FLOATS, OPERATORS, Operator
from trilane.workers.compute.ops.elementwise import Add, Cast, Div, Mul, Sqrt, Sub
from trilane.workers.compute.ops.matmul import MatMul
from trilane.workers.compute.ops.movement import Expand, Shape, Transpose
from trilane.workers.compute.ops.normalisation import LayerNormalization, Softmax
from trilane.workers.compute.ops.reductions import ReduceMax, ReduceMean
from trilane.workers.compute.ops.views import Flatten, Identity, Reshape
from trilane.workers.compute.shapes import OperandError, check_broadcasts_to, differ, resolve_axis


@dataclass
class SourceNode:
    name: str
    op_type: str
    opset: int
    inputs: list[Value | None]
    attributes: dict[str, Any]
    output_count: int

    def input(self, position: int) -> Value:
        if value := self.optional_input(position):
            return value
        raise OperandError(f"lacks input {position}")

    def optional_input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def emit(self, op: Operator, *inputs: Value | None) -> Value:
        return self.emit_all(op, inputs)[0]

    def emit_all(self, op: Operator, inputs: Sequence[Value | None]) -> Sequence[Value]:
        """Apply an operator, in float32 if it is given float16 and has no kernel for that."""
        half = [value for value in inputs if value and value.dtype == np.float16]
        if not half or half[0].dtype in op.types:
            return make_node(op, inputs, [self.name]).outputs
        wide = [self.emit(Cast("float32"), value) if value in half else value for value in inputs]
        return [self.emit(Cast("float16"), value) for value in self.emit_all(op, wide)]

    def operator(self) -> Operator:
        """The core's operator of the same name, with all the attributes that are left."""
        attributes, self.attributes = self.attributes, {}
        try:
            return msgspec.convert(attributes, OPERATORS[self.op_type])
        except msgspec.ValidationError as error:
            raise NotSupportedError(f"attributes: {error}".replace("$.", "")) from None


Translator = Callable[[SourceNode], Value | Sequence[Value]]
_TRANSLATORS: dict[str, Translator] = {}


def supported_operators() -> set[str]:
    return {name for name, operator in OPERATORS.items() if operator.in_onnx} | set(_TRANSLATORS)


def translate(node: SourceNode) -> Sequence[Value]:
    result = _TRANSLATORS.get(node.op_type, _same_name)(node)
    if node.attributes:
        raise NotSupportedError(f"attribute {', '.join(node.attributes)}")
    return [result] if isinstance(result, Value) else result


def _translates(*op_types: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        _TRANSLATORS.update(dict.fromkeys(op_types, translator))
        return translator

    return register


def _same_name(node: SourceNode) -> Sequence[Value]:
    """Old opsets have as attributes what new ones have as inputs, under the same names."""
    operands = OPERATORS[node.op_type].operands
    inputs = node.inputs + [None] * (len(operands) - len(node.inputs))
    for position, operand in enumerate(operands):
        if operand.name in node.attributes:
            dtype = np.int64 if operand.decides_shape else node.input(0).dtype
            if not operand.decides_shape and dtype not in FLOATS:
                raise OperandError(f"cannot take {dtype} in opset {node.opset}")
            inputs[position] = constant(node.attributes.pop(operand.name), dtype)
    return node.emit_all(node.operator(), inputs)


def _rank(*values: Value) -> int:
    """The rank of values that have to share it."""
    for value in values:
        if value.rank is not None:
            return value.rank
    raise NotSupportedError("an input of unknown rank")


@_translates("Constant")
def _constant(node: SourceNode) -> Value:
    dtypes = {"float": np.float32, "floats": np.float32, "int": np.int64, "ints": np.int64}
    if len(node.attributes) != 1:
        raise OperandError(f"needs one value, got {len(node.attributes)}")
    name, value = node.attributes.popitem()
    if name != "value" and name.removeprefix("value_") not in dtypes:
        raise NotSupportedError(f"attribute {name}")
    return constant(value, dtypes.get(name.removeprefix("value_")))


@_translates("ConstantOfShape")
def _constant_of_shape(node: SourceNode) -> Value:
    value = node.attributes.pop("value", np.zeros(1, np.float32))
    if value.size != 1:
        raise OperandError(f"needs a value of one element, got shape {value.shape}")
    return node.emit(Expand(), constant(value.reshape(())), node.input(0))


@_translates("Cast")
def _cast(node: SourceNode) -> Value:
    for only_for_float8 in ("saturate", "round_mode"):
        node.attributes.pop(only_for_float8, None)
    return node.emit(Cast(str(element_type(node.attributes.pop("to")))), node.input(0))


@_translates("Dropout")
def _dropout(node: SourceNode) -> Value:
    training = node.optional_input(2)
    if training and (training.array is None or training.array.any()):
        raise NotSupportedError("training mode")
    for only_for_training in ("ratio", "seed"):
        node.attributes.pop(only_for_training, None)
    return node.emit(Identity(), node.input(0))


@_translates("Sum")
def _sum(node: SourceNode) -> Value:
    total = node.input(0)
    for position in range(1, len(node.inputs)):
        total = node.emit(Add(), total, node.input(position))
    return total


@_translates("Split")
def _split(node: SourceNode) -> Sequence[Value]:
    if node.attributes.setdefault("num_outputs", node.output_count) != node.output_count:
        raise OperandError(f"has {node.output_count} outputs, which is not its num_outputs")
    return _same_name(node)


@_translates("Softmax")
def _softmax(node: SourceNode) -> Value | Sequence[Value]:
    if node.opset >= 13:
        return _same_name(node)
    # Until then it normalised over all the axes from ``axis`` on.
    x, rank = node.input(0), _rank(node.input(0))
    axis = resolve_axis(node.attributes.pop("axis", 1), rank)
    if axis == rank - 1:
        return node.emit(Softmax(), x)
    flat = node.emit(Softmax(), node.emit(Flatten(axis), x))
    return node.emit(Reshape(allowzero=1), flat, node.emit(Shape(), x))


@_translates("Gemm")
def _gemm(node: SourceNode) -> Value:
    def scaled(value: Value, factor: float) -> Value:
        if factor != 1 and value.dtype not in FLOATS:
            raise NotSupportedError("alpha or beta with integers")
        return value if factor == 1 else node.emit(Mul(), value, constant(factor, value.dtype))

    alpha, beta = node.attributes.pop("alpha", 1), node.attributes.pop("beta", 1)
    a = node.input(0)
    if node.attributes.pop("transA", 0) and (rank := _rank(a)) > 1:
        a = node.emit(Transpose((*range(rank - 2), rank - 1, rank - 2)), a)
    # Even the order that moves nothing checks that this is a matrix.
    b = node.emit(Transpose((1, 0) if node.attributes.pop("transB", 0) else (0, 1)), node.input(1))
    result = scaled(node.emit(MatMul(), a, b), alpha)
    addend = node.optional_input(2)
    if not addend or beta == 0:
        return result
    if addend.shape and result.shape:
        check_broadcasts_to(addend.shape, result.shape, "third input")
    return node.emit(Add(), result, scaled(addend, beta))


@_translates("BatchNormalization")
def _batch_normalization(node: SourceNode) -> Value:
    node.attributes.pop("momentum", None)  # Only for training.
    if node.attributes.pop("training_mode", 0) or node.output_count > 1:
        raise NotSupportedError("training mode")
    if not node.attributes.pop("spatial", 1):
        raise NotSupportedError("spatial=0")
    x, rank = node.input(0), _rank(node.input(0))
    channels = x.tensor.shape[1] if rank > 1 else 1
    for shape in (node.input(position).shape for position in range(1, 5)):
        if shape is not None and (len(shape) != 1 or differ(shape[0], channels)):
            raise OperandError(f"needs parameters of shape ({channels},), got {shape}")
    if x.dtype not in FLOATS:
        raise NotSupportedError(f"type {x.dtype}")
    wide, per_channel = np.promote_types(x.dtype, np.float32), constant([-1] + [1] * (rank - 2))
    scale, bias, mean, variance = (
        node.emit(Reshape(), node.emit(Cast(str(wide)), node.input(position)), per_channel)
        for position in range(1, 5)
    )
    variance = node.emit(Add(), variance, constant(node.attributes.pop("epsilon", 1e-5), wide))
    scale = node.emit(Div(), scale, node.emit(Sqrt(), variance))
    bias = node.emit(Sub(), bias, node.emit(Mul(), mean, scale))
    scaled = node.emit(Mul(), node.emit(Cast(str(wide)), x), scale)
    return node.emit(Cast(str(x.dtype)), node.emit(Add(), scaled, bias))


@_translates("LayerNormalization")
def _layer_normalization(node: SourceNode) -> Sequence[Value]:
    op, x = node.operator(), node.input(0)
    assert isinstance(op, LayerNormalization)
    result = node.emit(op, *node.inputs)
    if node.output_count == 1:
        return [result]
    axes = constant(range(resolve_axis(op.axis, _rank(x)), _rank(x)), np.int64)
    x = node.emit(Cast("float32"), x)
    mean = node.emit(ReduceMean(), x, axes)
    centred = node.emit(Sub(), x, mean)
    variance = node.emit(ReduceMean(), node.emit(Mul(), centred, centred), axes)
    deviation = node.emit(Sqrt(), node.emit(Add(), variance, constant(op.epsilon, np.float32)))
    return [result, mean, node.emit(Div(), constant(1, np.float32), deviation)]


@_translates("Conv", "MaxPool", "AveragePool")
def _windowed(node: SourceNode) -> Value:
    """The core's operators keep channels last. The layout pass cancels most of the transposes."""
    node.attributes.pop("storage_order", None)  # Only for MaxPool's indices, which are refused.
    kernel = node.attributes.get("kernel_shape")
    rank = len(kernel) + 2 if kernel else _rank(*filter(None, node.inputs[:2]))
    spatial = range(2, rank)
    inputs: list[Value | None] = [node.emit(Transpose((0, *spatial, 1)), node.input(0))]
    if node.op_type == "Conv":
        inputs += [node.emit(Transpose((*spatial, 1, 0)), node.input(1)), node.optional_input(2)]
    result = node.emit(node.operator(), *inputs)
    return node.emit(Transpose((0, rank - 1, *range(1, rank - 1))), result)


@_translates("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: SourceNode) -> Value:
    reduction = ReduceMax if node.op_type == "GlobalMaxPool" else ReduceMean
    spatial = constant(range(2, _rank(node.input(0))), np.int64)
    return node.emit(reduction(noop_with_empty_axes=1), node.input(0), spatial)
