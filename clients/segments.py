"""A client's shared memory, kept within the daemon's limits."""

from __future__ import annotations

import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from trilane.runtime import memory
from trilane.runtime.errors import ResourceExhaustedError
from trilane.runtime.memory import Fd, format_size

_MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


@dataclass(eq=False, slots=True)
class Segment:
    id: int
    size: int
    fd: Fd
    mapping: mmap.mmap


class Segments:
    """A segment lives as long as its mapping: while any buffer, request or array refers to it."""

    def __init__(self, on_release: Callable[[int], None]) -> None:
        self.max_bytes = 0
        self.max_count = 0
        self.lock = threading.RLock()
        self._on_release = on_release
        self._sizes: dict[int, int] = {}
        self._ids = itertools.count(1)

    @property
    def used_bytes(self) -> int:
        return sum(self._sizes.copy().values())  # a finaliser may change it at any moment

    def fits(self, size: int) -> bool:
        return len(self._sizes) < self.max_count and self.used_bytes + size <= self.max_bytes

    def create(self, purpose: str, size: int) -> Segment:
        with self.lock:
            self._check(purpose, size)
            try:
                fd = memory.allocate(purpose, size)
                segment = Segment(next(self._ids), size, fd, memory.map_writable(fd))
            except OSError as error:
                raise ResourceExhaustedError(
                    f"cannot allocate {format_size(size)} of shared memory: {error.strerror}."
                ) from None
            self._sizes[segment.id] = size
        weakref.finalize(segment.mapping, self._release, segment.id).atexit = False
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
