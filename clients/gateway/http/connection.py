"""A caller's socket, with the waits and the time limits of reading and writing it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import mmap
import socket
import time
from collections.abc import Callable

from trilane.clients.gateway.core.errors import RefusalError
from trilane.clients.gateway.core.service import KEEP_ALIVE_S, PATIENCE_S

RECEIVE_BYTES = 32 * 1024

_SHORTCUT_S = 1  # A repeat holds shared memory and its model.
_PIECE_BYTES, _GENTLE_BYTES = 2**20, 2**16
_TURN_S, _PAUSE_S = 0.0005, 1e-6
_SO_BUF_LOCK = 72
_MAX_PARTS = 1024  # The kernel takes no more in one call.
_PEEK, _DISCARD = int(socket.MSG_PEEK), int(socket.MSG_TRUNC)
_SINK = mmap.mmap(-1, _PIECE_BYTES)  # Discarding writes nothing, so its pages are never made.


class HungUpError(Exception):
    """The caller has gone, or has been given up on. There is nobody to answer."""


class Connection:
    """A connection that one task serves. A hang-up cancels that task, unless it is reading.

    ``transcript`` has all the bytes of the present request that have left the socket, for as long
    as the request may yet move to another process.
    """

    def __init__(self, sock: socket.socket, unread: bytes, received_at: float) -> None:
        self.socket, self.unread, self.received_at = sock, unread, received_at
        self.transcript: list[bytes] | None = None
        self.is_idle = not unread
        """Whether it waits for a request, of which nothing has come."""
        self.task: asyncio.Task[None] | None = None
        self._expires_at = math.inf
        self._loop, self._fd = asyncio.get_running_loop(), sock.fileno()
        self._waiter: asyncio.Future[bool] | None = None
        self._is_watched = self._wants_bytes = False
        self._start: Callable[[bytes], bool] | None = None
        self._piece_bytes, self._turn_ends_at = _PIECE_BYTES, 0.0
        self._unsent: list[bytes | memoryview] = []

    async def await_request(self) -> bool:
        """Wait for a request's first bytes. Return false if ``interrupt`` came first."""
        if not self.unread:
            self.is_idle, self._expires_at = True, time.monotonic() + KEEP_ALIVE_S
            try:
                while (received := await self._try_receive()) is None:
                    pass
            except RefusalError:
                raise HungUpError from None
            except InterruptedError:
                return False
            finally:
                self.is_idle = False
            self.unread = received
        self.transcript, self._expires_at = [self.unread], time.monotonic() + PATIENCE_S
        return True

    async def shortcut(self, start: Callable[[bytes], bool]) -> bool:
        """Offer what arrives to ``start``, without waking this task, until that declines it.

        ``finish_shortcut`` answers each request that it takes. A pause of the caller ends this too,
        and so does ``interrupt``. Returns whether the last request has been answered.
        """
        self.watch()
        self._start, self._waiter, self.is_idle = start, self._loop.create_future(), True
        self._expires_at = time.monotonic() + _SHORTCUT_S
        try:
            with contextlib.suppress(InterruptedError):
                await self._waiter
        finally:
            is_answered, self.is_idle, self._start, self._waiter = self.is_idle, False, None, None
        if self._unsent:
            await self.write(self._unsent)
        return is_answered

    def finish_shortcut(self, parts: list[bytes | memoryview]) -> bool:
        """Send an answer, and return whether all of it has left. Else ``shortcut`` must end."""
        self.is_idle, self._expires_at = True, self.received_at + _SHORTCUT_S
        with contextlib.suppress(HungUpError):  # The task is about to find that out.
            self._send_some(parts)
        self._unsent = parts
        return not parts

    def interrupt(self) -> None:
        """End the wait of an idle connection, or a shortcut."""
        if self._waiter and not self._waiter.done():
            self._waiter.set_exception(InterruptedError())

    def expire(self, now: float) -> None:
        """End a wait that has gone on for too long."""
        if self._waiter and now > self._expires_at and not self._waiter.done():
            self._waiter.set_result(False)

    async def receive(self) -> None:
        """Wait for more bytes, and add them to ``unread``."""
        while (received := await self._try_receive()) is None:
            pass
        self.unread += received
        if self.transcript is not None:
            self.transcript.append(received)

    def take(self, most: int) -> bytes:
        taken, self.unread = self.unread[:most], self.unread[most:]
        return taken

    async def take_until(self, end: bytes, most: int) -> bytes | None:
        """Take the bytes up to and with ``end``, or give ``None`` if those are over ``most``."""
        while (index := self.unread.find(end, 0, most)) < 0:
            if len(self.unread) >= most:
                return None
            await self.receive()
        return self.take(index + len(end))

    async def read_into(self, target: memoryview) -> None:
        """Fill ``target`` with the next bytes. Other connections get a turn between its pieces."""
        taken = self.take(len(target))
        target[: len(taken)] = taken
        target = target[len(taken) :]
        while target:
            await self._readable()
            self._give_way()
            try:
                count = self.socket.recv_into(target[: self._piece_bytes])
            except BlockingIOError:
                continue
            except OSError:
                count = 0
            self._note_arrival(count)
            target = target[count:]

    async def write(self, parts: list[bytes | memoryview]) -> None:
        """Send all the parts. This empties the list."""
        while parts:
            piece = _take_piece(parts, self._piece_bytes)
            self._send_some(piece)
            parts[:0] = piece
            if parts:
                self._give_way()
                await self._writable()

    def _send_some(self, parts: list[bytes | memoryview]) -> None:
        """Send what there is room for, and take that from the list."""
        try:
            _take_piece(parts, self.socket.sendmsg(parts[:_MAX_PARTS]))
        except BlockingIOError:
            pass
        except OSError:
            raise HungUpError from None

    def go_gently(self) -> None:
        """Move the bytes in small pieces, until ``go_freely``.

        A caller on this machine also gets small buffers. It copies at its own priority, and with
        large ones it would keep a core from urgent work for milliseconds at a time.
        """
        self._piece_bytes = _GENTLE_BYTES
        with contextlib.suppress(OSError):
            if self.socket.getpeername()[0] == self.socket.getsockname()[0]:
                for option in socket.SO_RCVBUF, socket.SO_SNDBUF:
                    self.socket.setsockopt(socket.SOL_SOCKET, option, _GENTLE_BYTES)

    def go_freely(self) -> None:
        if self._piece_bytes != _PIECE_BYTES:
            self._piece_bytes = _PIECE_BYTES
            with contextlib.suppress(OSError):  # Before Linux 5.14 the buffers stay as they are.
                self.socket.setsockopt(socket.SOL_SOCKET, _SO_BUF_LOCK, 0)

    def _give_way(self) -> None:
        """Leave the core for a moment after each turn of a gentle transfer.

        A task that woke without preempting this one would otherwise wait for the kernel's next
        tick. ``sched_yield`` would cost a whole time slice each time, and so starve the transfer.
        """
        if self._piece_bytes != _PIECE_BYTES and time.monotonic() > self._turn_ends_at:
            time.sleep(_PAUSE_S)
            self._turn_ends_at = time.monotonic() + _TURN_S

    async def linger(self) -> None:
        """Discard what the caller still sends, since closing now could destroy its answer."""
        self._expires_at = time.monotonic() + PATIENCE_S
        with contextlib.suppress(OSError, RefusalError):
            self.socket.shutdown(socket.SHUT_WR)
            while await self._readable() and self.socket.recv_into(_SINK, 0, _DISCARD):
                pass

    def peek(self) -> bytes | None:
        """Return the next byte, an empty one if the caller has gone, or else ``None``."""
        try:
            return self.socket.recv(1, _PEEK)
        except OSError as error:
            return None if isinstance(error, BlockingIOError) else b""

    def unwatch(self) -> None:
        if self._is_watched:
            self._loop.remove_reader(self._fd)
            self._is_watched = False

    def close(self) -> None:
        self.unwatch()
        self.socket.close()

    async def _try_receive(self) -> bytes | None:
        await self._readable()
        try:
            received = self.socket.recv(RECEIVE_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            received = b""
        self._note_arrival(len(received))
        return received

    def _note_arrival(self, count: int) -> None:
        if not count:
            raise HungUpError
        self.received_at = time.monotonic()

    def watch(self) -> None:
        """Have the loop report on the socket, which it goes on doing between two waits."""
        if not self._is_watched:
            self._loop.add_reader(self._fd, self._on_readable)
            self._is_watched = True

    async def _readable(self) -> bool:
        self.watch()
        self._waiter, self._wants_bytes = self._loop.create_future(), True
        try:
            if await self._waiter:
                return True
        finally:
            self._waiter, self._wants_bytes = None, False
        raise RefusalError("too_slow", f"the request did not arrive within {PATIENCE_S} s.")

    def _on_readable(self) -> None:
        if self._wants_bytes:
            self._wake()
        elif self._start is None:
            self.unwatch()
            if self.peek() == b"" and self.task:
                self.task.cancel()
        elif not (self.is_idle and self._waiter and not self._waiter.done() and self._offer()):
            self._wake()

    def _offer(self) -> bool:
        """Offer the next bytes to the shortcut. If it declines them, they are left ``unread``."""
        try:
            received = self.socket.recv(RECEIVE_BYTES)
        except OSError:
            return False
        self.received_at = time.monotonic()
        if self._start and self._start(received):
            self.is_idle = False
            return True
        self.unread = received
        return False

    async def _writable(self) -> None:
        self._waiter, self._expires_at = self._loop.create_future(), time.monotonic() + PATIENCE_S
        self._loop.add_writer(self._fd, self._wake)
        try:
            if not await self._waiter:
                raise HungUpError
        finally:
            self._waiter = None
            self._loop.remove_writer(self._fd)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(True)


def _take_piece(parts: list[bytes | memoryview], size: int) -> list[bytes | memoryview]:
    """Take up to ``size`` bytes from the start of the parts."""
    if size >= sum(map(len, parts)):
        piece, parts[:] = parts[:], []
        return piece
    piece = []
    while size >= len(parts[0]):
        size -= len(parts[0])
        piece.append(parts.pop(0))
    rest = memoryview(parts[0])
    parts[0] = rest[size:]
    return [*piece, rest[:size]]
