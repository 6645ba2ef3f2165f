"""The trace of what each core and slot ran, recorded only while somebody keeps reading it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trilane.runtime.constraints import PRIORITY_NAMES
from trilane.runtime.reports import Span
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.state import OpenRequest

LINGER_S = 3.0
MAX_KEPT, MAX_ANSWERED = 65_536, 2048


class Tracer:
    """Records spans, and numbers them so that each reader can go on from where it was."""

    def __init__(
        self,
        loop: Loop,
        holders: Callable[[], Iterable[tuple[int, int]]],
        requests: Mapping[int, OpenRequest],
    ) -> None:
        self.on = False
        self._loop, self._holders, self._requests = loop, holders, requests
        self._open: dict[int, Span] = {}
        self._helping: dict[int, dict[int, Span]] = {}  # by request, and then by core
        self._spans: list[Span] = []
        self._first = 0
        self._timer = -1

    def begin(self, request: OpenRequest, core: int, how: str, now: float) -> None:
        self._open[request.id] = _span(request, core, how, now)

    def end(self, request: OpenRequest, how: str, now: float) -> None:
        if span := self._open.pop(request.id, None):
            self._keep(span, how, now)

    def follow_helpers(self, request: OpenRequest, now: float) -> None:
        """Keep a span open on each core that the request has borrowed, and on no other."""
        before = self._helping.pop(request.id, {})
        if request.borrowed:
            self._helping[request.id] = {
                core: before.pop(core, _span(request, core, "borrowed", now))
                for core in request.borrowed
            }
        for span in before.values():
            self._keep(span, "returned", now)

    def _keep(self, span: Span, how: str, now: float) -> None:
        span.end_s, span.ended = now, how
        self._spans.append(span)
        if len(self._spans) > MAX_KEPT:
            self._forget(MAX_ANSWERED)

    def read(self, number: int | None) -> dict[str, Any]:
        """Return the spans from that number on. ``None`` starts from the present."""
        self._keep_on()
        end = self._first + len(self._spans)
        start = end if number is None else min(max(number, self._first), end)
        spans = self._spans[start - self._first : start - self._first + MAX_ANSWERED]
        helping = (span for by_core in self._helping.values() for span in by_core.values())
        return {
            "now_s": time.monotonic(),
            "spans": spans,
            "running": [*self._open.values(), *helping],
            "next": start + len(spans),
            "more": start + len(spans) < end,
            "lost": 0 if number is None else max(start - number, 0),
        }

    def _keep_on(self) -> None:
        for core, request_id in () if self.on else self._holders():
            self.begin(self._requests[request_id], core, "running", time.monotonic())
            self.follow_helpers(self._requests[request_id], time.monotonic())
        self.on = True
        self._loop.cancel(self._timer)
        self._timer = self._loop.call_later(LINGER_S, self._turn_off)

    def _turn_off(self) -> None:
        self.on = False
        self._open.clear()
        self._helping.clear()
        self._forget(len(self._spans))

    def _forget(self, count: int) -> None:
        del self._spans[:count]
        self._first += count


def _span(request: OpenRequest, core: int, how: str, now: float) -> Span:
    root = request.root
    names = root.client.name, request.ref.name, PRIORITY_NAMES[request.submit.priority]
    span = Span(core, root.submit.request, *names, now, how, 0.0, "running", request.caller)
    span.accelerator, span.batch_size = request.ref.model.accelerator, request.batch_size
    return span
