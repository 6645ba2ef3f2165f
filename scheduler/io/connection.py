"""The broker's end of a connection, on which it never waits."""

from __future__ import annotations

import select
import socket
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeAlias

import msgspec

from trilane.runtime.errors import ResourceExhaustedError, TrilaneError, UnavailableError
from trilane.runtime.protocol.channel import (
    DONT_WAIT,
    MAX_MESSAGE_BYTES,
    MAX_RELAYED_BYTES,
    Channel,
    Incoming,
    encode,
)
from trilane.runtime.system.shm import Fd
from trilane.scheduler.io.closer import SlowToCloseFd
from trilane.scheduler.io.loop import Loop

MAX_BACKLOG = 100_000
MAX_BACKLOG_FDS = 4096
_PACKETS_PER_TURN = 32
_SEND_FLAGS = DONT_WAIT | int(socket.MSG_NOSIGNAL)

OnMessage: TypeAlias = Callable[[Incoming, Fd | None], None]
OnEnd: TypeAlias = Callable[[TrilaneError | None], None]


class Connection(Generic[Incoming]):
    """Hands each message to ``on_message``, and queues what the peer is slow to take.

    ``on_end`` is called once, from the loop, when no more will be read: with ``None`` if the peer
    hung up, else with what it did wrong, which includes any ``TrilaneError`` from ``on_message``.
    The socket stays open until ``close``.
    """

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        decoder: msgspec.msgpack.Decoder[Incoming],
        on_message: OnMessage[Incoming],
        on_end: OnEnd,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self._loop = loop
        self._fd, self._send = sock.fileno(), sock.send
        self._channel = Channel(sock, decoder, SlowToCloseFd, max_message_bytes)
        self._handlers: tuple[OnMessage[Incoming], OnEnd] | None = on_message, on_end
        self._backlog: deque[tuple[bytes, Fd | None]] = deque()
        self.backlog_fds = 0
        self._writable = True
        loop.watch(self._fd, self._read)

    def send(self, message: msgspec.Struct, fd: Fd | None = None) -> None:
        packet = encode(message, MAX_RELAYED_BYTES)
        if not self._writable or (not self._backlog and self._try_send(packet, fd)):
            return
        if not self._backlog:
            self._loop.watch_writes(self._fd, True)
        self._backlog.append((packet, fd))
        self.backlog_fds += fd is not None
        if len(self._backlog) > MAX_BACKLOG or self.backlog_fds > MAX_BACKLOG_FDS:
            self._give_up(ResourceExhaustedError("too many answers were left unread."))

    def hurry(self) -> None:
        """Have its messages read ahead of others while the broker is busy."""
        if self._handlers is not None:
            self._loop.hurry(self._fd)

    def drain(self) -> None:
        """Handle every message that has arrived. The socket's buffer holds a few hundred."""
        for _ in range(1024):
            if not self._read():
                return

    def stop_reading(self) -> None:
        if self._handlers is not None:
            self._handlers = None  # This also ends the cycle of references with the owner.
            self._loop.unwatch(self._fd)

    def detach(self) -> socket.socket:
        """Give up the socket, for another connection to take."""
        self.stop_reading()
        self._writable = False
        self._backlog.clear()
        return self._channel.socket

    def close(self) -> None:
        self.detach().close()

    def _read(self, mask: int = 0) -> bool:
        """Handle one message, and say whether there was one."""
        if mask & select.EPOLLOUT:
            self._flush()
        if self._handlers is None:
            return False
        try:
            message, fd = self._channel.receive(DONT_WAIT)
        except BlockingIOError:
            return False
        except EOFError:
            self._end(None)
            return False
        except TrilaneError as error:
            self._end(error)
            return False
        try:
            self._handlers[0](message, fd)
        except TrilaneError as error:
            self._end(error)
        return True

    def _end(self, error: TrilaneError | None) -> None:
        if handlers := self._handlers:
            self.stop_reading()
            handlers[1](error)

    def _try_send(self, packet: bytes, fd: Fd | None) -> bool:
        """Send a packet, and return false if the peer has no room for it yet."""
        try:
            if fd is None:  # This spares each request two calls.
                self._send(packet, _SEND_FLAGS)
            else:
                self._channel.send_packet(packet, fd, DONT_WAIT)
        except BlockingIOError:
            return False
        except ConnectionError:
            self._give_up(None)
        except OSError as error:
            self._give_up(UnavailableError(f"the daemon could not send: {error.strerror}."))
        return True

    def _flush(self) -> None:
        for _ in range(min(len(self._backlog), _PACKETS_PER_TURN)):
            packet, fd = self._backlog[0]
            if not self._try_send(packet, fd):
                return
            if not self._writable:
                break
            self._backlog.popleft()
            self.backlog_fds -= fd is not None
        if not self._backlog:
            self._loop.watch_writes(self._fd, False)

    def _give_up(self, error: TrilaneError | None) -> None:
        """Stop sending. That happens in the middle of other work, so ``on_end`` comes later."""

        def end() -> None:
            self.drain()
            self._end(error)

        self._writable = False
        self._backlog.clear()
        self._loop.call_later(0, end)
