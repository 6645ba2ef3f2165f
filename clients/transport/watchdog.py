"""Noticing a daemon that is alive but frozen, which no socket reports."""

from __future__ import annotations

import time
from collections.abc import Iterable

from trilane.runtime.protocol.client import Submit


class Watchdog:
    """Remembers which requests should have ended by its last check."""

    def __init__(self) -> None:
        self._overdue: set[int] = set()

    def is_overdue(self, open_requests: Iterable[Submit]) -> bool:
        """Whether a request was overdue at the last check, and still is.

        One check would not do: this process may itself have just been woken from a freeze.
        """
        now, before = time.monotonic(), self._overdue
        self._overdue = {
            submit.request
            for submit in open_requests
            if submit.timeout_s is not None and submit.submitted_at + submit.timeout_s < now
        }
        return bool(before & self._overdue)
