"""Stands in for the broker in lending CPUs to this process, and watches the helper threads."""

import contextlib
import ctypes
import mmap
import os
import time
from pathlib import Path

import pytest

from trilane.runtime.protocol.loan_table import CHANGES, FIRST_CPU, loan_number
from trilane.workers.compute.native.team import TEAM, board

WORKER = 7

needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


class Lender:
    """A loan table. The calling thread is on the CPU ``home``, and can borrow ``spare``."""

    def __init__(self, cpus):
        self.home, self.spare, self.wishes = min(cpus), max(cpus), []
        table = mmap.mmap(-1, 8 * (FIRST_CPU + self.spare + 2))
        self._words = memoryview(table).cast("q")
        TEAM.attach(memoryview(table).toreadonly(), WORKER, self.wishes.append)

    def lend(self, worker=WORKER, cpu=None):
        self._write(self.spare if cpu is None else cpu, loan_number(worker, self._words[CHANGES]))

    def recall(self):
        self._write(self.spare, 0)

    def _write(self, cpu, word):
        self._words[FIRST_CPU + cpu] = word
        self._words[CHANGES] += 1


@contextlib.contextmanager
def lending():
    cpus = os.sched_getaffinity(0)
    lender = Lender(cpus)
    os.sched_setaffinity(0, {lender.home})
    try:
        yield lender
    finally:
        os.sched_setaffinity(0, cpus)
        TEAM.attach(memoryview(bytes(8)), WORKER, lambda _: None)


def helped():
    """How many claims this process's helpers have finished."""
    return ctypes.c_int64.from_address(TEAM.address + 8 * board.FINISHED).value


def helper_states():
    """The kernel's letter for each helper thread, with how often it has left a CPU."""
    states = []
    for task in sorted(Path("/proc/self/task").iterdir()):
        with contextlib.suppress(OSError):
            fields = dict(line.split(":", 1) for line in (task / "status").read_text().splitlines())
            if fields["Name"].strip() == "trilane-helper":
                states.append((fields["State"].split()[0], int(fields["voluntary_ctxt_switches"])))
    return states


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.0001)


def wait_until_asleep():
    wait_for(lambda: all(letter == "S" for letter, _ in helper_states()))
