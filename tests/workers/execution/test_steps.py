"""A step on the wire: what its worker copies, and that it trusts none of the state's pairs."""

import numpy as np
import pytest

from tests.support import stateful_models
from tests.support.raw import FAILED, FINISHED, RawClient
from trilane.runtime.protocol.records import UNCHANGED, Input, OutputSlot
from trilane.runtime.protocol.worker import Run
from trilane.runtime.system import shm
from trilane.runtime.tensors import Signature, TensorSpec
from trilane.workers.execution.segments import Segment
from trilane.workers.execution.step_binding import StepBinding

SETTINGS = stateful_models.installing("misfits")
INPUTS = [[1, 0, "float32", [4]], [1, 64, "float32", [4]]]
Y, SPARE = [1, 128, 16, False], [1, 192, 16, False]


def step(raw, request, state, outputs=(Y, SPARE), *, model=1, inputs=INPUTS, profile_runs=0):
    raw.order([*raw.submission(request, model, inputs, outputs), profile_runs, None, state])
    _, _, status, failure, _, outputs, *_ = raw.receive()
    return status, failure, outputs


@pytest.mark.parametrize(
    ("state", "options", "why"),
    [
        ([[2, 1]], {}, "from output 2 to input 1"),
        ([[1, 2**62]], {}, "declares 2 inputs"),
        ([[1, 1], [0, 1]], {}, "twice"),
        ([[1, 1], [1, 0]], {}, "twice"),
        ([[1, 1]], {"outputs": [Y]}, "but the request has 2 and 1"),
        ([[1, 1]], {"outputs": [Y, [1, 196, 16, False]]}, "aligned to 64"),
        ([[1, 1]], {"outputs": [Y, [1, 192, 65, False]]}, "must lie inside"),
        ([[1, 1]], {"outputs": [Y, [1, 2**62, 2**62, False]]}, "must lie inside"),
        ([[1, 1]], {"outputs": [], "profile_runs": 1}, "cannot have state"),
    ],
)
def test_a_wrong_step_fails_and_the_next_runs(daemon, state, options, why):
    with RawClient(daemon.address) as raw:
        memory = np.frombuffer(raw.set_up(stateful_models.summing(), bytes(256)), "f")
        memory[:4], memory[16:20] = 1, 2
        status, failure, _ = step(raw, 1, state, **options)
        assert status == FAILED and why in failure[1] and not memory[32:].any()
        assert step(raw, 2, [[1, 1]]) == (FINISHED, None, [["float32", [4], None]] * 2)
        assert memory[[16, 32, 48]].tolist() == [2, -3, 3]


@pytest.mark.parametrize("pair", [[0, 0], [3, 2]], ids=["another type", "text"])
def test_state_is_numbers_of_one_type(daemon, pair):
    with RawClient(daemon.address) as raw:
        raw.hello(capabilities=["types"])
        raw.attach(1, bytes(256))
        raw.send(["use", 1, "misfits", []])
        assert [raw.receive()[0] for _ in range(2)] == ["welcome", "loaded"]
        kinds = [("int64", []), ("float32", [4]), ("str", [3]), ("int8", [4])]
        status, failure, _ = step(raw, 1, [pair], [Y] * 5, inputs=[[1, 0, *x] for x in kinds])
        assert status == FAILED and "state is numbers, of one type" in failure[1]


SIDE = 64
"""The state is a square of floats."""


@pytest.fixture
def binding():
    size, specs = 4 * SIDE**2, (TensorSpec("state", (None, None), "float32"),)
    inputs, slots = (Input(1, 0, "float32", (SIDE, SIDE)),), (OutputSlot(1, size, size, False),)
    segment = Segment(shm.allocate("test", 2 * size))
    np.frombuffer(segment.mapping, "f")[: SIDE**2] = np.arange(SIDE**2)
    run = Run(1, 1, 1, "model", inputs, slots, 0, None, state=((0, 0),))
    return StepBinding(run, Signature(specs, specs), {(1, 1): segment}, 2**20)


def test_only_the_input_itself_or_a_view_of_just_that_is_unchanged(binding):
    (present,), spare = binding.inputs, binding.places[0][1].view("f")
    for same in (present, present[...], present.ravel().reshape(SIDE, SIDE)):
        assert binding.deliver([same])[0][0].spill_offset == UNCHANGED and not spare.any()
    for other in (present.T, present[::-1], present[1:], present.reshape(2, -1), present.copy()):
        (output,), _ = binding.deliver([other])
        assert (output.shape, output.spill_offset) == (other.shape, None)
        assert np.array_equal(spare[: other.size].reshape(other.shape), other)
        assert binding.deliver([present])[0][0].spill_offset == UNCHANGED


def test_what_lies_in_the_slot_ends_up_at_its_start_and_in_order(binding):
    spare = binding.places[0][1].view("f").reshape(SIDE, SIDE)
    for part in (spare, spare[:40], spare[8:], spare.T):
        spare[...] = binding.inputs[0]
        expected = part.copy()
        assert binding.deliver([part])[0][0].spill_offset is None
        assert np.array_equal(spare[: len(part)], expected)
