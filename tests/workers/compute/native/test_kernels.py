"""Every kernel against the reference, on random graphs, for every instruction set."""

import importlib
import pkgutil

import pytest

from tests.workers.compute.native.cases import CASES
from tests.workers.compute.native.support.checking import (
    SEED_FACTOR,
    called_functions,
    check,
    kinds_that_share,
)
from tests.workers.compute.native.support.machines import (
    FLOAT_MACHINES,
    HOST_MACHINES,
    MACHINES,
    named,
)
from trilane.workers.compute.native import kernels
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.kernels.sharing import assist
from trilane.workers.compute.native.steps.base import STEPS
from trilane.workers.compute.ops.base import OPERATORS, Copying


@pytest.mark.parametrize("turn", range(SEED_FACTOR))
@pytest.mark.parametrize(
    ("case", "machine"),
    [
        pytest.param(case, machine, id=f"{case.name}-{machine.name}")
        for case in CASES
        for machine in (MACHINES if case.multiplies_bytes else FLOAT_MACHINES)
    ],
)
def test_step_matches_the_reference(case, machine, turn):
    for draw in case.draws(machine, [turn]):
        check(draw, machine, case.step_kind)


def _kernel_functions():
    wrapper = kernel(print).__code__
    for found in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
        for member in vars(importlib.import_module(found.name)).values():
            if getattr(member, "__code__", None) is wrapper:
                yield member.__wrapped__


@pytest.mark.parametrize("machine", named(HOST_MACHINES[:1]))
def test_every_kernel_is_called_by_some_case(machine):
    """No table calls ``assist``, so ``test_walker`` does."""
    missing = set(_kernel_functions())
    missing.remove(assist().write)
    for case in CASES:
        missing -= called_functions(next(case.draws(machine)), machine)
    assert not missing


@pytest.mark.parametrize("machine", named(HOST_MACHINES[:1]))
def test_every_kind_of_step_shares_its_work(machine):
    missing = set(STEPS)
    for case in CASES:
        for draw in case.draws(machine) if case.step_kind in missing else ():
            missing -= kinds_that_share(draw, machine)
    assert not missing


def test_every_kind_of_step_has_a_case():
    assert {case.step_kind for case in CASES} == set(STEPS)


def test_every_copying_operator_has_a_case():
    draws = [next(case.draws(MACHINES[0])) for case in CASES if case.step_kind == "Copies"]
    tested = {type(draw.expected[0].value.node.op) for draw in draws}
    assert tested == {kind for kind in OPERATORS.values() if issubclass(kind, Copying)}
