"""The recurrent operators."""

import numpy as np

from tests.support.tflite_files import Slot, given, result, stored, variable
from tests.workers.compute.importers.from_tflite.cases.base import (
    case,
)
from tests.workers.compute.models import integers, noise


def lstm_operands(x, *, coupled=False, peepholes=False, projection=False):
    """Five units, over four features, for a batch of two."""
    outputs, seeds = 3 if projection else 5, iter(range(100))

    def by_gate(count, *shape, wanted=True):
        parts = [noise(*shape, seed=next(seeds)) / 2 if wanted else None for _ in range(count)]
        return [None, *parts[1:]] if coupled else parts

    operands = [x, *by_gate(4, 5, 4), *by_gate(4, 5, outputs), *by_gate(3, 5, wanted=peepholes)]
    operands += [*by_gate(4, 5), *([noise(3, 5), noise(3)] if projection else [None, None])]
    return [*operands, variable(2, outputs), variable(2, 5)]


def sequence_cases():
    for fields in (
        {},
        {"coupled": True, "peepholes": True},
        {"peepholes": True, "projection": True},
    ):
        for major in (False, True):
            x = given(noise(6, 2, 4) if major else noise(2, 6, 4))
            yield case(
                "UNIDIRECTIONAL_SEQUENCE_LSTM",
                *lstm_operands(x, **fields),
                options="UnidirectionalSequenceLSTM",
                fusedActivationFunction=4,
                cellClip=0.6,
                projClip=0.9,
                timeMajor=major,
            )
    yield case(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        given(noise(2, 6, 4)),
        noise(5, 4),
        noise(5, 5),
        noise(5),
        variable(2, 5),
        options="SequenceRNN",
        fusedActivationFunction=4,
    )
    x, norms = given(noise(2, 6, 4)), [1 + noise(5, seed=gate) / 3 for gate in range(4)]
    for coupled in (False, True):
        operands = lstm_operands(x, coupled=coupled, peepholes=True, projection=not coupled)
        operands += [None if coupled else norms[0], *norms[1:]]
        table = {"options": "UnidirectionalSequenceLSTM", "fusedActivationFunction": 4}
        yield case("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, cellClip=0.8, **table)


def bidirectional_cases():
    """With the batch first, LiteRT's LSTM gives varying results for any sequence but the first."""
    for major, merge in ((True, False), (False, True)):
        x = given(noise(6, 2, 4) if major else noise(1, 6, 4))
        fields = {"timeMajor": major, "mergeOutputs": merge, "fusedActivationFunction": 4}
        fields["to"] = [result()] * (2 - merge)
        batch = 2 if major else 1
        ahead, back = lstm_operands(x), lstm_operands(x, coupled=True, peepholes=True)
        operands = *ahead[:18], *back[1:18], *[variable(batch, 5)] * 4, *[None] * 9
        table = "BidirectionalSequenceLSTM"
        yield case("BIDIRECTIONAL_SEQUENCE_LSTM", *operands, options=table, **fields)
        operands = [x]
        for units in (5, 3):
            operands += [noise(units, 4), noise(units, units), noise(units), variable(batch, units)]
        table = "BidirectionalSequenceRNN"
        yield case("BIDIRECTIONAL_SEQUENCE_RNN", *operands, *[None] * 3, options=table, **fields)


def integer_lstm(*, steps=(2, 6), norms=False, **parts):
    """The operands of ``lstm_operands`` in 8 bits, with a cell of 16, and the result."""
    x, state = (0.02, 3), ((0.02, -4) if parts.get("projection") else (1 / 128, 0))
    floats = lstm_operands(None, **parts)
    operands = [given(integers(np.int8, *steps, 4), x)]
    for place, real in enumerate(floats[1:18], 1):
        dtype, scale = (np.int16, 2**-14) if place in (9, 10, 11) else (np.int8, 0.02)
        if place in (12, 13, 14, 15, 17):
            dtype, scale = np.int32, 0.02 / 128 if place == 17 else 2**-22 if norms else 0.02 * x[0]
        whole = None if real is None else (real / scale).round().clip(-(2**31), 2**31).astype(dtype)
        operands.append(None if whole is None else stored(whole, (scale, 0)))
    operands.append(Slot("variable", np.zeros(floats[18].array.shape, np.int8), state))
    operands.append(Slot("variable", np.zeros((2, 5), np.int16), (2**-11, 0)))
    for gate in range(4):
        gains = (2**12 * (1 + noise(5, seed=gate) / 4)).astype(np.int16)
        operands.append(
            stored(gains, (2**-12, 0)) if norms and floats[1 + gate] is not None else None
        )
    within = [Slot("within", np.zeros(0, np.int16), (2**-11, 0))] * 4
    within.append(Slot("within", np.zeros(0, np.int8), (1 / 128, 0)))
    return operands, [result(np.int8, state), *within]


def integer_cases():
    for parts in (
        {},
        {"coupled": True},
        {"peepholes": True},
        {"projection": True},
        {"norms": True},
    ):
        operands, to = integer_lstm(**parts)
        table = {"options": "UnidirectionalSequenceLSTM", "fusedActivationFunction": 4}
        yield case("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, to=to, cellClip=10, **table)


CASES = [*sequence_cases(), *bidirectional_cases(), *integer_cases()]
STEPWISE = [
    case(
        "LSTM",
        *lstm_operands(given(noise(2, 4)), peepholes=True, projection=True),
        options="LSTM",
        fusedActivationFunction=4,
    ),
    case(
        "RNN",
        given(noise(2, 4)),
        noise(5, 4),
        noise(5, 5),
        noise(5),
        variable(2, 5),
        options="RNN",
        fusedActivationFunction=4,
    ),
    case(
        "SVDF",
        given(noise(2, 4)),
        noise(6, 4),
        noise(6, 3),
        noise(3),
        variable(2, 18),
        options="SVDF",
        rank=2,
    ),
]
