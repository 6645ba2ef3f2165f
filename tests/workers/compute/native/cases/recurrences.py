"""Recurrent layers."""

import numpy as np

from tests.workers.compute.native.cases.base import case
from tests.workers.compute.native.cases.products import draw_byte_weights
from tests.workers.compute.native.support.drawing import EPSILON
from trilane.workers.compute.ir.graph import make_node
from trilane.workers.compute.ops.arithmetic import activations
from trilane.workers.compute.ops.arithmetic.activations import HardSigmoid, Sigmoid, Tanh
from trilane.workers.compute.ops.layers.recurrent import (
    GruLayer,
    LstmLayer,
    QuantisedLstmLayer,
    RnnLayer,
)

_GATES = Sigmoid(), Sigmoid(), HardSigmoid(0.25, 0.5)
_ACTIVATIONS = (
    *[Tanh()] * 4,
    activations.Relu(),
    activations.Clamp(-1.0, 2.0),
    activations.LeakyRelu(0.3),
    activations.Elu(0.7),
    activations.Softplus(),
    activations.HardSwish(),
    activations.Gelu(),
    activations.Softsign(),
    activations.ScaledTanh(0.8, 1.2),
    activations.ScaleAndShift(0.5, 0.1),
)
_ROUNDINGS = 24
"""Of the largest state, or of 1. The weights are small enough that errors fade with time."""


def _expect_layer(draw, kind, extra_shape=None, **attributes):
    """``extra_shape`` is what the last operand has before the axis of the units."""
    op = kind(reverse=draw.chance(), clip=draw.choice([None, None, 0.75]), **attributes)
    (times,), (batch,), units = draw.dims(1, 1, 5), draw.dims(1, 1, 11), draw.width(4)

    def noisy(make, *shape, scale=1):
        return make(shape, data=draw.noise(shape, scale))

    x = noisy(draw.input, times, batch, draw.dim(op.gates * units))
    weights = noisy(draw.constant, units, op.gates * units, scale=0.5 / units**0.5)
    lengths = draw.rng.integers(0, times + 1, batch, draw.choice([np.int32, np.int64]))
    optional = [
        draw.operand([batch], data=lengths),
        *(noisy(draw.operand, batch, units) for _ in range(op.states)),
        *([] if extra_shape is None else [noisy(draw.operand, *extra_shape, units, scale=0.3)]),
    ]
    given = [value if draw.chance(0.6) else None for value in optional]
    results = make_node(op, [x, weights, *given]).outputs
    largest = max(abs(draw.reference(y)).max(initial=1) for y in results)
    for y in results:
        draw.expect(y, _ROUNDINGS * EPSILON * largest)


@case("Recurrence", 2)
def rnn(draw):
    _expect_layer(draw, RnnLayer, activation=draw.choice([None, *_ACTIVATIONS]))


@case("Recurrence", 1, {"reset-first": False, "product-first": True})
def gru(draw, linear_before_reset):
    activations = {"gate": draw.choice(_GATES), "activation": draw.choice(_ACTIVATIONS)}
    _expect_layer(draw, GruLayer, (), linear_before_reset=linear_before_reset, **activations)


@case("Recurrence", 3)
def lstm(draw):
    activations = {name: draw.choice([None, *_ACTIVATIONS]) for name in ("", "cell_")}
    _expect_layer(
        draw,
        LstmLayer,
        (3,),
        gate=draw.choice(_GATES),
        activation=activations[""],
        cell_activation=activations["cell_"],
        cell_clip=draw.choice([None, 0.5]),
        input_forget=draw.chance(0.3),
    )


@case("QuantisedRecurrence", 2, multiplies_bytes=True)
def quantised_lstm(draw):
    """It takes one step, since a rounding that went the other way would change the next."""
    op = QuantisedLstmLayer(gate=Sigmoid(), activation=Tanh(), cell_activation=Tanh())
    (batch,), units, dtype = draw.dims(1, 1, 11), draw.width(4), draw.choice(["int8", "uint8"])
    weights = draw_byte_weights(draw, (units, 4 * units), dtype)
    scales = draw.operand([4 * units], data=draw.noise([4 * units], 0.003 / units**0.5))
    zeros = np.resize(draw.data([draw.choice([1, 4 * units])], dtype), 4 * units)
    state = draw.operand((batch, units), data=draw.noise((batch, units), draw.choice([0, 1, 1])))
    x, parameters = draw.input((1, batch, 4 * units)), (scales, draw.constant((), data=zeros))
    y = draw.emit(op, x, weights, None, state, None, None, *parameters)
    draw.expect(y, _ROUNDINGS * EPSILON)
