"""The rarer functions of one float: inverse and hyperbolic ones, and the test for infinity."""

from __future__ import annotations

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.arithmetic.elementwise import FloatFunction
from trilane.workers.compute.ops.base import register
from trilane.workers.compute.workspace import Workspace


@register
class Tan(FloatFunction):
    ufunc = np.tan


@register
class Asin(FloatFunction):
    ufunc = np.arcsin


@register
class Acos(FloatFunction):
    ufunc = np.arccos


@register
class Atan(FloatFunction):
    ufunc = np.arctan


@register
class Sinh(FloatFunction):
    ufunc = np.sinh


@register
class Cosh(FloatFunction):
    ufunc = np.cosh


@register
class Asinh(FloatFunction):
    ufunc = np.arcsinh


@register
class Acosh(FloatFunction):
    ufunc = np.arccosh


@register
class Atanh(FloatFunction):
    ufunc = np.arctanh


@register
class Log1p(FloatFunction):
    ufunc = np.log1p


@register
class Expm1(FloatFunction):
    ufunc = np.expm1


@register
class IsInf(FloatFunction):
    detect_negative: int = 1
    detect_positive: int = 1

    result_type = np.dtype(bool)

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        wanted = bool(self.detect_negative), bool(self.detect_positive)
        out[...] = np.isinf(x) & np.where(x < 0, *wanted)
