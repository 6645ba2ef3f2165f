"""The counts of a client's streams, which the daemon shows in its stats."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from trilane.clients.transport.alarms import Alarms
from trilane.runtime.constraints import Priority
from trilane.runtime.protocol.client import StreamCounts

_REPORT_AFTER_S = 0.2


class StreamLabel(NamedTuple):
    """What a stream is known by in the stats."""

    name: str
    model: str
    priority: Priority


class StreamTally:
    """Adds frames up, and sends the sums a moment later, so that a frame costs no message.

    ``offer`` sends a message without waiting, and returns false if it should be offered again.
    """

    def __init__(self, alarms: Alarms, offer: Callable[[StreamCounts], bool]) -> None:
        self._alarms, self._offer = alarms, offer
        self._lock = threading.RLock()
        self._closed = False
        self._unsent: dict[StreamLabel, StreamCounts] = {}

    def add(self, label: StreamLabel, *, frames: int = 0, dropped: int = 0) -> None:
        with self._lock:
            if (counts := self._unsent.get(label)) is None:
                counts = self._unsent[label] = StreamCounts(*label, 0, 0)
                self._alarms.call_later(_REPORT_AFTER_S, self.report)
            counts.frames += frames
            counts.dropped += dropped

    def report(self) -> None:
        """Send the sums so far."""
        if not self._unsent:
            return
        with self._lock:
            for label, counts in () if self._closed else list(self._unsent.items()):
                if not self._offer(counts):
                    self._alarms.call_later(_REPORT_AFTER_S, self.report)
                    return
                self._unsent.pop(label, None)

    def close(self) -> None:
        """Offer nothing from here on, so that the socket can be closed."""
        with self._lock:
            self._closed = True
