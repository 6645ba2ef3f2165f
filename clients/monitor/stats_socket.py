"""Asking the daemon's stats socket, which needs no connection as a client."""

from __future__ import annotations

from typing import Any

import msgspec
import zmq

from trilane.clients.transport import abandonment, dialing
from trilane.runtime.config.address import Address


def fetch_stats(address: Address) -> dict[str, Any]:
    return msgspec.msgpack.decode(ask(address, b"stats"), type=dict[str, Any])


def ask(address: Address, query: bytes) -> bytes:
    """Send a query and return the reply. Raises if the daemon is gone or does not respond."""
    dialing.dial(address).close()  # ZeroMQ would wait for a daemon to appear
    with zmq.Context() as context, context.socket(zmq.REQ) as sock:
        sock.setsockopt(zmq.LINGER, 0)
        sock.connect(f"ipc://{address.stats}")
        sock.send(query)
        for _ in range(dialing.PATIENCE_S * 10):
            if sock.poll(100):
                return bytes(sock.recv())
            abandonment.check()
            dialing.dial(address).close()
    raise dialing.unresponsive(address)
