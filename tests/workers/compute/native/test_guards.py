"""The harness catches what it is there to catch, as kernels with deliberate faults show."""

import numpy as np
import pytest

from tests.workers.compute.native.support.checking import check, new_draw
from tests.workers.compute.native.support.machines import FLOAT_MACHINES, MACHINES, Machine, named
from tests.workers.compute.native.support.region import FaultError
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import constant
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.library import COPY
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.lowering import selection
from trilane.workers.compute.native.steps.copies import Copies
from trilane.workers.compute.native.target import TARGETS
from trilane.workers.compute.native.vector.memory import BYTE, Span, pointer
from trilane.workers.compute.ops.layers.integers import IntegerMatMul
from trilane.workers.compute.ops.structure.movement import Expand

_SIZE = 21


@kernel
def _copy_and_stray(size, name, place, writes):
    """Copy so many bytes, after touching one byte of an argument."""
    out, stray = pointer("out", BYTE), pointer(name, BYTE)
    if writes:
        stray[place] = 1
    else:
        pointer("spare", BYTE)[0] = stray[place]
    out[Span(0, size)] = pointer("x", BYTE)[Span(0, size)]


def _check_copy(machine, monkeypatch, name, place, *, writes=False, size=_SIZE):
    unheld = np.zeros(_SIZE, BYTE)

    def schedule(self, table, epilogue, out, x, shape):
        scratch, spare = (table.scratch(BYTE, _SIZE) for _ in range(2))
        arrays = {"out": out, "x": x, "scratch": scratch, "spare": spare, "unheld": unheld}
        arguments = {key: address_of(array) for key, array in arrays.items()}
        table.call(COPY, 0, held=table.hold(np.zeros(_SIZE, BYTE)), **arguments)

    monkeypatch.setattr(Copies, "schedule", schedule)
    monkeypatch.setattr(selection, "copy", lambda: _copy_and_stray(size, name, place, writes))
    draw = new_draw(machine)
    draw.expect(draw.emit(Expand(), draw.input([_SIZE], BYTE), ints([1, _SIZE])))
    check(draw, machine, "Copies")


@pytest.mark.parametrize("machine", named(FLOAT_MACHINES))
class TestAStrayAccess:
    @pytest.mark.parametrize(
        ("name", "subject"),
        [("x", "operand 0"), ("out", "result 0"), ("scratch", "scratch"), ("held", "held")],
    )
    def test_is_caught_one_byte_outside_an_array(self, machine, monkeypatch, name, subject):
        for inside, outside in ((0, -1), (_SIZE - 1, _SIZE)):
            _check_copy(machine, monkeypatch, name, inside)
            with pytest.raises(FaultError, match=f"SIGSEGV at byte {outside} of .*{subject}"):
                _check_copy(machine, monkeypatch, name, outside)

    def test_is_caught_if_it_writes_to_an_operand(self, machine, monkeypatch):
        with pytest.raises(FaultError, match="at byte 3 of operand 0"):
            _check_copy(machine, monkeypatch, "x", 3, writes=True)

    def test_is_caught_in_an_array_that_the_table_does_not_hold(self, machine, monkeypatch):
        with pytest.raises(FaultError, match="no tensor, scratch or held array"):
            _check_copy(machine, monkeypatch, "unheld", 0)


@pytest.mark.parametrize("machine", named(FLOAT_MACHINES))
def test_an_element_that_is_never_written_is_caught(machine, monkeypatch):
    with pytest.raises(AssertionError, match="differs with the other litter"):
        _check_copy(machine, monkeypatch, "x", 0, size=_SIZE - 1)


@pytest.mark.parametrize("machine", named(m for m in MACHINES if m.name == "qemu-neon"))
def test_plain_neon_is_emulated_without_the_dot_product(machine):
    draw, zero = new_draw(machine), constant(0, np.int8)
    x, weights = draw.input((2, 8), np.int8), draw.constant((8, 4), np.int8)
    draw.expect(draw.emit(IntegerMatMul(), x, weights, zero, zero))
    with pytest.raises(FaultError, match="SIGILL"):
        check(draw, machine._replace(target=TARGETS["neon-dot"]), "Layer")


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_emulator_is_a_failure_only_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
        Machine("absent", TARGETS["neon"], ("no-such-emulator",)).require()
    assert raised.type is outcome.Exception
