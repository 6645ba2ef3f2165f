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
from trilane.workers.compute.native.vector.memory import (
    LINE_BYTES,
    Span,
    argument,
    on_stack,
    pointer,
)
from trilane.workers.compute.native.vector.values import FLOAT, INDEX, Index, Value, joined
from trilane.workers.compute.native.vector.writer import lanes
from trilane.workers.compute.workspace import DType

Kind: TypeAlias = Literal["head", "constant", "scalar", "column", "full"]
"""Where an input of a formula comes from.

A "head" is the result of the kernel whose epilogue the formula is, and a "constant" is itself an
argument. The others are in memory: a "scalar" is one element, a "column" has one for each place on
the last axis, and a "full" input has one for each element of the result.
"""

_Row: TypeAlias = tuple[Index, Sequence[Value]]

_TOGETHER = 4
"""How many vectors are computed side by side, to hide latencies and to share the narrowing."""
_COSTLY = 16
"""An epilogue of more instructions would spill a tile's registers, so it gets a loop of its own."""


class Input(NamedTuple):
    """One input of a formula. ``name`` is that of the kernel's argument."""

    name: str
    dtype: DType
    kind: Kind


class Term(NamedTuple):
    """One operation of a formula. ``operands`` index the formula's inputs, and then its terms."""

    function: Function
    operands: tuple[int, ...]
    parameters: tuple[Hashable, ...] = ()


class Formula(NamedTuple):
    """A chain of elementwise operations. Its result is the last one's, converted to ``dtype``."""

    inputs: tuple[Input, ...]
    terms: tuple[Term, ...]
    dtype: DType

    @property
    def cost(self) -> int:
        return sum(term.function.cost for term in self.terms)

    def evaluate(self, load: Callable[[Input], Value], lanes: int) -> Value:
        """Write the code for one vector of results. ``load`` gives the value of each input."""
        values = [load(given).broadcast(lanes) for given in self.inputs]
        for term in self.terms:
            operands = []
            for place in term.operands:
                # A kernel may hold whole numbers as floats. A conversion takes them as they are.
                declared = place < len(self.inputs) and term.function.apply is not Value.to
                x = values[place]
                operands.append(x.to(self.inputs[place].dtype) if declared else x)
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

    The tile has a row for each origin, which is where in the result that row's column 0 is. Each
    row has a vector for each span of columns, and the spans follow each other. The rows are stored
    in their order.
    """
    rows = list(zip(origins, tile, strict=True))
    together = min(max(_TOGETHER * lanes() // sum(span.lanes for span in spans), 1), len(rows))
    store = _storer(formula, spans)
    if formula.cost <= _COSTLY or together == len(rows):
        step = together if formula.dtype.itemsize == 1 else 1
        for first in range(0, len(rows), step):
            store(rows[first : first + step])
        return
    rows += rows[-1:] * (-len(rows) % together)
    places = on_stack(INDEX, len(rows))
    held = [(on_stack(x.dtype, len(rows) * x.lanes), x.lanes) for x in tile[0]]
    for index, (origin, row) in enumerate(rows):
        places[index] = origin
        for (column, width), value in zip(held, row, strict=True):
            column[Span(index * width, width)] = value
    for turn in loop(0, len(rows), together):
        indices = [turn + step for step in range(together)]
        store([(places[i], [column[Span(i * n, n)] for column, n in held]) for i in indices])


def prefetch(formula: Formula, origins: Sequence[Index], column: Value, width: int) -> None:
    """Start fetching the cache lines that ``finish`` will write and read, for ``width`` columns."""
    for name, dtype, kind in (Input("out", formula.dtype, "full"), *formula.inputs):
        for origin in origins if kind == "full" else ():
            start = pointer(name, dtype) + column + origin
            for place in range(0, width, LINE_BYTES // dtype.itemsize):
                (start + place).prefetch()


def _storer(formula: Formula, spans: Sequence[Span]) -> Callable[[Sequence[_Row]], None]:
    """Give a function that computes some rows as one wide vector, and stores each part."""
    out = pointer("out", formula.dtype)
    in_memory = [given for given in formula.inputs if given.kind not in ("head", "constant")]
    tensors = {given: pointer(given.name, given.dtype) for given in in_memory}

    @cache
    def shared(given: Input) -> list[Value]:
        if given.kind == "column":
            return [tensors[given][span] for span in spans]
        return [
            argument(given.name, given.dtype) if given.kind == "constant" else tensors[given][0]
        ]

    def load(rows: Sequence[_Row], given: Input) -> Value:
        if given.kind == "head":
            return joined([value for _, row in rows for value in row])
        if given.kind == "full":
            return joined([(tensors[given] + origin)[span] for origin, _ in rows for span in spans])
        return joined(shared(given) * (len(rows) if given.kind == "column" else 1))

    def store(rows: Sequence[_Row]) -> None:
        width = sum(span.lanes for span in spans)
        results = formula.evaluate(partial(load, rows), len(rows) * width)
        count = None if spans[-1].live is None else spans[-1].live + (width - spans[-1].lanes)
        for index, (origin, _) in enumerate(rows):
            row = results.pick(range(index * width, (index + 1) * width))
            (out + origin)[Span(spans[0].start, width, count)] = row

    return store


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
        for span in columns.spans(_TOGETHER):
            values = uniform | {x: start[span] for x, start in tensors.items() if x.kind == "full"}
            out[span] = formula.evaluate(values.__getitem__, span.lanes)
