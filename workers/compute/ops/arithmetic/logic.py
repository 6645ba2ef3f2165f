"""Comparisons, and operators on truth values."""

from __future__ import annotations

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.arithmetic.elementwise import Binary, Elementwise
from trilane.workers.compute.ops.base import ALL_TYPES, BOOL, FLOATS, Operand, register
from trilane.workers.compute.workspace import Workspace


class Comparison(Binary):
    """An operator that compares two operands, element by element."""

    result_type = np.dtype(bool)


@register
class Equal(Comparison):
    types = ALL_TYPES
    ufunc = np.equal


@register
class Greater(Comparison):
    ufunc = np.greater


@register
class GreaterOrEqual(Comparison):
    ufunc = np.greater_equal


@register
class Less(Comparison):
    ufunc = np.less


@register
class LessOrEqual(Comparison):
    ufunc = np.less_equal


@register
class IsNaN(Elementwise):
    types = FLOATS
    ufunc = np.isnan
    result_type = np.dtype(bool)


@register
class And(Binary):
    types = BOOL
    ufunc = np.logical_and


@register
class Or(Binary):
    types = BOOL
    ufunc = np.logical_or


@register
class Xor(Binary):
    types = BOOL
    ufunc = np.logical_xor


@register
class Not(Elementwise):
    types = BOOL
    ufunc = np.logical_not


@register
class Where(Elementwise):
    operands = (Operand("condition", BOOL), Operand("x"), Operand("y"))

    def run(self, work: Workspace, out: Array, condition: Array, x: Array, y: Array) -> None:
        np.copyto(out, y)
        np.copyto(out, x, where=condition)
