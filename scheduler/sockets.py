"""A daemon's claim on its address, and the three sockets there."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import zmq

from trilane.runtime.address import Address
from trilane.runtime.channel import MAX_MESSAGE_BYTES, new_socket
from trilane.runtime.errors import PermissionDeniedError, UnavailableError
from trilane.runtime.protocol import TOKEN_BYTES
from trilane.scheduler.loop import Loop

_BACKLOG = 4096
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


@dataclass
class Sockets:
    lifeline: socket.socket
    requests: zmq.Socket[bytes]
    stats: zmq.Socket[bytes]


@contextlib.contextmanager
def bind(address: Address) -> Iterator[Sockets]:
    with contextlib.ExitStack() as stack:
        try:
            _make_directory(address)
            stack.enter_context(_lock(address))
            context = zmq.Context()
            stack.callback(context.destroy, linger=0)
            requests, stats = context.socket(zmq.PULL), context.socket(zmq.ROUTER)
            _bind_zmq(requests, stack.enter_context(_listen(address.requests, socket.socket)))
            _bind_zmq(stats, stack.enter_context(_listen(address.stats, socket.socket)))
            lifeline = stack.enter_context(_listen(address.lifeline, lambda _: new_socket()))
        except OSError as error:
            if isinstance(error, UnavailableError | PermissionDeniedError):
                raise
            kind = PermissionDeniedError if isinstance(error, PermissionError) else UnavailableError
            raise kind(f"cannot serve at {address}: {error.strerror}.") from None
        yield Sockets(lifeline, requests, stats)


def _make_directory(address: Address) -> None:
    """Whoever may write to the directory could put a socket of their own in the place of ours."""
    address.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = address.directory.lstat() if address.private else address.directory.stat()
    owners = {os.geteuid()} if address.private else {os.geteuid(), 0}
    if found.st_uid not in owners:
        raise PermissionDeniedError(
            f"cannot serve at {address}: it belongs to user {found.st_uid}. "
            "Choose another with --address or TRILANE_ADDRESS."
        )


@contextlib.contextmanager
def _lock(address: Address) -> Iterator[None]:
    """The kernel drops the lock however we die, so sockets found without it are stale."""
    fd = os.open(address.lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with open(fd, "r+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UnavailableError(
                f"a daemon is serving at {address} already. Stop it, or choose another --address."
            ) from None
        yield


@contextlib.contextmanager
def _listen(path: Path, make: Callable[[int], socket.socket]) -> Iterator[socket.socket]:
    """Nobody can connect before ``listen``, by which time the permissions are set."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISSOCK(path.lstat().st_mode):
            path.unlink()
    with make(socket.AF_UNIX) as sock:
        sock.bind(os.fspath(path))
        try:
            path.chmod(0o600)
            sock.listen(_BACKLOG)
            sock.setblocking(False)
            yield sock
        finally:
            path.unlink(missing_ok=True)


def _bind_zmq(sock: zmq.Socket[bytes], listener: socket.socket) -> None:
    sock.setsockopt(zmq.MAXMSGSIZE, TOKEN_BYTES + MAX_MESSAGE_BYTES)
    sock.setsockopt(zmq.RCVHWM, 64)  # per peer; what is beyond it waits in the sender
    sock.setsockopt(zmq.SNDHWM, 4)  # per peer; a reader of stats that falls behind loses answers
    sock.setsockopt(zmq.USE_FD, os.dup(listener.fileno()))
    sock.bind(f"ipc://{listener.getsockname()}")


class Inbox:
    """Reads a ZeroMQ socket from the loop, a few messages a turn so that workers are heard too."""

    def __init__(
        self, loop: Loop, sock: zmq.Socket[bytes], read_one: Callable[[], None], batch: int
    ) -> None:
        self._loop = loop
        self._socket = sock
        self._read_one = read_one
        self._batch = batch
        self._behind = False
        loop.watch(sock.fileno(), self._on_edge)
        self._read()

    def _on_edge(self, _: int) -> None:
        if self._behind:
            self._socket.get(_EVENTS)  # which resets the descriptor
        else:
            self._read()

    def _read(self) -> None:
        """The descriptor signals only a change, so we come back until nothing is left."""
        self._behind = False
        for _ in range(self._batch):
            if not self._socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                return
            self._read_one()
        self._behind = True
        self._loop.call_later(0, self._read)
