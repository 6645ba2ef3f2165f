"""The errors with which the broker tells a client why it was not served."""

from __future__ import annotations

from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import Priority, RequestStatus
from trilane.runtime.errors import (
    InvalidArgumentError,
    PermissionDeniedError,
    RequestTimeoutError,
    ResourceExhaustedError,
)
from trilane.runtime.protocol.client import Greeting, Message, RequestMessage
from trilane.runtime.protocol.records import Failure
from trilane.scheduler.policy.events import Report
from trilane.scheduler.policy.scheduler import SLOT_READER_S
from trilane.scheduler.state import Client, OpenRequest


def explain(request: OpenRequest, report: Report, settings: Settings) -> Failure | None:
    """Say why a request did not finish. A cancelled one needs no reason."""
    if report.status is RequestStatus.TIMED_OUT:
        return Failure.of(_timeout(request, report))
    if report.status is RequestStatus.REJECTED:
        return Failure.of(_overload(request, report, settings))
    return report.failure if report.status is RequestStatus.FAILED else None


def too_high(client: Client, priority: Priority) -> PermissionDeniedError:
    return PermissionDeniedError(
        f"user {client.peer.uid} may use priorities up to {client.max_priority.name}, and asked "
        f"for {priority.name}. The daemon's operator can raise that with --user-priority."
    )


def wrong_route(message: Message) -> InvalidArgumentError:
    """Name the route for a message that came by another."""
    if isinstance(message, RequestMessage):
        route = "to the ZeroMQ socket 'requests', or on a direct connection that began with 'join'"
    elif isinstance(message, Greeting):
        route = "only as the first message on a new connection to the socket 'lifeline'"
    else:
        route = "on the lifeline, which is the connection that began with 'hello'"
    name = message.__struct_config__.tag
    return InvalidArgumentError(f"{name!r} came by the wrong route. Send it {route}.")


def _timeout(request: OpenRequest, report: Report) -> RequestTimeoutError:
    timings = report.timings
    spent = {"queued": timings.queue_s, "running": timings.run_s, "suspended": timings.paused_s}
    awaited = "its calls or its reader" if request.submit.generates else "its calls"
    spent[f"waiting for {awaited}"] = timings.waiting_s
    where = ", ".join(f"{s * 1000:.0f} ms {state}" for state, s in spent.items() if s)
    if request.needed_s:
        where += f"; others went first, since those like it took {request.needed_s * 1000:.0f} ms"
    if request.submit.generates and request.ref.model.accelerator:
        where += f"; on an accelerator, a reader may be behind for only {SLOT_READER_S:g} s"
    each = " for a result" if request.submit.generates else ""
    subject = f"request {request.submit.request} on {request.ref.name!r}"
    if (timeout_s := request.submit.timeout_s) is None:
        return RequestTimeoutError(f"{subject} timed out ({where}).")
    return RequestTimeoutError(
        f"{subject} missed its timeout of {timeout_s * 1000:g} ms{each} ({where}). "
        "Give it a longer timeout_ms, or none."
    )


def _overload(request: OpenRequest, report: Report, settings: Settings) -> ResourceExhaustedError:
    if report.limit == "client":
        holder, count, name = "this client", settings.max_client_requests, "max_client_requests"
    else:
        holder, count, name = "the daemon", settings.max_requests, "max_requests"
    return ResourceExhaustedError(
        f"{holder} has {count} {request.submit.priority.name} requests open, which is the limit "
        f"{name}. Wait for some to end, or use model.map, which does."
    )
