"""Turns the builder's float or quantised tensors into IR values, and results back into tensors.

A quantised operator computes in float32. Its result is expressed in a *unit*, the scale of the
result, so that only rounding and adding the zero point are left to do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec.structs import asdict

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.tensors import Array, Quant
from trilane.workers.compute.builder.tensor import IrTensor, Operand, Quantised, check_quant
from trilane.workers.compute.ir.emitter import Emitter
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic import activations
from trilane.workers.compute.ops.arithmetic.activations import Clamp, Clip, Relu, Sigmoid, Tanh
from trilane.workers.compute.ops.arithmetic.elementwise import Add, CopySign, Narrow
from trilane.workers.compute.ops.arithmetic.quantisation import Quantise
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.ops.layers.conv import Conv
from trilane.workers.compute.ops.layers.conv_transpose import ConvTranspose
from trilane.workers.compute.ops.layers.integers import IntegerConv, IntegerMatMul, sums_fit
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.shapes import OperandError, check_same
from trilane.workers.compute.workspace import DType

Activation: TypeAlias = Literal["relu", "relu1", "relu6", "tanh", "sigmoid"] | None
QuantOption: TypeAlias = tuple[float, int] | None

_BOUNDS = {"relu": (0, math.inf), "relu1": (-1, 1), "relu6": (0, 6)}

_Operator = TypeVar("_Operator", bound=Operator)


def tensor(operand: Operand | None) -> IrTensor:
    """Narrow an operand's type. The recorder has made each one that was given an ``IrTensor``."""
    if not isinstance(operand, IrTensor):
        raise OperandError("lacks an operand")
    return operand


def stored(operand: Operand | None) -> Value:
    """Return the IR value of an operand's elements, as they are stored."""
    return tensor(operand).stored


def make(kind: type[_Operator], **attributes: Any) -> _Operator:
    """Make an operator from a user's options, checking them against the types of its fields."""
    try:
        return msgspec.convert(attributes, kind)
    except msgspec.ValidationError as error:
        raise OperandError(f"has a bad option: {error}".replace("$.", "")) from None


def activation_op(name: Activation) -> activations.Activation | None:
    if name in ("relu1", "relu6"):
        return Clamp(*_BOUNDS[name])
    return {None: None, "relu": Relu(), "tanh": Tanh(), "sigmoid": Sigmoid()}[name]


class Form(NamedTuple):
    """How a result is stored: its element type, and its quant if it has one."""

    dtype: DType
    quant: Quant | None

    @property
    def unit(self) -> float:
        """The real value that 1 stands for in the values that ``Lowering.finish`` takes."""
        return self.quant.scale if self.quant else 1.0

    @classmethod
    def like(cls, x: Operand, quant: QuantOption, default: QuantOption = None) -> Form:
        """Take the type of ``x``. If ``x`` is quantised, ``quant`` or ``default`` is required."""
        x = tensor(x)
        if x.quantised is None:
            if quant is not None:
                raise OperandError(f"takes no quant, since its operand is plain {x.dtype}")
            return cls(x.dtype, None)
        if (chosen := quant or default) is None:
            raise OperandError("needs quant=(scale, zero_point) for its quantised result")
        return cls.quantised(x.dtype, chosen)

    @classmethod
    def keeping(cls, x: Operand, quant: QuantOption = None) -> Form:
        """Take the type of ``x``, and also its quant unless another is given."""
        return cls.like(x, quant, tensor(x).quant)

    @classmethod
    def spanning(cls, x: Operand, quant: QuantOption, low: float, high: float) -> Form:
        """Take the type of ``x``, by default with a quant that spreads it over this range."""
        if tensor(x).quantised is None:
            return cls.like(x, quant)
        limits = np.iinfo(tensor(x).dtype)
        scale = (high - low) / 2**limits.bits
        return cls.like(x, quant, (scale, limits.min + round(-low / scale)))

    @classmethod
    def quantised(cls, dtype: DType, quant: tuple[float, int]) -> Form:
        check_quant(dtype, *quant)
        if dtype.itemsize > 2:
            raise NotSupportedError(f"a quantised result of {dtype}")
        return cls(dtype, Quant(*quant))


