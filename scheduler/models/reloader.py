"""Who may ask for a reload, whose turn it is, and how long one may take."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from functools import partial

import msgspec

from trilane.runtime.config.settings import Settings
from trilane.runtime.config.sources import Sources
from trilane.runtime.errors import (
    PermissionDeniedError,
    RequestTimeoutError,
    ResourceExhaustedError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.protocol.client import NotLoaded, QueryResult
from trilane.runtime.protocol.records import Failure
from trilane.runtime.reports import ReloadReport
from trilane.runtime.system import shm
from trilane.scheduler.host.systemd import Notifier
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.models.installed import InstalledModels
from trilane.scheduler.models.registry import ModelRegistry
from trilane.scheduler.models.reload import OnEnd, Reload
from trilane.scheduler.state import Client

log = logging.getLogger("trilane")

LIMIT_S = 600
PATIENCE_S = 5.0
"""A reload that has run this long gives way to one that waits, since a factory may have hung.
Each time in a row that this happens, the next gets twice as long, so that a slow one can finish."""


class Reloader:
    """Runs one reload at a time. All who ask meanwhile share the next, which begins after that."""

    def __init__(self, loop: Loop, registry: ModelRegistry, installed: InstalledModels) -> None:
        self._loop, self._make = loop, partial(Reload, loop, registry, installed)
        self._begin: Callable[[OnEnd], Reload] | None = None
        self._notifier = Notifier()
        self._is_closed = False
        self._waiting: set[OnEnd] = set()
        self._served: set[OnEnd] = set()
        self._running: Reload | None = None
        self._started_at, self._patience_s, self._timer = 0.0, PATIENCE_S, -1

    def open(self, settings: Settings, sources: Sources | None, notifier: Notifier) -> None:
        """Begin to serve reloads, including those that were asked for while the daemon started."""
        self._begin, self._notifier = partial(self._make, settings, sources), notifier
        self._go_on()

    def close(self) -> None:
        """Refuse the reloads that have not swapped yet, and any later ones."""
        self._is_closed, self._notifier = True, Notifier()
        self._go_on()

    def on_signal(self) -> None:
        self._ask(_log)

    def on_message(self, client: Client, query_id: int) -> None:
        if client.peer.uid in (0, os.geteuid()):
            self._ask(partial(_answer, client, query_id))
        else:
            message = f"only root and the daemon's own user, {os.geteuid()}, may reload it."
            _answer(client, query_id, PermissionDeniedError(message))

    def _ask(self, on_end: OnEnd) -> None:
        self._waiting.add(on_end)
        self._go_on()

    def _go_on(self) -> None:
        """Do what is due: give up the reload that is running, or begin the next."""
        self._loop.cancel(self._timer)
        if (running := self._running) and running.is_preparing:
            allowed_s = min(self._patience_s, LIMIT_S) if self._waiting else LIMIT_S
            left_s = self._started_at + allowed_s - time.monotonic()
            if left_s > 0 and not self._is_closed:
                self._timer = self._loop.call_later(left_s, self._go_on)
                return
            late = RequestTimeoutError(f"{running.waits_for} was not ready within {LIMIT_S} s.")
            running.abandon()
            if not (self._waiting or self._is_closed):
                self._on_end(late)
                return
            self._running, self._patience_s = None, min(2 * self._patience_s, LIMIT_S)
        if self._running is not None:
            return
        if self._is_closed:
            self._served |= self._take_waiting()
            self._tell(UnavailableError("the daemon is shutting down."))
        elif self._waiting and self._begin:
            self._served |= self._take_waiting()
            self._running, self._started_at = self._begin(self._on_end), time.monotonic()
            running = self._running
            self._notifier.reloading(self._loop, lambda: self._running is not running)
            self._go_on()

    def _take_waiting(self) -> set[OnEnd]:
        waiting, self._waiting = self._waiting, set()
        return waiting

    def _on_end(self, outcome: ReloadReport | TrilaneError) -> None:
        self._running, self._patience_s = None, PATIENCE_S
        self._notifier.reloaded()
        if isinstance(outcome, TrilaneError):
            outcome = type(outcome)(f"nothing was reloaded: {outcome}")
        if _log not in self._served:
            log.info("%s", _describe(outcome))
        self._tell(outcome)
        self._go_on()

    def _tell(self, outcome: ReloadReport | TrilaneError) -> None:
        while self._served:
            self._served.pop()(outcome)


def _describe(outcome: ReloadReport | TrilaneError) -> str:
    if isinstance(outcome, TrilaneError):
        return str(outcome)
    return f"reloaded. {' '.join(outcome.sentences())}"


def _log(outcome: ReloadReport | TrilaneError) -> None:
    """Answer a signal, at a level that the log shows by default."""
    level = logging.ERROR if isinstance(outcome, TrilaneError) else logging.WARNING
    log.log(level, "%s", _describe(outcome))


def _answer(client: Client, query_id: int, outcome: ReloadReport | TrilaneError) -> None:
    if isinstance(outcome, TrilaneError):
        client.lifeline.send(NotLoaded(query_id, Failure.of(outcome)))
        return
    try:
        report = shm.frozen_copy("answer", msgspec.msgpack.encode(outcome))
    except OSError as error:
        message = f"the reload is done, but there is no memory file for its report: {error}."
        _answer(client, query_id, ResourceExhaustedError(message))
    else:
        client.lifeline.send(QueryResult(query_id), report)
