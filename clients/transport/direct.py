"""Direct connections, on which a blocked caller reads its own answer with no thread in between."""

from __future__ import annotations

import contextlib
import itertools
import select
import socket
import threading

from trilane.clients.transport import dialing
from trilane.runtime.config.address import Address
from trilane.runtime.protocol.channel import DONT_WAIT, Channel
from trilane.runtime.protocol.client import MAX_DIRECT_CONNECTIONS, RESPONSES, Join, Submit

_MAX_OPEN = MAX_DIRECT_CONNECTIONS // 2  # the broker may be slow to notice those that were closed


class DirectConnection:
    """A further socket to the broker, which one thread at a time reads."""

    def __init__(self, number: int, sock: socket.socket) -> None:
        self.number = number
        self.request: Submit | None = None
        """The one whose outcome a caller awaits here."""
        self.channel = Channel(sock, RESPONSES)
        self.poller = select.poll()
        self.poller.register(sock, select.POLLIN)

    def offer(self, packet: bytes) -> bool:
        """Send a packet if there is room for it, and return whether there was."""
        try:
            self.channel.send_packet(packet, None, DONT_WAIT)
        except OSError:
            return False
        return True


class DirectConnections:
    """The direct connections beside one lifeline, which are opened as threads need them."""

    def __init__(self, address: Address, token: bytes) -> None:
        self._address = address
        self._token = token
        self._lock = threading.RLock()
        self._all: set[DirectConnection] = set()
        self._idle: list[DirectConnection] = []
        self._numbers = itertools.count(1)
        self._closed = False

    def take(self) -> DirectConnection | None:
        """Return an idle or a new one; or ``None`` if too many are in use or none can be opened."""
        try:
            return self._idle.pop()
        except IndexError:
            return self._open()

    def _open(self) -> DirectConnection | None:
        with self._lock:
            if self._closed or len(self._all) >= _MAX_OPEN:
                return None
            try:
                direct = DirectConnection(next(self._numbers), dialing.dial(self._address))
            except OSError:
                return None
            self._all.add(direct)
            with contextlib.suppress(OSError):  # then reading from it says what happened
                direct.channel.send(Join(self._token, direct.number))
            return direct

    def offer(self, packet: bytes) -> bool:
        """Send a request whose outcome is to come on the lifeline, if an idle connection has room.

        A connection that has just been opened is left for the next time, since the broker may not
        know it yet, and a later request could then overtake this one.
        """
        try:
            direct = self._idle.pop()
        except IndexError:
            if new := self._open():
                self.give_back(new)
            return False
        try:
            return direct.offer(packet)
        finally:
            self.give_back(direct)

    def open_requests(self) -> list[Submit]:
        return [request for direct in self._all.copy() if (request := direct.request)]

    def give_back(self, direct: DirectConnection) -> None:
        self._idle.append(direct)
        if self._closed:
            self.close()

    def drop(self, direct: DirectConnection) -> None:
        with self._lock:
            self._all.discard(direct)
            direct.channel.socket.close()

    def close(self) -> None:
        """Close the idle ones. One in use is only shut down, which wakes its caller to drop it."""
        with self._lock:
            self._closed = True
            with contextlib.suppress(IndexError):  # They are taken without the lock.
                while True:
                    self.drop(self._idle.pop())
            for direct in self._all:
                direct.channel.socket.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """In a forked child, close our copies of the sockets."""
        for direct in self._all:
            direct.channel.socket.close()
