"""A step reuses the planning of an earlier one that is like it, and of no other."""

import numpy as np
import pytest

from tests.workers.compute.models import Builder, Core, assert_close, check, noise, run_onnxruntime
from trilane import InvalidDataError
from trilane.workers.compute.executor import templates
from trilane.workers.compute.executor.plan import Plan
from trilane.workers.compute.limits import KEPT_BYTES
from trilane.workers.compute.native.team import phases


@pytest.fixture
def recorded(monkeypatch):
    """The names of the steps that are recorded, rather than copied."""
    names, record = [], templates.record

    def noting(table, op, tensors):
        names.append(op.name)
        return record(table, op, tensors)

    monkeypatch.setattr(templates, "record", noting)
    return names


def stack(layers):
    b = Builder()
    x = b.input("x", (1, 40, "n"))
    for seed in range(layers):
        y = b.Conv(x, noise(40, 40, 3, seed=seed) / 11, noise(40, seed=seed), pads=[1, 1])
        scores = b.Div(b.MatMul(y, b.Transpose(x, perm=[0, 2, 1])), 3000.0)
        mixed = b.MatMul(b.Softmax(scores), y)
        x = b.Tanh(b.Add(x, b.Slice(b.Pad(mixed, [0, 0, 2, 0, 0, 0]), [0], [-2], [2])))
    return b.build(x)


@pytest.mark.parametrize("least", [0, 1 << 62], ids=["with phases", "without"])
def test_further_layers_record_nothing(monkeypatch, recorded, least):
    monkeypatch.setattr(phases, "LEAST_SHARED_CYCLES", least)
    counts = []
    for layers in (3, 7):
        core, x = Core(model := stack(layers)), noise(1, 40, 3000)
        recorded.clear()
        assert_close(core.run(x), run_onnxruntime(model, x))
        counts.append(len(recorded))
    assert 0 < counts[0] == counts[1]


def test_a_plan_gives_the_same_bytes_whatever_was_planned_before():
    model = stack(3)
    used = Core(model)
    for length in (5, 20_000, 6, 700, 20_001, 7):
        x = noise(1, 40, length)
        assert used.run(x)[0].tobytes() == Core(model).run(x)[0].tobytes()


def test_only_the_steps_whose_shapes_change_are_recorded_again(recorded):
    b = Builder()
    token = b.Softmax(b.MatMul(b.input("token", (1, 8)), noise(8, 8)))
    core = Core(model := b.build(b.Concat(b.input("past", ("n", 8)), token, axis=0)))
    for length in (3, 4):
        recorded.clear()
        inputs = noise(1, 8, seed=length), noise(length, 8)
        assert_close(core.run(*inputs), run_onnxruntime(model, *inputs))
    assert recorded == ["Concat"]


def test_a_step_whose_operands_are_one_tensor_is_no_pattern_for_others():
    b = Builder()
    x, y = b.input("x", ("n", "n")), b.input("y", ("n", "n"))
    check(b.build(b.Concat(x, x, axis=0), b.Concat(x, y, axis=0)), noise(4, 4), noise(4, 4, seed=1))


def test_steps_that_differ_only_in_their_constants():
    b = Builder()
    x = b.input("x", ("n", 50))
    slices = [b.Slice(x, [start], [start + 9], [1]) for start in (0, 7)]
    pads = [b.Pad(x, [0, 1, 0, 1], value) for value in (1.0, 2.0)]
    picks = [b.Gather(x, np.random.default_rng(seed).permutation(50), axis=1) for seed in (0, 1)]
    sizes = [b.Gather(np.arange(99) * factor, b.Shape(x)) for factor in (2, 3)]
    check(b.build(*slices, *pads, *picks, *sizes), noise(3, 50))


def test_constants_that_need_no_expanding_keep_their_own_elements():
    b = Builder()
    x = b.input("x", ("n", 1, 64))
    tokens = [b.Expand(noise(1, 1, 64, seed=seed), b.Shape(x)) for seed in (1, 2)]
    check(b.build(b.Concat(*tokens, x, axis=1)), noise(1, 1, 64))


def test_a_plan_that_is_too_large_to_keep_is_not_recorded_again(recorded):
    b = Builder()
    core = Core(b.build(b.ReduceMax(b.Neg(b.input("x", ("n",))))))
    for number in (1, 2):
        recorded.clear()
        assert core.run(np.full(KEPT_BYTES // 4, number, np.float32))[0] == -number
    assert not recorded


def growing():
    """Looks tokens up, appends them to a cache and sums over that, with steps of every role."""
    b = Builder()
    token, past = b.input("token", (1,), np.int64), b.input("past", ("n", 64))
    cache = b.Concat(past, b.MatMul(b.Gather(noise(9, 64), token), noise(64, 64)), axis=0)
    places = b.Range(0, b.Gather(b.Shape(cache), 0), 1)
    weights = b.Unsqueeze(b.Softmax(b.Sin(b.Cast(places, to=1))), [0])
    mixed = b.MatMul(weights, b.CumSum(b.Tanh(cache), 0))
    return b.build(b.Gather(b.MatMul(mixed, noise(64, 9)), token, axis=1), cache)


def test_a_cache_that_grows_revises_its_plan(monkeypatch):
    monkeypatch.setattr(phases, "LEAST_SHARED_CYCLES", 0)
    made, bind = [], Plan.bind
    monkeypatch.setattr(Plan, "bind", lambda *args, **named: made.append(1) or bind(*args, **named))
    core, fresh, cache = Core(model := growing()), Core(model), noise(30, 64)
    revised = 0
    for step in range(120):
        inputs, before = (np.int64([step % 9]), cache), len(made)
        y, cache = core.run(*inputs)
        revised += len(made) == before
        fresh.executable.trim()
        assert [y.tobytes(), cache.tobytes()] == [x.tobytes() for x in fresh.run(*inputs)]
    assert revised > 100
    assert_close([y, cache], run_onnxruntime(model, *inputs))


def test_a_revised_plan_explains_a_failure_and_leaves_the_earlier_ones_as_they_were(monkeypatch):
    monkeypatch.setattr(phases, "LEAST_SHARED_CYCLES", 0)
    core, requests = (
        Core(model := growing()),
        [(np.int64([1]), noise(n, 64)) for n in range(80, 85)],
    )
    for inputs in requests:
        core.run(*inputs)
    with pytest.raises(InvalidDataError, match="index 9, out of range"):
        core.run(np.int64([9]), noise(85, 64))
    for inputs in [*requests, (np.int64([2]), noise(86, 64))]:
        assert_close(core.run(*inputs), run_onnxruntime(model, *inputs))
