"""Matrix products."""

from __future__ import annotations

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import INTEGERS, WIDE_FLOATS, Operand, Operator, register
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, broadcast, differ
from trilane.workers.compute.workspace import Workspace


@register
class MatMul(Operator):
    operands = (Operand("a"), Operand("b"))
    types = WIDE_FLOATS | INTEGERS

    def shape(self, a: TensorMeta, b: TensorMeta) -> Shape:
        if not a.rank or not b.rank or differ(a.shape[-1], b.shape[-2:][0]):
            raise OperandError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
        columns = b.shape[-1:] if b.rank > 1 else ()
        return (*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)

    def run(self, work: Workspace, out: Array, a: Array, b: Array) -> None:
        np.matmul(a, b, out)


@register
class Linear(Operator):
    """``x @ weights + bias``, for a matrix of weights."""

    operands = (Operand("x"), Operand("weights"), Operand("bias", optional=True))
    types = WIDE_FLOATS
    in_onnx = False

    def shape(self, x: TensorMeta, weights: TensorMeta, bias: TensorMeta | None) -> Shape:
        if weights.rank != 2 or (bias and bias.shape != weights.shape[1:]):
            raise OperandError("needs a matrix of weights and a bias for each of its columns")
        return MatMul().shape(x, weights)

    def run(
        self, work: Workspace, out: Array, x: Array, weights: Array, bias: Array | None
    ) -> None:
        np.matmul(x, weights, out)
        if bias is not None:
            out += bias
