"""The recurrent operators, whose state the file holds in variable tensors.

Requests share nothing. So an operator that runs over a whole sequence starts from zeros, and one
that takes a single step gets its state as a further input of the model, and gives it as an output.
"""

from __future__ import annotations

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.node import SourceNode, translates

_STATE, _CELL, _LAYER_NORMS = 18, 19, range(20, 24)


@translates("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(node: SourceNode) -> Tensor:
    def given(first: int, last: int) -> list[Tensor | None]:
        return [node.optional(position) for position in range(first, last + 1)]

    node.ignore("AsymmetricQuantizeInputs")
    if any(map(node.optional, _LAYER_NORMS)) or len(node.inputs) <= _CELL:
        raise NotSupportedError("layer normalisation, or the basic kernel")
    steps = node.operator.name == "LSTM"
    y, state, cell = node.graph.lstm(
        node[0],
        given(1, 4),
        given(5, 8),
        given(12, 15),
        *(map(node.state, (_STATE, _CELL)) if steps else ()),
        peepholes=given(9, 11) if any(given(9, 11)) else None,
        projection=node.optional(16),
        projection_bias=node.optional(17),
        activation=node.activation,
        cell_clip=node.option("CellClip", 0),
        projection_clip=node.option("ProjClip", 0),
        time_major=node.option("TimeMajor", True),
    )
    if steps:
        node.keep(_STATE, state)
        node.keep(_CELL, cell)
    return y


@translates("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(node: SourceNode) -> Tensor:
    node.ignore("AsymmetricQuantizeInputs")
    steps = node.operator.name == "RNN"
    y, state = node.graph.rnn(
        node[0],
        node[1],
        node[2],
        node.optional(3),
        node.state(4) if steps else None,
        activation=node.activation,
        time_major=node.option("TimeMajor", False),
    )
    if steps:
        node.keep(4, state)
    return y


@translates("SVDF")
def _svdf(node: SourceNode) -> Tensor:
    node.ignore("AsymmetricQuantizeInputs")
    operands = node[0], node[1], node[2], node.optional(3), node.state(4)
    y, state = node.graph.svdf(*operands, rank=node.option("Rank"), activation=node.activation)
    node.keep(4, state)
    return y
