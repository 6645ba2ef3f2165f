"""The thread on which a client's callbacks run."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

log = logging.getLogger("trilane")

_CLOSE_WAIT_S = 5.0


class Callbacks:
    """Runs callbacks one at a time and in order, on a thread where they delay no result."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Ctrl-C in `with condition` could leave it held.
        self._changed = threading.Condition(self._lock)
        self._queue: deque[tuple[Callable[[Any], object], object]] = deque()
        self._thread: threading.Thread | None = None
        self._closed = False

    def post(self, callback: Callable[[Any], object], job: object) -> None:
        """Have ``callback(job)`` run on the thread, which starts when it is first needed."""
        with self._lock:
            self._queue.append((callback, job))
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="trilane-callbacks", daemon=True
                )
                self._thread.start()

    def close(self) -> None:
        """Wait a while for the queued callbacks. Any that take longer still run."""
        with self._lock:
            self._closed, thread = True, self._thread
            self._changed.notify_all()
        if thread is not None and thread is not threading.current_thread():
            thread.join(_CLOSE_WAIT_S)

    def _run(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if not self._queue:
                self._thread = None
                return False
            callback, job = self._queue.popleft()
        try:
            callback(job)
        except BaseException:  # even SystemExit must not cost the other callbacks their turn
            log.exception("a job's callback raised an exception")
        return True
