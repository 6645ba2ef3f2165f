"""Arithmetic, comparisons and conversions, element by element with broadcasting."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import (
    ALL_TYPES,
    BOOL,
    FLOATS,
    NUMBERS,
    Operand,
    Operator,
    register,
)
from trilane.workers.compute.shapes import OperandError, Shape, Tensor, broadcast
from trilane.workers.compute.workspace import DType, Workspace


class Elementwise(Operator):
    """Each result element depends on the operands' elements at its place, whatever the layout."""

    ufunc: ClassVar[Any]

    def shape(self, *operands: Tensor | None) -> Shape:
        return broadcast(*[operand.shape for operand in operands if operand])

    def run(self, work: Workspace, out: Array, *operands: Any, **_: Any) -> None:
        self.ufunc(*operands, out=out)


class Binary(Elementwise):
    operands = (Operand("a"), Operand("b"))
    types = NUMBERS


@register
class Add(Binary):
    ufunc = np.add


@register
class Sub(Binary):
    ufunc = np.subtract


@register
class Mul(Binary):
    ufunc = np.multiply


@register
class Div(Binary):
    def run(self, work: Workspace, out: Array, a: Array, b: Array) -> None:
        if out.dtype.kind == "f":
            np.divide(a, b, out=out)
            return
        if not b.all():
            raise OperandError("divides an integer by zero")
        # Integers round towards zero, but numpy rounds down: take the remainder off first.
        np.fmod(a, b, out=out)
        np.subtract(a, out, out=out)
        np.floor_divide(out, b, out=out)


@register
class Pow(Elementwise):
    operands = (Operand("base"), Operand("exponent", NUMBERS))
    types = FLOATS

    def run(self, work: Workspace, out: Array, base: Array, exponent: Array) -> None:
        if exponent.size == 1 and exponent.item() == 2:
            np.square(base, out=out)
        else:
            np.power(base, exponent, out=out)


class Extremum(Elementwise):
    variadic = True
    types = NUMBERS

    def run(self, work: Workspace, out: Array, first: Array, *others: Array) -> None:
        np.copyto(out, first)
        for other in others:
            self.ufunc(out, other, out=out)


@register
class Max(Extremum):
    ufunc = np.maximum


@register
class Min(Extremum):
    ufunc = np.minimum


class Comparison(Binary):
    def dtype(self, shared: DType) -> DType:
        return np.dtype(bool)


@register
class Equal(Comparison):
    types = ALL_TYPES
    ufunc = np.equal


@register
class Greater(Comparison):
    ufunc = np.greater


@register
class Less(Comparison):
    ufunc = np.less


@register
class Where(Elementwise):
    operands = (Operand("condition", BOOL), Operand("x"), Operand("y"))

    def run(self, work: Workspace, out: Array, condition: Array, x: Array, y: Array) -> None:
        np.copyto(out, y)
        np.copyto(out, x, where=condition)


@register
class Neg(Elementwise):
    types = NUMBERS
    ufunc = np.negative


@register
class Abs(Elementwise):
    types = NUMBERS
    ufunc = np.absolute


@register
class Sqrt(Elementwise):
    types = FLOATS
    ufunc = np.sqrt


@register
class Exp(Elementwise):
    types = FLOATS
    ufunc = np.exp


@register
class Log(Elementwise):
    types = FLOATS
    ufunc = np.log


@register
class Cast(Elementwise):
    to: str

    def __post_init__(self) -> None:
        if self.to not in map(str, ALL_TYPES):
            raise ValueError(f"no such type: {self.to}")

    def dtype(self, shared: DType) -> DType:
        return np.dtype(self.to)

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        np.copyto(out, x, casting="unsafe")
