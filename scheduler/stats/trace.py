"""What each core ran, kept only while somebody keeps asking for it."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from trilane.runtime.constraints import PRIORITY_NAMES
from trilane.runtime.reports import Span
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.pool.worker import Worker
from trilane.scheduler.state import OpenRequest

LINGER_S = 3.0
MAX_KEPT, MAX_ANSWERED = 65_536, 2048


class Tracer:
    """Spans are numbered, so that any number of readers can each go on from where they were."""

    def __init__(self, loop: Loop, workers: Iterable[Worker]) -> None:
        self.on = False
        self._loop, self._workers = loop, workers
        self._open: dict[int, Span] = {}
        self._spans: list[Span] = []
        self._first = 0
        self._timer = -1

    def begin(self, call: OpenRequest, core: int, how: str, now: float) -> None:
        names = call.app.name, call.ref.name, PRIORITY_NAMES[call.request.priority]
        span = Span(core, call.submit.request, *names, now, how, 0.0, "running")
        self._open[call.request.id] = span

    def end(self, call: OpenRequest, how: str, now: float) -> None:
        if span := self._open.pop(call.request.id, None):
            span.end_s, span.ended = now, how
            self._spans.append(span)
            if len(self._spans) > MAX_KEPT:
                self._forget(MAX_ANSWERED)

    def read(self, number: int | None) -> dict[str, Any]:
        """From that span on, or with ``None`` from now."""
        self._keep_on()
        end = self._first + len(self._spans)
        start = end if number is None else min(max(number, self._first), end)
        spans = self._spans[start - self._first : start - self._first + MAX_ANSWERED]
        return {
            "now_s": time.monotonic(),
            "spans": spans,
            "running": list(self._open.values()),
            "next": start + len(spans),
            "more": start + len(spans) < end,
            "lost": 0 if number is None else max(start - number, 0),
        }

    def _keep_on(self) -> None:
        for worker in () if self.on else self._workers:
            if worker.call is not None and worker.core is not None:
                self.begin(worker.call, worker.core, "running", time.monotonic())
        self.on = True
        self._loop.cancel(self._timer)
        self._timer = self._loop.call_later(LINGER_S, self._turn_off)

    def _turn_off(self) -> None:
        self.on = False
        self._open.clear()
        self._forget(len(self._spans))

    def _forget(self, count: int) -> None:
        del self._spans[:count]
        self._first += count
