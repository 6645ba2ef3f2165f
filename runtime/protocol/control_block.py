"""The shared memory in which a burst's worker reports, between its two doorbells.

    offset 0    runs so far (u64); the last one's start and end (f64, on CLOCK_MONOTONIC);
                the number (u32) and the length (u32) of the note
    offset 32   the start of the run that is going on, or 0 (f64)
    offset 40   1 once the owner wants the burst to end (u8)
    offset 64   the note: an ``Outcome`` in msgpack, written anew only when it would differ

Nobody acts on these bytes, or on the tensors, before it has read the doorbell that was written
after them. The kernel orders those two calls, on any processor. Only offset 32 is read without one,
to tell when a run is late.
"""

from __future__ import annotations

import os
import struct

from trilane.runtime.system.shm import Fd

SIZE = 128 * 1024
REPORT = struct.Struct("<QddIId")
"""Everything before offset 40."""
BUSY_SINCE, BUSY_OFFSET = struct.Struct("<d"), 32
CLOSING_OFFSET = 40
NOTE_OFFSET = 64


def runs_in(block: Fd) -> int:
    try:
        return int.from_bytes(os.pread(block.number, 8, 0), "little")
    except OSError:
        return 0
