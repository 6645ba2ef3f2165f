"""Shared memory in which the broker shows the status of open requests, one byte each."""

from __future__ import annotations

from trilane.runtime.constraints import RequestStatus
from trilane.runtime.protocol.client import STATUS_SLOTS
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd


class StatusTable:
    """Gives each open request a slot, in which its status can be read.

    Reading needs no message, so starting or suspending a request wakes no client.
    """

    def __init__(self, fd: Fd) -> None:
        self._bytes = shm.map_writable(fd)
        self._returned: list[int] = []
        self._unused = iter(range(STATUS_SLOTS))

    def __getitem__(self, slot: int) -> RequestStatus:
        return RequestStatus(self._bytes[slot])

    def take_slot(self) -> int | None:
        """Return a free slot, or ``None`` if all are taken, which is more than a daemon admits."""
        try:
            slot = self._returned.pop()
        except IndexError:
            return next(self._unused, None)
        self._bytes[slot] = RequestStatus.PENDING
        return slot

    def give_back(self, slot: int) -> None:
        self._returned.append(slot)
