"""Operators whose results have a size that depends on the elements.

A shape rule may read only what an earlier stage has computed. So each of these comes with a count,
which ends a stage and decides a shape in the next.
"""

from __future__ import annotations

from typing import Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import Operand, Operator, register, sizes
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, resolve_axis
from trilane.workers.compute.workspace import DType, Workspace

_INT64 = np.dtype(np.int64)


@register
class CountNonZero(Operator):
    result_type = _INT64
    in_onnx = False

    def shape(self, x: TensorMeta) -> Shape:
        return ()

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        out[()] = np.count_nonzero(x)


@register
class FindNonZero(Operator):
    """Lists the coordinates of the elements that are not zero, with a row for each axis.

    A scalar counts as a list of one element, as in onnxruntime.
    """

    operands = (Operand("x"), sizes("count"))
    result_type = _INT64
    in_onnx = False

    def shape(self, x: TensorMeta, count: TensorMeta) -> Shape:
        return (max(x.rank, 1), count.number())

    def run(self, work: Workspace, out: Array, x: Array, count: Array) -> None:
        # numpy searches a flat list of truth values several times as fast as anything else.
        (places,) = x.astype(bool, copy=False).ravel().nonzero()
        if len(places) != out.shape[1]:
            raise OperandError(f"expected {out.shape[1]} elements, but found {len(places)}")
        for axis in range(x.ndim - 1, 0, -1):
            outer = places // x.shape[axis]
            out[axis], places = places - outer * x.shape[axis], outer
        out[0] = places


@register
class FindDistinct(Operator):
    """Finds the distinct slices along an axis.

    The results are where each first occurs, which of them each slice is, how often each occurs, and
    how many there are. The first and the third have room for the longest answer.
    """

    axis: int = 0
    sorted: Literal[0, 1] = 1
    """Whether they come in ascending order, rather than in the order in which they first occur."""

    in_onnx = False

    def dtype(self, shared: DType) -> list[DType]:
        return [_INT64] * 4

    def shape(self, x: TensorMeta) -> list[Shape]:
        return [*[(x.shape[resolve_axis(self.axis, x.rank)],)] * 3, (1,)]

    def run(self, work: Workspace, *arrays: Array) -> None:
        firsts, inverse, counts, length, x = arrays
        axis = self.axis if x.ndim > 1 else None
        _, first, which, count = np.unique(x, True, True, True, axis)
        order = np.arange(len(first)) if self.sorted else first.argsort()
        inverse[:], length[0] = order.argsort()[which.ravel()], len(order)
        for out, found in ((firsts, first), (counts, count)):
            out[: len(order)], out[len(order) :] = found[order], 0
