"""The translator for RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import SourceNode, translates
from trilane.workers.compute.importers.from_onnx.operators.quantised import multiply
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic import activations
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Mul
from trilane.workers.compute.ops.arithmetic.logic import Greater, Where
from trilane.workers.compute.ops.layers.recurrent import GruLayer, LstmLayer, Recurrent, RnnLayer
from trilane.workers.compute.ops.structure.indexing import Gather
from trilane.workers.compute.ops.structure.movement import Concat, Shape
from trilane.workers.compute.shapes import (
    OperandError,
    differ,
)

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS: dict[str, Any] = {
    "affine": activations.ScaleAndShift,
    "elu": activations.Elu,
    "hardsigmoid": activations.HardSigmoid,
    "leakyrelu": activations.LeakyRelu,
    "relu": activations.Relu,
    "scaledtanh": activations.ScaledTanh,
    "sigmoid": activations.Sigmoid,
    "softplus": activations.Softplus,
    "softsign": activations.Softsign,
    "tanh": activations.Tanh,
    "thresholdedrelu": activations.ThresholdedRelu,
}
_ZERO_BY_DEFAULT = activations.ScaleAndShift, activations.ScaledTanh, activations.ThresholdedRelu
"""The activations whose parameters onnxruntime takes to be 0 if the node lists too few."""


_Matrix: TypeAlias = Callable[[SourceNode, int, int], Value]
_Layer: TypeAlias = Callable[[SourceNode, Recurrent, list[Value | None]], Sequence[Value]]


def _float_matrix(node: SourceNode, position: int, direction: int) -> Value:
    return node.transpose(node.emit(Gather(), node.input(position), ints(direction)), 1, 0)


@translates("RNN", "GRU", "LSTM")
def recur(
    node: SourceNode, matrix: _Matrix = _float_matrix, layer: _Layer = SourceNode.emit_all
) -> Sequence[Value]:
    """``matrix`` emits one direction's part of the weights at a position, as (input, gate).

    ``layer`` emits one direction's layer.
    """
    directions = _REVERSED.get(node.attributes.pop("direction", "forward"))
    if directions is None:
        raise OperandError("has an unknown direction")
    batch_first = node.attributes.pop("layout", 0)
    if batch_first:
        for position in (0, 5, 6):
            if value := node.optional_input(position):
                node.inputs[position] = node.transpose(value, 1, 0, 2)
    _check_sizes(node, len(directions))
    ops = _operators(node, directions)
    outputs, *states = zip(
        *(_one_way(node, op, i, matrix, layer) for i, op in enumerate(ops)), strict=True
    )
    results = [
        node.emit(Concat(axis), *(node.unsqueeze(part, axis) for part in parts))
        for parts, axis in [(outputs, 1), *((state, int(batch_first)) for state in states)]
    ]
    return [node.transpose(results[0], 2, 0, 1, 3), *results[1:]] if batch_first else results


def _check_sizes(node: SourceNode, directions: int) -> None:
    units, shape = node.attributes.pop("hidden_size", None), node.input(2).shape
    if units is not None and shape and differ(shape[-1], units):
        raise OperandError(f"has a hidden_size of {units}, but recurrent weights of shape {shape}")
    for value in filter(None, map(node.optional_input, (1, 2, 3, 5, 6, 7))):
        if value.shape and differ(value.shape[0], directions):
            raise OperandError(f"has {directions} directions, but an operand of {value.shape}")


def _activations(node: SourceNode, directions: int) -> list[activations.Activation]:
    """Make the node's activations. Those that have parameters take them in turn from two lists."""
    defaults = _DEFAULTS[node.op_type] * directions
    names = node.attributes.pop("activations", defaults)
    if len(names) < len(defaults):
        raise OperandError(f"needs {len(defaults)} activations, got {len(names)}")
    lists = {key: node.attributes.pop(f"activation_{key}", []) for key in ("alpha", "beta")}
    chosen = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise NotSupportedError(f"activation {name}")
        kind = _ACTIVATIONS[name.lower()]
        keys = kind.__struct_fields__
        parameters = dict.fromkeys(keys, 0.0) if kind in _ZERO_BY_DEFAULT else {}
        parameters |= {key: lists[key].pop(0) for key in keys if lists[key]}
        chosen.append(kind(**parameters))
    return chosen


def _operators(node: SourceNode, directions: list[bool]) -> list[Recurrent]:
    """Make one recurrent operator for each direction."""
    functions = iter(_activations(node, len(directions)))
    clip, linear = node.attributes.pop("clip", None), node.attributes.pop("linear_before_reset", 0)
    if clip is not None and clip < 0:
        clip = None
    coupled = node.attributes.pop("input_forget", 0) == 1
    ops: list[Recurrent] = []
    for reverse in directions:
        f, *rest = (next(functions) for _ in _DEFAULTS[node.op_type])
        shared: dict[str, Any] = {"reverse": reverse, "clip": clip}
        if node.op_type == "RNN":
            ops.append(RnnLayer(activation=f, **shared))
        elif node.op_type == "GRU":
            ops.append(
                GruLayer(gate=f, activation=rest[0], linear_before_reset=bool(linear), **shared)
            )
        else:
            ops.append(
                LstmLayer(
                    gate=f,
                    activation=rest[0],
                    cell_activation=rest[1],
                    input_forget=coupled,
                    **shared,
                )
            )
    return ops


def _one_way(
    node: SourceNode, op: Recurrent, direction: int, matrix: _Matrix, layer: _Layer
) -> Sequence[Value]:
    """Emit the layer for one direction, with that direction's part of each weight and state."""

    def part(position: int) -> Value | None:
        value = node.optional_input(position)
        return value and node.emit(Gather(), value, ints(direction))

    weights, recurrent = (matrix(node, position, direction) for position in (1, 2))
    x, last_bias = multiply(node, node.input(0), weights), None
    if biases := part(3):
        rows = node.reshape(biases, 2, op.gates, -1)
        first, second = (node.emit(Gather(), rows, ints(index)) for index in (0, 1))
        if isinstance(op, GruLayer):  # The reset gate may apply to the candidate's recurrent bias.
            last_bias = node.emit(Gather(), second, ints(2))
            second = node.emit(Mul(), second, constant([[1], [1], [0]], second.dtype))
        x = node.emit(Add(), x, node.reshape(node.emit(Add(), first, second), -1))
    operands = [x, recurrent, node.optional_input(4), _unless_empty(node, part(5))]
    if isinstance(op, LstmLayer):
        peepholes = part(7)
        operands += [_unless_empty(node, part(6)), peepholes and node.reshape(peepholes, 3, -1)]
    elif isinstance(op, GruLayer):
        operands.append(last_bias)
    return layer(node, op, operands)


def _unless_empty(node: SourceNode, state: Value | None) -> Value | None:
    """Zero the first state of a sequence of length 0, since onnxruntime gives zeros as its last."""
    x, lengths = node.input(0), node.optional_input(4)
    if not state or (not lengths and x.shape and differ(x.shape[0], 0)):
        return state
    lengths = node.unsqueeze(lengths or node.emit(Shape(0, 1), x), 1)
    has_steps = node.emit(Greater(), lengths, constant(0, lengths.dtype))
    return node.emit(Where(), has_steps, state, constant(0, state.dtype))
