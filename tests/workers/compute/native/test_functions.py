"""The transcendental functions against float64, over the whole range of float32."""

import math
from functools import cache

import numpy as np
import pytest

from tests.workers.compute.native.support.checking import SEED_FACTOR, compile_draw, new_draw
from tests.workers.compute.native.support.drawing import EPSILON, SPECIALS
from tests.workers.compute.native.support.guarded import run_guarded
from tests.workers.compute.native.support.machines import FLOAT_MACHINES, named
from tests.workers.compute.native.support.region import SIDES
from trilane.workers.compute.ir.graph import constant
from trilane.workers.compute.ops.arithmetic import functions as rare
from trilane.workers.compute.ops.arithmetic.activations import (
    Elu,
    Erf,
    Gelu,
    Sigmoid,
    Softplus,
    Tanh,
)
from trilane.workers.compute.ops.arithmetic.elementwise import Cos, Exp, Log, Pow, Sin

pytestmark = pytest.mark.parametrize("machine", named(FLOAT_MACHINES))

_LIMITS = np.finfo(np.float32)
_FLUSHED = 1.04 * float(_LIMITS.tiny)
"""Functions that are built on the fast exponential give 0 in place of anything smaller."""
_LARGEST_ANGLE = 1e15


@cache
def _numbers():
    """Every exponent, subnormal ones too; the ranges in which the functions bend; and the edges."""
    count, rng = 8000 * min(SEED_FACTOR, 100), np.random.default_rng(0)
    anything = rng.integers(0, 0x7F80_0000, 2 * count, np.uint32).view(np.float32)
    bending = [rng.uniform(0, end, count) for end in (2, 10, 110)]
    edges = [0, 1, 0.5**0.5, 2**0.5, 87.3, 87.33655, 88.72284, 103.27893, 103.97208]
    edges = np.float32([*edges, _LIMITS.tiny, *(np.arange(1, 200) * math.pi / 2)])
    near = np.nextafter(edges, np.float32([[0], [np.inf]])).ravel()
    sizes = np.concatenate([anything, *bending, edges, near, [_LIMITS.max]], dtype=np.float32)
    return np.concatenate([sizes, -sizes, SPECIALS])


def _compute(machine, op, x, *others):
    draw = new_draw(machine)
    draw.expect(draw.emit(op, draw.input(x.shape, data=x), *others))
    return run_guarded(compile_draw(draw, machine.target)[0], [x], machine, SIDES[0])[0][0]


def _assert_accurate(x, result, exact, ulps, absolute=0):
    """An infinity counts as the next number after the largest."""
    np.testing.assert_array_equal(x[np.isnan(result) != np.isnan(exact)], [], "NaN is wrong at")
    finite, wanted = (np.clip(y.astype(np.float64), -(2.0**128), 2.0**128) for y in (result, exact))
    unit = 2.0 ** (np.frexp(np.maximum(abs(wanted), float(_LIMITS.tiny)))[1] - 24.0)
    excess = np.nan_to_num((abs(finite - wanted) - absolute) / unit / ulps)
    excess[np.isinf(exact) & (result != exact)] = np.inf
    worst = excess.argmax()
    assert excess[worst] <= 1, (
        f"at {x[worst]!r} it is {result[worst]!r} for {exact[worst]!r}, "
        f"which is {excess[worst]:.2f} times the error allowed"
    )


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


_FUNCTIONS = {
    "exp": (Exp(), np.exp, 3),
    "log": (Log(), np.log, 3),
    "sigmoid": (Sigmoid(), _sigmoid, 4, _FLUSHED),
    "tanh": (Tanh(), np.tanh, 3),
    "erf": (Erf(), np.vectorize(math.erf), 5),
    "elu": (Elu(), lambda x: np.where(x > 0, x, np.expm1(x)), 2),
    "softplus": (Softplus(), lambda x: np.logaddexp(0, x), 5, _FLUSHED),
    "atan": (rare.Atan(), np.arctan, 3),
    "asin": (rare.Asin(), np.arcsin, 4),
    "acos": (rare.Acos(), np.arccos, 4),
    "sinh": (rare.Sinh(), np.sinh, 7),
    "cosh": (rare.Cosh(), np.cosh, 7),
    "atanh": (rare.Atanh(), np.arctanh, 4),
    "log1p": (rare.Log1p(), np.log1p, 4),
    "expm1": (rare.Expm1(), np.expm1, 5),
}
"""The operator, its definition, the units in the last place allowed, and any absolute error."""


@pytest.mark.parametrize("name", _FUNCTIONS)
@np.errstate(all="ignore")
def test_function_is_within_a_few_units_in_the_last_place(machine, name):
    (op, define, *allowed), x = _FUNCTIONS[name], _numbers()
    _assert_accurate(x, _compute(machine, op, x), define(x.astype(np.float64)), *allowed)


@pytest.mark.parametrize(("op", "define"), [(Sin(), np.sin), (Cos(), np.cos)], ids=["sin", "cos"])
@np.errstate(all="ignore")
def test_sine_is_accurate_up_to_huge_angles_and_bounded_beyond(machine, op, define):
    x = _numbers()
    result, beyond = _compute(machine, op, x), np.isfinite(x) & (abs(x) > _LARGEST_ANGLE)
    within = x[~beyond].astype(np.float64)
    # Near the limit, the number of half turns is rounded so coarsely that a longer rest remains.
    ulps = np.where(abs(within) < _LARGEST_ANGLE / 100, 3, 8)
    _assert_accurate(within, result[~beyond], define(within), ulps)
    assert abs(result[beyond]).max() <= 1 + _LIMITS.eps


@np.errstate(all="ignore")
def test_gelu_has_a_small_absolute_error(machine):
    """The tail is fitted to within 2e-7, and its 32nd power multiplies the rounding errors."""
    x = _numbers()
    size = np.minimum(abs(x.astype(np.float64)), 40)
    tail = size * np.vectorize(math.erfc)(size / 2**0.5) / 2
    absolute = 2e-7 * np.minimum(size, 1) + 3 * 32 * EPSILON * tail
    _assert_accurate(x, _compute(machine, Gelu(), x), np.maximum(x, 0) - tail, 1, absolute)


@np.errstate(all="ignore")
def test_gelu_by_tanh_loses_only_what_rounding_its_exponent_does(machine):
    """At minus infinity the reference gives NaN too, so that is left out."""
    x = _numbers()[_numbers() != -np.inf]
    wide = x.astype(np.float64)
    exponent = 2 * math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)
    result, ulps = _compute(machine, Gelu("tanh"), x), 4 + 3 * np.clip(-exponent, 0, 100)
    _assert_accurate(x, result, wide * _sigmoid(exponent), ulps, 11 * _FLUSHED)


@pytest.mark.parametrize("exponent", [2, 3, -1, -2, 0.5, -0.5, 0.75, 1.5, -2.25, 67])
@np.errstate(all="ignore")
def test_power_loses_only_what_rounding_its_logarithm_does(machine, exponent):
    """A negative power is the reciprocal of one that may have overflowed, or lost bits below."""
    x = _numbers()
    result = _compute(machine, Pow(), x, constant(exponent, np.float32))
    exact = x.astype(np.float64) ** np.full(x.shape, float(exponent))
    by_logarithm = exponent in (1.5, -2.25, 67)
    ulps = 4 + by_logarithm * 4 * np.nan_to_num(abs(np.log(abs(exact))), posinf=0)
    _assert_accurate(x, result, exact, ulps, _FLUSHED * (exponent < 0))
