"""Recurrent layers, in one direction.

Their input is (time, batch, gates * units): the model's input times the input weights, plus the
biases. That part does not depend on the state, so it is computed beforehand as one large product.
"""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.arithmetic.activations import Activation
from trilane.workers.compute.ops.arithmetic.quantisation import RoundToBytes
from trilane.workers.compute.ops.base import (
    BYTES,
    INDICES,
    SINGLE,
    WIDE_FLOATS,
    Operand,
    Operator,
    register,
)
from trilane.workers.compute.shapes import Dim, OperandError, Shape, TensorMeta, check_same
from trilane.workers.compute.workspace import DType, Workspace


def _optional(*names: str) -> tuple[Operand, ...]:
    return tuple(Operand(name, optional=True) for name in names)


class Recurrent(Operator, kw_only=True):
    """The base of the recurrent layers, which give the output at each time and the last states.

    A state that is left out starts as zeros. Past its length, a sequence's outputs are zeros and
    its states stay as they are.
    """

    reverse: bool = False
    clip: float | None = None
    """The bound on the magnitude of the gates, before their activations."""

    operands: ClassVar[tuple[Operand, ...]] = (
        Operand("x"),
        Operand("recurrent weights"),
        Operand("lengths", INDICES, optional=True),
        *_optional("state"),
    )
    types = WIDE_FLOATS
    in_onnx = False
    foldable = False
    gates: ClassVar[int] = 1
    states: ClassVar[int] = 1

    def step(self, work: Workspace, x: Array, weights: Array, *others: Any) -> list[Array]:
        """Compute the next states. ``others`` are the last states, then the remaining operands."""
        raise NotImplementedError

    def other_shapes(self, units: Dim, outputs: Dim) -> list[Shape]:
        """Return the shapes needed of the operands that follow the states."""
        return []

    def dtype(self, shared: DType) -> list[DType]:
        return [shared] * (1 + self.states)

    def shape(self, x: TensorMeta, weights: TensorMeta, *others: TensorMeta | None) -> list[Shape]:
        if x.rank != 3 or weights.rank != 2:
            raise OperandError(f"cannot run over shape {x.shape} with weights of {weights.shape}")
        (time, batch, _), (outputs, columns) = x.shape, weights.shape
        units = columns // self.gates
        check_same(x.shape, (time, batch, units * self.gates), "product of input and weights")
        rows = outputs if self.projects(*others) else units
        check_same(weights.shape, (rows, x.shape[2]), "matrix of recurrent weights")
        states = [(batch, outputs), (batch, units)][: self.states]
        needs = [(batch,), *states, *self.other_shapes(units, outputs)]
        for operand, given, needed in zip(self.operands[2:], others, needs, strict=True):
            if given:
                check_same(given.shape, needed, operand.name)
        return [(time, batch, outputs), *states]

    def projects(self, *others: TensorMeta | None) -> bool:
        """Whether the state goes through a projection, and so may differ in size from the units."""
        return False

    def run(self, work: Workspace, out: Array, *arrays: Any) -> None:
        states, (x, weights, lengths, *others) = arrays[: self.states], arrays[self.states :]
        check_lengths(lengths, len(x))
        for state, first in zip(states, others, strict=False):
            state[...] = 0 if first is None else first
        for time in range(len(x))[:: -1 if self.reverse else 1]:
            work.checkpoint()
            following = self.step(work, x[time], weights, *states, *others[self.states :])
            going = True if lengths is None else (time < lengths)[:, None]
            for state, new in zip(states, following, strict=True):
                np.copyto(state, new, where=going)
            out[time] = following[0] if lengths is None else np.where(going, following[0], 0)

    def activate(self, work: Workspace, activation: Activation | None, x: Array) -> Array:
        return _apply(work, activation, _limit(x, self.clip))


def check_lengths(lengths: Array | None, times: int) -> None:
    if lengths is not None and lengths.size and not 0 <= lengths.min() <= lengths.max() <= times:
        raise OperandError(f"needs lengths from 0 to {times}, got {lengths.tolist()}")


def _limit(x: Array, bound: float | None) -> Array:
    return x if bound is None else x.clip(-bound, bound)


def _apply(work: Workspace, activation: Activation | None, x: Array) -> Array:
    result = np.array(x, order="C")
    if activation is not None and result.size:
        activation.run(work, result, result)
    return result


