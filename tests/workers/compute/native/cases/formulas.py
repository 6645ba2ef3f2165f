"""Formulas as steps of their own: each function in each of its types, and broadcasting."""

import numpy as np

from tests.workers.compute.native.cases.base import by_name, case
from tests.workers.compute.native.support.drawing import EPSILON, SPECIALS
from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.ir.graph import Value, constant, make_node
from trilane.workers.compute.native.kernels.terms import FUNCTIONS
from trilane.workers.compute.native.lowering.fusion import has_function
from trilane.workers.compute.ops.arithmetic import activations, elementwise, logic
from trilane.workers.compute.ops.arithmetic import functions as rare
from trilane.workers.compute.ops.arithmetic.elementwise import Cast, Narrow, Pow
from trilane.workers.compute.ops.arithmetic.quantisation import Quantise
from trilane.workers.compute.ops.base import ALL_TYPES

_TYPES = sorted(ALL_TYPES, key=str)
_VARIANTS = {
    activations.Clamp: [activations.Clamp(-0.5, 6.0)],
    activations.LeakyRelu: [activations.LeakyRelu(0.1), activations.LeakyRelu(0.0)],
    activations.Elu: [activations.Elu(0.7)],
    activations.Gelu: [activations.Gelu("none"), activations.Gelu("tanh")],
    rare.IsInf: [rare.IsInf(), rare.IsInf(0, 1), rare.IsInf(1, 0)],
    Narrow: [Narrow("float16")],
}
_ROUNDINGS = {
    **dict.fromkeys([elementwise.Exp, elementwise.Log, elementwise.Sin, elementwise.Cos], (8, 0)),
    **dict.fromkeys([activations.Sigmoid, activations.Tanh, activations.Erf], (8, 0)),
    **dict.fromkeys([activations.Elu, activations.Softplus, activations.ScaledTanh], (8, 0)),
    **dict.fromkeys([rare.Tan, rare.Atan, rare.Asin, rare.Acos, rare.Atanh], (12, 0)),
    **dict.fromkeys([rare.Sinh, rare.Cosh, rare.Log1p, rare.Expm1], (16, 0)),
    activations.HardSigmoid: (0, 1),
    activations.HardSwish: (2, 3),
    activations.Gelu: (4, 16),
}
"""How far the two may differ, in roundings of the result and in roundings of 1. The other functions
are exact. ``test_functions`` holds the kernels alone to closer bounds."""


def _elements(draw, shape, dtype):
    """Floats have ties, halves, numbers with all their bits, infinities and NaN."""
    data = draw.data(shape, dtype)
    if data.dtype.kind == "f":
        mixed = np.where(draw.data(shape, bool), data, draw.noise(shape, 3)).astype(dtype)
        return draw.sprinkled(mixed, np.float32([*SPECIALS, 0, -0.0]), 0.15)
    return draw.sprinkled(data, np.array([0, 1, 2]).astype(dtype), 0.2)


def _matrix_shape(draw):
    return *draw.dims(1, 2, 3), draw.dim(draw.width() + draw.lanes)


def _admits(op, dtypes):
    try:
        return has_function(make_node(op, [Value(dtype, (2,)) for dtype in dtypes]))
    except NotSupportedError:
        return False


@case("Map", 1, by_name(*(kind for kind in FUNCTIONS if kind not in (Cast, Pow, Quantise))))
def function(draw, kind):
    shape = _matrix_shape(draw)
    for op in _VARIANTS.get(kind) or [kind()]:
        for dtype in _TYPES if kind is not Narrow else [np.dtype(np.float32)]:
            count = draw.number(2, 3) if op.variadic else len(op.operands)
            dtypes = [min(op.operand(position).types or [dtype]) for position in range(count)]
            if not _admits(op, dtypes):
                continue
            y = draw.emit(op, *(draw.input(shape, data=_elements(draw, shape, t)) for t in dtypes))
            relative, absolute = _ROUNDINGS.get(kind, (0, 0))
            inexact = kind in _ROUNDINGS
            error = (abs(draw.reference(y)) * relative + absolute) * EPSILON if inexact else None
            draw.expect(y, error)


@case("Map", 1, {str(dtype): dtype for dtype in _TYPES})
def cast(draw, source):
    """A float that an integer type cannot hold may become any integer, so there are none."""
    shape = _matrix_shape(draw)
    for dtype in _TYPES:
        if dtype == source or not _admits(Cast(str(dtype)), [source]):
            continue
        data = _elements(draw, shape, source)
        if source.kind == "f" and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            wide = draw.rng.uniform(limits.min, limits.max, data.shape) * 0.999
            data = (wide / 2.0 ** draw.rng.integers(0, 2, data.shape) ** 8).astype(source)
            data[0] = draw.rng.uniform(-3 * (dtype.kind == "i"), 3, data.shape[1:])
        draw.expect(draw.emit(Cast(str(dtype)), draw.input(shape, data=data)))


