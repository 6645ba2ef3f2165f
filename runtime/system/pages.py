"""Measuring this process's memory, and giving pages back without a long pause."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

STEP_BYTES = 2 * 2**20
"""The kernel takes back this much in a tenth of a millisecond or so."""

_libc = ctypes.CDLL(None)
_SHORTAGE = re.compile(
    "bad_alloc|out of memory|Available memory of|(failed to|cannot|can't) allocate", re.IGNORECASE
)


class Usage(NamedTuple):
    """A process's bytes of address space, and of memory that no file or other process backs."""

    mapped: int
    private: int


class Meter:
    """Reads the usage of the process that made it, in a few microseconds."""

    def __init__(self) -> None:
        self._file = open("/proc/self/statm", "rb", buffering=0)  # noqa: SIM115

    def read(self) -> Usage:
        size, resident, shared = map(int, os.pread(self._file.fileno(), 256, 0).split()[:3])
        return Usage(size * mmap.PAGESIZE, (resident - shared) * mmap.PAGESIZE)


def is_shortage(error: BaseException) -> bool:
    """Whether an error means that memory was refused. Engines say so only in their text."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or _SHORTAGE.search(str(error)) is not None


def c_errno() -> ctypes.c_int:
    """Return the calling thread's own ``errno``, which can be read and set through ``value``."""
    locate = ctypes.CFUNCTYPE(ctypes.c_void_p)(("__errno_location", _libc))
    return ctypes.c_int.from_address(locate())


def discard(address: int, size: int) -> None:
    """Give back the whole pages in a range of private memory, whose content is then lost."""
    skipped = -address % mmap.PAGESIZE
    if (length := (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        start = ctypes.c_void_p(address + skipped)
        _libc.madvise(start, ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def release_in_steps(mapping: mmap.mmap, start: int = 0) -> Iterator[None]:
    """Let go of a mapping's pages from ``start`` on, and yield after each ``STEP_BYTES``.

    A file keeps its content, while anonymous memory reads as zeros afterwards.
    """
    for offset in range(start + -start % mmap.PAGESIZE, len(mapping), STEP_BYTES):
        try:
            mapping.madvise(mmap.MADV_DONTNEED, offset, STEP_BYTES)
        except OSError:  # A device's memory and locked pages can only be unmapped.
            return
        yield
