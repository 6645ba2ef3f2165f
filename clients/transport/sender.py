"""Which route each request takes to the broker, and which ones travel together."""

from __future__ import annotations

from typing import Any, cast

import msgspec
import zmq

from trilane.clients.transport.direct import DirectConnections
from trilane.runtime.config.address import Address
from trilane.runtime.protocol.channel import encode
from trilane.runtime.protocol.client import MAX_BUNDLE, Cancel, Submits

_BUNDLE_HEADER_BYTES = 16
_FENCE = encode(Cancel(0))
"""It cancels nothing, as ids start at 1. But the broker looks for that request on the client's
direct connections, and so reads what is there before it goes on with ZeroMQ's next frame."""


class Sender:
    """Sends encoded requests so that they reach the broker in order. Its owner does the locking.

    A request is *lone* if the client has no other open. It takes a direct connection, since
    ZeroMQ's two I/O threads would add to its time, and on a full machine may wait milliseconds for
    a CPU. The others go through ZeroMQ, which queues any number of them without blocking.
    """

    def __init__(self, address: Address, token: bytes, direct: DirectConnections) -> None:
        self.held: list[bytes] = []
        self._token, self._direct = token, direct
        self._bundle_bytes = self._held_bytes = 0
        self._held_are_lone = self._needs_fence = False
        self._context = zmq.Context()
        try:
            self._socket = self._context.socket(zmq.PUSH)
            self._socket.setsockopt(zmq.LINGER, 0)
            self._socket.setsockopt(zmq.SNDHWM, 0)
            self._socket.connect(f"ipc://{address.requests}")
        except Exception:  # After Ctrl-C, closing could wait for ever for a half-made socket.
            self.close()
            raise

    def allow_bundles(self, max_message_bytes: int) -> None:
        self._bundle_bytes = max_message_bytes - _BUNDLE_HEADER_BYTES

    def send(self, packet: bytes, is_lone: bool = False, is_fence: bool = False) -> None:
        """Send a message, after those that are held.

        ``is_fence`` says that the broker reads the direct connections ahead of it in any case, as
        it does for a HIGH request and for the cancellation of one that it has not seen.
        """
        if self.held:
            self.flush()
        if is_lone and self._direct.offer(packet):
            self._needs_fence = True
            return
        if self._needs_fence and not is_fence:
            self._socket.send(self._token + _FENCE)
            self._needs_fence = False
        self._socket.send(self._token + packet)

    def hold(self, packet: bytes, is_lone: bool) -> None:
        """Keep a ``Submit`` for the next bundle, unless the daemon takes none that it fits in."""
        if len(packet) > self._bundle_bytes:
            self.send(packet, is_lone)
            return
        if self._held_bytes + len(packet) > self._bundle_bytes:
            self.flush()
        if not self.held:
            self._held_are_lone = is_lone
        self.held.append(packet)
        self._held_bytes += len(packet)
        if len(self.held) == MAX_BUNDLE:
            self.flush()

    def flush(self) -> None:
        """Send what is held. It is taken first, since a finaliser may call this meanwhile."""
        if self.held:
            fresh: list[bytes] = []
            held, self.held, self._held_bytes = self.held, fresh, 0
            is_lone, submits = self._held_are_lone, cast("Any", tuple(map(msgspec.Raw, held)))
            if held:
                self.send(encode(Submits(submits)) if len(held) > 1 else held[0], is_lone)

    def close(self) -> None:
        self._context.destroy()
