"""Formulas: chains of elementwise operators that are computed in registers, in one pass.

A formula is either a kernel of its own, or the epilogue of another kernel, whose result is then
the formula's input of the kind "head".
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple, TypeAlias

from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.terms import Function
from trilane.workers.compute.native.vector.control import Extent, loop
from trilane.workers.compute.native.vector.memory import Span, argument, on_stack, pointer
from trilane.workers.compute.native.vector.values import FLOAT, INDEX, Index, Value, joined
from trilane.workers.compute.workspace import DType

Kind: TypeAlias = Literal["head", "constant", "scalar", "column", "full"]
"""A constant is an argument itself. The others are in memory: one element, one for each place on
the last axis, or one for each element of the result."""

_COSTLY = 16
"""An epilogue of more instructions would spill a tile's registers, so it gets a loop of its own."""


class Input(NamedTuple):
    name: str
    dtype: DType
    kind: Kind


class Term(NamedTuple):
    """``operands`` count through the formula's inputs, and on through its terms."""

    function: Function
    operands: tuple[int, ...]
    parameters: tuple[Hashable, ...] = ()


class Formula(NamedTuple):
    inputs: tuple[Input, ...]
    terms: tuple[Term, ...]
    dtype: DType

    @property
    def cost(self) -> int:
        return sum(term.function.cost for term in self.terms)

    def evaluate(self, load: Callable[[Input], Value], lanes: int) -> Value:
        values = [load(given).broadcast(lanes) for given in self.inputs]
        for term in self.terms:
            operands = []
            for place in term.operands:
                # A kernel may hold whole numbers as floats. A conversion takes them as they are.
                declared = place < len(self.inputs) and term.function.apply is not Value.to
                operands.append(
                    values[place].to(self.inputs[place].dtype) if declared else values[place]
                )
            values.append(term.function.apply(*operands, *term.parameters))
        return values[-1].to(self.dtype)


PLAIN = Formula((Input("head", FLOAT, "head"),), (), FLOAT)
"""The epilogue that only stores."""


def finish(
    formula: Formula,
    origins: Sequence[Index],
    spans: Sequence[Span],
    tile: Sequence[Sequence[Value]],
) -> None:
    """Apply an epilogue to a tile of results, and store it to the argument "out".

    The tile has a row for each origin, which is where in the result that row's column 0 is, and in
    each row a vector for each span of columns. The rows are stored in their order.
    """
    if formula.dtype.itemsize == 1:
        spans, tile = _paired(spans, tile)
    store = _storer(formula)
    if formula.cost <= _COSTLY or len(origins) == 1:
        for origin, row in zip(origins, tile, strict=True):
            for span, value in zip(spans, row, strict=True):
                store(origin, span, value)
        return
    places = on_stack(INDEX, len(origins))
    held = [on_stack(value.dtype, len(origins) * value.lanes) for value in tile[0]]
    for index, (origin, row) in enumerate(zip(origins, tile, strict=True)):
        places[index] = origin
        for column, value in zip(held, row, strict=True):
            column[Span(index * value.lanes, value.lanes)] = value
    for turn in loop(0, len(origins)):
        for span, column in zip(spans, held, strict=True):
            store(places[turn], span, column[Span(turn * span.lanes, span.lanes)])


def _storer(formula: Formula) -> Callable[[Index, Span, Value], None]:
    out = pointer("out", formula.dtype)
    in_memory = [given for given in formula.inputs if given.kind not in ("head", "constant")]
    tensors = {given: pointer(given.name, given.dtype) for given in in_memory}

    @cache
    def shared(given: Input, span: Span | None) -> Value:
        if given.kind == "constant":
            return argument(given.name, given.dtype)
        return tensors[given][span or 0]

    def load(origin: Index, span: Span, head: Value, given: Input) -> Value:
        if given.kind == "full":
            return (tensors[given] + origin)[span]
        return (
            head
            if given.kind == "head"
            else shared(given, span if given.kind == "column" else None)
        )

    def store(origin: Index, span: Span, head: Value) -> None:
        (out + origin)[span] = formula.evaluate(partial(load, origin, span, head), span.lanes)

    return store


def _paired(
    spans: Sequence[Span], tile: Sequence[Sequence[Value]]
) -> tuple[list[Span], list[list[Value]]]:
    """Join whole vectors in pairs, since one instruction narrows two registers."""
    pairs = sum(span.count is None for span in spans) // 2 * 2
    wide = [span._replace(lanes=2 * span.lanes) for span in spans[:pairs:2]]
    rows = [
        [joined(row[i : i + 2]) for i in range(0, pairs, 2)] + list(row[pairs:]) for row in tile
    ]
    return [*wide, *spans[pairs:]], rows


@kernel
def apply_formula(formula: Formula, columns: Extent) -> None:
    """Compute rows of a result. Each tensor has its own step from row to row.

    Here a "scalar" is one element for each row.
    """
    known = {x: argument(x.name, x.dtype) for x in formula.inputs if x.kind == "constant"}
    for row in loop(0, argument("rows")):
        out = pointer("out", formula.dtype) + row * argument("out_step")
        tensors = {
            x: pointer(x.name, x.dtype) + row * argument(f"{x.name}_step")
            for x in formula.inputs
            if x not in known
        }
        uniform = known | {x: start[0] for x, start in tensors.items() if x.kind == "scalar"}
        for span in columns.spans(2 if formula.cost > _COSTLY else 4):
            values = uniform | {x: start[span] for x, start in tensors.items() if x.kind == "full"}
            out[span] = formula.evaluate(values.__getitem__, span.lanes)
