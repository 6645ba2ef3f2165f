"""Matrix products."""

from __future__ import annotations

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.activations import Activation, finish
from trilane.workers.compute.ops.base import INTEGERS, WIDE_FLOATS, Operand, Operator, register
from trilane.workers.compute.ops.panels import Panels, multiply
from trilane.workers.compute.shapes import OperandError, Shape, Tensor, broadcast, differ
from trilane.workers.compute.workspace import Workspace

_TILE_ROWS = 256
"""BLAS repacks the weights on every call, which this many rows pay for."""


@register
class MatMul(Operator):
    operands = (Operand("a"), Operand("b"))
    types = WIDE_FLOATS | INTEGERS

    def shape(self, a: Tensor, b: Tensor) -> Shape:
        if not a.rank or not b.rank or differ(a.shape[-1], b.shape[-2:][0]):
            raise OperandError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
        columns = b.shape[-1:] if b.rank > 1 else ()
        return (*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)

    def run(self, work: Workspace, out: Array, a: Array, b: Array) -> None:
        np.matmul(a, b, out)


@register
class Linear(Operator):
    """``activation(x @ weights + bias)``, for a matrix of weights."""

    activation: Activation | None = None
    panels: Panels | None = None

    operands = (Operand("x"), Operand("weights"), Operand("bias", optional=True))
    types = WIDE_FLOATS
    in_onnx = False

    def depth(self, weights: Array) -> int:
        return len(weights)

    def shape(self, x: Tensor, weights: Tensor, bias: Tensor | None) -> Shape:
        if weights.rank != 2 or (bias and bias.shape != weights.shape[1:]):
            raise OperandError("needs a matrix of weights and a bias for each of its columns")
        return MatMul().shape(x, weights)

    def run(
        self, work: Workspace, out: Array, x: Array, weights: Array, bias: Array | None
    ) -> None:
        out = out.reshape(-1, weights.shape[1])
        x = x.reshape(len(out), len(weights))
        for rows in even_slices(len(out), _TILE_ROWS):
            work.checkpoint()
            finish(work, multiply(x[rows], weights, out[rows], self.panels), bias, self.activation)


def even_slices(total: int, most: int) -> list[slice]:
    """Cut a range into the fewest pieces of at most this length. The first is the longest."""
    count = -(-total // max(most, 1))
    step = -(-total // count)
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]
