"""Reading a ZeroMQ socket from the broker's loop."""

from __future__ import annotations

import time
from collections.abc import Callable

import zmq

from trilane.scheduler.io.loop import SLICE_S, Loop

_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class ZmqReader:
    """Passes on a few frames in each turn of the loop, so that workers are heard too.

    Frames are read one by one, since ZeroMQ sets no limit on how many a message has.
    """

    def __init__(
        self, loop: Loop, sock: zmq.Socket[bytes], on_frame: Callable[[bytes], None]
    ) -> None:
        self._loop = loop
        self._socket = sock
        self._on_frame = on_frame
        self._behind = False
        loop.watch(sock.fileno(), self._on_edge)
        loop.call_later(0, self.read)

    def read(self) -> None:
        """Read some frames, and come back in the next turn if more are left.

        ZeroMQ's descriptor signals only a change, and sending on the socket can swallow that
        signal. So call this after sending, too.
        """
        if self._behind:
            return
        until = time.monotonic() + SLICE_S
        while time.monotonic() < until:
            if not self._socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                return
            self._on_frame(self._socket.recv())
        self._behind = True
        self._loop.call_later(0, self._catch_up)

    def _on_edge(self, _: int) -> None:
        if self._behind:
            self._socket.get(_EVENTS)  # This resets the descriptor.
        self.read()

    def _catch_up(self) -> None:
        self._behind = False
        self.read()
