"""Translators for the random operators."""

from __future__ import annotations

import numpy as np

from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.importers.from_onnx.tensors import element_type
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.arithmetic.sampling import Multinomial, RandomNormal, RandomUniform
from trilane.workers.compute.ops.base import FLOATS, INDICES
from trilane.workers.compute.ops.structure.movement import Shape
from trilane.workers.compute.shapes import OperandError


@translates("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _noise(node: SourceNode) -> Value:
    if node.op_type.endswith("Like"):
        shape, dtype = node.emit(Shape(), node.input(0)), node.input(0).dtype
    else:
        shape, dtype = ints(node.attributes.pop("shape")), np.dtype(np.float32)
    if "dtype" in node.attributes:
        dtype = element_type(node.attributes.pop("dtype"))
    if dtype not in FLOATS:
        raise OperandError(f"draws only floats, got {dtype}")
    node.attributes["wide"] = dtype.itemsize > 4
    op = node.operator(RandomNormal if "Normal" in node.op_type else RandomUniform)
    return node.cast(node.emit(op, shape), dtype)


@translates("Multinomial")
def _multinomial(node: SourceNode) -> Value:
    dtype = element_type(node.attributes.pop("dtype", 6))
    if dtype not in INDICES:
        raise OperandError(f"draws only int32 or int64, got {dtype}")
    count = ints(node.attributes.pop("sample_size", 1))
    return node.cast(node.emit(node.operator(Multinomial), node.input(0), count), dtype)
