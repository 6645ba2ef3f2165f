"""TFLite's control flow and resource variables."""

import itertools

import numpy as np
import pytest

import trilane
from tests.support.tflite_files import Writer, stored
from tests.workers.compute.importers.from_tflite import programs
from tests.workers.compute.importers.from_tflite.comparing import check, refusal
from tests.workers.compute.importers.from_tflite.programs import ONE, TRUTH, choose, repeat
from tests.workers.compute.models import Core, integers, noise
from trilane.runtime.errors import InvalidModelError
from trilane.workers.compute.importers.from_tflite import walk
from trilane.workers.compute.importers.from_tflite.operators import control

TESTED = ["IF", "WHILE", "STABLEHLO_COMPOSITE"]
TESTED += ["CALL_ONCE", "VAR_HANDLE", "ASSIGN_VARIABLE", "READ_VARIABLE"]
TRUTHS = np.array([[True], [False]])


def test_branches_nest_and_give_different_shapes():
    requests = [(a, b, noise(2, 3)) for a, b in itertools.product(TRUTHS, TRUTHS)]
    assert check(programs.branches(), *requests).signature.outputs[0].shape == (None, 3)


def test_a_loop_carries_and_grows_and_its_weights_stay_constants():
    core = check(programs.recurrence(), *[(np.int32([n]), noise(1, 4)) for n in (3, 0, 1, 7)])
    assert [spec.shape for spec in core.signature.outputs] == [(1, 4), (None, 4)]
    assert "Linear" in core.operators()


@pytest.mark.parametrize("weights", [None, stored(integers(np.int8, 256, 256) // 2, (0.002, 0))])
def test_a_counted_loop_is_written_out_with_one_copy_of_its_weights(weights):
    model = programs.counted(6, 256, weights)
    core = check(model, [noise(6, 256)])
    assert "LoopStart" not in core.operators() and len(core.image) < 3 * len(model)


def test_a_longer_one_stays_a_loop(monkeypatch):
    monkeypatch.setattr(control, "_MOST_UNROLLED_ITERATIONS", 4)
    assert "LoopStart" in check(programs.counted(), [noise(6, 4)]).operators()


def test_a_composite_is_its_decomposition():
    check(programs.composite(), [noise(2, 3)])


def test_each_request_starts_from_the_initial_variables():
    check(programs.streaming(), [noise(2, 3)], [noise(2, 3, seed=1)])


def test_loops_and_branches_assign_variables():
    check(programs.counting(), *[(np.int32([n]), truth) for n in (0, 1, 4) for truth in TRUTHS])


def test_a_branch_that_is_not_taken_does_not_run():
    """Its loop would never end, and depends on no operand of the branch."""
    w = Writer()

    def forever(_):
        return [repeat(w, lambda y: [w.EQUAL(y, y, to=TRUTH)], lambda y: [w.NEG(y)], ONE)]

    model = w.build(choose(w, w.input([True]), forever, lambda x: [w.NEG(x)], w.input(ONE)))
    check(model, (TRUTHS[1], ONE))


def test_a_bad_constant_fails_only_the_runs_that_take_its_branch():
    w = Writer()

    def bad(x):
        return [w.ADD(x, w.GATHER(noise(3), [7], options="Gather"))]

    model = w.build(choose(w, w.input([True]), bad, lambda x: [w.NEG(x)], w.input(ONE)))
    assert Core(model).run(TRUTHS[1], ONE)[0] == -1
    with pytest.raises(trilane.InvalidDataError):
        Core(model).run(TRUTHS[0], ONE)


def test_a_refusal_names_the_node_within_its_subgraph():
    w = Writer()
    y = choose(w, w.input([True]), lambda x: [w.SKIP_GRAM(x)], lambda x: [x], w.input(ONE))
    assert refusal(w.build(w.NEG(y))).endswith(": SKIP_GRAM (node 'subgraph 1/tensor2').")


def test_subgraphs_that_call_themselves_or_multiply_are_refused(monkeypatch):
    monkeypatch.setattr(walk, "MAX_READ_NODES", 1000)

    def call(x, index):
        return w.STABLEHLO_COMPOSITE(
            x, options="StableHLOComposite", decompositionSubgraphIndex=index
        )

    w = Writer()
    assert "call themselves" in refusal(w.build(call(w.input(ONE), 0)), InvalidModelError)
    w = Writer()
    x = w.input(ONE)
    index = w.subgraph(lambda y: [y], x)
    for _ in range(12):
        index = w.subgraph(lambda y, i=index: [call(y, i) for _ in range(20)][:1], x)
    assert "expand to over" in refusal(w.build(call(x, index)), InvalidModelError)


@pytest.mark.parametrize("device", ["core", "litert"])
def test_an_endless_loop_meets_its_timeout(client, device):
    with client.load(programs.endless(), device=device, timeout_ms=100) as model:
        with pytest.raises(trilane.RequestTimeoutError):
            model.run(ONE)
        assert model.run(-ONE, timeout_ms=None)[0] == 1


def test_a_growing_loop_meets_the_memory_limit(monkeypatch):
    core = Core(programs.endless(grows=True))
    monkeypatch.setattr("trilane.workers.compute.workspace.MAX_RUN_BYTES", 2**22)
    with pytest.raises(trilane.ResourceExhaustedError, match="the limit is 4 MiB"):
        core.run(ONE)
    assert core.run(-ONE)[0] == 1
