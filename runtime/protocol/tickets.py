"""Tickets, by which a worker takes the next request of a convoy without asking the broker.

The broker holds both ends of a stream socket, and the worker one. The broker writes a byte for each
follower. When the worker has finished a request it writes the time, and then reads a byte, if one
is left, and runs the next. To revoke the rest, the broker reads them itself. Each byte can be read
only once, so the two always agree on which requests have begun, even if the worker is killed.
"""

from __future__ import annotations

import os
import socket
import struct
import time

from trilane.runtime.system.shm import Fd

_TIME = struct.Struct("d")


class Tickets:
    """The broker's side. ``far`` is the end that it shares with the worker."""

    def __init__(self) -> None:
        self._near, self.far = (Fd(end.detach()) for end in socket.socketpair())
        self._issued = 0
        for end in (self._near, self.far):
            os.set_blocking(end.number, False)

    def issue(self, count: int) -> None:
        """Give an idle worker so many tickets."""
        _read(self._near, _TIME.size)  # It may have written a time after the last revocation.
        self._issued = os.write(self._near.number, bytes(count))

    def revoke(self) -> list[float]:
        """Take back the tickets that are left, and return when each of the others was taken."""
        taken = self._issued - len(_read(self.far, self._issued))
        times = _read(self._near, (taken + 1) * _TIME.size)
        return list(struct.unpack_from(f"{min(taken, len(times) // _TIME.size)}d", times))


def take(end: Fd) -> bool:
    """Take a ticket from the worker's end, and return whether there was one."""
    os.write(end.number, _TIME.pack(time.monotonic()))
    return bool(_read(end, 1))


def _read(end: Fd, size: int) -> bytes:
    try:
        return os.read(end.number, size)
    except BlockingIOError:
        return b""
