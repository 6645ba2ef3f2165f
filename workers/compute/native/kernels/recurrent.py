"""One time step of a recurrent layer, after the product of its state and its weights."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.terms import activate
from trilane.workers.compute.native.vector.control import Extent, leave_if, loop
from trilane.workers.compute.native.vector.memory import BYTE, Span, argument, pointer
from trilane.workers.compute.native.vector.values import (
    FLOAT,
    INDEX,
    Value,
    at_least,
    at_most,
    clamp,
    constant,
    where,
)
from trilane.workers.compute.ops.base import Operator
from trilane.workers.compute.ops.layers.recurrent import GruLayer, LstmLayer, Recurrent, RnnLayer
from trilane.workers.compute.workspace import DType


class _Cell:
    """A vector of the units of one sequence."""

    def __init__(self, op: Recurrent, item: Value, span: Span, going: Value | None) -> None:
        self._op, self._item, self._span, self._going = op, item, span, going

    def read(self, name: str, part: int = 0, parts: int = 1) -> Value:
        """Load one of the ``parts`` of this sequence's row. With 0 parts, all share one row."""
        start = (self._item * parts + part) * argument("units")
        return (pointer(name, FLOAT) + start)[self._span]

    def write(self, name: str, value: Value, otherwise: Value | float | None = None) -> None:
        """Store a value. Past the sequence's length, store ``otherwise`` or keep what is there."""
        if self._going is not None:
            value = where(self._going, value, self.read(name) if otherwise is None else otherwise)
        (pointer(name, FLOAT) + self._item * argument("units"))[self._span] = value

    def term(self, gate: int) -> Value:
        """Return a gate before its activation: the input's product plus the state's."""
        return self.read("x", gate, self._op.gates) + self.read("recalled", gate, self._op.gates)

    def activate(self, activation: Operator | None, x: Value) -> Value:
        return activate(activation, _limit(x, self._op.clip))


def _limit(x: Value, bound: float | None) -> Value:
    return x if bound is None else clamp(x, -bound, bound)


def _cells(op: Recurrent, units: Extent, length_type: DType | None) -> Iterator[_Cell]:
    for item in loop(0, argument("batch")):
        going = None
        if length_type is not None:
            length = pointer("lengths", length_type)[item].to(INDEX)
            leave_if((length < 0) | (length > argument("times")), 1)
            going = argument("time") < length
        for span in units.spans():
            yield _Cell(op, item, span, going)


@kernel
def advance(encoded: bytes, units: Extent, length_type: DType | None, extra: bool) -> None:
    """Compute the next state and the output. ``encoded`` is the operator, in msgpack.

    ``extra`` says whether there is an LSTM's peepholes or a GRU's recurrent bias.
    """
    op = msgspec.msgpack.decode(encoded, type=RnnLayer | GruLayer | LstmLayer)
    for cell in _cells(op, units, length_type):
        if isinstance(op, RnnLayer):
            state = cell.activate(op.activation, cell.term(0))
        else:
            state = _gru(op, cell, extra) if isinstance(op, GruLayer) else _lstm(op, cell, extra)
        cell.write("state", state)
        cell.write("y", state, 0)


@kernel
def reset(encoded: bytes, units: Extent) -> None:
    """Apply a GRU's reset gate to its state, ahead of the candidate's product."""
    op = msgspec.msgpack.decode(encoded, type=GruLayer)
    for cell in _cells(op, units, None):
        cell.write("reset", cell.read("state") * cell.activate(op.gate, cell.term(1)))


@kernel
def quantise_state(size: Extent) -> None:
    """Quantise the batch's state to uint8 over its range, and store the scale and zero point."""
    state, ends = pointer("state", FLOAT), [constant(0, FLOAT, size.lanes)] * 2
    for span in size.spans(1, ends):
        x = span.padded(state[span], 0)
        ends[:] = at_most(ends[0], x), at_least(ends[1], x)
    low, high = ends[0].folded(at_most), ends[1].folded(at_least)
    pointer("scale", FLOAT)[0] = scale = where(high.equals(low), 1, (high - low) / 255)
    pointer("zero", BYTE)[0] = zero = (-low / scale).apply("roundeven")
    for span in size.spans():
        pointer("a", BYTE)[span] = clamp((state[span] / scale).apply("roundeven") + zero, 0, 255)


def _gru(op: GruLayer, cell: _Cell, biased: bool) -> Value:
    update, recalled = cell.activate(op.gate, cell.term(0)), cell.read("recalled", 2, op.gates)
    if biased:
        recalled += cell.read("extra", 0, 0)
    if op.linear_before_reset:
        recalled *= cell.activate(op.gate, cell.term(1))
    candidate = cell.activate(op.activation, cell.read("x", 2, op.gates) + recalled)
    return (1 - update) * candidate + update * cell.read("state")


def _lstm(op: LstmLayer, cell: _Cell, peepholes: bool) -> Value:
    def gate(number: int, memory: Value) -> Value:
        term = cell.term(number)
        return cell.activate(
            op.gate, term + cell.read("extra", number, 0) * memory if peepholes else term
        )

    old, candidate = cell.read("memory"), cell.activate(op.activation, cell.term(3))
    taken = gate(0, old)
    kept = 1 - taken if op.input_forget else gate(2, old)
    new = _limit(kept * old + taken * candidate, op.cell_clip)
    cell.write("memory", new)
    return gate(1, new) * activate(op.cell_activation, new)
