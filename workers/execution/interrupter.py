"""Reaching a backend whose run is one native call."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable

from trilane.runtime.protocol.worker import INTERRUPT_SIGNAL
from trilane.runtime.system import linux

_SLICE_S = 0.0001


class Interrupter:
    """A thread that sleeps until the broker's signal, and so costs a run nothing."""

    def __init__(self, interrupt: Callable[[], None]) -> None:
        self._interrupt = interrupt
        self._thread: threading.Thread | None = None

    def keep(self, wanted: bool) -> None:
        if wanted and self._thread is None:
            self._thread = threading.Thread(target=self._listen, daemon=True)
            self._thread.start()
        elif not wanted and self._thread is not None:
            thread, self._thread = self._thread, None
            os.kill(os.getpid(), INTERRUPT_SIGNAL)
            thread.join()

    def _listen(self) -> None:
        linux.request_slice(_SLICE_S)  # to get a turn on the busy main thread's core
        while signal.sigwait([INTERRUPT_SIGNAL]) and self._thread is not None:
            self._interrupt()
