"""Reusable blocks of shared memory for the plain arrays of requests."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeAlias

from trilane.clients.memory.placement import Placement
from trilane.clients.memory.segments import Segment, Segments
from trilane.runtime.constraints import Priority
from trilane.runtime.errors import ResourceExhaustedError
from trilane.runtime.system.shm import format_size

_SMALLEST_BLOCK = 256
_SMALLEST_SLAB = 64 * 1024
MAX_IDLE_BYTES = 64 * 2**20
_LARGEST_SHARED_SLAB = 32 * 2**20
_FEW_SLABS, LITTLE_BYTES = 8, 8 * 2**20
_SWEEP_EVERY_S = 3.0
_UNMAPPED_AT_ONCE = 8 * 2**20


class PoolBusyError(ResourceExhaustedError):
    """The pool has no room now, but will once other requests of this client have ended."""


@dataclass(eq=False, slots=True)
class Slab:
    """A segment cut into equal blocks, for one priority."""

    segment: Segment
    priority: Priority
    block_size: int
    free: list[int]
    in_use: int = 0
    placements: dict[int, Placement] = field(default_factory=dict)  # the last one of some blocks


@lru_cache(maxsize=64)
def block_size_for(size: int) -> int:
    """Round a size up, by a quarter at most if it is large, so that similar ones share blocks."""
    step = max(_SMALLEST_BLOCK, 1 << max(size.bit_length() - 3, 0))
    return max(-(-size // step), 1) * step


Block: TypeAlias = tuple[Slab, int]
"""A slab, and an offset in it."""


class Pool:
    """Hands out blocks, which it cuts from slabs of one block size and one priority each.

    Slabs double in size, so a long queue needs few descriptors. LOW and MID each get a third of the
    memory that buffers leave, or else a single block, so that no flood of theirs keeps a HIGH
    request of the same client out.

    While over ``LITTLE_BYTES`` are idle, ``call_later`` runs a sweep every few seconds, which frees
    the slabs that have been idle since the one before.
    """

    def __init__(
        self, segments: Segments, call_later: Callable[[float, Callable[[], None]], None]
    ) -> None:
        self._segments, self._call_later = segments, call_later
        self._slabs: defaultdict[tuple[Priority, int], list[Slab]] = defaultdict(list)
        self._held = [0] * len(Priority)
        self._sweeps = 0
        self._idle: dict[Slab, int] = {}
        """The longest idle first, each with the number of sweeps before it became so."""
        self._idle_bytes = 0
        self._spares: dict[Priority, Block] = {}
        """A small block that was just given back. A caller in a loop gets it without the lock."""

    def take(self, block_size: int, priority: Priority) -> Block:
        """Take a block of a size that ``block_size_for`` has given."""
        if spare := self._spares.pop(priority, None):
            if spare[0].block_size == block_size:
                return spare
            self._put_back(*spare)
        with self._segments.lock:
            for slab in self._slabs.get((priority, block_size), ()):
                if slab.free:
                    break
            else:
                slab = self._grow(priority, block_size)
            if slab in self._idle:  # After Ctrl-C, an unused one may be missing there.
                del self._idle[slab]
                self._idle_bytes -= slab.segment.size
            slab.in_use += 1
            return slab, slab.free.pop()

    def give_back(self, block: Block) -> None:
        slab = block[0]
        is_small = slab.segment.size <= _SMALLEST_SLAB
        if not (is_small and self._spares.setdefault(slab.priority, block) is block):
            self._put_back(*block)

    def _put_back_spares(self) -> None:
        for priority in Priority:
            if spare := self._spares.pop(priority, None):
                self._put_back(*spare)

    def _put_back(self, slab: Slab, offset: int) -> None:
        with self._segments.lock:
            slab.free.append(offset)
            slab.in_use -= 1
            if not slab.in_use:
                self._mark_idle(slab)
                if self._idle_bytes > LITTLE_BYTES:
                    if self._has_too_many_idle():
                        self._call_later(0, self._shed)
                    self._call_later(_SWEEP_EVERY_S, self._sweep)

    def trim(self) -> None:
        """Free every slab that has no block in use."""
        self._put_back_spares()
        with self._segments.lock:
            while self._idle:
                self._drop(next(iter(self._idle)))

    def _has_too_many_idle(self) -> bool:
        """Whether to free an idle slab. Many of them mean that sizes keep changing anyway."""
        most = 1 if self._idle_bytes > MAX_IDLE_BYTES else _FEW_SLABS
        return self._idle_bytes > LITTLE_BYTES and len(self._idle) > most

    def _shed(self) -> None:
        """Free the slabs that have been idle longest, until few enough are left."""
        for slab in self._idle.copy():
            if self._has_too_many_idle():
                self._free(slab)

    def _sweep(self) -> None:
        """Free the slabs that have been idle since the last sweep, the largest first."""
        self._put_back_spares()
        with self._segments.lock:
            stale = [slab for slab, since in self._idle.items() if since < self._sweeps]
            stale.sort(key=lambda slab: -slab.segment.size)
            self._sweeps += 1
        for slab in stale:
            if self._idle_bytes > LITTLE_BYTES:
                self._free(slab)
        if self._idle_bytes > LITTLE_BYTES:
            self._call_later(_SWEEP_EVERY_S, self._sweep)

    def _free(self, slab: Slab) -> None:
        """Drop a slab unless a request takes it meanwhile, and never keep requests from the lock.

        So its pages are first unmapped a few at a time, which loses no data, and its memfd is
        closed afterwards, since the last close frees the pages.
        """
        for start in itertools.count(0, _UNMAPPED_AT_ONCE):
            with self._segments.lock:
                if slab not in self._idle:
                    return
                if start >= slab.segment.size:
                    _closed_on_return = slab.segment.fd
                    self._drop(slab)
                    return
                with contextlib.suppress(OSError):  # The program may have locked its memory.
                    slab.segment.mapping.madvise(mmap.MADV_DONTNEED, start, _UNMAPPED_AT_ONCE)
            time.sleep(0)  # Other threads get the GIL, which madvise keeps.

    def _grow(self, priority: Priority, block_size: int) -> Slab:
        """Add a slab as large as those of its kind together, or as large as the limits allow.

        One with several blocks stays small, since a trickle of requests would keep all of it.
        """
        held = sum(slab.segment.size for slab in self._slabs.get((priority, block_size), ()))
        count = max(min(held, _LARGEST_SHARED_SLAB), _SMALLEST_SLAB, block_size) // block_size
        if not self._allows(priority, count * block_size):
            self.trim()
        while count > 1 and not self._allows(priority, count * block_size):
            count //= 2
        if not self._allows(priority, block_size) and self._must_wait(priority, block_size):
            raise PoolBusyError(
                f"this client's open {priority.name} requests hold "
                f"{format_size(self._held[priority])}, and another {format_size(block_size)} is "
                f"over their share of the daemon's max_client_memory_mb of "
                f"{format_size(self._segments.max_bytes)}. "
                "Wait for some to end, or use model.map, which does."
            )
        size = count * block_size
        offsets = list(reversed(range(0, size, block_size)))
        slab = Slab(self._segments.create("request", size), priority, block_size, offsets)
        self._held[priority] += size
        self._slabs[priority, block_size].append(slab)
        self._mark_idle(slab)
        return slab

    def _budget(self) -> int:
        """Return how many bytes the pool may hold: the client's limit, less its other segments."""
        return self._segments.max_bytes - self._segments.used_bytes + sum(self._held)

    def _allows(self, priority: Priority, size: int) -> bool:
        within_share = (
            priority is Priority.HIGH or self._held[priority] + size <= self._budget() // 3
        )
        return within_share and self._segments.fits(size)

    def _must_wait(self, priority: Priority, size: int) -> bool:
        """Whether a block that is over the limits would fit once open requests have ended."""
        if size > self._budget():
            return False  # no wait would help, and creating the segment will say why
        return bool(self._held[priority] or (any(self._held) and not self._segments.fits(size)))

    def _mark_idle(self, slab: Slab) -> None:
        self._idle[slab] = self._sweeps
        self._idle_bytes += slab.segment.size

    def _drop(self, slab: Slab) -> None:
        del self._idle[slab]
        self._idle_bytes -= slab.segment.size
        self._held[slab.priority] -= slab.segment.size
        key = slab.priority, slab.block_size
        self._slabs[key].remove(slab)
        if not self._slabs[key]:
            del self._slabs[key]
        slab.placements.clear()
        del slab.segment  # now, though the request that used it last may linger in a traceback
