"""Kernels for reductions, softmax and normalisation, which work on the lines of a tensor.

A line is the elements along one axis, at one place on all the other axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec

from trilane.workers.compute.native.kernels.base import Kernel, kernel
from trilane.workers.compute.native.kernels.formula import PLAIN, Formula, finish
from trilane.workers.compute.native.vector.control import Extent, loop
from trilane.workers.compute.native.vector.functions import exp_nonpositive, log1p
from trilane.workers.compute.native.vector.memory import Pointer, Span, argument, pointer
from trilane.workers.compute.native.vector.values import (
    FLOAT,
    INT32,
    Index,
    Value,
    alike,
    at_least,
    at_most,
    constant,
    maximum,
    minimum,
    vector_of,
    where,
)
from trilane.workers.compute.workspace import DType

KEYED_PLACES = 1 << 16
"""The longest line of bytes whose places fit beside their elements in one 32-bit key."""
_P = ParamSpec("_P")


class Lines(NamedTuple):
    """A tensor is seen as (outer, size, inner), with its lines along the middle axis.

    If the lines are contiguous, vectors run along them, and ``extent`` is their size. Otherwise
    each lane has a line of its own, and ``extent`` counts the neighbouring lines.
    """

    dtype: DType
    contiguous: bool
    extent: Extent
    vectors: int


class _Line:
    """One contiguous line, or a vector of neighbouring ones. Indexing it loads floats."""

    def __init__(self, lines: Lines, outer: Value, across: Span | None) -> None:
        self._lines, self._across, self.outer = lines, across, outer
        self._x = pointer("x", lines.dtype) + outer * argument("x_step")

    def __getitem__(self, span: Span) -> Value:
        return self.stored(span).to(FLOAT)

    def stored(self, span: Span) -> Value:
        return self._x[span]

    def spans(self, carrying: list[Any] | None = None) -> Iterator[tuple[Span, Index]]:
        """Loop over the line's vectors, each with the place on the axis of its first lane."""
        if self._across is None:
            for span in self._lines.extent.spans(self._lines.vectors, carrying):
                yield span, span.start
        else:
            for place in loop(0, argument("size"), 1, carrying):
                start = place * argument("inner") + self._across.start
                yield self._across._replace(start=start), place

    def fold(
        self,
        combine: Callable[[Value, Value], Value],
        neutral: Value,
        term: Callable[[Span, Index], Value],
    ) -> Value:
        """Combine a term of each element. A contiguous line gives a scalar."""
        one, across = self._lines.extent.lanes, self._across
        widths = [across.lanes] if across else sorted({one, one * self._lines.vectors})
        totals = [neutral.broadcast(width) for width in widths]
        for span, place in self.spans(totals):
            value, index = term(span, place), widths.index(span.lanes)
            totals[index] = combine(totals[index], value if across else span.padded(value, neutral))
        if across:
            return totals[0]
        for wide in totals[1:]:
            totals[0] = combine(totals[0], wide.folded(combine, one))
        return totals[0].folded(combine)

    def sum(self, term: Callable[[Span], Value], dtype: DType = FLOAT) -> Value:
        return self.fold(Value.__add__, constant(0, dtype), lambda span, _: term(span).to(dtype))

    def largest(self, term: Callable[[Span], Value]) -> Value:
        """Find the largest term. It may pass over a NaN."""
        return self.fold(at_least, constant(-math.inf, FLOAT), lambda span, _: term(span))

    def places(self, span: Span, first: Index) -> Value:
        """Return each lane's place on the axis, as int32."""
        start = alike(first)[0].to(INT32)
        if self._across:
            return start.broadcast(span.lanes)
        return vector_of(range(span.lanes), INT32) + start

    def _origin(self) -> Value:
        return argument("origin") + self.outer * argument("out_step")

    def store(self, formula: Formula, term: Callable[[Span], Value]) -> None:
        """Store a result for each element."""
        for span, _ in self.spans():
            finish(formula, [self._origin()], [span], [[term(span)]])

    def store_one(self, formula: Formula, value: Value) -> None:
        """Store one result for the line."""
        span = self._across or Span(0, 1)
        finish(formula, [self._origin()], [span], [[value.broadcast(span.lanes)]])


def _line_kernel(
    write: Callable[Concatenate[_Line, _P], None],
) -> Callable[Concatenate[Lines, _P], Kernel]:
    """Make a kernel for all the lines of a tensor from a function that handles one."""

    def write_all(lines: Lines, /, *parameters: _P.args, **named: _P.kwargs) -> None:
        for outer in loop(0, argument("outer")):
            for across in [None] if lines.contiguous else lines.extent.spans(lines.vectors):
                write(_Line(lines, outer, across), *parameters, **named)

    return kernel(wraps(write)(write_all))


