"""Activations. Their kernels also work in place, as the recurrent layers need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.arithmetic.elementwise import Elementwise
from trilane.workers.compute.ops.base import NUMBERS, SINGLE, WIDE_FLOATS, Operand, register
from trilane.workers.compute.shapes import OperandError, Shape, TensorMeta
from trilane.workers.compute.workspace import Workspace

# erf(x) = tanh(c0 x + c1 x^3 + ...), to a relative error of 1e-7: a minimax fit on [0, 4.2].
# Past that the polynomial keeps growing, so no input needs clipping.
ERF = (
    1.128379274,
    0.1027690549,
    -1.918271444e-4,
    -6.197893793e-4,
    8.763979459e-5,
    -5.669015902e-6,
    1.418930242e-7,
)
GELU_TANH = math.sqrt(2 / math.pi), math.sqrt(2 / math.pi) * 0.044715
# The normal distribution's tail beyond z is (c0 + c1 z + ...)^-32, to within 2e-7 / max(z, 1): a
# minimax fit on [0, 7]. The power takes five squarings.
TAIL = 1.02189716, 0.02547973512, 0.01048202968, 1.422002202e-3, -8.222676697e-5, 2.036619254e-5
TAIL_SQUARINGS, TAIL_END = 5, 20


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Evaluate by Horner's rule, on an array or on a vector of a native kernel."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@register
class Erf(Elementwise):
    types = SINGLE

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        np.tanh(x * polynomial(x * x, ERF), out)


@register
class Gelu(Elementwise):
    approximate: Literal["none", "tanh"] = "none"

    types = SINGLE

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        if self.approximate == "tanh":
            out[...] = x * ((np.tanh(x * polynomial(x * x, GELU_TANH)) + 1) * 0.5)
        else:  # x Φ(x) = max(x, 0) - |x| tail(|x|)
            size = np.minimum(abs(x), TAIL_END)
            out[...] = np.maximum(x, 0) - size / polynomial(size, TAIL) ** 2**TAIL_SQUARINGS


@register
class Relu(Elementwise):
    types = NUMBERS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        np.maximum(x, 0, out=out)


@register
class Sigmoid(Elementwise):
    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        out[...] = 1 / (1 + np.exp(-x))


@register
class Tanh(Elementwise):
    types = WIDE_FLOATS
    ufunc = np.tanh


@register
class Clip(Elementwise):
    operands = (Operand("x"), Operand("min", optional=True), Operand("max", optional=True))
    types = NUMBERS

    def shape(self, x: TensorMeta, *bounds: TensorMeta | None) -> Shape:  # type: ignore[override]
        for bound in filter(None, bounds):
            if any(isinstance(dim, int) and dim != 1 for dim in bound.shape):
                raise OperandError(f"needs scalar bounds, got shape {bound.shape}")
        return x.shape

    def run(self, work: Workspace, out: Array, x: Array, *bounds: Array | None) -> None:
        limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
        low, high = (None if bound is None else bound.reshape(()) for bound in bounds)
        x.clip(limits.min if low is None else low, limits.max if high is None else high, out=out)


@register
class Clamp(Elementwise):
    """``Clip`` with constant bounds."""

    low: float
    high: float

    types = WIDE_FLOATS
    in_onnx = False

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        x.clip(self.low, self.high, out=out)


@register
class LeakyRelu(Elementwise):
    alpha: float = 0.01

    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        leak = x * self.alpha if self.alpha else 0  # 0 times infinity would be NaN.
        out[...] = np.where(x < 0, leak, x)


@register
class Elu(Elementwise):
    alpha: float = 1.0

    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        out[...] = np.maximum(x, 0) + self.alpha * np.expm1(np.minimum(x, 0))


@register
class Softplus(Elementwise):
    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        out[...] = np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))  # This form cannot overflow.


@register
class HardSigmoid(Elementwise):
    alpha: float = 0.2
    beta: float = 0.5

    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        np.clip(x * self.alpha + self.beta, 0, 1, out=out)


@register
class HardSwish(Elementwise):
    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        out[...] = x * np.clip(x * (1 / 6) + 0.5, 0, 1)


@register
class Softsign(Elementwise):
    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        np.divide(x, 1 + abs(x), out)


@register
class ThresholdedRelu(Elementwise):
    alpha: float = 1.0

    types = WIDE_FLOATS

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        out[...] = np.where(x > self.alpha, x, 0)


@register
class ScaledTanh(Elementwise):
    alpha: float = 1.0
    beta: float = 1.0

    types = WIDE_FLOATS
    in_onnx = False

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        out[...] = self.alpha * np.tanh(self.beta * x)


@register
class ScaleAndShift(Elementwise):
    """What ONNX's recurrent layers call ``Affine``."""

    alpha: float = 1.0
    beta: float = 0.0

    types = WIDE_FLOATS
    in_onnx = False

    def run(self, work: Workspace, out: Array, x: Array) -> None:
        out[...] = self.alpha * x + self.beta


Activation: TypeAlias = (
    Relu
    | Clamp
    | Gelu
    | Sigmoid
    | Tanh
    | LeakyRelu
    | Elu
    | Softplus
    | HardSigmoid
    | HardSwish
    | Softsign
    | ThresholdedRelu
    | ScaledTanh
    | ScaleAndShift
)
"""The activations that a recurrent layer can have as an attribute."""
