"""Draws the sizes, tensors and nodes of a random graph, and notes what its results must be."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trilane.workers.compute.executor.runner import Runner
from trilane.workers.compute.ir.graph import IrGraph, Value, constant, make_node
from trilane.workers.compute.ir.lower import lower
from trilane.workers.compute.shapes import Unknown
from trilane.workers.compute.workspace import never_interrupt

EPSILON = 2.0**-24
"""The most that one float32 operation rounds by, as a share of its result."""
SPECIALS = np.float32([np.nan, np.inf, -np.inf])


class Dynamic(int):
    """A size that the compiler is not told."""

    def __new__(cls, size, unknown=None):
        self = super().__new__(cls, size)
        self.unknown = unknown or Unknown()
        return self


class Expected(NamedTuple):
    """Each element of a result lies between its two bounds, or is NaN where they are."""

    value: Value
    low: np.ndarray
    high: np.ndarray


class Draw:
    """One random graph in the making.

    Floats are small multiples of 1/8 unless a case gives others. Their sums of products are exact
    in any order, so most kernels have to give the very numbers that the reference does.
    """

    def __init__(self, seed, lanes):
        self.rng, self.lanes = np.random.default_rng(seed), lanes
        self.inputs, self.arrays, self.expected = {}, [], []
        self.patches: list[tuple[object, str, Callable]] = []
        """Attributes to replace while the graph is compiled."""
        self.fuses = False
        """Whether the compiler must leave no formula as a step of its own."""
        self._dynamic_share = self.choice([0, 0, 0.5, 1])

    def choice(self, options):
        options = list(options)
        return options[self.rng.integers(len(options))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def number(self, low, high):
        """Both ends are included."""
        return int(self.rng.integers(low, high + 1))

    def numbers(self, count, low, high):
        return tuple(self.number(low, high) for _ in range(count))

    def width(self, vectors=5):
        """A size along which vectors run: less than one, a few whole ones, or some and a tail."""
        whole = self.number(1, vectors) * self.lanes
        tailed = self.number(1, whole + self.lanes)
        return self.choice(
            [self.number(1, self.lanes), whole, whole + 1, whole - 1, tailed, tailed]
        )

    def dim(self, size):
        return Dynamic(size) if self.chance(self._dynamic_share) else size

    def dims(self, count, low, high):
        return tuple(map(self.dim, self.numbers(count, low, high)))

    def data(self, shape, dtype=np.float32):
        """Integers cover their type's range, and have its two ends often."""
        dtype, shape = np.dtype(dtype), tuple(map(int, shape))
        if dtype.kind == "f":
            return np.asarray(self.rng.integers(-24, 25, shape) / 8, dtype)
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.5)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        anything = self.rng.integers(low, high, shape, dtype, endpoint=True)
        return self.sprinkled(anything, np.array([low, high, 0], dtype), 0.3)

    def noise(self, shape, scale=1):
        """Floats with all their bits in use."""
        return np.asarray(self.rng.standard_normal(tuple(map(int, shape))) * scale, np.float32)

    def sprinkled(self, array, others=SPECIALS, share=0.02):
        chosen = self.rng.random(array.shape) < share
        return np.where(chosen, self.rng.choice(others, array.shape), array).astype(array.dtype)

    def input(self, shape, dtype=np.float32, data=None):
        array = self.data(shape, dtype) if data is None else np.asarray(data, order="C")
        value = Value(array.dtype, tuple(getattr(size, "unknown", size) for size in shape))
        self.inputs[f"x{len(self.inputs)}"] = value
        self.arrays.append(array)
        return value

    def constant(self, shape, dtype=np.float32, data=None):
        return constant(self.data(shape, dtype) if data is None else data)

    def operand(self, shape, dtype=np.float32, data=None):
        """An input, or by chance a constant if its shape allows."""
        fixed = not any(isinstance(size, Dynamic) for size in shape) and self.chance()
        return (self.constant if fixed else self.input)(shape, dtype, data)

    def emit(self, op, *operands):
        return make_node(op, operands).outputs[0]

    def shape_of(self, value, array):
        """The shape of a value's array, in which the sizes stay unknown that are in the value's."""
        pairs = zip(array.shape, value.shape, strict=True)
        return tuple(
            Dynamic(size, dim) if isinstance(dim, Unknown) else size for size, dim in pairs
        )

    def graph(self, values):
        return IrGraph(self.inputs, [(f"y{index}", value) for index, value in enumerate(values)])

    def reference(self, value):
        """What the numpy kernels give."""
        return np.array(Runner(lower(self.graph([value]))).run(self.arrays, never_interrupt)[0])

    def bounds(self, value, error=None, oracle=None):
        """The reference, give or take an absolute error. It must equal the oracle, if given."""
        middle = self.reference(value)
        if oracle is not None:
            np.testing.assert_array_equal(middle, oracle, "the reference itself is wrong")
            assert middle.shape == oracle.shape
        if error is None:
            return Expected(value, middle, middle)
        error = np.where(np.isfinite(middle), np.nan_to_num(error), 0)
        low, high = (np.asarray(middle + sign * error, middle.dtype) for sign in (-1, 1))
        return Expected(value, low, high)

    def expect(self, value, error=None, oracle=None):
        self.expected.append(self.bounds(value, error, oracle))
