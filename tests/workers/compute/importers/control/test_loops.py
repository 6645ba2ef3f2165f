"""Loops, scans and branches, against onnxruntime."""

import numpy as np
import pytest

import trilane
from tests.workers.compute.importers.control.models import (
    NESTED,
    RECURRENCE,
    TURNED,
    Stopped,
    parsed,
    scan,
    stop_after,
)
from tests.workers.compute.models import Core, assert_close, check, noise
from trilane.runtime.errors import (
    InvalidDataError,
    ResourceExhaustedError,
)
from trilane.workers.compute import workspace
from trilane.workers.compute.workspace import never_interrupt


@pytest.mark.parametrize(
    ("most", "begins", "limit"),
    [(5, 1, 99), (99, 1, 2), (1, 1, 9), (0, 1, 9), (-1, 1, 9), (3, 0, 9)],
)
def test_a_loop_carries_grows_and_stacks(most, begins, limit):
    inputs = np.array(most), np.array(begins, bool), noise(3, 2), np.array(limit, np.float32)
    core = check(RECURRENCE, *inputs)
    assert "Linear" in core.operators()
    assert [spec.shape for spec in core.signature.outputs][:2] == [(None, 2), (None, 2)]


@pytest.mark.parametrize("truth", [True, False])
def test_loops_and_branches_within_each_other(truth):
    check(NESTED, noise(3), np.array(truth))


def test_a_carried_value_may_change_its_rank():
    model = parsed("""
        main (int64 n, float[2] x) => (y) <int64[1] first = {0}> {
            y = Loop (n, , x) <body = body (int64 i, bool c, a) => (bool d, b) {
                d = Identity (c)  b = Unsqueeze (a, first)
            }>
        }""")
    core = Core(model)
    assert [core.run(np.array(n), noise(2))[0].shape for n in (0, 2)] == [(2,), (1, 1, 2)]


def test_a_scan_along_any_axis_in_either_direction():
    check(scan(""), noise(3), noise(5, 3), noise(5, 3, seed=1))
    core = check(TURNED, noise(3), noise(5, 3), noise(3, 5))
    with pytest.raises(InvalidDataError, match="scanned inputs of one length"):
        core.run(noise(3), noise(5, 3), noise(3, 4))


def endless(step, stacked=""):
    return parsed(f"""
        main (float[n] x, bool c) => (y) <int64[1] times = {{4096}}> {{
            y = If (c) <else_branch = no () => (float[?] r) {{ r = Neg (x) }},
                then_branch = yes () => (float[?] r) {{
                one = Constant <value = float[1] {{1}}> ()
                r {stacked and ", rows"} = Loop (, , one) <body = body
                    (int64 i, bool go, float[?] a)
                    => (bool on, float[?] b {stacked and ", float[?] row"}) {{
                    on = Identity (go)  b = {step}  {stacked}
                }}>
            }}>
        }}""")


def test_an_endless_loop_can_be_interrupted_and_runs_only_in_its_branch():
    core = Core(endless("Identity (a)"))
    with pytest.raises(Stopped):
        core.run(noise(2), np.array(True), checkpoint=stop_after(1000))
    assert_close(core.run(noise(2), np.array(False), checkpoint=stop_after(1000)), [-noise(2)])


def test_what_a_loop_stacks_meets_the_memory_limit(monkeypatch):
    core = Core(endless("Identity (a)", "row = Tile (a, times)"))
    monkeypatch.setattr(workspace, "MAX_RUN_BYTES", 2**22)
    with pytest.raises(ResourceExhaustedError, match="the limit is 4 MiB"):
        core.run(noise(2), np.array(True))


def test_through_the_daemon_loops_meet_the_timeout_and_the_memory_limit(daemon):
    client = daemon.connect()
    with client.load(endless("Neg (a)"), device="core", timeout_ms=100) as model:
        with pytest.raises(trilane.RequestTimeoutError):
            model.run(noise(2), True)
        assert_close(model.run(noise(2), False, timeout_ms=None), [-noise(2)])
    with client.load(endless("Tile (a, times)"), device="core", timeout_ms=None) as model:
        with pytest.raises(trilane.ResourceExhaustedError, match="limit"):
            model.run(noise(2), True)
        assert_close(model.run(noise(2), False), [-noise(2)])


def test_a_profile_has_each_step_of_a_loop_once():
    inputs = np.array(50), np.array(True), noise(3, 2), np.array(99, np.float32)
    (steps,) = Core(RECURRENCE).executable.profile(inputs, never_interrupt, 1)
    (product,) = (step for step in steps if step.operator == "Linear")
    assert product.written_bytes == 50 * inputs[2].nbytes


@pytest.mark.parametrize(
    "bad", ["Reshape (table, five)", "Gather (table, five)", "MatMul (x, table)"]
)
def test_a_branch_that_cannot_be_computed_fails_only_the_runs_that_take_it(bad):
    model = parsed(f"""
        main (float[2] x, bool c) => (y) <float[3] table = {{1, 2, 3}}, int64[1] five = {{5}}> {{
            y = If (c) <then_branch = a () => (float[?] r) {{ [bad] r = {bad} }},
                else_branch = b () => (float[?] r) {{ r = Neg (x) }}>
        }}""")
    core = Core(model)
    assert_close(core.run(noise(2), np.array(False)), [-noise(2)])
    with pytest.raises(InvalidDataError, match="takes a branch in which node 'bad'"):
        core.run(noise(2), np.array(True))
