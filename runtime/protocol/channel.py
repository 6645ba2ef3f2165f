"""Whole messages, each with at most one descriptor, over a SOCK_SEQPACKET Unix socket."""

from __future__ import annotations

import socket
import struct
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from trilane.runtime.errors import InvalidArgumentError, ResourceExhaustedError
from trilane.runtime.system.shm import Fd

MAX_MESSAGE_BYTES = 120 * 1024  # From 128 KiB, malloc would map memory for every receive.
# The broker adds a few fields to what it passes on, and that must never make a message too long.
MAX_RELAYED_BYTES = MAX_MESSAGE_BYTES + 1024
DONT_WAIT = int(socket.MSG_DONTWAIT)

_FD = struct.Struct("i")
_FD_SPACE = socket.CMSG_SPACE(_FD.size)
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_TRUNCATED = int(socket.MSG_TRUNC)

_MALFORMED = msgspec.DecodeError, UnicodeDecodeError, RecursionError
_encode = msgspec.msgpack.encode

Incoming = TypeVar("Incoming")


def encode(message: msgspec.Struct, limit: int = MAX_MESSAGE_BYTES) -> bytes:
    """Encode a message, or raise ``ResourceExhaustedError`` if it takes over ``limit`` bytes."""
    packet = _encode(message)
    if len(packet) > limit:
        raise ResourceExhaustedError(
            f"a {message.__struct_config__.tag} message of {len(packet):,} bytes is over the "
            f"limit of {limit:,} (max_message_kb): its names and shapes are too many or too long."
        )
    return packet


def decode(decoder: msgspec.msgpack.Decoder[Incoming], packet: bytes) -> Incoming:
    try:
        return decoder.decode(packet)
    except _MALFORMED as error:
        raise _malformed(error) from None


def _malformed(error: Exception) -> InvalidArgumentError:
    return InvalidArgumentError(f"malformed message: {error}")


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Channel(Generic[Incoming]):
    """One end of a connection. Packets are atomic, so any number of threads may send.

    ``adopt`` wraps each descriptor that arrives, and ``limit`` is the longest packet to accept.
    """

    def __init__(
        self,
        sock: socket.socket,
        decoder: msgspec.msgpack.Decoder[Incoming],
        adopt: Callable[[int], Fd] = Fd,
        limit: int = MAX_RELAYED_BYTES,
    ) -> None:
        sock.setblocking(True)  # The program may have called socket.setdefaulttimeout.
        self.socket = sock
        self._decoder = decoder
        self._adopt = adopt
        self._limit = limit

    def send(self, message: msgspec.Struct, fd: Fd | None = None) -> None:
        self.send_packet(encode(message), fd)

    def send_packet(self, packet: bytes, fd: Fd | None = None, flags: int = 0) -> None:
        if fd is None:
            self.socket.send(packet, flags | _NO_SIGNAL)
        else:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(fd.number))
            self.socket.sendmsg([packet], [rights], flags | _NO_SIGNAL)

    def receive(self, flags: int = 0) -> tuple[Incoming, Fd | None]:
        """Return the next message and its descriptor.

        The descriptor is ``None`` if there was none, or if this process has too many open.
        ``EOFError`` is raised once the peer is gone and all that it sent has been read.
        """
        try:
            packet, control, status, _ = self.socket.recvmsg(
                self._limit, _FD_SPACE, flags | _CLOSE_ON_EXEC
            )
        except ConnectionResetError:  # This comes once, ahead of the peer's last messages.
            return self.receive(flags)
        fd = self._adopt_all(control) if control else None
        if not packet:
            raise EOFError
        if status & _TRUNCATED:
            raise ResourceExhaustedError(
                f"a message is over the limit of {self._limit:,} bytes (max_message_kb)."
            )
        try:
            return self._decoder.decode(packet), fd
        except _MALFORMED as error:
            raise _malformed(error) from None

    def _adopt_all(self, control: list[tuple[int, int, bytes]]) -> Fd | None:
        """Take every descriptor that came, and return the first. The others close at once."""
        fds = [self._adopt(n) for _, _, data in control for (n,) in _FD.iter_unpack(data)]
        return fds[0] if fds else None
