"""Operators on one tensor: activations, normalisations and changes of type."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from trilane.workers.compute.builder import lowering
from trilane.workers.compute.builder.lowering import Form, QuantOption, tensor
from trilane.workers.compute.builder.recorder import OperatorFamily
from trilane.workers.compute.builder.registry import operator
from trilane.workers.compute.builder.tensor import IrTensor, Operand, Tensor
from trilane.workers.compute.ir.graph import constant
from trilane.workers.compute.ops.arithmetic import activations, elementwise, normalisation
from trilane.workers.compute.ops.arithmetic.quantisation import RoundToBytes
from trilane.workers.compute.ops.base import Operator, limits_of
from trilane.workers.compute.shapes import OperandError


class UnaryOperators(OperatorFamily):
    """The methods of ``Graph`` for activations, normalisations and changes of type."""

    def _map(self, op: Operator, x: Operand, form: Form) -> Tensor:
        return self._lower.on_real(partial(self._lower.emit, op), x, form)

    def _clamp(self, activation: lowering.Activation, x: Operand, quant: QuantOption) -> Tensor:
        return self._lower.on_steps(lambda values: values, x, Form.keeping(x, quant), activation)

    @operator(19)
    def relu(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """max(x, 0)"""
        return self._clamp("relu", x, quant)

    @operator(20)
    def relu6(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """x, kept between 0 and 6."""
        return self._clamp("relu6", x, quant)

    @operator(21)
    def relu1(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """x, kept between -1 and 1."""
        return self._clamp("relu1", x, quant)

    @operator(18)
    def logistic(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """1 / (1 + exp(-x))"""
        return self._map(activations.Sigmoid(), x, Form.spanning(x, quant, 0, 1))

    @operator(22)
    def tanh(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """The hyperbolic tangent."""
        return self._map(activations.Tanh(), x, Form.spanning(x, quant, -1, 1))

    @operator(118)
    def leaky_relu(self, x: Operand, slope: float = 0.01, *, quant: QuantOption = None) -> Tensor:
        """x where it is positive, and elsewhere slope * x."""
        return self._map(activations.LeakyRelu(slope), x, Form.keeping(x, quant))

    @operator(119)
    def elu(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """x where it is positive, and elsewhere exp(x) - 1."""
        return self._map(activations.Elu(), x, Form.like(x, quant))

    @operator(120)
    def gelu(self, x: Operand, *, approximate: bool = False, quant: QuantOption = None) -> Tensor:
        """x times the normal distribution up to x, or that formula's approximation by tanh."""
        op = activations.Gelu("tanh" if approximate else "none")
        return self._map(op, x, Form.like(x, quant))

    @operator(121)
    def hard_swish(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """x * relu6(x + 3) / 6"""
        return self._map(activations.HardSwish(), x, Form.like(x, quant))

    @operator(24)
    def floor(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """Round down."""
        return self._map(elementwise.Floor(), x, Form.keeping(x, quant))

    @operator(122)
    def ceil(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """Round up."""
        return self._map(elementwise.Ceil(), x, Form.like(x, quant))

    @operator(123)
    def round(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """Round to the nearest whole number, and ties to the even one."""
        return self._map(elementwise.Round(), x, Form.like(x, quant))

    @operator(124)
    def abs(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """The absolute value."""
        return self._map(elementwise.Abs(), x, Form.like(x, quant))

    @operator(125)
    def neg(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """-x"""
        return self._map(elementwise.Neg(), x, Form.like(x, quant))

    @operator(126)
    def sqrt(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """The square root."""
        return self._map(elementwise.Sqrt(), x, Form.like(x, quant))

    @operator(127)
    def exp(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """e to the power of x."""
        return self._map(elementwise.Exp(), x, Form.like(x, quant))

    @operator(128)
    def log(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """The natural logarithm."""
        return self._map(elementwise.Log(), x, Form.like(x, quant))

    @operator(129)
    def sin(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """The sine."""
        return self._map(elementwise.Sin(), x, Form.like(x, quant))

    @operator(130)
    def cos(self, x: Operand, *, quant: QuantOption = None) -> Tensor:
        """The cosine."""
        return self._map(elementwise.Cos(), x, Form.like(x, quant))

    @operator(9)
    def softmax(
        self, x: Operand, *, axis: int = -1, beta: float = 1.0, quant: QuantOption = None
    ) -> Tensor:
        """exp(beta * x), divided by its sum along an axis."""
        lower, op = self._lower, normalisation.Softmax(axis)
        form = Form.spanning(x, quant, 0, 1)
        return lower.on_real(lambda real: lower.emit(op, lower.times(real, beta)), x, form)

    @operator(131)
    def log_softmax(self, x: Operand, *, axis: int = -1, quant: QuantOption = None) -> Tensor:
        """The logarithm of ``softmax``."""
        return self._map(normalisation.LogSoftmax(axis), x, Form.like(x, quant))

    @operator(17)
    def l2_normalization(self, x: Operand, *, axis: int = -1, quant: QuantOption = None) -> Tensor:
        """x, divided by its length along an axis, or by 1e-6 if that is more."""
        op = normalisation.LpNormalization(axis, least_norm=1e-6)
        return self._map(op, x, Form.spanning(x, quant, -1, 1))

    @operator(8)
    def local_response_normalization(
        self,
        x: Operand,
        radius: int,
        *,
        bias: float = 1.0,
        alpha: float = 1.0,
        beta: float = 0.5,
        quant: QuantOption = None,
    ) -> Tensor:
        """x / (bias + alpha * the sum of the squares within ``radius`` channels) ** beta"""
        size = 2 * radius + 1
        op = lowering.make(normalisation.LRN, size=size, bias=bias, alpha=alpha * size, beta=beta)
        return self._map(op, x, Form.like(x, quant))

    @operator(23)
    def dequantize(self, x: Operand) -> Tensor:
        """The real values of a quantised or float16 tensor, in float32."""
        if tensor(x).dtype.kind != "f" and tensor(x).quantised is None:
            raise OperandError("needs a tensor that has quant, or of floats")
        return IrTensor(self._lower.cast(self._lower.real(x), np.float32))

    @operator(132)
    def quantize(self, x: Operand, dtype: DTypeLike, quant: tuple[float, int]) -> Tensor:
        """The stored integers nearest to x, which is float or has another quant."""
        form = Form.quantised(np.dtype(dtype), quant)
        rounding = lowering.Rounding.half_away(0) if tensor(x).quant else None
        return self._lower.finish(self._lower.real(x, form.unit, form), form, None, rounding)

    @operator(12)
    def fake_quant(
        self, x: Operand, low: float, high: float, *, bits: int = 8, narrow: bool = False
    ) -> Tensor:
        """Floats, rounded as if quantised to this range, which is nudged so that 0 is exact."""
        if not (2 <= bits <= 16 and -math.inf < low < high < math.inf):
            raise OperandError(f"needs low < high and 2 to 16 bits, got {low}, {high} and {bits}")
        lower, first, last = self._lower, int(narrow), 2**bits - 1
        scale = (np.float32(high) - np.float32(low)) / np.float32(last - first)
        zero = np.floor(np.clip(first - np.float32(low) / scale, first, last) + 0.5)
        low, high = (float((end - zero) * scale) for end in (first, last))
        real = lower.real(x)
        kept = lower.plus(
            lower.emit(activations.Clamp(low, high), lower.cast(real, np.float32)), -low
        )
        steps = lower.emit(elementwise.Floor(), lower.plus(lower.times(kept, 1 / scale), 0.5))
        return IrTensor(lower.cast(lower.plus(lower.times(steps, scale), low), real.dtype))

    @operator(141)
    def dynamic_fake_quant(self, x: Operand, *, axis: int = 1, symmetric: bool = False) -> Tensor:
        """Floats, rounded as if quantised to 8 bits. The axes from ``axis`` on share a range."""
        return IrTensor(self._lower.emit(RoundToBytes(axis, symmetric), self._lower.real(x)))

    @operator(15)
    def cast(
        self, x: Operand, dtype: DTypeLike, *, saturate: bool = True, quant: QuantOption = None
    ) -> Tensor:
        """The stored elements in another type, whatever their quant. Fractions are dropped."""
        lower, values, wanted = self._lower, lowering.stored(x), np.dtype(dtype)
        if saturate and wanted.kind in "iu" and not np.can_cast(values.dtype, wanted):
            if values.dtype.kind == "f":
                values = lower.cast(values, np.float64)
            own, (low, high) = limits_of(values.dtype), limits_of(wanted)
            if values.dtype.kind == "f" and float(high) > high:
                high = np.nextafter(float(high), 0)
            bounds = (constant(end, values.dtype) for end in (max(low, own[0]), min(high, own[1])))
            values = lower.emit(activations.Clip(), values, *bounds)
        return lower.with_quant(lower.cast(values, wanted), quant)
