"""Each elementwise operator as a function of vectors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from trilane.workers.compute.native.vector import functions
from trilane.workers.compute.native.vector.values import (
    FLOAT,
    Value,
    alike,
    at_least,
    at_most,
    clamp,
    maximum,
    minimum,
    where,
)
from trilane.workers.compute.ops.arithmetic import activations, elementwise, logic, quantisation
from trilane.workers.compute.ops.arithmetic import functions as rare
from trilane.workers.compute.ops.base import Operator


class Function(NamedTuple):
    """The vector code of one operator.

    ``apply`` takes the operands, then the operator's numeric attributes, and then its other ones.
    """

    apply: Callable[..., Value]
    cost: int = 1
    """Roughly how many instructions the operator takes."""
    any_type: bool = False
    """Whether it takes integers and truth values as well as float32."""


def _quantise(x: Value, low: Value, high: Value, zero: Value, to: str) -> Value:
    """Round and store. The second clamp changes nothing, but lets LLVM use saturating packs."""
    limits = np.iinfo(to)
    whole = at_most(where(x > low, x, low), high).nearest_integer() + zero.nearest_integer()
    return clamp(whole, limits.min, limits.max).to(to)


def _power(x: Value, exponent: float) -> Value:
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent == int(exponent) <= 64:
        root = _power(x, exponent // 2) if exponent > 1 else alike(1, x)[0]
        return root * root * x if exponent % 2 else root * root
    if exponent % 1:  # A fractional power ignores the sign of a zero or an infinity.
        x = where(x.equals(-math.inf), math.inf, x + 0)
    if exponent in (0.5, 0.75):
        root = x.apply("sqrt")
        return root if exponent == 0.5 else root * root.apply("sqrt")
    size = functions.exp(functions.log(x if exponent % 1 else abs(x)) * exponent)
    return size.copysign(x) if exponent % 2 == 1 else size


def _elu(x: Value, alpha: Value) -> Value:
    return at_least(x, 0) + functions.expm1_nonpositive(at_most(x, 0)) * alpha


def _softplus(x: Value) -> Value:
    return at_least(x, 0) + functions.log1p(functions.exp_nonpositive(-abs(x)))


def _leaky_relu(x: Value, alpha: Value) -> Value:
    return where(x < 0, where(alpha.equals(0), 0, x * alpha), x)


def _gelu(x: Value, approximate: str) -> Value:
    return functions.gelu(x) if approximate == "none" else functions.gelu_by_tanh(x)


def _atanh(x: Value) -> Value:
    return (functions.log1p(2 * abs(x) / (1 - abs(x))) * 0.5).copysign(x)


def _is_infinite(x: Value, negative: Value, positive: Value) -> Value:
    return abs(x).equals(math.inf) & where(x < 0, negative, positive).differs(0)


def _exact(apply: Callable[..., Value]) -> Function:
    return Function(apply, any_type=True)


FUNCTIONS: dict[type[Operator], Function] = {
    elementwise.Add: _exact(operator.add),
    elementwise.Sub: _exact(operator.sub),
    elementwise.Mul: _exact(operator.mul),
    elementwise.Div: Function(operator.truediv, 4),
    elementwise.Neg: _exact(operator.neg),
    elementwise.Abs: _exact(abs),
    elementwise.Max: _exact(lambda *xs: reduce(maximum, xs)),
    elementwise.Min: _exact(lambda *xs: reduce(minimum, xs)),
    elementwise.Sign: _exact(lambda x: where(x > 0, 1, where(x < 0, -1, x))),
    elementwise.PRelu: _exact(lambda x, slope: at_most(x, 0) * slope + at_least(x, 0)),
    elementwise.Cast: _exact(Value.to),
    elementwise.Narrow: _exact(Value.to),
    elementwise.CopySign: Function(lambda size, sign: size.copysign(sign), 2),
    elementwise.Reciprocal: Function(lambda x: 1 / x, 4),
    elementwise.Sqrt: Function(lambda x: x.apply("sqrt"), 6),
    elementwise.Floor: Function(lambda x: x.apply("floor")),
    elementwise.Ceil: Function(lambda x: x.apply("ceil")),
    elementwise.Round: Function(lambda x: x.apply("roundeven")),
    elementwise.Pow: Function(_power, 20),
    elementwise.Exp: Function(functions.exp, 20),
    elementwise.Log: Function(functions.log, 30),
    elementwise.Sin: Function(functions.sine, 40),
    elementwise.Cos: Function(lambda x: functions.sine(x, 0.5), 40),
    rare.Tan: Function(lambda x: functions.sine(x) / functions.sine(x, 0.5), 80),
    rare.Atan: Function(functions.atan, 20),
    rare.Asin: Function(lambda x: functions.atan(x / ((1 - x) * (1 + x)).apply("sqrt")), 32),
    rare.Acos: Function(lambda x: 2 * functions.atan(((1 - x) / (1 + x)).apply("sqrt")), 32),
    rare.Sinh: Function(functions.sinh, 40),
    rare.Cosh: Function(functions.cosh, 26),
    rare.Atanh: Function(_atanh, 45),
    rare.Log1p: Function(functions.log1p, 40),
    rare.Expm1: Function(functions.expm1, 40),
    rare.IsInf: Function(_is_infinite, 5),
    activations.Relu: _exact(lambda x: at_least(x, 0)),
    activations.Clamp: Function(clamp, 2),
    activations.LeakyRelu: Function(_leaky_relu, 3),
    activations.HardSigmoid: Function(lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), 3),
    activations.HardSwish: Function(lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1), 4),
    activations.Sigmoid: Function(functions.sigmoid, 20),
    activations.Tanh: Function(functions.tanh, 20),
    activations.Erf: Function(functions.erf, 30),
    activations.Gelu: Function(_gelu, 20),
    activations.Elu: Function(_elu, 20),
    activations.Softplus: Function(_softplus, 50),
    activations.Softsign: Function(lambda x: x / (1 + abs(x)), 6),
    activations.ThresholdedRelu: Function(lambda x, alpha: where(x > alpha, x, 0), 2),
    activations.ScaledTanh: Function(lambda x, alpha, beta: alpha * functions.tanh(beta * x), 22),
    activations.ScaleAndShift: Function(lambda x, alpha, beta: alpha * x + beta),
    quantisation.Quantise: Function(_quantise, 5),
    logic.Equal: _exact(Value.equals),
    logic.Less: _exact(operator.lt),
    logic.LessOrEqual: _exact(operator.le),
    logic.Greater: _exact(operator.gt),
    logic.GreaterOrEqual: _exact(operator.ge),
    logic.IsNaN: Function(lambda x: x.differs(x)),
    logic.And: _exact(operator.and_),
    logic.Or: _exact(operator.or_),
    logic.Xor: _exact(operator.xor),
    logic.Not: _exact(operator.invert),
    logic.Where: _exact(where),
}


def attributes(op: Operator) -> tuple[list[float], tuple[Hashable, ...]]:
    """Split an operator's attributes into numbers, which are a kernel's data, and the rest.

    The rest shape its code.
    """
    values = [getattr(op, name) for name in op.__struct_fields__]
    numbers = [value for value in values if not isinstance(value, str)]
    return numbers, tuple(value for value in values if isinstance(value, str))


def activate(op: Operator | None, x: Value) -> Value:
    """Apply an activation, with its numbers as constants of the code."""
    if op is None:
        return x
    numbers, others = attributes(op)
    operands: list[Any] = alike(x.to(FLOAT), *numbers)
    return FUNCTIONS[type(op)].apply(*operands, *others)
