"""Finding a daemon, and opening connections to it."""

from __future__ import annotations

import os
import socket
import struct
import time
from collections.abc import Sequence

from trilane.clients.transport import abandonment
from trilane.runtime.config.address import Address
from trilane.runtime.errors import PermissionDeniedError, UnavailableError
from trilane.runtime.protocol.channel import new_socket
from trilane.runtime.system import linux

PATIENCE_S = 10
"""How long a daemon may ignore something that it should take or answer at once."""

_RETRY_S = 0.02


def set_timeout(sock: socket.socket, option: int) -> None:
    """Set ``PATIENCE_S`` as a timeout in the kernel. Python's own costs a system call each time."""
    sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", PATIENCE_S, 0))


def dial(address: Address) -> socket.socket:
    """Connect to the lifeline socket. At a private address, the daemon must be this user's own."""
    sock = new_socket()
    try:
        sock.setblocking(True)
        set_timeout(sock, socket.SO_SNDTIMEO)
        sock.connect(os.fspath(address.lifeline))
        owners = {address.directory.lstat().st_uid, linux.peer_of(sock).uid}
    except OSError as error:
        sock.close()
        raise _explain(address, error) from None
    if address.private and owners != {os.geteuid()}:
        sock.close()
        raise PermissionDeniedError(
            f"{address} should be this user's own, but belongs to user "
            f"{max(owners - {os.geteuid()})}. Set TRILANE_ADDRESS to another directory."
        )
    return sock


def _explain(address: Address, error: OSError) -> UnavailableError | PermissionDeniedError:
    if isinstance(error, PermissionError):
        return PermissionDeniedError(
            f"this user may not use the daemon at {address}. "
            "Its operator can share it with `trilane serve --group`."
        )
    if isinstance(error, FileNotFoundError | ConnectionRefusedError | NotADirectoryError):
        return _no_daemon_at([address])
    return UnavailableError(f"cannot reach the daemon at {address}: {error.strerror}.")


def _no_daemon_at(addresses: Sequence[Address]) -> UnavailableError:
    return UnavailableError(
        f"no daemon is serving at {' or '.join(map(str, addresses))}. "
        "Start one with `trilane serve`, or use trilane.embedded()."
    )


def find(addresses: Sequence[Address], wait_s: float = 0) -> Address:
    """Return the first of the addresses at which a daemon listens, trying for up to ``wait_s``."""
    give_up_at = time.monotonic() + wait_s
    while True:
        reason: OSError = _no_daemon_at(addresses)
        for address in addresses:
            try:
                dial(address).close()
            except PermissionDeniedError as error:
                reason = error
            except UnavailableError as error:
                reason = error if len(addresses) == 1 else reason
            else:
                return address
        if time.monotonic() >= give_up_at:
            raise reason
        time.sleep(_RETRY_S)
        abandonment.check()


def unresponsive(address: Address) -> UnavailableError:
    return UnavailableError(f"the daemon at {address} has not responded for {PATIENCE_S} s.")
