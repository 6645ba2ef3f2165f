"""Recurrent operators. They take their state and return the next, so requests share none.

``x`` is (batch, features) for one step. For ``lstm`` and ``rnn`` it may be (batch, time, features),
and a state of ``None`` is zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.lowering import (
    Activation,
    Form,
    activation_op,
    stored,
    tensor,
)
from trilane.workers.compute.builder.recorder import OperatorFamily
from trilane.workers.compute.builder.registry import operator
from trilane.workers.compute.builder.tensor import IrTensor, Operand, Tensor
from trilane.workers.compute.ir.emitter import ints, rank_of
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.arithmetic import reductions
from trilane.workers.compute.ops.arithmetic.activations import Sigmoid
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Mul, Neg
from trilane.workers.compute.ops.layers.matmul import MatMul
from trilane.workers.compute.ops.layers.recurrent import LstmLayer, Recurrent, RnnLayer
from trilane.workers.compute.ops.structure import movement
from trilane.workers.compute.ops.structure.padding import Pad
from trilane.workers.compute.shapes import OperandError, check_same


class RecurrentOperators(OperatorFamily):
    """The methods of ``Graph`` for recurrent layers."""

    def _floats(self, x: Operand, *operands: Operand | None) -> list[Any]:
        """Return the operands' real values in the float type of ``x``, which the state shares."""
        if tensor(x).dtype.kind != "f":
            raise NotSupportedError(f"an input of {tensor(x).dtype}")
        form = Form.like(x, None)
        return [None if given is None else self._lower.real(given, 1, form) for given in operands]

    def _run(
        self,
        op: Recurrent,
        x: Operand,
        weights: Sequence[Value],
        bias: Value | None,
        others: Sequence[Value | None],
        time_major: bool,
    ) -> list[Tensor]:
        """Multiply all of ``x`` by the input weights, then run ``op``. Return y and the states."""
        lower, steps = self._lower, stored(x)
        if (rank := rank_of(steps)) not in (2, 3):
            raise OperandError(f"needs x with 2 or 3 axes, got shape {steps.shape}")
        order = (0, 1, 2) if time_major else (1, 0, 2)
        steps = lower.unsqueeze(steps, 0) if rank == 2 else lower.transpose(steps, *order)
        matrix, recurrent = (lower.transpose(value, 1, 0) for value in weights)
        gates = lower.emit(MatMul(), steps, matrix)
        if bias:
            check_same(bias.shape or (), matrix.meta.shape[1:], "bias")
            gates = lower.emit(Add(), gates, bias)
        y, *states = lower.emit_all(op, [gates, recurrent, None, *others])
        y = lower.squeeze(y, 0) if rank == 2 else lower.transpose(y, *order)
        return [IrTensor(value) for value in (y, *states)]

    @operator(30)
    def rnn(
        self,
        x: Operand,
        weights: Operand,
        recurrent_weights: Operand,
        bias: Operand | None = None,
        state: Operand | None = None,
        *,
        activation: Activation = "tanh",
        time_major: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """A plain recurrent layer, which gives (y, state).

        Each step is activation(x @ weights.T + state @ recurrent_weights.T + bias).
        """
        *matrices, offsets, first = self._floats(
            x, tensor(weights), tensor(recurrent_weights), bias, state
        )
        op = RnnLayer(activation=activation_op(activation))
        y, last = self._run(op, x, matrices, offsets, [first], time_major)
        return y, last

    @operator(28)
    def lstm(
        self,
        x: Operand,
        weights: Sequence[Operand | None],
        recurrent_weights: Sequence[Operand | None],
        biases: Sequence[Operand | None] | None = None,
        state: Operand | None = None,
        cell: Operand | None = None,
        *,
        peepholes: Sequence[Operand | None] | None = None,
        projection: Operand | None = None,
        projection_bias: Operand | None = None,
        activation: Activation = "tanh",
        cell_clip: float | None = None,
        projection_clip: float | None = None,
        time_major: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A long short-term memory layer, which gives (y, state, cell).

        Lists have an entry for each gate: input, forget, cell and output. ``peepholes`` has none
        for the cell. An input gate of ``None`` is 1 - forget. Weights are (units, features).
        """
        lower, coupled = self._lower, bool(weights) and weights[0] is None

        def joined(name: str, parts: Sequence[Operand | None] | None, count: int = 4) -> Value:
            """Join the gates' tensors in the order that ``LstmLayer`` takes."""
            missing = [part is None for part in parts or ()]
            if parts is None or missing != [coupled] + [False] * (count - 1):
                raise OperandError(
                    f"needs {count} {name}, and the input gate's in all lists or in none"
                )
            entry, forget, *middle, exit_ = self._floats(x, *parts)
            entry = entry or lower.emit(Neg(), forget)  # sigmoid(-z) = 1 - sigmoid(z)
            if len({tensor(part).shape for part in parts if part is not None}) > 1:
                raise OperandError(f"needs {name} of one shape")
            return lower.emit(movement.Concat(0), entry, exit_, forget, *middle)

        if projection is None and projection_bias is not None:
            raise OperandError("has a projection_bias but no projection")
        first, first_cell, matrix, offsets = self._floats(
            x, state, cell, projection, projection_bias
        )
        holes = (
            None if peepholes is None else lower.reshape(joined("peepholes", peepholes, 3), 3, -1)
        )
        function = activation_op(activation)
        op = LstmLayer(
            gate=Sigmoid(),
            activation=function,
            cell_activation=function,
            cell_clip=_bound(cell_clip),
            projection_clip=_bound(projection_clip),
        )
        y, last, last_cell = self._run(
            op,
            x,
            [joined("weights", weights), joined("recurrent_weights", recurrent_weights)],
            None if biases is None else joined("biases", biases),
            [first, first_cell, holes, matrix and lower.transpose(matrix, 1, 0), offsets],
            time_major,
        )
        return y, last, last_cell

    @operator(29)
    def svdf(
        self,
        x: Operand,
        feature_weights: Operand,
        time_weights: Operand,
        bias: Operand | None,
        state: Operand,
        *,
        rank: int = 1,
        activation: Activation = None,
    ) -> tuple[Tensor, Tensor]:
        """Gives (y, state), where each unit of y sums ``rank`` filters over their memory.

        Weights are (filters, features) and (filters, memory). The state is (batch, filters *
        memory), and starts as zeros.
        """
        lower, shape = self._lower, tensor(time_weights).shape
        filters, memory = shape if shape and len(shape) == 2 else (None, None)
        if not filters or not memory or rank < 1 or filters % rank:
            raise OperandError(f"needs time_weights of (a multiple of {rank}, memory), got {shape}")
        matrix, times, past, offsets = self._floats(
            x, tensor(feature_weights), time_weights, tensor(state), bias
        )
        feature = lower.unsqueeze(lower.emit(MatMul(), stored(x), lower.transpose(matrix, 1, 0)), 2)
        past = lower.cut(lower.reshape(past, 0, filters, memory), 2, 0, memory - 1)
        recalled = lower.emit(movement.Concat(2), past, feature)
        terms = lower.reshape(lower.emit(Mul(), recalled, times), 0, filters // rank, rank * memory)
        y = lower.emit(reductions.ReduceSum(keepdims=0), terms, ints([2]))
        if offsets:
            check_same(offsets.shape or (), (filters // rank,), "bias")
            y = lower.emit(Add(), y, offsets)
        shifted = lower.emit(Pad(), recalled, ints([0, 0, -1, 0, 0, 1]))
        following = IrTensor(lower.reshape(shifted, 0, filters * memory))
        return lower.finish(y, Form.like(x, None), activation), following


def _bound(clip: float | None) -> float | None:
    """Check a clip. A clip of 0 means none, as in TFLite."""
    if clip is not None and not clip >= 0:
        raise OperandError(f"needs a clip of 0 or more, got {clip}")
    return clip or None
