"""Sequences within a graph, against onnxruntime."""

import numpy as np
import pytest

from tests.workers.compute.importers.control.models import COLLECTING, SEQUENCES, collecting, parsed
from tests.workers.compute.models import Core, assert_close, check, noise, run_onnxruntime
from trilane.runtime.errors import (
    InvalidDataError,
    NotSupportedError,
)


def test_sequences_within_a_graph():
    check(SEQUENCES, noise(5, 7), np.array(True))


@pytest.mark.parametrize("rows", [2, "n"])
def test_parts_of_size_1_lose_their_axis_as_in_pytorchs_unbind(rows):
    model = parsed(f"""
        main (float[{rows}, 3] x) => (y) <int64 one = {{1}}> {{
            parts = SplitToSequence <keepdims = 0> (x, one)  y = SequenceAt (parts, one)
        }}""")
    check(model, noise(2, 3))


def test_a_computed_position_among_parts_is_checked():
    model = parsed("""
        main (float[n] x, int64 at) => (y) <int64 two = {2}> {
            parts = SplitToSequence (x, two)  y = SequenceAt (parts, at)
        }""")
    core = check(model, noise(5), np.array(-1))
    with pytest.raises(InvalidDataError):
        core.run(noise(5), np.array(3))


@pytest.mark.parametrize(
    "model",
    [
        COLLECTING,
        collecting("Mul (part, t)", "axis = 0", "SplitToSequence (x, sizes)"),
        collecting("Mul (part, t)", "axis = 0"),
        collecting("Mul (part, t)", "axis = 1", "SplitToSequence (x)"),
        collecting("Mul (part, t)", "axis = -1, new_axis = 1"),
        collecting("Identity (t)", "axis = 0, new_axis = 1"),
        collecting("Neg (part)", "axis = 0", "SplitToSequence <keepdims = 0> (x, one)"),
        collecting("Expand (t, sizes)", "axis = 0"),
        collecting("Expand (t, sizes)", "axis = 0, new_axis = 1"),
    ],
    ids=["ragged", "listed", "rows", "later", "stack", "scalars", "unbind", "any", "any stack"],
)
def test_a_loop_over_parts_collects_a_sequence(model):
    core = Core(model)
    for shape, sizes, wanted in (
        ((5, 2, 3), [1, 0, 4], 1),
        ((1, 2, 0), [1], 1),
        ((0, 2, 1), [], 0),
    ):
        inputs = noise(*shape), np.array(sizes, np.int64), np.array(wanted, bool)
        if wanted:
            assert_close(core.run(*inputs), run_onnxruntime(model, *inputs))
        else:
            assert core.run(*inputs)[0].shape == shape


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (collecting("Neg (part)", "axis = 1"), "sizes may differ on an axis after the first"),
        (collecting("Neg (part)", "axis = 0", start="SequenceConstruct (x)"), "start empty"),
        (collecting("SequenceLength (old)", "axis = 0"), "depends on the run"),
    ],
    ids=["ragged", "filled", "read"],
)
def test_other_sequences_in_a_loop_are_refused(model, words):
    with pytest.raises(NotSupportedError, match=words):
        Core(model)


def test_a_sequence_that_only_a_run_can_tell_is_refused():
    model = parsed("""
        main (float[n] x) => (y) {
            s = SplitToSequence (x)  [join] y = ConcatFromSequence <axis = 0> (s)
        }""")
    with pytest.raises(NotSupportedError, match=r"depends on the run \(node 'join'\)"):
        Core(model)
