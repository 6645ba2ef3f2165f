"""Helpers for adding nodes to the IR, which the importers, the builder and the passes share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.ir.graph import Value, constant, make_node
from trilane.workers.compute.ops.arithmetic.elementwise import (
    Add,
    Cast,
    Elementwise,
    Mul,
    Narrow,
    Round,
)
from trilane.workers.compute.ops.arithmetic.quantisation import Quantise
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.ops.structure.movement import Shape, Slice, Transpose
from trilane.workers.compute.ops.structure.views import Reshape, Squeeze, Unsqueeze


def ints(values: ArrayLike) -> Value:
    return constant(values, np.int64)


def rank_of(*values: Value) -> int:
    """Return the first known rank among values that must all have the same one."""
    for value in values:
        if value.rank is not None:
            return value.rank
    raise NotSupportedError("an input of unknown rank")


def _wide(x: Value) -> Value | None:
    """Return the float32 value that ``x`` was narrowed from, if it was."""
    return x.node.inputs[0] if x.node and isinstance(x.node.op, Narrow) else None


@dataclass
class Emitter:
    """Makes the IR nodes that stand for one node of a model."""

    sources: Sequence[str]
    """The nodes of the model file in whose name it makes IR nodes."""

    def emit(self, op: Operator, *inputs: Value | None) -> Value:
        """Apply an operator as ``emit_all`` does, and return its first result."""
        return self.emit_all(op, inputs)[0]

    def emit_exactly(self, op: Operator, inputs: Sequence[Value | None]) -> Sequence[Value]:
        """Apply an operator as a single node, with no special treatment of float16."""
        return make_node(op, inputs, self.sources).outputs

    def emit_all(self, op: Operator, inputs: Sequence[Value | None]) -> Sequence[Value]:
        """Apply an operator, and return all its results.

        Arithmetic on float16 is done in float32. Its result is narrowed again, but later operators
        read the float32 value, so that it is rounded only once.
        """
        shared = [x for i, x in enumerate(inputs) if x and op.operand(i).types is None]
        half = [value for value in shared if value.dtype == np.float16]
        computes = isinstance(op, Elementwise) or np.dtype(np.float16) not in op.types
        if not half or isinstance(op, Cast) or not (computes or any(map(_wide, half))):
            return self.emit_exactly(op, inputs)
        wide = [self.cast(value, np.float32) if value in half else value for value in inputs]
        results = self.emit_all(op, wide)
        return [self.emit(Narrow("float16"), y) if y.dtype == np.float32 else y for y in results]

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        if dtype == np.float32 and (wide := _wide(x)):
            return wide
        return x if x.dtype == dtype else self.emit(Cast(str(np.dtype(dtype))), x)

    def times(self, x: Value, factor: ArrayLike) -> Value:
        return x if np.all(np.equal(factor, 1)) else self.emit(Mul(), x, constant(factor, x.dtype))

    def plus(self, x: Value, term: ArrayLike) -> Value:
        return self.emit(Add(), x, constant(term, x.dtype)) if np.any(term) else x

    def quantise(self, steps: Value, zero: Value) -> Value:
        """Round float32 steps, add the zero point, and saturate to its type."""
        if zero.dtype.kind not in "iu" or zero.dtype.itemsize > 2:
            raise NotSupportedError(f"type {zero.dtype} for the result")
        if zero.array is not None and not zero.rank:
            return self.emit(Quantise.saturating(zero.dtype, zero.array.item()), steps)
        shifted = self.emit(Add(), self.emit(Round(), steps), self.cast(zero, np.float32))
        return self.emit(Quantise.saturating(zero.dtype), shifted)

    def transpose(self, x: Value, *order: int) -> Value:
        return self.emit(Transpose(order), x)

    def reshape(self, x: Value, *sizes: int) -> Value:
        """Reshape to constant sizes, of which 0 keeps an axis and -1 takes what is left."""
        return self.emit(Reshape(), x, ints(sizes))

    def reshape_like(self, x: Value, model: Value) -> Value:
        return self.emit(Reshape(allowzero=1), x, self.emit(Shape(), model))

    def squeeze(self, x: Value, *axes: int) -> Value:
        return self.emit(Squeeze(), x, ints(axes))

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.emit(Unsqueeze(), x, ints(axes))

    def cut(self, x: Value, axis: int, start: int, end: int = 2**62) -> Value:
        """Slice one axis."""
        return self.emit(Slice(), x, ints([start]), ints([end]), ints([axis]))