class Rounding(NamedTuple):
    """Imitates the rounding of TFLite's reference kernels.

    A number is pushed away from ``origin`` by ``nudge``, and then rounded plainly. This matters
    because in a deep network, results that are a step off here and there grow to dozens of steps.
    """

    nudge: Array
    origin: float

    @classmethod
    def half_away(cls, origin: float) -> Rounding:
        """Round ties away from ``origin``. Means and changes of scale often give ties."""
        return cls(np.array([2.0**-12]), origin)

    @classmethod
    def of_sum(cls, a: Operand, b: Operand, form: Form) -> Rounding | None:
        """Round a sum's ties away from zero, if the scales are such that ties are common."""
        quants = tensor(a).quant, tensor(b).quant, form.quant
        ratios = np.array([quant.scale / form.unit if quant else np.nan for quant in quants])
        return cls.half_away(0) if (ratios % 1).any() and not (ratios * 256 % 1).any() else None

    @classmethod
    def twice(cls, x: Operand, weights: Operand, form: Form) -> Rounding | None:
        """Round as a product does, which scales by a fraction and then by a power of two.

        It rounds after each of the two.
        """
        quant, steps = tensor(x).quant, tensor(weights).quantised
        if not (quant and steps and form.quant) or form.dtype.itemsize > 1:
            return None
        exponents = np.frexp(quant.scale * steps.scale.reshape(-1) / form.unit)[1]
        return cls(np.where(exponents < 0, np.ldexp(0.5, exponents), 0), 0)


