"""Operators on the bits of numbers."""

from __future__ import annotations

from typing import Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.arithmetic.elementwise import Binary, Elementwise
from trilane.workers.compute.ops.base import ALL_TYPES, INTEGERS, Operator, register
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta
from trilane.workers.compute.workspace import DType, Workspace


@register
class BitwiseAnd(Binary):
    types = INTEGERS
    ufunc = np.bitwise_and


@register
class BitwiseOr(Binary):
    types = INTEGERS
    ufunc = np.bitwise_or


@register
class BitwiseXor(Binary):
    types = INTEGERS
    ufunc = np.bitwise_xor


@register
class BitwiseNot(Elementwise):
    types = INTEGERS
    ufunc = np.invert


@register
class BitShift(Binary):
    """A shift that is negative, or at least the type's width, moves all the bits out."""

    direction: Literal["LEFT", "RIGHT"]

    types = INTEGERS

    def run(self, work: Workspace, out: Array, x: Array, amount: Array) -> None:
        (np.left_shift if self.direction == "LEFT" else np.right_shift)(x, amount, out=out)


@register
class BitCast(Operator):
    """Gives the same bits another type of the same width."""

    to: str

    def __post_init__(self) -> None:
        if self.to not in map(str, ALL_TYPES):
            raise ValueError(f"no such type: {self.to}")

    def dtype(self, shared: DType) -> DType:
        if np.dtype(self.to).itemsize != shared.itemsize:
            raise OperandError(f"cannot read {shared} as {self.to}, which has another width")
        return np.dtype(self.to)

    def shape(self, x: TensorMeta) -> Shape:
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        np.copyto(out, x != 0 if out.dtype.kind == "b" else x.view(out.dtype))
