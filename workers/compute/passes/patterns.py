"""Recognises normalisations and GELU, which exporters write as several nodes."""

from __future__ import annotations

import math

import numpy as np

from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.activations import Erf, Gelu
from trilane.workers.compute.ops.arithmetic.elementwise import (
    Add,
    Div,
    Mul,
    Pow,
    Reciprocal,
    Sqrt,
    Sub,
)
from trilane.workers.compute.ops.arithmetic.normalisation import (
    LayerNormalization,
    RMSNormalization,
)
from trilane.workers.compute.ops.arithmetic.reductions import ReduceMean
from trilane.workers.compute.passes.matching import Match, NoMatchError, require, rule_for
from trilane.workers.compute.passes.rewrite import either_order, producer, scalar


def _normalisation(match: Match) -> Value:
    """Match ``x / sqrt(mean(x²) + ε)``, where ``x`` may be ``y - mean(y)``.

    The scale and the bias are fused later.
    """
    x, deviation = _quotient(match)
    variance, epsilon = match.with_scalar(match.made_by(deviation, Sqrt)[0], Add)
    square = match.mean_of_last_axis(variance)
    if producer(square, Mul):
        require(match.made_by(square, Mul) == [x, x])
    else:
        require(match.with_scalar(square, Pow) == (x, 2))
    op: LayerNormalization = RMSNormalization(epsilon=epsilon)
    if (difference := producer(x, Sub)) and producer(difference.inputs[1], ReduceMean):
        x, mean = match.made_by(x, Sub)
        require(match.mean_of_last_axis(mean) is x)
        op = LayerNormalization(epsilon=epsilon)
    return match.site.emit(op, x, constant([1], np.float32), fusing=match.nodes())


def _quotient(match: Match) -> list[Value]:
    """Match ``a / b``, or ``a`` times the reciprocal of ``b``. Return a and b."""
    if isinstance(match.site.op, Div):
        return match.made_by(match.site.result, Div)
    for a, inverse in either_order(match.site.node):
        if (node := producer(inverse, Div)) and scalar(node.inputs[0]) == 1:
            return [a, match.made_by(inverse, Div)[1]]
        if producer(inverse, Reciprocal):
            return [a, *match.made_by(inverse, Reciprocal)]
    raise NoMatchError


def _gelu(match: Match) -> Value:
    """Match the product of ``x``, ``0.5`` and ``1 + erf(x / √2)``, in any order."""
    pairs = [pair for pair in either_order(match.site.node) if producer(pair[0], Mul)]
    require(pairs)
    factors = [*match.made_by(pairs[0][0], Mul), pairs[0][1]]
    gates = list(filter(_adds_to_erf, factors))
    require(gates)
    erf, one = match.with_scalar(gates[0], Add)
    x, scale = match.scaled(match.made_by(erf, Erf)[0])
    require(one == 1 and math.isclose(scale, math.sqrt(0.5), rel_tol=2e-7))
    require(x in factors and 0.5 in map(scalar, set(factors) - {x, gates[0]}))
    return match.site.emit(Gelu(), x, fusing=match.nodes())


def _adds_to_erf(value: Value) -> bool:
    node = producer(value, Add)
    return node is not None and any(producer(term, Erf) for term in node.inputs)


fuse_patterns = rule_for((Div, _normalisation), (Mul, _normalisation), (Mul, _gelu))
