"""Reading the outputs that did not fit their slots, from the memfd that came with the outcome."""

from __future__ import annotations

import os

import numpy as np

from trilane.runtime.errors import ResourceExhaustedError
from trilane.runtime.protocol.records import Output
from trilane.runtime.strings import WIRE_DTYPES
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import Array


def read_spill(spill: Fd | None, output: Output, array: Array | None = None) -> Array:
    """Read an output into a contiguous array of its size, by default a new one."""
    if spill is None:
        raise ResourceExhaustedError("this process has no file descriptor left for the result.")
    if array is None:
        array = np.empty(output.shape, WIRE_DTYPES[output.dtype])
    offset = output.spill_offset or 0
    rest = array.reshape(-1).view(np.uint8).data
    while rest:  # one read takes 2 GiB at most
        count = os.preadv(spill.number, [rest], offset)
        rest, offset = rest[count:], offset + count
    return array
