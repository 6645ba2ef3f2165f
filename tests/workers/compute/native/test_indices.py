"""An index or a length that is out of range is an error, and is never used as an address."""

import numpy as np
import pytest

from tests.workers.compute.native.support.checking import compile_draw, new_draw
from tests.workers.compute.native.support.guarded import run_guarded
from tests.workers.compute.native.support.machines import FLOAT_MACHINES, named
from tests.workers.compute.native.support.region import SIDES
from trilane.runtime.errors import InvalidDataError
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ops.arithmetic.activations import Tanh
from trilane.workers.compute.ops.layers.attention import ExtendCache
from trilane.workers.compute.ops.layers.recurrent import RnnLayer
from trilane.workers.compute.ops.structure.indexing import Gather, Lookup

pytestmark = [
    pytest.mark.parametrize("machine", named(FLOAT_MACHINES)),
    pytest.mark.parametrize("dtype", [np.int32, np.int64]),
]


def _far_out(dtype):
    """The last one is in range if it is cut to 32 bits."""
    limits = np.iinfo(dtype)
    return [limits.min, limits.max, *[2**32 + 1] * (limits.bits > 32)]


def _assert_refused(draw, machine, y, numbers, message):
    """Put each number in turn at a random place of the last input."""
    draw.expect(y)
    program, _ = compile_draw(draw, machine.target)
    for number, side in numbers:
        spoilt = draw.arrays[-1].copy()
        spoilt[draw.number(0, len(spoilt) - 1)] = number
        with pytest.raises(InvalidDataError, match=message.format(number)):
            run_guarded(program, [*draw.arrays[:-1], spoilt], machine, side)


@pytest.mark.parametrize("kind", [Gather, Lookup])
def test_a_bad_index_is_refused(machine, dtype, kind):
    draw, (end, start) = new_draw(machine, kind.__name__, dtype.__name__), SIDES
    size, axis = draw.number(2, 9), draw.number(0, 1)
    x = draw.input([2, draw.dim(size), draw.dim(draw.width())][1 - axis :])
    y = draw.emit(kind(axis), x, draw.input([draw.dim(20)], data=np.zeros(20, dtype)))
    numbers = [(size, end), (-size - 1 if kind is Gather else -1, start)]
    numbers += [(number, end) for number in _far_out(dtype)]
    _assert_refused(draw, machine, y, numbers, f"got index {{}}, out of range for {size} entries")


def test_an_index_into_nothing_is_refused(machine, dtype):
    draw = new_draw(machine)
    draw.expect(draw.input([1]))
    x, indices = draw.input((0, 5)), draw.input([1], data=np.zeros(1, dtype))
    draw.expected[0] = draw.expected[0]._replace(value=draw.emit(Gather(), x, indices))
    program, _ = compile_draw(draw, machine.target)
    with pytest.raises(InvalidDataError, match="got index 0, out of range for 0 entries"):
        run_guarded(program, draw.arrays, machine, SIDES[0])


def test_a_bad_length_of_a_sequence_is_refused(machine, dtype):
    draw = new_draw(machine, dtype.__name__)
    x, weights = draw.input((4, 3, 5)), draw.constant((5, 5))
    y = draw.emit(RnnLayer(activation=Tanh()), x, weights, draw.input([3], data=np.ones(3, dtype)))
    numbers = [(number, SIDES[0]) for number in (-1, 5, *_far_out(dtype))]
    _assert_refused(draw, machine, y, numbers, "needs lengths from 0 to 4, got .*{}")


@pytest.mark.parametrize(("length", "too_many"), [(9, 6), (6, 5)])
def test_a_bad_length_of_a_cache_is_refused(machine, dtype, length, too_many):
    draw = new_draw(machine, dtype.__name__)
    new, past = draw.input((3, 2, 2, 8)), draw.input((3, 2, 5, 8))
    y = draw.emit(ExtendCache(), new, past, draw.input([3], data=np.ones(3, dtype)), ints(length))
    numbers = [(number, SIDES[0]) for number in (-1, too_many, *_far_out(dtype))]
    _assert_refused(draw, machine, y, numbers, "cannot put 2 positions after {}")
