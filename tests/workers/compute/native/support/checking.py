"""Compiles a drawn graph, runs it between guard pages, and holds it to what is expected."""

import contextlib
import os
import sys
import time
import zlib
from functools import cache
from unittest import mock

import numpy as np

from tests.workers.compute.native.support.drawing import Draw
from tests.workers.compute.native.support.guarded import run_guarded
from tests.workers.compute.native.support.machines import (
    STAND_INS,
    add_products_plainly,
    pair_products_plainly,
)
from tests.workers.compute.native.support.region import SIDES
from trilane.workers.compute import native
from trilane.workers.compute.executor import plan
from trilane.workers.compute.executor.runner import WORKSPACE, Runner
from trilane.workers.compute.executor.schedule import Schedule
from trilane.workers.compute.native.lowering import selection
from trilane.workers.compute.native.team import phases
from trilane.workers.compute.workspace import never_interrupt

SEED_FACTOR = int(os.environ.get("TRILANE_TEST_SEEDS", "1"))

_SMALL_BUDGETS = {
    "TASK_CYCLES": (40, 300, 2500),
    "LEAST_SHARED_CYCLES": (0,),
    "_SHARED_CYCLES": (0,),
    "_CLAIM_CYCLES": (1, 300),
    "_NEAR_BYTES": (64, 2048),
    "_FAR_BYTES": (64, 4096),
    "_TRANSPOSED_SIDE": (8, 16),
    "_PIECE": (64,),
    "_STRIDED_PIECE": (2, 7),
}
"""With these, steps cut small tensors into blocks as they do large ones."""


def new_draw(machine, *names):
    """Each machine gets graphs of its own, so that together they try more of them."""
    seed = zlib.crc32(repr((machine.target.name, *names)).encode())
    return Draw(seed, machine.target.lanes)


def _everywhere(name, value):
    """The patches that replace a name in each module of the native core that has it."""
    return [(module, name, value) for module in _homes(name)]


@cache
def _homes(name):
    modules = [module for path, module in sys.modules.items() if path.startswith(native.__name__)]
    homes = [module for module in modules if name in vars(module)]
    assert homes, f"the native core no longer has {name}"
    return homes


def sharing_everything():
    """The patches with which even the smallest step has a phase, and each task is a claim."""
    names = "LEAST_SHARED_CYCLES", "_SHARED_CYCLES", "_CLAIM_CYCLES", "_CYCLES_PER_THREAD"
    return [patch for name in names for patch in _everywhere(name, 1)]


def _small_budgets(draw):
    chosen = {name: draw.choice(values) for name, values in _SMALL_BUDGETS.items()}
    return [patch for name, value in chosen.items() for patch in _everywhere(name, value)]


@contextlib.contextmanager
def patched(patches):
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield


def compile_draw(draw, target):
    """Give the program, and its kernels in the order of their numbers."""
    graph = draw.graph([expected.value for expected in draw.expected])
    spy = mock.Mock(wraps=selection.assemble)
    stands_in = any(target == machine.target for machine in STAND_INS)
    plain = {"dot_add": add_products_plainly, "pair_products": pair_products_plainly}
    dots = [patch for item in plain.items() for patch in _everywhere(*item) if stands_in]
    with patched([*draw.patches, *dots, (selection, "assemble", spy)]):
        program = selection.Selection(graph).compile(target)
    return program, list(spy.call_args.args[0])


def check(draw, machine, step_kind):
    """Check with the real budgets and with small ones, and on the host with everything shared."""
    for budgets in ([], _small_budgets(draw), *[sharing_everything()] * machine.on_host):
        with patched(budgets), _noting(draw, budgets):
            program, _ = compile_draw(draw, machine.target)
            kinds = {type(step.op).__name__ for step in program.steps}
            assert step_kind in kinds
            assert not (draw.fuses and "Map" in kinds), "the epilogue became a step of its own"
            results = run_on_both_sides(program, draw.arrays, machine)
            for result, expected in zip(results, draw.expected, strict=True):
                assert_within(result, expected)


