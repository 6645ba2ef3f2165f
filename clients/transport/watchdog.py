"""Noticing a daemon that is alive but frozen, which no socket reports."""

from __future__ import annotations

import time

from trilane.runtime.protocol.client import Submit


class Watchdog:
    """Knows by when each open request should have ended."""

    def __init__(self) -> None:
        self._due: dict[int, float | None] = {}
        self._overdue: set[int] = set()

    def expect(self, submit: Submit) -> None:
        timeout_s = submit.timeout_s
        self._due[submit.request] = None if timeout_s is None else submit.submitted_at + timeout_s

    def expect_now(self, request: int) -> None:
        """Expect the outcome at once, since the request has been cancelled."""
        if request in self._due:
            self._due[request] = 0.0

    def forget(self, request: int) -> None:
        self._due.pop(request, None)

    def is_overdue(self) -> bool:
        """Whether a request was overdue at the last check, and still is.

        One check would not do: this process may itself have just been woken from a freeze.
        """
        now, before = time.monotonic(), self._overdue
        due = self._due.copy().items()
        self._overdue = {request for request, time_ in due if time_ is not None and time_ < now}
        return bool(before & self._overdue)
