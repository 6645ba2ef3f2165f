"""The words in which a caller hears that its request was not answered."""

from __future__ import annotations

from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import RequestStatus
from trilane.runtime.errors import RequestTimeoutError, ResourceExhaustedError
from trilane.runtime.protocol.client import Failure
from trilane.scheduler.policy.events import Report
from trilane.scheduler.state import OpenRequest


def explain(call: OpenRequest, report: Report, settings: Settings) -> Failure | None:
    if report.status is RequestStatus.TIMED_OUT:
        return Failure.of(_timeout(call, report))
    if report.status is RequestStatus.REJECTED:
        return Failure.of(_overload(call, report, settings))
    return call.failure if report.status is RequestStatus.FAILED else None


def _timeout(call: OpenRequest, report: Report) -> RequestTimeoutError:
    timings = report.timings
    spent = {"queued": timings.queue_s, "running": timings.run_s, "suspended": timings.paused_s}
    where = ", ".join(f"{s * 1000:.0f} ms {state}" for state, s in spent.items() if s)
    return RequestTimeoutError(
        f"request {call.submit.request} on {call.ref.name!r} missed its timeout of "
        f"{(call.submit.timeout_s or 0) * 1000:g} ms ({where}). "
        "Raise timeout_ms, or pass None for no limit."
    )


def _overload(call: OpenRequest, report: Report, settings: Settings) -> ResourceExhaustedError:
    if report.limit == "client":
        holder, count, name = "this client", settings.max_client_requests, "max_client_requests"
    else:
        holder, count, name = "the daemon", settings.max_requests, "max_requests"
    return ResourceExhaustedError(
        f"{holder} has {count} {call.request.priority.name} requests open, which is the limit "
        f"{name}. Wait for some to end, or use model.map, which does."
    )
