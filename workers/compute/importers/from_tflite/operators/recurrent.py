"""Translators for the recurrent operators, whose state the file holds in variable tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.node import SourceNode, translates
from trilane.workers.compute.importers.from_tflite.operators import lstm_steps
from trilane.workers.compute.importers.from_tflite.operators.lstm_steps import CELL, NORMS, STATE

_FAR = 2**62


def _state(node: SourceNode, position: int) -> Tensor | None:
    """Return a state. That of a sequence starts as one row for all, if the batch is dynamic."""
    if not node.declared(position).is_variable:
        raise NotSupportedError(f"a state at input {position} that is no variable")
    state = node.optional(position)
    if state and "SEQUENCE" in node.operator.name:
        time_major = node.option("TimeMajor", node.operator.name.endswith("LSTM"))
        batch = node.size(node[0], 1 if time_major and node.rank(0) == 3 else 0)
        node.inputs[position] = state = node.graph.broadcast_to(state, node.join(batch, 1))
    return state


@translates("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(node: SourceNode) -> Tensor:
    def given(first: int, last: int) -> list[Tensor | None]:
        return [node.optional(position) for position in range(first, last + 1)]

    node.ignore("AsymmetricQuantizeInputs")
    if len(node.inputs) <= CELL:
        raise NotSupportedError("the basic kernel")
    states = _state(node, STATE), _state(node, CELL)
    if node[0].quant or any(map(node.optional, NORMS)):
        return lstm_steps.translate(node)
    y, node.inputs[STATE], node.inputs[CELL] = node.graph.lstm(
        node[0],
        given(1, 4),
        given(5, 8),
        given(12, 15),
        *states,
        peepholes=given(9, 11) if any(given(9, 11)) else None,
        projection=node.optional(16),
        projection_bias=node.optional(17),
        activation=node.activation,
        cell_clip=node.option("CellClip", 0),
        projection_clip=node.option("ProjClip", 0),
        time_major=node.option("TimeMajor", True),
    )
    return y


@translates("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(node: SourceNode) -> Tensor:
    node.ignore("AsymmetricQuantizeInputs")
    operands = node[0], node[1], node[2], node.optional(3), _state(node, 4)
    y, node.inputs[4] = node.graph.rnn(
        *operands, activation=node.activation, time_major=node.option("TimeMajor", False)
    )
    return y


@translates("SVDF")
def _svdf(node: SourceNode) -> Tensor:
    node.ignore("AsymmetricQuantizeInputs")
    if (state := _state(node, 4)) is None:
        raise NotSupportedError("a state within a subgraph")
    operands = node[0], node[1], node[2], node.optional(3), state
    y, node.inputs[4] = node.graph.svdf(
        *operands, rank=node.option("Rank"), activation=node.activation
    )
    return y


@translates("BIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_RNN")
def _bidirectional(node: SourceNode) -> Sequence[Tensor]:
    """Run the operator of one direction twice, on the inputs that belong to each."""
    graph, operator = node.graph, node.operator
    if operator.name.endswith("LSTM"):
        layer, sides = _lstm, [[*range(1, 18), 35, 36], [*range(18, 35), 37, 38]]
    else:
        layer, sides = _rnn, [[1, 2, 3, 4], [5, 6, 7, 8]]
    auxiliary = range(sides[1][-1] + 1, len(node.inputs))
    if len(node.inputs) < auxiliary.start or any(map(node.optional, auxiliary)):
        raise NotSupportedError("an auxiliary input")
    time = 0 if node.option("TimeMajor") else 1

    def flipped(x: Tensor, backwards: int) -> Tensor:
        return graph.slice(x, [-1], [-_FAR], axes=[time], steps=[-1]) if backwards else x

    results = []
    for backwards, places in enumerate(sides):
        inputs = [flipped(node[0], backwards), *(node.inputs[place] for place in places)]
        indices = [operator.inputs[place] for place in (0, *places)]
        y = layer(replace(node, inputs=inputs, operator=replace(operator, inputs=indices)))
        results.append(flipped(y, backwards))
        for place, x in zip(places, inputs[1:], strict=True):
            node.inputs[place] = x
    return [graph.concatenation(results, 2)] if node.option("MergeOutputs") else results
