"""Interrupting a backend whose run is one long native call, with no checkpoint in it."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable

from trilane.runtime.protocol.worker import INTERRUPT_SIGNAL
from trilane.runtime.system import linux

_SLICE_S = 0.0001


class Interrupter:
    """A thread that calls ``interrupt`` on the broker's signal. It sleeps, so runs cost no more."""

    def __init__(self, interrupt: Callable[[], None]) -> None:
        self._interrupt = interrupt
        self._thread: threading.Thread | None = None

    def keep(self, wanted: bool) -> None:
        """Start or end the thread, so that it exists only while it is wanted."""
        if wanted and self._thread is None:
            self._thread = threading.Thread(target=self._listen, daemon=True)
            self._thread.start()
        elif not wanted and self._thread is not None:
            thread, self._thread = self._thread, None
            os.kill(os.getpid(), INTERRUPT_SIGNAL)
            thread.join()

    def _listen(self) -> None:
        linux.request_slice(_SLICE_S)  # A short slice gets it a turn on the busy core.
        while signal.sigwait([INTERRUPT_SIGNAL]) and self._thread is not None:
            self._interrupt()
