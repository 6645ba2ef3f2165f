"""Memory in which each array lies against a guard page, and the process that runs code on it.

The tests and the launcher map one file at one address. Only the launcher's mapping has the guard
pages, and it has none of Python's heap. So a stray access ends the launcher and fails one test.
"""

import ctypes
import math
import mmap
import os
import signal
import struct
import subprocess
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.workers.compute.native.support import launcher
from tests.workers.compute.native.support.launcher import ABIS, BASE, CALLS, SCRIPT_BYTES, SIZE

READ = mmap.PROT_READ
WRITE, EXECUTE = READ | mmap.PROT_WRITE, READ | mmap.PROT_EXEC

_GUARD_BYTES = 1 << 16
"""Many pages, so that an access that is a whole row out does not land in the next array."""
_FAULTS = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP
_SA_SIGINFO, _SA_RESTORER = 4, 0x0400_0000


class Side(NamedTuple):
    """Which end of each array touches its guard page, and the byte that fills fresh memory."""

    guarded: str
    litter: int
    members: int
    """Into how many ranges a phase is cut. With 1, the owner walks through it in order."""


SIDES = Side("end", 0xFF, 1), Side("start", 0x7E, 3)
"""As floats, one litter is NaN and the other is huge."""


class FaultError(AssertionError):
    """The native code has crashed."""


class _Block(NamedTuple):
    name: str
    address: int
    size: int
    protection: int

    def distance(self, address):
        return max(self.address - address, address - self.address - self.size + 1, 0)


@cache
def _shared_file():
    file, libc = os.memfd_create("region"), ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_long
    mapped = libc.mmap(*map(ctypes.c_long, (BASE, SIZE, WRITE, mmap.MAP_SHARED, file, 0)))
    assert mapped == BASE, f"the address {BASE:#x} is taken"
    return file, np.frombuffer((ctypes.c_uint8 * SIZE).from_address(BASE), np.uint8)


@cache
def _launcher_file(machine):
    """A file cannot be executed while it is open for writing, so it is opened anew."""
    with open(os.memfd_create("launcher"), "wb") as file:
        file.write(launcher.executable(machine))
        return os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)


def _whole_pages(size):
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def contains(address):
    return BASE <= address < BASE + SIZE


class Region:
    """Making one wipes the arrays of the one before."""

    def __init__(self, side):
        self._file, self._memory = _shared_file()
        os.ftruncate(self._file, 0)
        os.ftruncate(self._file, SIZE)
        self._side, self._blocks, self._used = side, [], SCRIPT_BYTES

    def empty(self, name, shape, dtype, protection=WRITE, *, at_start=False):
        """An array of litter. ``at_start`` aligns it, whichever end the others have guarded."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        start = self._used + _GUARD_BYTES
        self._used = start + _whole_pages(size)
        self._memory[start : self._used] = self._side.litter
        if self._side.guarded == "end" and not at_start:
            start = self._used - size
        self._blocks.append(_Block(name, BASE + start, size, protection))
        return np.ndarray(shape, dtype, self._memory, start)

    def copy(self, name, array, protection=READ, *, at_start=False):
        copied = self.empty(name, array.shape, array.dtype, protection, at_start=at_start)
        copied[...] = array
        return copied

    def call(self, machine, function, arguments):
        """Run the function at an address on the arguments at another, and give its result."""
        abi, program = ABIS[machine.target.machine], _launcher_file(machine.target.machine)
        action = launcher.ON_FAULT, _SA_SIGINFO | _SA_RESTORER, 0, 0
        struct.pack_into("4q", self._memory, 8, *action)
        setup = [(abi.sigaction, number, BASE + 8, 0, 8) for number in _FAULTS]
        for _, address, size, protection in self._blocks:
            pages = address & -mmap.PAGESIZE, _whole_pages(size)
            setup += [(abi.mprotect, *pages, protection, 0)] * bool(size)
        calls = [(launcher.SYSTEM_CALL, *words, 0, 0, number) for number, *words in setup]
        calls += [(function, arguments, *[0] * 6), (launcher.SYSTEM_CALL, *[0] * 6, abi.exit)]
        script = np.ndarray((len(calls), 8), np.int64, self._memory[:SCRIPT_BYTES], CALLS - BASE)
        script[:] = calls
        ended = subprocess.run(
            [*machine.emulator, f"/proc/self/fd/{program}"],
            stdin=self._file,
            stderr=subprocess.PIPE,
            pass_fds=[program],
            timeout=60,
        )
        if ended.returncode in _FAULTS:
            raise FaultError(self._describe(signal.Signals(ended.returncode)))
        assert not ended.returncode, f"the launcher has failed: {ended}"
        assert not script[: len(setup), 0].any(), "the launcher could not set its guards up"
        return int(script[len(setup), 0])

    def _describe(self, fault):
        (address,) = struct.unpack_from("Q", self._memory)
        if not contains(address):
            return f"{fault.name} at {address:#x}, which is no tensor, scratch or held array"
        nearest = min(self._blocks, key=lambda block: block.distance(address))
        return (
            f"{fault.name} at byte {address - nearest.address} of {nearest.name}, "
            f"which has {nearest.size} bytes"
        )
