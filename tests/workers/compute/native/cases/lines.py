"""Reductions, searches, softmax and normalisation, along contiguous and strided lines."""

import numpy as np

from tests.workers.compute.native.cases.base import case
from tests.workers.compute.native.support.drawing import EPSILON, SPECIALS
from tests.workers.compute.native.support.epilogues import expect_with_epilogue
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ops.arithmetic.normalisation import (
    LayerNormalization,
    LogSoftmax,
    RMSNormalization,
    Softmax,
)
from trilane.workers.compute.ops.arithmetic.ranking import ArgMax, ArgMin
from trilane.workers.compute.ops.arithmetic.reductions import (
    ReduceMax,
    ReduceMean,
    ReduceMin,
    ReduceSum,
)

_REDUCTIONS = ReduceSum, ReduceMean, ReduceMax, ReduceMin


def _both_ways(*kinds):
    ways = {"contiguous": True, "strided": False}
    return {f"{kind.__name__}-{way}": (kind, ways[way]) for kind in kinds for way in ways}


def _lines(draw, contiguous):
    """Give a shape, and the axis along which its lines run."""
    outer = draw.dims(draw.number(0, 2), 1, 4)
    if contiguous:
        return (*outer, draw.dim(draw.width(10))), len(outer)
    inner = *draw.dims(draw.number(0, 1), 1, 3), draw.dim(max(draw.width(9), 2))
    return (*outer, *draw.dims(1, 1, 30), *inner), len(outer)


def _rarely_special(draw, shape, size, specials=SPECIALS):
    """In some draws, about half the lines have a NaN or an infinity."""
    return draw.sprinkled(draw.data(shape), specials, draw.chance(0.3) * 0.7 / size)


def _error(draw, y):
    """The sums are exact, and a mean rounds once or twice."""
    return 2 * EPSILON * abs(draw.reference(y)) if type(y.node.op) is ReduceMean else None


@case("Reducing", 1, _both_ways(*_REDUCTIONS))
def reduction(draw, form):
    (shape, axis), op = _lines(draw, form[1]), form[0](keepdims=draw.number(0, 1))
    x = draw.input(shape, data=_rarely_special(draw, shape, shape[axis]))
    y = draw.emit(op, x, ints(range(draw.number(max(axis - 1, 0), axis), axis + 1)))
    expect_with_epilogue(draw, y, _error(draw, y), columns=False)


@case("Reducing", 2)
def reduction_of_any_axes(draw):
    """They may be apart, and they may be empty."""
    axes, least = draw.rng.permutation(4)[: draw.number(1, 4)], draw.choice([0, 1, 1, 1])
    shape = [draw.dim(draw.number(least if axis in axes else 1, 6)) for axis in range(4)]
    op = draw.choice([ReduceSum, ReduceMax, ReduceMin])(keepdims=draw.number(0, 1))
    draw.expect(draw.emit(op, draw.input(shape), ints(axes)))


@case("Reducing", 1, {"contiguous": (140_000, 300_000, 1), "strided": (2049, 7000, 9)})
def reduction_of_long_lines(draw, sizes):
    """These are reduced piece by piece."""
    shape = 2, draw.dim(draw.number(*sizes[:2])), sizes[2]
    data = draw.data(shape)
    data[0, -1], data[1, draw.number(0, shape[1] - 1)] = 5, -5
    y = draw.emit(draw.choice(_REDUCTIONS)(), draw.input(shape, data=data), ints([1]))
    expect_with_epilogue(draw, y, _error(draw, y), columns=False)


@case("Reducing", 1, _both_ways(ArgMax, ArgMin))
def search(draw, form):
    """There are few distinct elements, so most lines have ties."""
    (shape, axis), dtype = _lines(draw, form[1]), draw.choice(["float32"] * 2 + ["int8", "uint8"])
    data = _rarely_special(draw, shape, shape[axis]) if dtype == "float32" else None
    op = form[0](axis, keepdims=draw.number(0, 1), select_last_index=draw.number(0, 1))
    expect_with_epilogue(draw, draw.emit(op, draw.input(shape, dtype, data)), columns=False)


@case("Reducing")
def search_of_long_lines(draw):
    """The best byte lies near the end, where its place needs 16 bits or 17."""
    for size in (2**16, 2**16 + 1):
        kind, best = draw.choice([(ArgMax, 127), (ArgMin, -128)])
        data = draw.data((2, size), np.int8) // 2
        data[0, -1] = data[1, -2:] = best
        op = kind(1, select_last_index=draw.number(0, 1))
        draw.expect(draw.emit(op, draw.input((2, size), data=data)))


@case("Rescaling", 1, _both_ways(Softmax, LogSoftmax))
def softmax(draw, form):
    """Some lines lie so far from 0 that exp overflows unless their largest element is taken off."""
    kind, contiguous = form
    shape, axis = _lines(draw, contiguous)
    data = _rarely_special(draw, shape, shape[axis], np.float32([-np.inf] * 3 + [np.inf, np.nan]))
    data = data * draw.choice([1, 1, 8, 64]) + draw.choice([0, 0, 1000, -1000])
    y = draw.emit(kind(axis), draw.input(shape, data=data))
    # Each exponential is within 3 roundings in both, and a sum's errors grow as a random walk.
    error = (10 + 2 * shape[axis] ** 0.5) * EPSILON * abs(draw.reference(y))
    flushed = shape[axis] * 2.0**-125
    expect_with_epilogue(draw, y, error + flushed, columns=contiguous)


@case("Rescaling", 3)
def layer_normalisation(draw):
    """A mean far from 0 shows that the variance is taken about it."""
    shape, last = _lines(draw, contiguous=True)
    axis, data = draw.number(max(last - 1, 0), last), draw.data(shape) + draw.choice([0, 100])
    x, op = draw.input(shape, data=data), LayerNormalization(axis, draw.choice([1e-5, 0.5]))
    bare = draw.emit(op, x, draw.constant((), data=np.float32([1])))
    axes = tuple(range(axis, len(shape)))
    spread = np.sqrt(data.var(axes, keepdims=True) + op.epsilon)
    roundings = 2 * abs(data).max() / spread + (6 + data.size**0.25) * abs(draw.reference(bare))
    if draw.chance():
        expect_with_epilogue(draw, bare, roundings * EPSILON, columns=axis == last)
        return
    scale, bias = (draw.operand(shape[axis:]) for _ in range(2))
    y = draw.emit(op, x, scale, bias)
    draw.expect(y, (roundings * abs(draw.reference(scale)) + 2 * abs(draw.reference(y))) * EPSILON)


@case("Rescaling", 2)
def root_mean_square_normalisation(draw):
    shape, last = _lines(draw, contiguous=True)
    op, one = RMSNormalization(last, 1e-5), draw.constant((), data=np.float32([1]))
    y = draw.emit(op, draw.input(shape, data=draw.data(shape) + 2), one)
    expect_with_epilogue(draw, y, 6 * abs(draw.reference(y)) * EPSILON)
