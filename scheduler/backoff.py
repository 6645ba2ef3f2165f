"""Exponential backoff for something that keeps crashing."""

from __future__ import annotations

_FIRST_S, _LONGEST_S = 0.02, 5.0
_FAILURES_IN_A_CRASH_LOOP = 3


class Backoff:
    """Counts failures in a row. ``not_before`` is the time at which to try again."""

    def __init__(self) -> None:
        self._failures = 0
        self.not_before = 0.0

    @property
    def crash_looping(self) -> bool:
        return self._failures >= _FAILURES_IN_A_CRASH_LOOP

    def failed(self, now: float) -> None:
        """Double the delay. Attempts that were started together count as one failure."""
        if now >= self.not_before:
            self.not_before = now + min(_FIRST_S * 2 ** min(self._failures, 16), _LONGEST_S)
            self._failures += 1

    def succeeded(self) -> None:
        self._failures, self.not_before = 0, 0.0
