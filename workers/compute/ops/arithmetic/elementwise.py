"""Arithmetic and conversions, element by element with broadcasting."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import (
    ALL_TYPES,
    FLOATS,
    NUMBERS,
    Operand,
    Operator,
    register,
)
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta, broadcast
from trilane.workers.compute.workspace import DType, Workspace


class Elementwise(Operator):
    """An operator for which each result depends only on the operands' elements at its place.

    It therefore works in any layout. A subclass sets ``ufunc``, or has a ``run`` of its own.
    """

    ufunc: ClassVar[Any]

    def shape(self, *operands: TensorMeta | None) -> Shape:
        return broadcast(*[operand.shape for operand in operands if operand])

    def run(self, work: Workspace, out: Array, *operands: Any, **_: Any) -> None:
        self.ufunc(*operands, out=out)


class FloatFunction(Elementwise):
    """A function of one float that numpy has as a ``ufunc``."""

    types = FLOATS


class Binary(Elementwise):
    """An elementwise operator on two operands of one type."""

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
    types = NUMBERS

    def run(self, work: Workspace, out: Array, base: Array, exponent: Array) -> None:
        if exponent.size == 1 and exponent.item() == 2:
            np.square(base, out=out)
        elif "f" in (base.dtype.kind, exponent.dtype.kind):
            np.power(base, exponent, out=out, casting="unsafe")
        else:
            np.power(base.astype(np.uint64), exponent.astype(np.uint64), out=out, casting="unsafe")
            np.copyto(out, 0, where=(exponent < 0) & (abs(base) != 1))  # Fractions are truncated.


@register
class Mod(Binary):
    fmod: Literal[0, 1] = 0
    """Whether the result has the dividend's sign, and not the divisor's."""

    def run(self, work: Workspace, out: Array, a: Array, b: Array) -> None:
        if out.dtype.kind != "f" and not b.all():
            raise OperandError("divides an integer by zero")
        (np.fmod if self.fmod else np.remainder)(a, b, out=out)


@register
class PRelu(Elementwise):
    operands = (Operand("x"), Operand("slope"))
    types = NUMBERS

    def run(self, work: Workspace, out: Array, x: Array, slope: Array) -> None:
        out[...] = np.minimum(x, 0) * slope + np.maximum(x, 0)


@register
class CopySign(Binary):
    """The magnitude of the first operand, with the sign of the second."""

    types = FLOATS
    in_onnx = False
    ufunc = np.copysign


class Extremum(Elementwise):
    """The largest or the least of any number of operands, element by element."""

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


@register
class Neg(Elementwise):
    types = NUMBERS
    ufunc = np.negative


@register
class Abs(Elementwise):
    types = NUMBERS
    ufunc = np.absolute


@register
class Sqrt(FloatFunction):
    ufunc = np.sqrt


@register
class Exp(FloatFunction):
    ufunc = np.exp


@register
class Log(FloatFunction):
    ufunc = np.log


@register
class Sign(Elementwise):
    types = NUMBERS
    ufunc = np.sign


@register
class Reciprocal(FloatFunction):
    ufunc = np.reciprocal


@register
class Sin(FloatFunction):
    ufunc = np.sin


@register
class Cos(FloatFunction):
    ufunc = np.cos


@register
class Floor(FloatFunction):
    ufunc = np.floor


@register
class Ceil(FloatFunction):
    ufunc = np.ceil


@register
class Round(FloatFunction):
    ufunc = np.rint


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


@register
class Narrow(Cast):
    """A cast to float16 after computing in float32.

    A later cast back to float32 is skipped: ``Emitter`` uses this node's operand instead.
    """

    in_onnx = False
