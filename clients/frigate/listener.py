"""Binding the endpoint, without taking it from another server.

ZeroMQ by itself deletes whatever is at an ``ipc://`` path, be that a live socket or a user's file.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import zmq
import zmq.asyncio
from blake3 import blake3

from trilane.runtime.errors import InvalidArgumentError

_MAX_PART_BYTES = 2**30
_MAX_UNREAD = 8
"""For each caller. The rest of its messages wait on its own side."""
_LINGER_MS = 200


@contextlib.contextmanager
def listen(endpoint: str) -> Iterator[zmq.asyncio.Socket]:
    """Give a ROUTER socket that is bound to the endpoint."""
    scheme, _, place = endpoint.partition("://")
    if scheme not in ("ipc", "tcp") or not place:
        raise InvalidArgumentError(
            f"the endpoint must be ipc://PATH or tcp://IP_ADDRESS:PORT, got {endpoint!r:.200}."
        )
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(zmq.asyncio.Context())
        router = stack.enter_context(context.socket(zmq.ROUTER))
        router.linger, router.rcvhwm, router.maxmsgsize = _LINGER_MS, _MAX_UNREAD, _MAX_PART_BYTES
        router.ipv6 = place.startswith("[")
        try:
            if scheme == "ipc" and not place.startswith("@"):  # That is an abstract socket.
                stack.enter_context(_claim(path := Path(place)))
                router.bind(endpoint)
                stack.callback(_remove, path, path.lstat())
            else:
                router.bind(endpoint)
        except (OSError, zmq.ZMQError, UnicodeError) as error:
            raise InvalidArgumentError(f"cannot listen at {endpoint}: {_cause(error)}.") from None
        yield router


@contextlib.contextmanager
def _claim(path: Path) -> Iterator[None]:
    """Check that the path is free, or has only the socket of a server that has died.

    Two copies that start together would both find it so. Only one can bind the abstract socket that
    is named after the path, and the kernel frees that name with its process.
    """
    with socket.socket(socket.AF_UNIX) as claim:
        claim.bind(f"\0trilane-frigate-{blake3(os.fsencode(os.path.realpath(path))).hexdigest()}")
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if (code := probe.connect_ex(os.fspath(path))) != errno.ECONNREFUSED:
                    raise OSError(errno.EADDRINUSE if code in (0, errno.EAGAIN) else code, "")
        elif os.path.lexists(path):
            raise OSError(errno.EEXIST, "")
        path.parent.mkdir(parents=True, exist_ok=True)
        yield


def _remove(path: Path, ours: os.stat_result) -> None:
    with contextlib.suppress(OSError):
        if os.path.samestat(path.lstat(), ours):
            path.unlink()


def _cause(error: Exception) -> str:
    causes: dict[object, str] = {
        errno.EADDRINUSE: "another server is listening there",
        errno.EEXIST: "a file that is not a socket is in the way",
        errno.ENODEV: "give one of this machine's IP addresses, such as 127.0.0.1",
    }
    code = getattr(error, "errno", None)
    return causes.get(code) or (os.strerror(code) if code else str(error))
