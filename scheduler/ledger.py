"""The running counts behind the stats socket. Their size does not grow with time."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trilane.runtime.constraints import OUTCOMES, Priority, RequestStatus
from trilane.scheduler.events import Account
from trilane.scheduler.records import App

RECENT = 32
MAX_USAGE_ROWS = 256


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 3)


class RequestRow(NamedTuple):
    id: int
    app: int
    model: int | None
    priority: Priority
    status: RequestStatus
    account: Account

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "app": self.app,
            "model": self.model,
            "priority": self.priority.name.lower(),
            "status": self.status.name.lower(),
            "queue_ms": milliseconds(self.account.queue_s),
            "run_ms": milliseconds(self.account.run_s),
            "paused_ms": milliseconds(self.account.paused_s),
            "preemptions": self.account.preemptions,
        }


@dataclass(slots=True)
class Usage:
    outcomes: list[int] = field(default_factory=lambda: [0] * len(RequestStatus))
    account: Account = field(default_factory=Account)

    def describe(self) -> dict[str, Any]:
        return {
            **describe_outcomes(self.outcomes),
            "run_ms": milliseconds(self.account.run_s),
            "queue_ms": milliseconds(self.account.queue_s),
            "paused_ms": milliseconds(self.account.paused_s),
            "preemptions_caused": self.account.preemptions_caused,
        }


def describe_outcomes(counts: list[int]) -> dict[str, int]:
    return {status.name.lower(): counts[status] for status in OUTCOMES}


def describe_app(app: App) -> dict[str, Any]:
    if app.gone:
        status = "error" if app.at_fault else "terminated"
    else:
        status = "started" if app.total_requests else "pending"
    return {
        "id": app.id,
        "name": app.name,
        "uid": app.peer.uid,
        "pid": app.peer.pid,
        "status": status,
        "total_requests": app.total_requests,
        "active_requests": len(app.calls),
        "allocated_bytes": app.allocated_bytes,
        "freed_bytes": app.freed_bytes,
    }


class Ledger:
    def __init__(self) -> None:
        self.submitted = 0
        self.preemptions = 0
        self.outcomes = [0] * len(RequestStatus)
        self.usage: dict[tuple[int, str, Priority], Usage] = {}  # the least recently active first
        self.recent_requests: deque[RequestRow] = deque(maxlen=RECENT)
        self.recent_apps: deque[dict[str, Any]] = deque(maxlen=RECENT)

    def record(self, app: App, row: RequestRow) -> None:
        self.outcomes[row.status] += 1
        self.recent_requests.append(row)
        key = app.peer.uid, app.name, row.priority
        usage = self.usage.pop(key) if key in self.usage else Usage()
        self.usage[key] = usage
        if len(self.usage) > MAX_USAGE_ROWS:
            del self.usage[next(iter(self.usage))]
        usage.outcomes[row.status] += 1
        total, account = usage.account, row.account
        total.run_s += account.run_s
        total.queue_s += account.queue_s
        total.paused_s += account.paused_s
        total.preemptions_caused += account.preemptions_caused
