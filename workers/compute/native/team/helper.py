"""One helper thread. It runs only machine code, so it never holds the GIL or any other lock."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Collection
from typing import TypeVar

import numpy as np

from trilane.runtime.system import linux
from trilane.workers.compute.native.loader import address_of
from trilane.workers.compute.native.team import board as at

_T = TypeVar("_T")
_STACK_BYTES = 256 << 10
_NO_LOAN = -1


def immortal(memory: _T) -> _T:
    """Keep an object until the process is gone, since a helper may wake and read it at any time."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    return memory


class Helper:
    """The owner's handle on a thread, which starts asleep and never ends."""

    def __init__(self, board: memoryview, seat: int, assist: int) -> None:
        first, start = at.SEATS + seat * at.SEAT_WORDS, address_of(np.asarray(board))
        self._seat, self._address = board[first : first + at.SEAT_WORDS], start + 8 * first
        self._private = mmap.mmap(-1, at.PRIVATE_BYTES, mmap.MAP_PRIVATE)
        self._seat[at.BOARD] = self._seat[at.LOAN_AT] = start
        self._seat[at.PRIVATE] = address_of(np.frombuffer(self._private, np.uint8))
        self.dismiss()
        self._thread = linux.start_thread("trilane-helper", assist, self._address, _STACK_BYTES)
        self._wake, self._done_before = linux.futex_waker(self._address + 8 * at.CALLS), 0

    @property
    def is_asleep(self) -> bool:
        return self._seat[at.SLEPT] == self._seat[at.CALLS]

    @property
    def is_holding(self) -> bool:
        """Whether it is in a task, or about to claim one."""
        return bool(self._seat[at.HOLDING])

    def take_cycles(self) -> int:
        """Return the cycles of the tasks that it has done since the last call."""
        before, self._done_before = self._done_before, self._seat[at.DONE]
        return self._done_before - before

    def wake(self, cpus: Collection[int], loan_at: int, loan: int) -> bool:
        """Have it help on these CPUs while a word holds this loan. Return whether it can."""
        try:
            os.sched_setaffinity(self._thread, cpus)
        except OSError:
            return False
        seat = self._seat
        seat[at.LOAN_AT], seat[at.LOAN] = loan_at, loan
        seat[at.CALLS] += 1
        self._wake()
        return True

    def set_rank(self, rank: int) -> None:
        self._seat[at.RANK] = rank

    def dismiss(self) -> None:
        """Have it sleep in place of its next claim."""
        self._seat[at.LOAN] = _NO_LOAN

    def pull(self, seconds: float) -> None:
        """Dismiss it, and leave it the calling thread's CPU until it sleeps, or for this long."""
        slept = self._seat[at.SLEPT]
        self.dismiss()
        linux.set_affinity([self._thread], [linux.current_cpu()])
        if self.is_holding:
            linux.futex_wait(self._address + 8 * at.SLEPT, slept, seconds)

    def trim(self) -> None:
        """Give back the pages of its scratch space. No run may be under way."""
        self._private.madvise(mmap.MADV_DONTNEED)
