"""Draws the formula that follows a kernel, and carries the bounds of the result through it.

Every operator here is monotonic, so it takes the bounds of its operand to those of its result. A
result that is rounded to an integer can therefore be checked as strictly as its head is known.
"""

import math

import numpy as np

from tests.workers.compute.native.support.drawing import EPSILON, Dynamic, Expected
from trilane.workers.compute.ir.graph import WORKSPACE, constant
from trilane.workers.compute.ops.arithmetic.activations import (
    Clamp,
    Elu,
    LeakyRelu,
    Relu,
    Sigmoid,
    Tanh,
)
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Cast, Max, Mul, Sub
from trilane.workers.compute.ops.arithmetic.logic import Greater
from trilane.workers.compute.ops.arithmetic.quantisation import Quantise
from trilane.workers.compute.shapes import TensorMeta

_COSTLY_ERROR = 8 * EPSILON
"""Of a transcendental function, as a share of its result: 4 for the kernel and 4 for numpy."""


def expect_with_epilogue(draw, head, error=None, oracle=None, *, columns=True):
    """Follow a node with a random formula, or with none. ``columns`` allows operands by column."""
    chain = _Chain(draw, draw.bounds(head, error, oracle), columns)
    finite = np.isfinite(chain.now.low).all() and np.isfinite(chain.now.high).all()
    if finite and draw.chance(0.75):
        chain.grow()
    # The compiler cannot tell that two sizes are equal if it has to work them out. And to it,
    # the operands of a single row have one element for each column.
    static = not any(isinstance(size, Dynamic) for size in chain.shape)
    draw.fuses = static and (columns or math.prod(chain.shape[:-1]) > 1)
    draw.expected.append(chain.now)


class _Chain:
    def __init__(self, draw, head, columns):
        self._draw, self.now = draw, head
        self.shape = draw.shape_of(head.value, head.low)
        self._operand_shapes = [(), self.shape, *[self.shape[-1:]] * columns]

    def grow(self):
        draw = self._draw
        if self.now.low.dtype != np.float32:
            if self.now.low.dtype == np.int32 and draw.chance():
                self._combine(Add(), lambda shape: draw.data(shape, np.int16).astype(np.int32))
            self._apply(Cast("float32"))
        self._scale_to(4)
        for _ in range(draw.number(0, 2)):
            self._combine(draw.choice([Add(), Sub(), Max()]), draw.data)
        if draw.chance():
            self._apply(draw.choice([Relu(), Clamp(-1.0, 3.0), LeakyRelu(0.25)]))
        elif draw.chance():
            self._apply(draw.choice([Sigmoid(), Tanh(), Elu()]), error=_COSTLY_ERROR)
        self._end(draw.choice([None, None, None, "uint8", "int8", "int16", "int32", "bool"]))

    def _end(self, dtype):
        if dtype == "bool":
            self._combine(Greater(), lambda shape: self._draw.data(shape) / 4)
        elif dtype == "int32":
            self._scale_to(1 << 20)
            self._apply(Cast(dtype))
        elif dtype:
            self._scale_to(np.iinfo(dtype).max * 2)
            self._apply(Quantise.saturating(np.dtype(dtype), self._draw.number(0, 100)))

    def _scale_to(self, size):
        """The factors are powers of two, so that a fused multiply-add rounds as numpy does."""
        largest = np.abs(self.now.high).max(initial=0) or 1
        unit = 2.0 ** np.clip(np.floor(np.log2(size / float(largest))), -40, 40)
        factors = np.float32([unit, unit / 2, -unit])
        self._combine(Mul(), lambda shape: self._draw.rng.choice(factors, shape))

    def _combine(self, op, make):
        shape = self._draw.choice(self._operand_shapes)
        array = np.asarray(make(tuple(map(int, shape))))
        self._apply(op, (self._draw.operand(shape, data=array), array))

    def _apply(self, op, *others, error=0):
        value = self._draw.emit(op, self.now.value, *(value for value, _ in others))
        fixed = [constant(array).meta for _, array in others]
        ends = [
            op.evaluate(WORKSPACE, [TensorMeta.of(end), *fixed], [end.shape], [value.dtype])[0]
            for end in (self.now.low, self.now.high)
        ]
        low, high = np.minimum(*ends), np.maximum(*ends)
        if error:
            low, high = low - abs(low) * np.float32(error), high + abs(high) * np.float32(error)
        self.now = Expected(value, np.asarray(low), np.asarray(high))
