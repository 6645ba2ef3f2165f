"""The running counts behind the stats socket. Their size does not grow with time.

Rows are structs, which encode as maps several times faster than dicts can be built.
"""

from __future__ import annotations

import logging
from collections import deque

from msgspec import Struct

from trilane.runtime.constraints import OUTCOMES, Priority, RequestStatus
from trilane.runtime.protocol import Submit
from trilane.scheduler.events import Account
from trilane.scheduler.records import App, Model

log = logging.getLogger("trilane")

_BATCH = 16
RECENT = 32
MAX_USAGE_ROWS = 256

LEVELS = tuple(level.name.lower() for level in Priority)
_STATUSES = tuple(status.name.lower() for status in RequestStatus)


class RequestRow(Struct, gc=False):
    id: int
    app: int
    model: int | None
    priority: str
    status: str
    queue_ms: float
    run_ms: float
    paused_ms: float
    preemptions: int


class AppRow(Struct, gc=False):
    id: int
    name: str
    uid: int
    pid: int
    status: str
    total_requests: int
    active_requests: int
    allocated_bytes: int
    freed_bytes: int


class UsageRow(Struct, gc=False):
    uid: int
    name: str
    priority: str
    finished: int = 0
    timed_out: int = 0
    cancelled: int = 0
    failed: int = 0
    rejected: int = 0
    run_ms: float = 0.0
    queue_ms: float = 0.0
    paused_ms: float = 0.0
    preemptions_caused: int = 0


def describe_request(
    app: App, submit: Submit, model: int | None, status: RequestStatus, account: Account
) -> RequestRow:
    times_ms = account.queue_s * 1000, account.run_s * 1000, account.paused_s * 1000
    names = LEVELS[submit.priority], _STATUSES[status]
    return RequestRow(submit.request, app.id, model, *names, *times_ms, account.preemptions)


def describe_app(app: App) -> AppRow:
    if app.gone:
        status = "error" if app.at_fault else "terminated"
    else:
        status = "started" if app.total_requests else "pending"
    counts = app.total_requests, len(app.calls), app.allocated_bytes, app.freed_bytes
    return AppRow(app.id, app.name, app.peer.uid, app.peer.pid, status, *counts)


class Ledger:
    def __init__(self) -> None:
        self.submitted = 0
        self.preemptions = 0
        self._uncounted: list[tuple[App, Submit, int | None, RequestStatus, Account]] = []
        self.outcomes = {_STATUSES[status]: 0 for status in OUTCOMES}
        self.usage: dict[tuple[int, str, str], UsageRow] = {}  # the least recently active first
        self.recent_requests: deque[RequestRow] = deque(maxlen=RECENT)
        self.recent_apps: deque[AppRow] = deque(maxlen=RECENT)

    def record(
        self, app: App, submit: Submit, model: Model | None, status: RequestStatus, account: Account
    ) -> None:
        """Requests are counted in batches, which takes a third of the time."""
        log.debug("request %d of app %r: %r, %s", submit.request, app.name, status, account)
        self._uncounted.append((app, submit, model.id if model else None, status, account))
        if len(self._uncounted) >= _BATCH:
            self.settle()

    def settle(self) -> None:
        """Bring the counts up to date."""
        for entry in self._uncounted:
            self._count(entry[0], describe_request(*entry), entry[4].preemptions_caused)
        self._uncounted.clear()

    def _count(self, app: App, row: RequestRow, preemptions_caused: int) -> None:
        self.outcomes[row.status] += 1
        self.recent_requests.append(row)
        key = app.peer.uid, app.name, row.priority
        usage = self.usage.pop(key) if key in self.usage else UsageRow(*key)
        self.usage[key] = usage
        if len(self.usage) > MAX_USAGE_ROWS:
            del self.usage[next(iter(self.usage))]
        setattr(usage, row.status, getattr(usage, row.status) + 1)
        usage.run_ms += row.run_ms
        usage.queue_ms += row.queue_ms
        usage.paused_ms += row.paused_ms
        usage.preemptions_caused += preemptions_caused
