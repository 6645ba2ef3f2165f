"""Transcendental functions of float32 vectors, since generated code can call no library.

The polynomials are minimax fits. Each function is within a few units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from trilane.workers.compute.native.vector.values import (
    FLOAT,
    INT32,
    Value,
    at_least,
    at_most,
    clamp,
    where,
)
from trilane.workers.compute.ops.arithmetic import activations

polynomial: Callable[[Value, Sequence[float]], Value] = activations.polynomial

_EXP = 1, 1, 0.499992288, 0.166671163, 0.0418905508, 0.00831247785
_EXPM1 = 0.499999981, 0.166665432, 0.0416672018, 0.00836658044, 0.00138825102
_LOG = 2, 0.666667764, 0.399775415, 0.298717294
_SIN = 1, -0.166666596, 0.00833306625, -0.000198096028, 2.60578049e-06
_ATAN = (
    1,
    -0.333331527,
    0.199937728,
    -0.142110551,
    0.106660037,
    -0.0755221217,
    0.0432118343,
    -0.0163679108,
    0.00292068769,
)

_LN2_HIGH = 0.693359375
_ROUNDER = 1.5 * 2**23 + 127
"""Adding it rounds a float to a whole number n, and leaves the exponent of 2ⁿ in its low bits."""
_LEAST_EXPONENT = -87.3
"""Below this, the result of exp is subnormal."""


def _reduced(x: Value) -> tuple[Value, Value]:
    """Write x as n ln 2 + r with a small r. Give the bits of ``n + _ROUNDER``, and r."""
    rounded = x.multiply_add(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.multiply_add(_LN2_HIGH - math.log(2), n.multiply_add(-_LN2_HIGH, x))
    return rounded.bits_as(INT32), r


def _power_of_two(exponent_bits: Value) -> Value:
    return (exponent_bits << 23).bits_as(FLOAT)


def exp_nonpositive(x: Value) -> Value:
    """Compute exp(x) for x up to 0.

    A subnormal result becomes 0, since processors compute slowly with those.
    """
    bits, r = _reduced(x)
    return where(x < _LEAST_EXPONENT, 0, polynomial(r, _EXP) * _power_of_two(bits))


def exp(x: Value) -> Value:
    """Compute exp(x). The power of two is applied in halves, to overflow and underflow rightly."""
    bits, r = _reduced(clamp(x, -104, 89))
    half = (bits + 127) >> 1
    return polynomial(r, _EXP) * _power_of_two(half) * _power_of_two(bits + 127 - half)


def expm1_nonpositive(x: Value) -> Value:
    bits, r = _reduced(at_least(x, _LEAST_EXPONENT))
    scale = _power_of_two(bits)
    return (polynomial(r, _EXPM1) * (r * r) + r).multiply_add(scale, scale - 1)


def log(x: Value) -> Value:
    """Write x as 2ⁿ m with m near 1. Then log m is an odd series in (m - 1) / (m + 1)."""
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).bits_as(INT32)
    n = (bits - 0x3F3504F3) >> 23  # These are the bits of the root of 1/2.
    m = (bits - (n << 23)).bits_as(FLOAT)
    s, exponent = (m - 1) / (m + 1), where(subnormal, n - 23, n).to(FLOAT)
    finite = exponent * math.log(2) + s * polynomial(s * s, _LOG)
    ends = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), finite, ends)


def expm1(x: Value) -> Value:
    less = expm1_nonpositive(-abs(x))
    return where(x > 0, -less * exp(x), less)


def log1p(x: Value) -> Value:
    """Compute log(1 + x). The second term restores what adding 1 loses."""
    whole = x + 1
    return log(whole) + where((whole > 0) & (whole < math.inf), (x - (whole - 1)) / whole, 0)


def sinh(x: Value) -> Value:
    """The exponential is taken in halves, so that only a result that is too large overflows."""
    root = exp(abs(x) * 0.5)
    return (expm1_nonpositive(abs(x) * -2) * root * (root * 0.5)).copysign(x)


def cosh(x: Value) -> Value:
    root = exp(abs(x) * 0.5)
    half = root * (root * 0.5)
    return half + 0.25 / half


def atan(x: Value) -> Value:
    """Beyond 1, the angle is a quarter turn less that of the reciprocal."""
    steep = abs(x) > 1
    slope = where(steep, 1 / abs(x), abs(x))
    angle = slope * polynomial(slope * slope, _ATAN)
    return where(steep, math.pi / 2 - angle, angle).copysign(x)


def sigmoid(x: Value) -> Value:
    small = exp_nonpositive(-abs(x))
    return where(x < 0, small, 1) / (small + 1)


def tanh(x: Value) -> Value:
    less = expm1_nonpositive(abs(x) * -2)
    return (less / (less + 2)).copysign(x)


def erf(x: Value) -> Value:
    return tanh(x * polynomial(x * x, activations.ERF))


def gelu(x: Value) -> Value:
    """x Φ(x) = max(x, 0) - |x| tail(|x|)"""
    size = at_most(abs(x), activations.TAIL_END)
    inverse = polynomial(size, activations.TAIL)
    for _ in range(activations.TAIL_SQUARINGS):
        inverse *= inverse
    return at_least(x, 0) - size / inverse


def gelu_by_tanh(x: Value) -> Value:
    """(1 + tanh y) / 2 is the sigmoid of 2y."""
    return x * sigmoid(x * polynomial(x * x, [2 * c for c in activations.GELU_TANH]))


def sine(x: Value, half_turns: float = 0) -> Value:
    """sin(x + π half_turns). Whole half turns are taken off in float64, exactly up to 10¹⁵."""
    wide = x.to("float64")
    n = wide.multiply_add(1 / math.pi, half_turns).apply("roundeven")
    taken = n - half_turns
    r = taken.multiply_add(-math.sin(math.pi), taken.multiply_add(-math.pi, wide)).to(FLOAT)
    r = clamp(r, -2, 2)
    odd = ((n * 0.5).apply("floor") * 2 - n).to(FLOAT) < 0
    return where(odd, -r, r) * polynomial(r * r, _SIN)
