"""Recognises layer normalisation, GELU and attention, which exporters write as several nodes."""

from __future__ import annotations

import math

import numpy as np

from trilane.workers.compute.ir.graph import Node, Value, constant
from trilane.workers.compute.ops.arithmetic.activations import Erf, Gelu
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Div, Mul, Pow, Sqrt, Sub
from trilane.workers.compute.ops.arithmetic.logic import IsNaN, Where
from trilane.workers.compute.ops.arithmetic.normalisation import LayerNormalization, Softmax
from trilane.workers.compute.ops.arithmetic.reductions import ReduceMean
from trilane.workers.compute.ops.layers.attention import FusedAttention
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.passes.layout import transposed
from trilane.workers.compute.passes.rewrite import Site, either_order, operand, producer, scalar


class _NoMatchError(Exception):
    """The nodes do not fit the pattern."""


class _Match:
    """Walks back through a pattern, collecting its nodes. Each step raises if it does not fit."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self._nodes: set[Node] = set()

    def nodes(self) -> list[Node]:
        return sorted(self._nodes, key=lambda node: node.serial)

    def made_by(self, value: Value, kind: type) -> list[Value]:
        """Require that an operator of this kind makes a value, and return its operands."""
        node = producer(value, kind)
        if not node:
            raise _NoMatchError
        self._nodes.add(node)
        return [value for value in node.inputs if value]

    def with_scalar(self, value: Value, kind: type) -> tuple[Value, float]:
        """Match ``x ∘ c``, or ``c ∘ x`` if the operator commutes. Return x and the number c."""
        a, b = self.made_by(value, kind)
        for x, other in [(a, b), (b, a)] if kind in (Add, Mul) else [(a, b)]:
            if (number := scalar(other)) is not None and x.rank:
                return x, number
        raise _NoMatchError

    def scaled(self, value: Value) -> tuple[Value, float]:
        """Match ``x * c``, written as a product or a quotient. Return x and the number c."""
        if not producer(value, Div):
            return self.with_scalar(value, Mul)
        x, divisor = self.with_scalar(value, Div)
        _require(divisor)
        return x, 1 / divisor

    def unscaled(self, value: Value) -> tuple[Value, float]:
        """Match as ``scaled`` does, but give the factor 1 to a value that is no such product."""
        node = producer(value, Mul, Div)
        return self.scaled(value) if node and scalar(node.inputs[1]) else (value, 1)

    def mean_of_last_axis(self, value: Value) -> Value:
        """Match a mean over the last axis that keeps that axis, and return its operand."""
        x = self.made_by(value, ReduceMean)[0]
        assert value.node
        op = value.node.op
        assert isinstance(op, ReduceMean)
        _require(value.shape and op.keepdims)
        rank = x.meta.rank
        _require(op.reduced_axes(rank, value.node.operands()[1]) == (rank - 1,))
        return x


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatchError


def fuse_patterns(site: Site) -> Value | None:
    pattern = {Div: _normalisation, Mul: _gelu, MatMul: _attention}.get(type(site.op))
    if not pattern or site.result.dtype != np.float32 or not site.result.rank:
        return None
    try:
        return pattern(_Match(site))
    except _NoMatchError:
        return None


def _normalisation(match: _Match) -> Value:
    """Match ``d / sqrt(mean(d²) + ε)``, with ``d = x - mean(x)``.

    The scale and the bias are fused later.
    """
    centred, deviation = match.made_by(match.site.result, Div)
    x, mean = match.made_by(centred, Sub)
    _require(match.mean_of_last_axis(mean) is x)
    variance, epsilon = match.with_scalar(match.made_by(deviation, Sqrt)[0], Add)
    square = match.mean_of_last_axis(variance)
    if producer(square, Mul):
        _require(match.made_by(square, Mul) == [centred, centred])
    else:
        _require(match.with_scalar(square, Pow) == (centred, 2))
    op = LayerNormalization(epsilon=epsilon)
    return match.site.emit(op, x, constant([1], np.float32), fusing=match.nodes())


def _gelu(match: _Match) -> Value:
    """Match the product of ``x``, ``0.5`` and ``1 + erf(x / √2)``, in any order."""
    pairs = [pair for pair in either_order(match.site.node) if producer(pair[0], Mul)]
    _require(pairs)
    factors = [*match.made_by(pairs[0][0], Mul), pairs[0][1]]
    gates = list(filter(_adds_to_erf, factors))
    _require(gates)
    erf, one = match.with_scalar(gates[0], Add)
    x, scale = match.scaled(match.made_by(erf, Erf)[0])
    _require(one == 1 and math.isclose(scale, math.sqrt(0.5), rel_tol=2e-7))
    _require(x in factors and 0.5 in map(scalar, set(factors) - {x, gates[0]}))
    return match.site.emit(Gelu(), x, fusing=match.nodes())


def _adds_to_erf(value: Value) -> bool:
    node = producer(value, Add)
    return node is not None and any(producer(term, Erf) for term in node.inputs)


def _attention(match: _Match) -> Value:
    """Match ``softmax(q @ k * scale + mask) @ v`` over (batch, head, position, feature)."""
    site = match.site
    weights, nan_to_zero = site.operand(0), bool(site.sole_producer(site.operand(0), Where))
    if nan_to_zero:
        condition, zero, weights = match.made_by(weights, Where)
        _require(scalar(zero) == 0 and match.made_by(condition, IsNaN) == [weights])
    softmax = producer(weights, Softmax) if site.readers[weights] <= 1 + nan_to_zero else None
    if not softmax or softmax.op not in (Softmax(-1), Softmax(3)):
        raise _NoMatchError
    (scores,) = match.made_by(weights, Softmax)
    mask, scale = None, 1.0
    if producer(scores, Add):
        scores, mask = sorted(match.made_by(scores, Add), key=_is_product, reverse=True)
    if not producer(scores, MatMul):
        scores, scale = match.scaled(scores)
    q, k = match.made_by(scores, MatMul)
    v = site.operand(1)
    _require(q.rank == k.rank == v.rank == site.result.rank == 4)
    (q, q_scale), (k, k_scale) = map(match.unscaled, (q, k))
    q, v = (transposed(site, value, (0, 2, 1, 3)) for value in (q, v))
    k = transposed(site, k, (0, 3, 1, 2))
    op = FusedAttention(scale * q_scale * k_scale, nan_to_zero)
    return transposed(site, site.emit(op, q, k, v, mask, fusing=match.nodes()), (0, 2, 1, 3))


def _is_product(value: Value) -> bool:
    """Whether a value is a matrix product, scaled or not."""
    scaling = producer(value, Mul, Div)
    candidates = [operand(scaling, 0), operand(scaling, 1)] if scaling else [value]
    return any(producer(candidate, MatMul) for candidate in candidates)
