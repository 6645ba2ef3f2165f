"""The thread on which a client does what can wait, so that no request waits for it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable


class Alarms:
    """Calls functions after a delay. Its thread starts with the first, and sleeps in between."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Ctrl-C in `with condition` could leave it held.
        self._changed = threading.Condition(self._lock)
        self._due: dict[Callable[[], None], float] = {}
        self._started = self._closed = False

    def call_later(self, delay_s: float, function: Callable[[], None]) -> None:
        """Have ``function`` called within this time. One call serves all who ask before it."""
        due = time.monotonic() + delay_s
        with self._lock:
            if self._closed or self._due.get(function, due) < due:
                return
            self._due[function] = due
            self._changed.notify_all()  # Ctrl-C in a notification can leave a stale waiter.
            if not self._started:
                with contextlib.suppress(RuntimeError):  # The process is exiting, or at its limit.
                    threading.Thread(target=self._run, name="trilane-alarms", daemon=True).start()
                    self._started = True

    def close(self) -> None:
        """Forget the calls that are still to come, and end the thread."""
        with self._lock:
            self._closed, self._due = True, {}
            self._changed.notify_all()

    def _run(self) -> None:
        while function := self._wait_for_next():
            function()

    def _wait_for_next(self) -> Callable[[], None] | None:
        with self._lock:
            while not self._closed:
                first = min(self._due, key=self._due.__getitem__, default=None)
                left_s = None if first is None else self._due[first] - time.monotonic()
                if first and left_s is not None and left_s <= 0:
                    del self._due[first]
                    return first
                self._changed.wait(left_s)
        return None
