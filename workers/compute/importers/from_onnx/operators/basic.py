"""Translators for constants, conversions and arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import SourceNode, same_name, translates
from trilane.workers.compute.importers.from_onnx.operators.quantised import multiply
from trilane.workers.compute.importers.from_onnx.tensors import bits_in, element_type
from trilane.workers.compute.ir.emitter import rank_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Cast, Div
from trilane.workers.compute.ops.base import FLOATS
from trilane.workers.compute.ops.structure.movement import Expand, Shape, Transpose
from trilane.workers.compute.ops.structure.views import Identity
from trilane.workers.compute.shapes import (
    OperandError,
    check_broadcasts_to,
)


@translates("Constant")
def _constant(node: SourceNode) -> Value:
    dtypes = {"float": np.float32, "floats": np.float32, "int": np.int64, "ints": np.int64}
    if len(node.attributes) != 1:
        raise OperandError(f"needs one value, got {len(node.attributes)}")
    name, value = node.attributes.popitem()
    if name not in ("value", "sparse_value") and name.removeprefix("value_") not in dtypes:
        raise NotSupportedError(f"attribute {name}")
    return constant(value, dtypes.get(name.removeprefix("value_")))


@translates("ConstantOfShape")
def _constant_of_shape(node: SourceNode) -> Value:
    value = node.attributes.pop("value", np.zeros(1, np.float32))
    if value.size != 1:
        raise OperandError(f"needs a value of one element, got shape {value.shape}")
    return node.emit(Expand(), constant(value.reshape(())), node.input(0))


@translates("Cast", "CastLike")
def _cast(node: SourceNode) -> Value:
    for only_for_float8 in ("saturate", "round_mode"):
        node.attributes.pop(only_for_float8, None)
    x, like = node.input(0), node.optional_input(1)
    dtype = like.dtype if like else element_type(node.attributes.pop("to"))
    if bits_in(dtype) < 8:
        raise NotSupportedError(f"a result of {bits_in(dtype)} bits")
    return node.emit(Cast(dtype.name), x) if bits_in(x.dtype) < 8 else node.cast(x, dtype)


@translates("Dropout")
def _dropout(node: SourceNode) -> Sequence[Value]:
    training = node.optional_input(2)
    if training and (training.array is None or training.array.any()):
        raise NotSupportedError("training mode")
    for only_for_training in ("ratio", "seed"):
        node.attributes.pop(only_for_training, None)
    x = node.input(0)
    kept = constant(1, bool if node.opset >= 10 else x.dtype)
    return [node.emit(Identity(), x), node.emit(Expand(), kept, node.emit(Shape(), x))]


@translates("Sum", "Mean")
def _sum(node: SourceNode) -> Value:
    total = node.input(0)
    for position in range(1, len(node.inputs)):
        total = node.emit(Add(), total, node.input(position))
    if node.op_type == "Sum":
        return total
    return node.emit(Div(), total, constant(len(node.inputs), total.dtype))


@translates("Split")
def _split(node: SourceNode) -> Sequence[Value]:
    if node.attributes.setdefault("num_outputs", node.output_count) != node.output_count:
        raise OperandError(f"has {node.output_count} outputs, which is not its num_outputs")
    return same_name(node)


@translates("Gemm")
def _gemm(node: SourceNode) -> Value:
    def scaled(value: Value, factor: float) -> Value:
        if factor != 1 and value.dtype not in FLOATS:
            raise NotSupportedError("alpha or beta with integers")
        return node.times(value, factor)

    alpha, beta = node.attributes.pop("alpha", 1), node.attributes.pop("beta", 1)
    a = node.input(0)
    if node.attributes.pop("transA", 0) and (rank := rank_of(a)) > 1:
        a = node.emit(Transpose((*range(rank - 2), rank - 1, rank - 2)), a)
    b = node.input(1)
    node.transpose(b, 0, 1)  # The result is unused: this only checks that b is a matrix.
    result = scaled(multiply(node, a, b, transposed=bool(node.attributes.pop("transB", 0))), alpha)
    addend = node.optional_input(2)
    if not addend or beta == 0:
        return result
    if addend.shape and result.shape:
        check_broadcasts_to(addend.shape, result.shape, "third input")
    return node.emit(Add(), result, scaled(addend, beta))


@translates("Pad")
def _pad(node: SourceNode) -> Sequence[Value]:
    if node.attributes.get("mode") == "symmetric":
        raise OperandError("has the mode 'symmetric', which ONNX does not define")
    return same_name(node)
