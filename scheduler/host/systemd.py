"""Telling systemd how the service is doing."""

from __future__ import annotations

import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from trilane.scheduler.io.loop import Loop

log = logging.getLogger("trilane")

_EXTENSION_S = 30


@dataclass(frozen=True)
class Notifier:
    """Sends systemd's notifications to the socket at ``path``, or nowhere if there is none."""

    path: str | None = None
    watchdog_s: float | None = None

    @classmethod
    def from_environment(cls) -> Notifier:
        """Read systemd's variables, and remove them so that no child speaks for the service."""
        path, period = os.environ.pop("NOTIFY_SOCKET", ""), os.environ.pop("WATCHDOG_USEC", "")
        return cls(path or None, int(period) / 1e6 if period.isdecimal() else None)

    def extend_start(self, loop: Loop, is_done: Callable[[], bool]) -> None:
        """Keep putting off systemd's start timeout until ``is_done``, while the loop turns."""
        if self.path is not None and not is_done():
            self._send(f"EXTEND_TIMEOUT_USEC={_EXTENSION_S * 10**6}")
            period_s = min(_EXTENSION_S, self.watchdog_s or _EXTENSION_S) / 3
            loop.call_later(period_s, lambda: self.extend_start(loop, is_done))

    def ready(self, loop: Loop) -> None:
        self._send("READY=1")
        self._keep_alive(loop)

    def reloading(self, loop: Loop, is_done: Callable[[], bool]) -> None:
        """Begin a reload, to which systemd applies the start timeout too."""
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        self.extend_start(loop, is_done)

    def reloaded(self) -> None:
        """End a reload, be it done or refused."""
        self._send("READY=1")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def _keep_alive(self, loop: Loop) -> None:
        """Feed the watchdog from the broker's own loop, so that it notices a stuck loop."""
        if self.watchdog_s:
            self._send("WATCHDOG=1")
            loop.call_later(self.watchdog_s / 3, lambda: self._keep_alive(loop))

    def _send(self, state: str) -> None:
        if self.path is None:
            return
        target = "\0" + self.path[1:] if self.path.startswith("@") else self.path
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.sendto(state.encode(), socket.MSG_DONTWAIT, target)
        except OSError as error:
            log.warning("cannot tell systemd %s: %s", state, error)
