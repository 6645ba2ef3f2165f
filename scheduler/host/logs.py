"""The daemon's log, on stderr."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator

from trilane.runtime.text import plain

_MAX_WAITING = 4096
_FLUSH_WAIT_S = 1.0


class _Handler(logging.Handler):
    """Writes from a thread, and drops lines rather than let an unread pipe block the broker."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s trilane %(levelname)s: %(message)s"))
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._lost = 0
        self._thread = threading.Thread(target=self._write, name="trilane-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MAX_WAITING:
            self._lost += 1
            return
        if self._lost:
            self._lines.put(f"trilane: {self._lost} lines were lost, since the log was not read")
            self._lost = 0
        self._lines.put(self.format(record))

    def finish(self) -> None:
        self._lines.put(None)
        self._thread.join(_FLUSH_WAIT_S)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with contextlib.suppress(
                OSError
            ):  # sys.stderr has a lock, which we could hold for ever.
                os.write(2, f"{plain(line)}\n".encode())


@contextlib.contextmanager
def logging_at(level: str) -> Iterator[None]:
    log, handler = logging.getLogger("trilane"), _Handler()
    log.setLevel(level.upper())
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.finish()
