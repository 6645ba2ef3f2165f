"""The LSTM that is quantised or has layer normalisation, as a loop over its steps.

It computes in floats. Where LiteRT's integers saturate it does too, and it rounds the state that
one step hands to the next as LiteRT does.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.node import SourceNode, quant_of
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ir.loops import Iteration, emit_loop
from trilane.workers.compute.ops.arithmetic.activations import Clamp
from trilane.workers.compute.ops.structure.branches import Gate
from trilane.workers.compute.shapes import OperandError

STATE, CELL, NORMS = 18, 19, range(20, 24)
_WEIGHTS, _RECURRENT, _BIASES, _PROJECTION, _PROJECTION_BIAS = 1, 5, 12, 16, 17
"""The positions of the operands. Those of the gates are for input, forget, cell and output."""
_PEEPHOLES = {0: 9, 1: 10, 3: 11}
_GATE_SCALE = 2.0**-12
_NORM_BIAS_SCALE = 2.0**-10


def translate(node: SourceNode) -> Tensor:
    graph, lstm = node.graph, _Lstm(node)
    order = (0, 1, 2) if node.option("TimeMajor", True) else (1, 0, 2)
    terms = [lstm.input_term(gate) for gate in lstm.gates]
    batch = node.size(node[0], 0 if node.rank(0) == 2 else order[1])
    first = [lstm.first(position, batch) for position in (STATE, CELL)]
    if node.rank(0) == 2:
        y, cell = lstm.step(first[0], first[1], terms)
        node.inputs[STATE], node.inputs[CELL] = y, lstm.stored_cell(cell)
        return y

    def body(_: Value, given: Sequence[Value]) -> Iteration:
        cell, *row = map(node.tensor, given[1:])
        state, cell = lstm.step(node.tensor(given[0], first[0].quant), cell, row)
        return Iteration(constant(True), [node.value(state), node.value(cell)], [node.value(state)])

    begins = constant(True)
    if branch := node.context.branch:
        begins = node.lowering.emit(Gate(branch[1]), branch[0], begins)
    rows = [node.value(graph.transpose(term, order)) for term in terms]
    initial = list(map(node.value, first))
    state, last, stack = emit_loop(node.lowering, begins, initial, body, sliced=rows) or ()
    node.inputs[STATE] = node.tensor(state, first[0].quant)
    node.inputs[CELL] = lstm.stored_cell(node.tensor(last))
    return graph.transpose(node.tensor(stack), order)


class _Lstm:
    """The operands of one LSTM. Its state is stored as the file declares, and its cell is real."""

    def __init__(self, node: SourceNode) -> None:
        self._node, self._graph = node, node.graph
        self.gates = range(0 if node.optional(_WEIGHTS) else 1, 4)
        self._normalises = any(map(node.optional, NORMS))
        self._quant = node[0].quant
        self._within = [node.subgraph.tensors[i] for i in node.operator.intermediates]
        if not self._quant:
            return
        types = node[0].dtype.name, node.declared(STATE).type, node.declared(CELL).type
        if types != ("int8", "int8", "int16") or len(self._within) != 5:
            raise NotSupportedError("integers other than 8 bits with a cell of 16")
        node.ignore("FusedActivationFunction")  # LiteRT's integer kernel has only tanh.

    def _scale(self, position: int) -> float:
        if not (quant := quant_of(self._node.declared(position))):
            raise OperandError(f"needs a scale for input {position}")
        return quant[0]

    def _inner_quant(self, number: int) -> tuple[float, int]:
        tensor = self._within[number]
        if not tensor.scales or not tensor.scales[0] > 0:
            raise OperandError(f"needs a scale for intermediate {number}")
        return tensor.scales[0], (tensor.zero_points or [0])[0]

    def _real(self, position: int, scale: float) -> Tensor:
        """Return the real values of a bias, which has this scale if it is of integers."""
        return self._graph.cast(self._node[position], np.float32) * scale

    def _limited(self, x: Tensor, bound: float) -> Tensor:
        return self._node.emit(Clamp(-bound, bound), x) if bound > 0 else x

    def _saturated(self, x: Tensor, gate: int) -> Tensor:
        if not self._quant:
            return x
        scale = self._inner_quant(gate)[0] if self._normalises else _GATE_SCALE
        return self._limited(x, scale * 2**15)

    def first(self, position: int, batch: Tensor) -> Tensor:
        node, graph = self._node, self._graph
        if given := node.optional(position):
            return given if position == STATE else node.real(position)
        size = node.known_size(_RECURRENT + 1, 1 if position == STATE else 0)
        zeros = graph.broadcast_to(np.float32(0), node.join(batch, size))
        quant = quant_of(node.declared(STATE)) if position == STATE else None
        return graph.quantize(zeros, np.int8, quant) if quant else zeros

    def stored_cell(self, cell: Tensor) -> Tensor:
        return self._graph.quantize(cell, np.int16, (self._scale(CELL), 0)) if self._quant else cell

    def input_term(self, gate: int) -> Tensor:
        """Compute the part of a gate that does not depend on the state, for all steps at once."""
        node = self._node
        term = self._graph.fully_connected(node.real(0), node[_WEIGHTS + gate], keep_axes=True)
        if not self._normalises:
            term += self._real(_BIASES + gate, self._scale(0) * self._scale(_WEIGHTS + gate))
        return self._saturated(term, gate)

    def _gate(self, gate: int, term: Tensor, state: Tensor, cell: Tensor) -> Tensor:
        """Compute a gate before its activation."""
        node, graph = self._node, self._graph
        x = self._saturated(term + graph.fully_connected(state, node[_RECURRENT + gate]), gate)
        if gate in _PEEPHOLES and node.optional(_PEEPHOLES[gate]):
            x = self._saturated(x + node.real(_PEEPHOLES[gate]) * cell, gate)
        if not self._normalises:
            return x
        x -= graph.mean(x, [1], keep_axes=True)
        x /= graph.sqrt(graph.mean(x * x, [1], keep_axes=True) + 1e-8)
        scale = self._scale(NORMS[gate]) * _NORM_BIAS_SCALE if self._quant else 1
        x = x * node.real(NORMS[gate]) + self._real(_BIASES + gate, scale)
        return self._limited(x, _GATE_SCALE * 2**15) if self._quant else x

    def step(self, state: Tensor, cell: Tensor, terms: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        node, graph = self._node, self._graph
        state, by_gate = graph.dequantize(state), dict(zip(self.gates, terms, strict=True))
        activation = "tanh" if self._quant else node.activation

        def gate(number: int, memory: Tensor) -> Tensor:
            x = self._gate(number, by_gate[number], state, memory)
            return graph.add(x, 0, activation=activation if number == 2 else "sigmoid")

        forget = gate(1, cell)
        cell = forget * cell + (gate(0, cell) if 0 in by_gate else 1 - forget) * gate(2, cell)
        cell = self._limited(cell, self._scale(CELL) * 2**15 if self._quant else 0)
        cell = self._limited(cell, node.option("CellClip", 0))
        return self._output(gate(3, cell) * graph.add(cell, 0, activation=activation)), cell

    def _output(self, hidden: Tensor) -> Tensor:
        node, graph = self._node, self._graph
        clip, quant = node.option("ProjClip", 0), quant_of(node.declared(STATE))
        if quant:
            hidden = graph.quantize(hidden, np.int8, self._inner_quant(4))
        if not node.optional(_PROJECTION):
            return graph.cast(hidden, hidden.dtype, quant=quant)
        operands = hidden, node[_PROJECTION], node.optional(_PROJECTION_BIAS)
        y = graph.fully_connected(*operands, quant=quant)
        if not (quant and node.quant and clip > 0):
            return self._limited(y, clip)
        # LiteRT clips the stored integers, whatever their zero point.
        steps = self._limited(graph.cast(y, np.float32), int(min(clip / node.quant[0], 127)))
        return graph.cast(steps, np.int8, saturate=False, quant=quant)
