"""The instruction sets that the tests run, on the host's processor or emulated."""

import shutil
from typing import NamedTuple

import pytest

from tests.support.tools import give_up
from trilane.workers.compute.native.target import TARGETS, Target, supported_targets
from trilane.workers.compute.native.vector.values import clamp

_QEMU = "qemu-aarch64"
_PROCESSORS = {"neon": "cortex-a53", "neon-dot": "cortex-a76"}
"""The first lacks the dot product, so it shows that code for plain NEON does without."""


class Machine(NamedTuple):
    name: str
    target: Target
    emulator: tuple[str, ...] = ()
    """The command that runs a program for the target, if the host cannot."""
    on_host: bool = False
    """Whether the host's processor has the very instruction set."""

    def require(self):
        """Skip the test if the emulator is missing. In CI that is a failure."""
        if self.emulator and not shutil.which(self.emulator[0]):
            give_up(f"needs {self.emulator[0]}, from Debian's package qemu-user")


def _stand_in(target):
    """The same lanes, tiles and packing, which LLVM then computes with AVX2."""
    words, octets = (dot and dot._replace(intrinsic=None) for dot in (target.words, target.bytes))
    return target._replace(cpu="x86-64-v3", features="", words=words, bytes=octets)


def add_products_plainly(dot, sums, activations, weights):
    """What a stand-in has for ``dot_add``: the instruction's definition, saturation included.

    The vector layer's own spelling shuffles, which takes LLVM seconds for a tile of 512 bits.
    """
    lefts, rights = (_fields(x, dot.depth) for x in (activations, weights))
    products = [left * right for left, right in zip(lefts, rights, strict=True)]
    if dot.saturates:
        pairs = zip(products[::2], products[1::2], strict=True)
        products = [clamp(a + b, -(2**15), 2**15 - 1) for a, b in pairs]
    return sum(products, sums)


def pair_products_plainly(dot, activations, weights):
    """What a stand-in has for ``pair_products``."""
    (a, b), (c, d) = (_fields(x, 2) for x in (activations, weights))
    return clamp(a * c + b * d, -(2**15), 2**15 - 1).to("int16")


def _fields(x, count):
    """The integers that share each lane, if a lane has this many."""
    bits = 8 * x.dtype.itemsize
    words = x.bits_as(f"{x.dtype.kind}{x.dtype.itemsize * count}")
    return [(words << bits * place >> bits * (count - 1)).to("int32") for place in range(count)]


def _machines():
    supported = supported_targets()
    for name, target in TARGETS.items():
        if target in supported:
            yield Machine(name, target, on_host=True)
        elif target.machine == "aarch64":
            yield Machine(f"qemu-{name}", target, (_QEMU, "-cpu", _PROCESSORS[name]))
        elif TARGETS["avx2"] in supported:
            yield Machine(f"like-{name}", _stand_in(target))


MACHINES = list(_machines())
FLOAT_MACHINES = [m for m in MACHINES if m.on_host or not m.target.name.endswith(("-vnni", "-dot"))]
"""An instruction for bytes changes only integer products, so only those need its emulation."""
HOST_MACHINES = [machine for machine in MACHINES if machine.on_host]
STAND_INS = [machine for machine in MACHINES if not machine.on_host and not machine.emulator]


def named(machines):
    """The machines, as parameters of a test."""
    return [pytest.param(machine, id=machine.name) for machine in machines]
