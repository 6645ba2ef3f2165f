"""Code for the x86 instruction sets that the host may lack, which only stand-ins can run."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from tests.workers.compute.native.cases import CASES
from tests.workers.compute.native.support.checking import compile_draw, new_draw
from tests.workers.compute.native.support.machines import FLOAT_MACHINES, MACHINES, STAND_INS, named
from trilane.workers.compute.ir.graph import constant
from trilane.workers.compute.native.target import TARGETS, supported_targets
from trilane.workers.compute.ops.layers.integers import IntegerMatMul

_VPDPBUSD = {
    # The prefix, the opcode map 0F38, the implied prefix 66, the vector length, and the opcode 50.
    "avx512-vnni": (b"\x62", "....0010", "0....101", ".10.....", b"\x50"),
    "avx2-vnni": (b"\xc4", "...00010", "0....101", b"\x50"),
}


def _assemble_for_real(machine):
    """Give the number of graphs whose code was made and linked."""
    cases = [case for case in CASES if case.multiplies_bytes or machine in FLOAT_MACHINES]
    draws = (draw for case in cases for draw in case.draws(machine))
    return sum(
        bool(compile_draw(draw, TARGETS[machine.target.name])[0].code.text) for draw in draws
    )


@pytest.fixture(scope="module")
def compiler():
    """LLVM ends its process when it cannot select an instruction, so it gets one of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.timeout(0)
@pytest.mark.parametrize("machine", named(STAND_INS))
def test_what_a_stand_in_runs_assembles_for_the_real_set(machine, compiler):
    assert compiler.submit(_assemble_for_real, machine).result() > 0


def test_every_set_of_the_host_is_tested_as_it_is():
    assert [machine.target for machine in MACHINES if machine.on_host] == supported_targets()


def _pattern(parts):
    """A string of bits, with a dot for any, stands for the bytes that match it."""

    def matching(bits):
        return bytes(byte for byte in range(256) if re.fullmatch(bits, f"{byte:08b}"))

    choices = (part if isinstance(part, bytes) else matching(part) for part in parts)
    return re.compile(b"".join(b"[%s]" % re.escape(choice) for choice in choices))


def _integer_code(name):
    draw, zero = new_draw(MACHINES[0]), constant(0, np.int8)
    x, weights = draw.input((12, 64), np.int8), draw.constant((64, 64), np.int8)
    draw.expect(draw.emit(IntegerMatMul(), x, weights, zero, zero))
    return bytes(compile_draw(draw, TARGETS[name])[0].code.text)


@pytest.mark.parametrize("name", _VPDPBUSD)
def test_vnni_code_has_its_instruction_and_plain_code_does_not(name, compiler):
    vnni, plain = compiler.map(_integer_code, [name, name.removesuffix("-vnni")])
    instruction = _pattern(_VPDPBUSD[name])
    assert len(instruction.findall(vnni)) >= 8
    assert not instruction.search(plain)