@_line_kernel
def total(line: _Line, sum_type: DType, formula: Formula) -> None:
    mean = line.sum(line.__getitem__, sum_type) / argument("divisor").to(sum_type)
    line.store_one(formula, mean.to(FLOAT))


@_line_kernel
def extremum(line: _Line, largest: bool, formula: Formula) -> None:
    line.store_one(formula, _extremum(line, largest))


def _extremum(line: _Line, largest: bool) -> Value:
    neutral = constant(-math.inf if largest else math.inf, FLOAT)
    return line.fold(maximum if largest else minimum, neutral, lambda span, _: line[span])


@_line_kernel
def find_extremum(line: _Line, largest: bool, last: bool, keyed: bool, formula: Formula) -> None:
    """Find the index of the largest or the least element. As in numpy, a NaN counts as both."""
    line.store_one(formula, (_find_by_key if keyed else _find)(line, largest, last))


def _find_by_key(line: _Line, largest: bool, last: bool) -> Value:
    """Pack each byte and its place into one integer, so that one pass finds the best of both."""
    flip = 0 if last else KEYED_PLACES - 1

    def key(span: Span, first: Index) -> Value:
        x = line.stored(span).to(INT32)
        return ((x if largest else ~x) << 16) | (line.places(span, first) ^ flip)

    return (line.fold(at_least, constant(-(2**31), INT32), key) & (KEYED_PLACES - 1)) ^ flip


def _find(line: _Line, largest: bool, last: bool) -> Value:
    """Find the best element in one pass, and its first or last place in another."""
    best, nowhere = _extremum(line, largest), constant(-1 if last else 2**31 - 1, INT32)

    def candidates(span: Span, first: Index) -> Value:
        x = line[span]
        found = x.equals(best) | x.differs(x)
        return where(found, line.places(span, first), nowhere)

    return line.fold(at_least if last else at_most, nowhere, candidates)


@_line_kernel
def softmax(line: _Line, formula: Formula) -> None:
    terms = pointer("terms", FLOAT)
    scale = 1 / _exponentiate(line, line.__getitem__, terms)
    line.store(formula, lambda span: terms[span] * scale)


def _exponentiate(line: _Line, x: Callable[[Span], Value], terms: Pointer) -> Value:
    """Store exp(x - max x) in ``terms``, and return its sum."""
    largest = line.largest(x)

    def term(span: Span) -> Value:
        terms[span] = value = exp_nonpositive(x(span) - largest)
        return value

    return line.sum(term)


@_line_kernel
def attend(line: _Line, masked: bool, nan_to_zero: bool) -> None:
    """Turn rows of scores into attention weights, in place."""
    scores = pointer("x", FLOAT) + line.outer * argument("x_step")
    mask = pointer("mask", FLOAT) + line.outer * argument("mask_step") if masked else None
    scale = argument("scale", FLOAT)

    def scaled(span: Span) -> Value:
        """Round with one multiply-add in both passes, so that no score exceeds the largest."""
        return scores[span].multiply_add(scale, mask[span] if mask else 0)

    share = 1 / _exponentiate(line, scaled, scores)
    for span, _ in line.spans():
        weights = scores[span] * share
        scores[span] = where(weights.equals(weights), weights, 0) if nan_to_zero else weights


@_line_kernel
def dot(line: _Line) -> None:
    """Multiply each line by one query."""
    query = pointer("query", FLOAT)
    line.store_one(PLAIN, line.sum(lambda span: line[span] * query[span]))


@_line_kernel
def blend(line: _Line, formula: Formula) -> None:
    """Sum each of the neighbouring lines, with a weight for each place."""
    weights, zero = pointer("weights", FLOAT), constant(0, FLOAT)
    total = line.fold(Value.__add__, zero, lambda span, place: line[span] * weights[place])
    line.store_one(formula, total)


@_line_kernel
def log_softmax(line: _Line, formula: Formula) -> None:
    """The sum's largest term is 1. Leaving it out, for log1p, keeps a tiny remainder exact."""
    largest = line.largest(line.__getitem__)

    def lesser(span: Span) -> Value:
        gap = line[span] - largest
        return where(gap.equals(0), 0, exp_nonpositive(gap))

    ties = line.sum(lambda span: line[span].equals(largest))
    shift = log1p((line.sum(lesser) + (ties - 1)).broadcast(1))
    shift = shift if largest.lanes else shift.folded(Value.__add__)
    line.store(formula, lambda span: line[span] - largest - shift)


@_line_kernel
def normalise(line: _Line, centres: bool, formula: Formula) -> None:
    size = argument("size").to(FLOAT)
    mean = line.sum(line.__getitem__) / size if centres else 0
    variance = line.sum(lambda span: (gap := line[span] - mean) * gap) / size
    scale = 1 / (variance + argument("epsilon", FLOAT)).apply("sqrt")
    line.store(formula, lambda span: (line[span] - mean) * scale)