@case("Map")
def quantisation(draw):
    """Halves round to the even number, and what is out of range saturates."""
    shape = _matrix_shape(draw)
    for dtype in map(np.dtype, ("int8", "uint8", "int16", "uint16")):
        op = Quantise.saturating(dtype, int(draw.data((), dtype)))
        halves = np.round(draw.rng.uniform(op.low - 30, op.high + 30, shape) * 4) / 4
        data = draw.sprinkled(np.float32(halves), np.float32([np.inf, -np.inf, 3e9, -3e9]), 0.1)
        draw.expect(draw.emit(op, draw.input(shape, data=data)))


@case("Map")
def power(draw):
    """Squaring doubles an error, and exp turns that of its operand into a share of its result."""
    shape = _matrix_shape(draw)
    for exponent in (0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 0.75, 1.7, -2.5, 65, 66):
        data = draw.sprinkled(draw.noise(shape), np.float32([*SPECIALS[:2], 0, 1, -1]), 0.1)
        data = np.copysign(np.clip(abs(data), 0.5, 2), data) if exponent > 64 else data
        y = draw.emit(Pow(), draw.input(shape, data=data), constant(exponent, np.float32))
        with np.errstate(all="ignore"):
            roundings = 6 + abs(exponent) * (1 + 4 * abs(np.log(abs(data))))
            draw.expect(y, roundings * EPSILON * abs(draw.reference(y)))


@case("Map", 8)
def broadcasting(draw):
    """Each operand lacks some axes. It may be that only a run tells which."""
    shape = [*draw.dims(draw.number(0, 3), 1, 5), draw.dim(draw.width())]
    if draw.chance(0.3):
        shape = [shape[axis] for axis in draw.rng.permutation(len(shape))]
    dtype = draw.choice(["float32", "float32", "int32", "uint8", "int64"])

    def operand(make=draw.operand, dtype=dtype):
        own = [draw.dim(1) if draw.chance(0.35) else size for size in shape]
        return make(own[draw.number(0, len(own)) * draw.chance(0.4) :], dtype)

    y = operand(draw.input)
    for _ in range(draw.number(1, 4)):
        op = draw.choice([elementwise.Add(), elementwise.Sub(), elementwise.Mul(), logic.Where()])
        condition = [operand(dtype=bool)] if isinstance(op, logic.Where) else []
        y = draw.emit(op, *condition, *draw.choice([list, reversed])([y, operand()]))
    draw.expect(y)


@case("Map", 2)
def constants_along_short_rows(draw):
    """As in the normalisation of a picture's channels."""
    shape, dtype = (*draw.dims(1, 1, 3), *draw.numbers(2, 1, 20)), draw.choice(["f4", "u1", "?"])
    y = draw.input(shape, dtype)
    for op in (logic.Xor(), logic.Or()) if dtype == "?" else (elementwise.Sub(), elementwise.Mul()):
        y = draw.emit(op, y, draw.constant(draw.choice([shape[2:], (1, 1, shape[2])]), dtype))
    draw.expect(y)


@case("Map")
def number_of_a_higher_rank(draw):
    """It becomes an argument of the kernel, and still adds axes to the result."""
    x = draw.input(draw.dims(draw.number(0, 2), 1, 9))
    draw.expect(draw.emit(elementwise.Sub(), x, draw.constant((1, 1, 1))))


@case("Map")
def long_formula(draw):
    """It has more operands than one call takes."""
    shape = _matrix_shape(draw)
    y = draw.input(shape)
    for _ in range(40):
        op = draw.choice([elementwise.Add(), elementwise.Sub()])
        y = draw.emit(op, y, draw.input(shape[draw.number(0, 1) :]))
    draw.expect(y)


@case("Map")
def dequantisation_with_two_readers(draw):
    """It is computed again in each reader's formula."""
    shape = _matrix_shape(draw)
    x = draw.emit(Cast("float32"), draw.input(shape, draw.choice(["int8", "uint8"])))
    for op in (elementwise.Sub(), elementwise.Mul()):
        x = draw.emit(op, x, draw.constant(()))
    for op in (elementwise.Add(), elementwise.Max()):
        draw.expect(draw.emit(op, x, draw.input(shape)))
