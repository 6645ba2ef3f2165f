"""Helps a rule to recognise a pattern of several nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from trilane.workers.compute.ir.graph import Node, Value
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Div, Mul
from trilane.workers.compute.ops.arithmetic.reductions import ReduceMean
from trilane.workers.compute.passes.rewrite import Rule, Site, producer, scalar


class NoMatchError(Exception):
    """The nodes do not fit the pattern."""


class Match:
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
            raise NoMatchError
        self._nodes.add(node)
        return [value for value in node.inputs if value]

    def with_scalar(self, value: Value, kind: type) -> tuple[Value, float]:
        """Match ``x ∘ c``, or ``c ∘ x`` if the operator commutes. Return x and the number c."""
        a, b = self.made_by(value, kind)
        for x, other in [(a, b), (b, a)] if kind in (Add, Mul) else [(a, b)]:
            if (number := scalar(other)) is not None and x.rank:
                return x, number
        raise NoMatchError

    def scaled(self, value: Value) -> tuple[Value, float]:
        """Match ``x * c``, written as a product or a quotient. Return x and the number c."""
        if not producer(value, Div):
            return self.with_scalar(value, Mul)
        x, divisor = self.with_scalar(value, Div)
        require(divisor)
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
        require(value.shape and op.keepdims)
        rank = x.meta.rank
        require(op.reduced_axes(rank, value.node.operands()[1]) == (rank - 1,))
        return x


def require(condition: object) -> None:
    if not condition:
        raise NoMatchError


def rule_for(*patterns: tuple[type, Callable[[Match], Value]]) -> Rule:
    """Make a rule that tries, on a float32 node, each pattern that ends in its operator."""

    def rule(site: Site) -> Value | None:
        if site.result.dtype != np.float32 or not site.result.rank:
            return None
        for last, pattern in patterns:
            if type(site.op) is last:
                with contextlib.suppress(NoMatchError):
                    return pattern(Match(site))
        return None

    return rule
