"""A burst's control block: the shared memory in which its worker reports each run.

    offset 0    runs so far (u64); the last one's start and end (f64, on CLOCK_MONOTONIC);
                the serial number (u32) and the length (u32) of the outcome
    offset 32   the start of the run that is going on, or 0 (f64)
    offset 40   1 once the client wants the burst to end (u8)
    offset 64   the last run's ``Outcome`` in msgpack, written anew only when it would differ

Nobody acts on these bytes, or on the tensors, before it has read the eventfd that was written after
them. The kernel orders those two calls, on any processor. Only offset 32, which tells when a run is
late, and the stats' count of runs are read without an eventfd.
"""

from __future__ import annotations

import os
import struct

from trilane.runtime.system.shm import Fd

SIZE = 128 * 1024
REPORT = struct.Struct("<QddIId")
"""The fields before offset 40, which the worker writes after each run."""
BUSY_SINCE, BUSY_OFFSET = struct.Struct("<d"), 32
CLOSING_OFFSET = 40
OUTCOME_OFFSET = 64


def runs_in(block: Fd) -> int:
    """Return how many runs the burst has done, or 0 if its block cannot be read."""
    try:
        return int.from_bytes(os.pread(block.number, 8, 0), "little")
    except OSError:
        return 0
