"""A client's shared memory, kept within the daemon's limits."""

from __future__ import annotations

import errno
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trilane.runtime.errors import ResourceExhaustedError
from trilane.runtime.protocol.records import FileRange
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd, format_size

_MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
_NO_MAPPING = mmap.mmap(-1, 1)
_MORE_DESCRIPTORS = " Each buffer takes a descriptor, so close some or raise `ulimit -n`."


@dataclass(eq=False, slots=True, weakref_slot=True)
class Segment:
    """Shared memory that the client attaches to the daemon.

    One with a ``file_range`` is not our own memory, but part of an imported file or an eventfd.
    """

    id: int
    size: int
    fd: Fd
    mapping: mmap.mmap
    file_range: FileRange | None = None


class Shared(NamedTuple):
    """A buffer's memory, which this keeps alive even if the buffer is closed."""

    segment: Segment
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    file: tuple[int, int]
    """The device and inode of its file, which tell whether two buffers can overlap."""
    start: int
    """Where it starts in that file."""

    def overlaps(self, other: Shared) -> bool:
        apart = self.start + self.nbytes <= other.start or other.start + other.nbytes <= self.start
        return self.segment is other.segment or (self.file == other.file and not apart)


class Segments:
    """Makes a client's segments, and counts them against the daemon's limits.

    A segment lives as long as its mapping: while any buffer, request or array refers to it. Then
    ``on_release`` is called with its id.
    """

    def __init__(self, on_release: Callable[[int], None], ids: Iterator[int] | None = None) -> None:
        self.max_bytes = 0
        self.max_count = 0
        self.lock = threading.RLock()
        self._on_release = on_release
        self._sizes: dict[int, int] = {}
        self._ids = ids or itertools.count(1)

    @property
    def used_bytes(self) -> int:
        return sum(self._sizes.copy().values())  # a finaliser may change it at any moment

    def successor(self) -> Segments:
        """Return an empty one with the same limits, for a forked child. No id is used again."""
        fresh = Segments(self._on_release, self._ids)
        fresh.max_bytes, fresh.max_count = self.max_bytes, self.max_count
        return fresh

    def fits(self, size: int) -> bool:
        return len(self._sizes) < self.max_count and self.used_bytes + size <= self.max_bytes

    def create(self, purpose: str, size: int) -> Segment:
        with self.lock:
            self._check(purpose, size)
            try:
                fd = shm.allocate(purpose, size)
                segment = Segment(next(self._ids), size, fd, shm.map_sparingly(fd, size))
            except OSError as error:
                remedy = _MORE_DESCRIPTORS if error.errno == errno.EMFILE else ""
                raise ResourceExhaustedError(
                    f"cannot allocate {format_size(size)} of shared memory: {error.strerror}."
                    f"{remedy}"
                ) from None
            self._sizes[segment.id] = size
        weakref.finalize(segment.mapping, self._release, segment.id).atexit = False
        return segment

    def adopt(self, fd: Fd, file_range: FileRange, mapping: mmap.mmap | None) -> Segment:
        """Make a segment of an existing descriptor. Its bytes count towards no limit."""
        with self.lock:
            self._check("buffer", 0)
            segment = Segment(next(self._ids), 0, fd, mapping or _NO_MAPPING, file_range)
            self._sizes[segment.id] = 0
        weakref.finalize(mapping or segment, self._release, segment.id).atexit = False
        return segment

    def _check(self, purpose: str, size: int) -> None:
        if len(self._sizes) >= self.max_count:
            raise ResourceExhaustedError(
                f"this client holds {len(self._sizes)} segments of shared memory, which is the "
                "daemon's max_client_buffers. Close the buffers that it has done with."
            )
        if self.used_bytes + size > self.max_bytes:
            raise ResourceExhaustedError(
                f"a {purpose} of {format_size(size)} does not fit: this client holds "
                f"{format_size(self.used_bytes)}, and the daemon's max_client_memory_mb is "
                f"{format_size(self.max_bytes)}."
            )
        if size > _MACHINE_BYTES:
            raise ResourceExhaustedError(
                f"a {purpose} of {format_size(size)} does not fit: "
                f"the machine has {format_size(_MACHINE_BYTES)}."
            )

    def _release(self, segment: int) -> None:
        self._on_release(segment)  # first, so that the daemon's count is never above ours
        del self._sizes[segment]
