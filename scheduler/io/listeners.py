"""A daemon's claim on its address, and the three sockets there."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import socket
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import zmq

from trilane.runtime.config.address import Address
from trilane.runtime.errors import PermissionDeniedError, TrilaneError, UnavailableError
from trilane.runtime.protocol.client import TOKEN_BYTES

log = logging.getLogger("trilane")

_BACKLOG = 4096
_MAX_QUESTION_BYTES = 1024  # ZeroMQ's handshake must fit too.


@dataclass
class Listeners:
    lifeline: socket.socket
    requests: zmq.Socket[bytes]
    stats: zmq.Socket[bytes]


@contextlib.contextmanager
def bind(address: Address, gid: int | None, max_message_bytes: int) -> Iterator[Listeners]:
    """Open the sockets, for this user alone or for the group ``gid`` too, and remove them after."""
    with contextlib.ExitStack() as stack:

        def listen(path: Path, kind: socket.SocketKind) -> socket.socket:
            return stack.enter_context(_listen(path, kind, gid))

        try:
            _claim_directory(address)
            stack.enter_context(_lock(address))
            _share_directory(address, gid)
            context = zmq.Context()
            stack.callback(context.destroy, linger=0)
            requests, stats = context.socket(zmq.PULL), context.socket(zmq.ROUTER)
            longest_frame = TOKEN_BYTES + max_message_bytes
            _bind_zmq(requests, listen(address.requests, socket.SOCK_STREAM), longest_frame)
            _bind_zmq(stats, listen(address.stats, socket.SOCK_STREAM), _MAX_QUESTION_BYTES)
            lifeline = listen(address.lifeline, socket.SOCK_SEQPACKET)
        except TrilaneError:
            raise
        except OSError as error:
            kind = PermissionDeniedError if isinstance(error, PermissionError) else UnavailableError
            raise kind(f"cannot serve at {address}: {error.strerror}.") from None
        yield Listeners(lifeline, requests, stats)


def _claim_directory(address: Address) -> None:
    """Make the directory and check its owner, since whoever may write to it can pose as us."""
    with contextlib.suppress(FileExistsError):
        address.directory.mkdir(mode=0o700, parents=True)
    found = address.directory.lstat() if address.private else address.directory.stat()
    if found.st_uid != os.geteuid() and (address.private or found.st_uid != 0):
        raise PermissionDeniedError(
            f"cannot serve at {address}: it belongs to user {found.st_uid}. "
            "Choose another directory with --address or TRILANE_ADDRESS."
        )
    if stat.S_ISDIR(found.st_mode) and found.st_mode & stat.S_IWOTH:
        if not address.private:
            log.warning("every user may write to %s, and so could pose as the daemon", address)
        else:
            address.directory.chmod(0o700)


def _share_directory(address: Address, gid: int | None) -> None:
    """Open the directory to the group, unless it holds other files or is another user's."""
    if gid is None:
        return
    if os.geteuid() != 0 and gid not in (os.getegid(), *os.getgroups()):
        raise PermissionDeniedError(f"cannot share with group {gid}: this user is not in it.")
    found = address.directory.stat()
    ours = {address.lock, address.lifeline, address.requests, address.stats}
    if found.st_uid == os.geteuid() and set(address.directory.iterdir()) <= ours:
        os.chown(address.directory, -1, gid)
        address.directory.chmod(stat.S_IMODE(found.st_mode) | stat.S_IRGRP | stat.S_IXGRP)


@contextlib.contextmanager
def _lock(address: Address) -> Iterator[None]:
    """Lock the address. The kernel drops the lock when we die, so unlocked sockets are stale."""
    fd = os.open(address.lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with open(fd, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UnavailableError(
                f"a daemon is serving at {address} already. Stop it, or choose another --address."
            ) from None
        yield


@contextlib.contextmanager
def _listen(path: Path, kind: socket.SocketKind, gid: int | None) -> Iterator[socket.socket]:
    """Listen at a path. Its permissions are set before anybody can connect."""
    if os.path.lexists(path):
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise UnavailableError(f"cannot serve at {path.parent}: {path.name} is in the way.")
        path.unlink()
    with socket.socket(socket.AF_UNIX, kind) as sock:
        sock.bind(os.fspath(path))
        try:
            os.chown(path, -1, -1 if gid is None else gid)
            path.chmod(0o600 if gid is None else 0o660)
            sock.listen(_BACKLOG)
            sock.setblocking(False)
            yield sock
        finally:
            path.unlink(missing_ok=True)


def _bind_zmq(sock: zmq.Socket[bytes], listener: socket.socket, max_frame_bytes: int) -> None:
    sock.setsockopt(zmq.MAXMSGSIZE, max_frame_bytes)
    sock.setsockopt(zmq.RCVHWM, 64)  # Beyond this, a peer's messages wait in that peer.
    sock.setsockopt(zmq.SNDHWM, 4)  # A reader of stats that falls further behind loses answers.
    sock.setsockopt(zmq.USE_FD, os.dup(listener.fileno()))
    sock.bind(f"ipc://{listener.getsockname()}")
