"""Shared memory: sealed memfds, which the kernel frees with their last user."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
from collections.abc import Iterator
from typing import BinaryIO

from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.system import linux

ALIGNMENT = 64

_MAP_NORESERVE = 0x4000
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_FIXED_SIZE = 0x2 | 0x4  # F_SEAL_SHRINK | F_SEAL_GROW: no mapping can ever raise SIGBUS
_FROZEN = _FIXED_SIZE | 0x8  # and F_SEAL_WRITE


class Fd:
    """A descriptor that closes with its last reference, so that queues can share it."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, _close: object = os.close) -> None:
        if hasattr(self, "number"):  # Ctrl-C may have come before __init__.
            _close(self.number)  # type: ignore[operator]  # At exit, `os` may be gone already.


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def format_size(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size:,.0f} bytes"


def create(purpose: str) -> Fd:
    """Create an empty file in memory. ``purpose`` goes into the name that /proc shows."""
    return Fd(linux.memfd_create(f"trilane-{purpose}"))


def allocate(purpose: str, size: int) -> Fd:
    """Create zeroed memory whose size can never change. Pages cost nothing until touched."""
    fd = create(purpose)
    os.ftruncate(fd.number, size)
    fcntl.fcntl(fd.number, _F_ADD_SEALS, _FIXED_SIZE)
    return fd


@contextlib.contextmanager
def frozen_file(purpose: str) -> Iterator[tuple[Fd, BinaryIO]]:
    """Give a new memfd and a file that writes to it. After the block, nobody can change it."""
    fd = create(purpose)
    with open(fd.number, "r+b", closefd=False) as file:
        yield fd, file
    fcntl.fcntl(fd.number, _F_ADD_SEALS, _FROZEN)


def frozen_copy(purpose: str, data: bytes) -> Fd:
    with frozen_file(purpose) as (fd, file):
        file.write(data)
    return fd


def sealed_size(fd: Fd | None, *, frozen: bool = False) -> int:
    """Return the size of another process's memfd, or raise unless seals fix that size.

    With ``frozen``, its content must be sealed too.
    """
    needed = _FROZEN if frozen else _FIXED_SIZE
    try:
        if fd is not None and fcntl.fcntl(fd.number, _F_GET_SEALS) & needed == needed:
            return os.fstat(fd.number).st_size
    except OSError:
        pass
    seals = "SHRINK, GROW and WRITE" if frozen else "SHRINK and GROW"
    raise InvalidArgumentError(f"the message needs a memfd with the seals {seals}.")


def map_writable(fd: Fd) -> mmap.mmap:
    return mmap.mmap(fd.number, 0)


def map_sparingly(fd: Fd, size: int) -> mmap.mmap:
    """Do as ``map_writable``, without the copy of the descriptor that Python's mappings keep."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    linux.map_over(ctypes.addressof(ctypes.c_char.from_buffer(mapping)), size, fd.number)
    return mapping


def map_range(fd: Fd, offset: int, size: int) -> mmap.mmap:
    """Map part of any file, read-only if the file is. ``offset`` is a multiple of a page."""
    try:
        return mmap.mmap(fd.number, size, offset=offset)
    except PermissionError:
        return mmap.mmap(fd.number, size, offset=offset, prot=mmap.PROT_READ)


class FrozenMapping(mmap.mmap):
    """The mapping of a whole frozen file, which also keeps the file."""

    file: Fd


def map_frozen(fd: Fd) -> memoryview:
    """Map a frozen file privately, since before Linux 6.7 its seal forbids a shared mapping."""
    if os.fstat(fd.number).st_size == 0:
        return memoryview(b"")
    mapping = FrozenMapping(fd.number, 0, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    mapping.file = fd
    return memoryview(mapping)