def called_functions(draw, machine):
    """The kernel functions whose code a run of the graph calls."""
    program, kernels = compile_draw(draw, machine.target)
    with patched(sharing_everything()):
        _, called = run_guarded(program, draw.arrays, machine, SIDES[1])
    return {kernels[number].write for number in called}


def kinds_that_share(draw, machine):
    """The names of the kinds of step that have a phase in a run of the graph."""
    (program, _), kinds = compile_draw(draw, machine.target), set()

    def look(planned, _):
        for bound in planned.steps:
            if Schedule([bound], planned.table.library, WORKSPACE).table.phases:
                kinds.add(type(bound.step.op).__name__)

    with patched(sharing_everything()):
        Runner(program).run(draw.arrays, never_interrupt, look)
    return kinds


def run_on_both_sides(program, inputs, machine):
    """Equal bytes from different litter show that all results are written, and no litter read."""
    results, others = (run_guarded(program, inputs, machine, side)[0] for side in SIDES)
    _assert_same_bytes(results, others, "with the other litter")
    if not machine.emulator:
        _assert_same_bytes(
            results, Runner(program).run(inputs, never_interrupt), "in the plain arena"
        )
        for threads in (2, 3, 5):
            _assert_same_bytes(results, run_shared(program, inputs, threads), f"on {threads}")
        for index in range(len(inputs)):
            _assert_same_bytes(results, run_as_step(program, inputs, index, results), "in a step")
    return results


def run_as_step(program, inputs, index, results):
    """Run twice, with one input and all the outputs as state that moves between the runs."""
    runner = Runner(program)
    with patched([(plan, "LEAST_OUTSIDE_BYTES", 1)]):
        for _ in range(2):
            moved = [x.copy() for x in inputs]
            places = {i: (index, np.full(x.nbytes, 0xFF, np.uint8)) for i, x in enumerate(results)}
            outputs = runner.step(moved, places, never_interrupt)
    return outputs


def run_shared(program, inputs, threads):
    """Run on so many threads, however little that gains. The owner lags at first."""
    naps = iter(range(4))

    def lag():
        if next(naps, None) is not None:
            time.sleep(1e-5)

    runner = Runner(program, threads)
    with patched([(phases, "wish", lambda *_: threads), *_everywhere("POLL_CYCLES", 0)]):
        runner.run(inputs, never_interrupt)
        return runner.run(inputs, lag)


def _assert_same_bytes(results, others, circumstance):
    for result, other in zip(results, others, strict=True):
        if result.tobytes() != other.tobytes():
            np.testing.assert_array_equal(result, other, f"the result differs {circumstance}")
            raise AssertionError(f"the bits of a NaN or a zero differ {circumstance}")


def assert_within(result, expected):
    value, low, high = expected
    assert (result.shape, result.dtype) == (low.shape, low.dtype)
    if result.dtype == bool:
        assert result.view(np.uint8).max(initial=0) <= 1
    right = ((low <= result) & (result <= high)) | ((result != result) & (low != low))
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        raise AssertionError(
            f"{(~right).sum()} of the {result.shape} results of {value.node.op.name} are wrong. "
            f"At {at} it is {result[at]!r}, and should be from {low[at]!r} to {high[at]!r}."
        )


@contextlib.contextmanager
def _noting(draw, budgets):
    """Add the graph and the budgets to a failure's message."""
    try:
        yield
    except Exception as error:
        for node in draw.graph([expected.value for expected in draw.expected]).nodes()[:12]:
            shapes = [x and f"{x.dtype}{list(x.shape)}" for x in node.inputs]
            error.add_note(f"{node.op} of {shapes}")
        error.add_note(f"inputs: {[array.shape for array in draw.arrays]}")
        error.add_note(f"budgets: { {name: value for _, name, value in budgets} }")
        raise
