"""Operators that combine tensors, broadcasting as numpy does, and those that reduce axes."""

from __future__ import annotations

from typing import Literal

from trilane.workers.compute.builder import lowering
from trilane.workers.compute.builder.lowering import Activation, Form, QuantOption, Rounding, stored
from trilane.workers.compute.builder.recorder import OperatorFamily
from trilane.workers.compute.builder.registry import operator
from trilane.workers.compute.builder.tensor import Indices, IrTensor, Operand, Tensor
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ops.arithmetic import elementwise, logic, reductions
from trilane.workers.compute.ops.arithmetic.ranking import ArgMax, ArgMin
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.ops.structure.views import Reshape
from trilane.workers.compute.shapes import OperandError


class ArithmeticOperators(OperatorFamily):
    """The methods of ``Graph`` for arithmetic, comparisons, products and reductions."""

    def _alike(
        self, op: Operator, a: Operand, b: Operand, form: Form, activation: Activation = None
    ) -> Tensor:
        """Apply an operator that commutes with scaling both its operands, as addition does."""
        operands = (self._lower.real(x, form.unit, form) for x in (a, b))
        rounding = Rounding.of_sum(a, b, form) if form.quant else None
        return self._lower.finish(self._lower.emit(op, *operands), form, activation, rounding)

    def _combine(
        self, op: Operator, a: Operand, b: Operand, form: Form, activation: Activation = None
    ) -> Tensor:
        """Apply an operator to the real values of both operands, and then scale its result."""
        y = self._lower.emit(op, *(self._lower.real(x, 1, form) for x in (a, b)))
        is_product = isinstance(op, elementwise.Mul) and lowering.tensor(b).quant
        rounding = Rounding.twice(a, b, form) if is_product else None
        return self._lower.finish(self._lower.times(y, 1 / form.unit), form, activation, rounding)

    @operator(13)
    def add(
        self, a: Operand, b: Operand, *, activation: Activation = None, quant: QuantOption = None
    ) -> Tensor:
        """a + b"""
        return self._alike(elementwise.Add(), a, b, Form.like(_lead(a, b), quant), activation)

    @operator(102)
    def sub(
        self, a: Operand, b: Operand, *, activation: Activation = None, quant: QuantOption = None
    ) -> Tensor:
        """a - b"""
        return self._alike(elementwise.Sub(), a, b, Form.like(_lead(a, b), quant), activation)

    @operator(16)
    def mul(
        self, a: Operand, b: Operand, *, activation: Activation = None, quant: QuantOption = None
    ) -> Tensor:
        """a * b"""
        return self._combine(elementwise.Mul(), a, b, Form.like(_lead(a, b), quant), activation)

    @operator(103)
    def div(
        self, a: Operand, b: Operand, *, activation: Activation = None, quant: QuantOption = None
    ) -> Tensor:
        """a / b. Integers round towards zero."""
        return self._combine(elementwise.Div(), a, b, Form.like(_lead(a, b), quant), activation)

    @operator(104)
    def pow(self, a: Operand, b: Operand, *, quant: QuantOption = None) -> Tensor:
        """a to the power of b."""
        return self._combine(elementwise.Pow(), a, b, Form.like(_lead(a, b), quant))

    @operator(105)
    def maximum(self, a: Operand, b: Operand, *, quant: QuantOption = None) -> Tensor:
        """The greater of a and b, element by element."""
        return self._alike(elementwise.Max(), a, b, Form.keeping(_lead(a, b), quant))

    @operator(106)
    def minimum(self, a: Operand, b: Operand, *, quant: QuantOption = None) -> Tensor:
        """The lesser of a and b, element by element."""
        return self._alike(elementwise.Min(), a, b, Form.keeping(_lead(a, b), quant))

    @operator(107)
    def prelu(self, x: Operand, slope: Operand, *, quant: QuantOption = None) -> Tensor:
        """x where it is positive, and elsewhere slope * x."""
        return self._combine(elementwise.PRelu(), x, slope, Form.like(x, quant))

    @operator(108)
    def compare(
        self, a: Operand, relation: Literal["<", "<=", "==", "!=", ">=", ">"], b: Operand
    ) -> Tensor:
        """Whether a stands in this relation to b, element by element, as bool."""
        ops = {
            "<": logic.Less,
            "<=": logic.LessOrEqual,
            ">=": logic.GreaterOrEqual,
            ">": logic.Greater,
        }
        lower = self._lower
        y = lower.emit(ops.get(relation, logic.Equal)(), lower.real(a), lower.real(b))
        return IrTensor(lower.emit(logic.Not(), y) if relation == "!=" else y)

    @operator(109)
    def where(
        self, condition: Indices, a: Operand, b: Operand, *, quant: QuantOption = None
    ) -> Tensor:
        """a where the condition holds, and elsewhere b."""
        lower, form = self._lower, Form.keeping(_lead(a, b), quant)
        choices = (lower.real(x, form.unit, form) for x in (a, b))
        return lower.finish(lower.emit(logic.Where(), stored(condition), *choices), form)

    @operator(14)
    def fully_connected(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        *,
        keep_axes: bool = False,
        activation: Activation = None,
        quant: QuantOption = None,
    ) -> Tensor:
        """x @ weights.T + bias. Without ``keep_axes``, x is first reshaped to a matrix."""
        lower, form, shape = self._lower, Form.like(x, quant), lowering.tensor(weights).shape
        if shape is None or len(shape) != 2 or not shape[1]:
            raise OperandError(f"needs weights of shape (units, a known length), got {shape}")
        rows = x if keep_axes else lower.moved(Reshape(), x, ints([-1, shape[1]]))
        y = lower.product(MatMul(), (rows, weights, bias), (1, 0), form)
        return lower.finish(y, form, activation)

    @operator(110)
    def matmul(self, a: Operand, b: Operand, *, quant: QuantOption = None) -> Tensor:
        """a @ b, for matrices or stacks of them."""
        form = Form.like(_lead(a, b), quant)
        if form.quant is None:
            return self._combine(MatMul(), a, b, form)
        if stored(b).rank == 2:
            y = self._lower.product(MatMul(), (a, b, None), (0, 1), form)
            return self._lower.finish(y, form)
        left, right, _ = self._lower.affine(a, b, None, form, filters=-1)
        return self._lower.finish(self._lower.emit(MatMul(), left, right), form)

    def _reduce(
        self, kind: type[reductions.Reduction], x: Operand, axes: Indices, keep: bool, form: Form
    ) -> Tensor:
        lower, op = self._lower, kind(keepdims=1 if keep else 0, noop_with_empty_axes=1)
        # Of these, only a product does not commute with scaling.
        apply = lower.on_real if kind is reductions.ReduceProd else lower.on_steps
        return apply(lambda values: lower.emit(op, values, stored(axes)), x, form)

    @operator(111)
    def mean(
        self, x: Operand, axes: Indices, *, keep_axes: bool = False, quant: QuantOption = None
    ) -> Tensor:
        """The mean over these axes."""
        return self._reduce(reductions.ReduceMean, x, axes, keep_axes, Form.keeping(x, quant))

    @operator(112)
    def sum(
        self, x: Operand, axes: Indices, *, keep_axes: bool = False, quant: QuantOption = None
    ) -> Tensor:
        """The sum over these axes."""
        return self._reduce(reductions.ReduceSum, x, axes, keep_axes, Form.like(x, quant))

    @operator(113)
    def max(
        self, x: Operand, axes: Indices, *, keep_axes: bool = False, quant: QuantOption = None
    ) -> Tensor:
        """The maximum over these axes."""
        return self._reduce(reductions.ReduceMax, x, axes, keep_axes, Form.keeping(x, quant))

    @operator(114)
    def min(
        self, x: Operand, axes: Indices, *, keep_axes: bool = False, quant: QuantOption = None
    ) -> Tensor:
        """The minimum over these axes."""
        return self._reduce(reductions.ReduceMin, x, axes, keep_axes, Form.keeping(x, quant))

    @operator(115)
    def prod(
        self, x: Operand, axes: Indices, *, keep_axes: bool = False, quant: QuantOption = None
    ) -> Tensor:
        """The product over these axes."""
        return self._reduce(reductions.ReduceProd, x, axes, keep_axes, Form.like(x, quant))

    @operator(116)
    def arg_max(self, x: Operand, axis: int = -1) -> Tensor:
        """The index of the first maximum along an axis, as int64."""
        return IrTensor(self._lower.emit(ArgMax(axis, keepdims=0), self._lower.ordered(x)))

    @operator(117)
    def arg_min(self, x: Operand, axis: int = -1) -> Tensor:
        """The index of the first minimum along an axis, as int64."""
        return IrTensor(self._lower.emit(ArgMin(axis, keepdims=0), self._lower.ordered(x)))


def _lead(a: Operand, b: Operand) -> Operand:
    """Choose the operand whose form the result takes: ``a``, unless only ``a`` is a constant."""
    return b if stored(a).array is not None and stored(b).array is None else a