@register
class RnnLayer(Recurrent, kw_only=True):
    activation: Activation | None

    def step(self, work: Workspace, x: Array, weights: Array, *others: Any) -> list[Array]:
        return [self.activate(work, self.activation, x + others[0] @ weights)]


@register
class GruLayer(Recurrent, kw_only=True):
    """A gated recurrent unit. Its gates are in the order update, reset, candidate."""

    gate: Activation
    activation: Activation
    linear_before_reset: bool = False

    operands = (*Recurrent.operands, *_optional("candidate's recurrent bias"))
    gates = 3

    def other_shapes(self, units: Dim, outputs: Dim) -> list[Shape]:
        return [(units,)]

    def step(self, work: Workspace, x: Array, weights: Array, *others: Any) -> list[Array]:
        (state, bias), split = others, 2 * len(weights)
        gates = self.activate(work, self.gate, x[:, :split] + state @ weights[:, :split])
        update, reset = np.split(gates, 2, axis=1)
        recalled = (state if self.linear_before_reset else state * reset) @ weights[:, split:]
        if bias is not None:
            recalled += bias
        if self.linear_before_reset:
            recalled *= reset
        candidate = self.activate(work, self.activation, x[:, split:] + recalled)
        return [(1 - update) * candidate + update * state]


@register
class LstmLayer(Recurrent, kw_only=True):
    """A long short-term memory.

    Its gates are in the order input, output, forget, candidate, and the first three may have
    peepholes.
    """

    gate: Activation
    activation: Activation | None
    cell_activation: Activation | None
    cell_clip: float | None = None
    projection_clip: float | None = None
    input_forget: bool = False
    """Whether the forget gate is 1 less the input gate."""

    operands = (
        *Recurrent.operands,
        *_optional("cell state", "peepholes", "projection", "projection's bias"),
    )
    gates = 4
    states = 2

    def other_shapes(self, units: Dim, outputs: Dim) -> list[Shape]:
        return [(3, units), (units, outputs), (outputs,)]

    def projects(self, *others: TensorMeta | None) -> bool:
        return others[-2] is not None

    def step(self, work: Workspace, x: Array, weights: Array, *others: Any) -> list[Array]:
        state, cell, peepholes, projection, bias = others
        terms = (x + state @ weights).reshape(len(x), 4, -1)
        if peepholes is not None:
            terms[:, 0:3:2] += peepholes[0:3:2] * cell[:, None]
        gates = self.activate(work, self.gate, terms[:, :3])
        candidate = self.activate(work, self.activation, terms[:, 3])
        kept = 1 - gates[:, 0] if self.input_forget else gates[:, 2]
        cell = _limit(kept * cell + gates[:, 0] * candidate, self.cell_clip)
        if peepholes is not None:  # The output gate's peephole sees the new cell.
            gates[:, 1] = self.activate(work, self.gate, terms[:, 1] + peepholes[1] * cell)
        state = gates[:, 1] * _apply(work, self.cell_activation, cell)
        if projection is not None:
            state = _limit(state @ projection + (0 if bias is None else bias), self.projection_clip)
        return [state, cell]


@register
class QuantisedLstmLayer(LstmLayer, kw_only=True):
    """An LSTM whose recurrent weights are bytes, with a scale and a zero point for each column.

    For their product, the batch's state is quantised to 8 bits over its range at each time.
    """

    operands = (
        Operand("x"),
        Operand("recurrent weights", BYTES),
        *LstmLayer.operands[2:-2],
        Operand("list of scales"),
        Operand("list of zero points", BYTES),
    )
    types = SINGLE

    def other_shapes(self, units: Dim, outputs: Dim) -> list[Shape]:
        return [(3, units), *[(units * self.gates,)] * 2]

    def projects(self, *others: TensorMeta | None) -> bool:
        return False

    def run(self, work: Workspace, out: Array, *arrays: Any) -> None:
        state, cell, x, weights, *others, scales, zeros = arrays
        real = (weights.astype(np.float32) - zeros) * scales
        super().run(work, out, state, cell, x, real, *others, None, None)

    def step(self, work: Workspace, x: Array, weights: Array, *others: Any) -> list[Array]:
        rounded = np.empty_like(others[0])
        RoundToBytes(0, symmetric=False).run(work, rounded, others[0])
        return super().step(work, x, weights, rounded, *others[1:])