class Lowering(Emitter):
    """Emits the IR nodes for one call of an operator's method."""

    def with_quant(self, x: Value, quant: tuple[Any, Any] | None) -> IrTensor:
        """Make a tensor from its stored elements and its quant, if it has one."""
        if quant is None:
            return IrTensor(x)
        check_quant(x.dtype, *quant)
        scale, zero = np.asarray(quant[0], np.float64), np.asarray(quant[1], np.int64)
        return IrTensor(x, Quantised(self.plus(self.cast(x, np.float32), -zero), scale, zero))

    def real(self, x: Operand | None, unit: float | Array = 1.0, form: Form | None = None) -> Value:
        """Return a tensor's real values, divided by ``unit``.

        If ``form`` is a float type, dequantised values are converted to that type.
        """
        x = tensor(x)
        if x.quantised is None:
            if x.dtype.kind != "f" and form and form.quant:
                raise OperandError(f"cannot mix quantised tensors with {x.dtype} that has no quant")
            plain = self.cast(x.stored, np.float32) if form and form.quant else x.stored
            return self.times(plain, 1 / unit)
        values = self.times(x.quantised.steps, x.quantised.scale / unit)
        return self.as_float(values, form.dtype) if form and form.dtype.kind == "f" else values

    def as_float(self, values: Value, dtype: DType) -> Value:
        if dtype == np.float16:
            return self.emit(Narrow("float16"), values)
        return self.cast(values, dtype)

    def finish(
        self, y: Value, form: Form, activation: Activation = None, rounding: Rounding | None = None
    ) -> IrTensor:
        """Make a result from its real values in the form's unit: activate, round and store them."""
        if activation in _BOUNDS and y.dtype.kind in "iu":
            low = max(_BOUNDS[activation][0], np.iinfo(y.dtype).min)
            high = min(_BOUNDS[activation][1], np.iinfo(y.dtype).max)
            return IrTensor(self.emit(Clip(), y, constant(low, y.dtype), constant(high, y.dtype)))
        if (op := activation_op(activation)) and not (form.quant and activation in _BOUNDS):
            y = self.times(self.emit(op, self.times(y, form.unit)), 1 / form.unit)
        if form.quant is None:
            return IrTensor(y)
        limits = np.iinfo(form.dtype)
        bounds = np.rint(np.divide(_BOUNDS.get(activation or "", (-math.inf, math.inf)), form.unit))
        bounds = bounds.clip(limits.min - form.quant.zero_point, limits.max - form.quant.zero_point)
        low, high = bounds.tolist()
        if rounding and low >= rounding.origin:
            y = self.plus(y, rounding.nudge.squeeze())
        elif rounding and rounding.nudge.any():
            nudge = constant(rounding.nudge.squeeze(), np.float32)
            y = self.emit(Add(), y, self.emit(CopySign(), nudge, self.plus(y, -rounding.origin)))
        store = make(
            Quantise, low=low, high=high, zero=int(form.quant.zero_point), to=form.dtype.name
        )
        return self.with_quant(self.emit(store, y), form.quant)

    def on_real(self, function: Callable[[Value], Value], x: Operand, form: Form) -> IrTensor:
        """Apply a function to a tensor's real values, and store the result in this form."""
        return self.finish(self.times(function(self.real(x)), 1 / form.unit), form)

    def on_steps(
        self,
        function: Callable[[Value], Value],
        x: Operand,
        form: Form,
        activation: Activation = None,
    ) -> IrTensor:
        """Apply a function that commutes with scaling, as a mean does, and then scale the result.

        The function gets the values from ``in_steps``.
        """
        values, scale = self.in_steps(x)
        y = self.times(function(values), scale / form.unit)
        rounding = form.quant and Rounding.half_away(-form.quant.zero_point)
        return self.finish(y, form, activation, rounding)

    def in_steps(self, x: Operand) -> tuple[Value, float]:
        """Return a tensor's values before they are scaled, and the scale that makes them real."""
        x = tensor(x)
        return (x.quantised.steps, x.quant.scale) if x.quantised and x.quant else (self.real(x), 1)

    def ordered(self, x: Operand) -> Value:
        """Return values that sort as the real values do, if possible without dequantising."""
        return stored(x) if tensor(x).quant else self.real(x)

    def moved(self, op: Operator, x: Operand, *others: Value | None) -> IrTensor:
        return self.moved_all(op, x, *others)[0]

    def moved_all(self, op: Operator, x: Operand, *others: Value | None) -> list[IrTensor]:
        """Apply an operator that only moves or picks elements, keeping the quant of ``x``."""
        x = tensor(x)
        if x.quantised is not None and x.quant is None:
            raise NotSupportedError("a tensor that is quantised by channel")
        return [self.with_quant(y, x.quant) for y in self.emit_all(op, [x.stored, *others])]

    def requantised(self, x: Operand, form: Form) -> Value:
        """Return the stored elements that stand for a tensor's real values in another form."""
        if form.quant and (tensor(x).dtype, tensor(x).quant) == form:
            return stored(x)
        return self.finish(self.real(x, form.unit, form), form).stored

    def product(
        self,
        op: Conv | ConvTranspose | MatMul,
        operands: tuple[Operand, Operand, Operand | None],
        order: tuple[int, ...],
        form: Form,
    ) -> Value:
        """Emit a convolution or a matrix product plus its bias, in the form's unit.

        The weights' axes are first put in ``order``. Bytes are multiplied with constant bytes as
        integers if int32 can hold the sums. Anything else is multiplied as floats.
        """
        x, weights = tensor(operands[0]), tensor(operands[1])
        values, scaled, bias = self.affine(*operands, form, filters=order[-1])
        scaled, steps = self.transpose(scaled, *order), weights.quantised
        if bias:
            check_same(bias.shape or (), scaled.meta.shape[-1:], "bias")
        small = x.dtype.itemsize == weights.dtype.itemsize == 1
        exact = small and weights.stored.array is not None and not isinstance(op, ConvTranspose)
        fits = exact and steps and sums_fit(weights.stored.meta, steps.zero_point, order[-1])
        if fits and x.quant and steps:
            integer = IntegerConv(**asdict(op)) if isinstance(op, Conv) else IntegerMatMul()
            zero = constant(x.quant.zero_point, x.dtype)
            zeros = constant(steps.zero_point.squeeze(), weights.dtype)
            sums = self.emit(integer, x.stored, self.transpose(weights.stored, *order), zero, zeros)
            factor = steps.scale.squeeze() * x.quant.scale / form.unit
            y = self.times(self.cast(sums, np.float32), factor)
        elif isinstance(op, MatMul):
            y = self.emit(op, values, scaled)
        else:
            return self.emit(op, values, scaled, bias)
        return self.emit(Add(), y, bias) if bias else y

    def affine(
        self, x: Operand, weights: Operand, bias: Operand | None, form: Form, filters: int
    ) -> tuple[Value, Value, Value | None]:
        """Scale an input, weights and a bias so that the layer's result is in the form's unit.

        ``filters`` is the weights' axis of filters. An integer bias without quant has the scale of
        the input times that of the weights.
        """
        values, scale = self.in_steps(x)
        scaled = self.real(weights, form.unit / scale, form)
        steps = tensor(weights).quantised
        if form.quant and steps and steps.scale.size > 1 and steps.scale.shape[filters] == 1:
            raise NotSupportedError("weights whose scales are not one for each filter")
        if bias is None:
            return values, scaled, None
        bias = tensor(bias)
        if form.quant and steps and bias.dtype.kind == "i" and bias.quantised is None:
            bias = self.with_quant(bias.stored, (scale * steps.scale.reshape(-1), 0))
        return values, scaled, self.real(bias, form.unit, form)
