"""Reductions over some axes."""

from __future__ import annotations

from typing import Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import (
    BOOL,
    INTEGERS,
    NUMBERS,
    WIDE_FLOATS,
    Operand,
    Operator,
    limits_of,
    register,
    sizes,
)
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, axis_set, differ
from trilane.workers.compute.workspace import Workspace


class Reduction(Operator):
    """The base of the reductions. By default, listing no axes reduces them all."""

    keepdims: Literal[0, 1] = 1
    noop_with_empty_axes: Literal[0, 1] = 0

    operands = (Operand("x"), sizes("axes", optional=True))

    def reduced_axes(self, rank: int, axes: TensorMeta | None) -> tuple[int, ...]:
        listed = axes.ints() if axes else ()
        if rank and (listed or self.noop_with_empty_axes):  # A scalar ignores its list.
            return axis_set(listed, rank)
        return tuple(range(rank))

    def shape(self, x: TensorMeta, axes: TensorMeta | None) -> Shape:
        reduced = self.reduced_axes(x.rank, axes)
        if self.keepdims:
            return tuple(1 if axis in reduced else dim for axis, dim in enumerate(x.shape))
        return tuple(dim for axis, dim in enumerate(x.shape) if axis not in reduced)

    def run(self, work: Workspace, out: Array, x: Array, axes: Array | None) -> None:
        reduced = self.reduced_axes(x.ndim, TensorMeta.of(axes))
        self.reduce(out, x, reduced)

    def reduce(self, out: Array, x: Array, axes: tuple[int, ...]) -> None:
        raise NotImplementedError


@register
class ReduceSum(Reduction):
    types = WIDE_FLOATS | INTEGERS

    def reduce(self, out: Array, x: Array, axes: tuple[int, ...]) -> None:
        # numpy adds along an outer axis one row at a time, so a long float32 sum loses precision.
        long = x.dtype.kind == "f" and x.size > 1024 * out.size
        x.sum(axes, np.float64 if long else x.dtype, out=out, keepdims=bool(self.keepdims))


@register
class ReduceMean(ReduceSum):
    zero_if_empty: bool = False
    """Whether the mean of no elements is 0, as in onnxruntime. Otherwise it is NaN."""

    types = WIDE_FLOATS

    def reduce(self, out: Array, x: Array, axes: tuple[int, ...]) -> None:
        super().reduce(out, x, axes)
        np.divide(out, x.size // out.size or self.zero_if_empty, out)


@register
class ReduceMax(Reduction):
    types = NUMBERS | BOOL

    def reduce(self, out: Array, x: Array, axes: tuple[int, ...]) -> None:
        x.max(axes, out=out, keepdims=bool(self.keepdims), initial=limits_of(x.dtype)[0])


@register
class ReduceMin(Reduction):
    types = NUMBERS | BOOL

    def reduce(self, out: Array, x: Array, axes: tuple[int, ...]) -> None:
        x.min(axes, out=out, keepdims=bool(self.keepdims), initial=limits_of(x.dtype)[1])


@register
class ReduceProd(Reduction):
    types = WIDE_FLOATS | INTEGERS

    def reduce(self, out: Array, x: Array, axes: tuple[int, ...]) -> None:
        x.prod(axes, x.dtype, out=out, keepdims=bool(self.keepdims))


@register
class ReduceL2(ReduceSum):
    types = WIDE_FLOATS

    def reduce(self, out: Array, x: Array, axes: tuple[int, ...]) -> None:
        super().reduce(out, np.asarray(np.square(x)), axes)
        np.sqrt(out, out)


@register
class Det(Operator):
    types = WIDE_FLOATS
    foldable = False

    def shape(self, x: TensorMeta) -> Shape:
        if x.rank < 2 or differ(*x.shape[-2:]):
            raise OperandError(f"needs square matrices, got shape {x.shape}")
        return x.shape[:-2]

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        out[...] = np.linalg.det(x)
