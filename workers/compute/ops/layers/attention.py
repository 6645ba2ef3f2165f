"""Scaled dot-product attention."""

from __future__ import annotations

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.arithmetic.normalisation import Softmax
from trilane.workers.compute.ops.base import WIDE_FLOATS, Operand, Operator, register
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, broadcast
from trilane.workers.compute.workspace import Workspace


@register
class FusedAttention(Operator):
    """``softmax(scale * q @ k.T + mask) @ v`` for each head, broadcasting as those operators do.

    q, k, v and the result are (batch, position, head, feature), as projections give and take them.
    The mask broadcasts with (batch, head, query, key).
    """

    scale: float = 1.0
    nan_to_zero: bool = False
    """Whether a query whose keys are all masked gives zeros, as it does in PyTorch."""

    operands = (Operand("q"), Operand("k"), Operand("v"), Operand("mask", optional=True))
    types = WIDE_FLOATS
    in_onnx = False
    foldable = False

    def shape(self, q: TensorMeta, k: TensorMeta, v: TensorMeta, mask: TensorMeta | None) -> Shape:
        if {q.rank, k.rank, v.rank} != {4} or (mask and mask.rank > 4):
            raise OperandError("needs operands of rank 4")
        scores = MatMul().shape(_permuted(q, 0, 2, 1, 3), _permuted(k, 0, 2, 3, 1))
        scores = broadcast(scores, mask.shape) if mask else scores
        result = MatMul().shape(TensorMeta(scores), _permuted(v, 0, 2, 1, 3))
        return _permuted(TensorMeta(result), 0, 2, 1, 3).shape

    def run(
        self, work: Workspace, out: Array, q: Array, k: Array, v: Array, mask: Array | None
    ) -> None:
        scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) * self.scale
        work.checkpoint()
        scores = scores if mask is None else scores + mask
        if scores.size:
            Softmax().run(work, scores, scores)
        if self.nan_to_zero:
            scores[np.isnan(scores)] = 0
        out[...] = (scores @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


def _permuted(x: TensorMeta, *order: int) -> TensorMeta:
    return TensorMeta(tuple(x.shape[axis] for axis in order))
