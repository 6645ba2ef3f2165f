"""The processes that serve HTTP, and how a connection moves from one to another."""

from __future__ import annotations

import asyncio
import mmap
import socket
import struct
import sys
from collections.abc import Iterator
from enum import Enum

from trilane.runtime.constraints import Priority
from trilane.runtime.protocol.channel import socket_pair

SMALL_BYTES = 32 * 1024
"""The most JSON that is parsed to learn a request's priority."""

_TIME = struct.Struct("d")
_FD_SPACE = socket.CMSG_LEN(4)
_MAX_PACKET_BYTES = 256 * 1024
"""This is more than the longest head, small JSON, and what has been read beyond those."""


class Station(Enum):
    """A process that serves HTTP. A request is served by the one of its priority.

    HIGH also accepts the connections. UNSORTED takes large JSON whose priority no header gives.
    """

    HIGH = Priority.HIGH
    MID = Priority.MID
    LOW = Priority.LOW
    UNSORTED = None


STATIONS = {station.value: station for station in Station}
YIELDING = Station.LOW, Station.UNSORTED
"""These give way to other programs."""


class Inbox:
    """The connections on their way to one station. It outlives that station's process."""

    def __init__(self) -> None:
        self.outlet, self._inlet = socket_pair()
        self.outlet.setblocking(False)
        self._inlet.setblocking(False)
        self._inlet.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MAX_PACKET_BYTES)
        self._packet = mmap.mmap(-1, 2 * _MAX_PACKET_BYTES, mmap.MAP_PRIVATE)  # Linux doubles that.
        self._in_order = asyncio.Lock()

    async def put(self, sock: socket.socket, unread: bytes, received_at: float) -> None:
        """Pass a connection on, with the bytes that were read from it and the time of the last."""
        async with self._in_order:
            while True:
                try:
                    socket.send_fds(self._inlet, [_TIME.pack(received_at), unread], [sock.fileno()])
                except BlockingIOError:
                    await self._room()
                else:
                    return

    def take_all(self) -> Iterator[tuple[socket.socket, bytes, float]]:
        while True:
            try:
                size, control, _, _ = self.outlet.recvmsg_into([self._packet], _FD_SPACE)
            except BlockingIOError:
                return
            for _, _, fd in control:  # There is none if this process has too many open.
                sock = socket.socket(fileno=int.from_bytes(fd, sys.byteorder))
                sock.setblocking(False)
                yield sock, self._packet[_TIME.size : size], _TIME.unpack_from(self._packet)[0]

    async def _room(self) -> None:
        loop, has_room = asyncio.get_running_loop(), asyncio.Event()
        loop.add_writer(self._inlet.fileno(), has_room.set)
        try:
            await has_room.wait()
        finally:
            loop.remove_writer(self._inlet.fileno())
