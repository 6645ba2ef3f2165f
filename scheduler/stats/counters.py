"""The running counts behind the stats socket. Their size does not grow with time.

Rows are structs, which encode as maps several times faster than dicts can be built. Their fields
are the stats keys, so none may be renamed.
"""

from __future__ import annotations

import bisect
import logging
from collections import deque
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import TypeVar

from msgspec import Struct, field

from trilane.runtime.constraints import OUTCOME_NAMES, PRIORITY_NAMES, STATUS_NAMES, RequestStatus
from trilane.runtime.protocol.client import StreamCounts, Submit
from trilane.scheduler.policy.events import Timings
from trilane.scheduler.state import Client, ModelRef

log = logging.getLogger("trilane")

_Key = TypeVar("_Key", bound=tuple[object, ...])
_Row = TypeVar("_Row")
_Kind = tuple[Client, ModelRef | None, int, RequestStatus]

_BATCH = 16
RECENT = 32
MAX_USAGE_ROWS = 256
MAX_LATENCY_ROWS = 64
MAX_STREAM_ROWS = 256
MAX_LINGERING = 512
_MAX_COUNT = 2**62  # Clients choose what is added, and msgpack's integers end at 2**64.
BOUNDS_MS = tuple(round(2 ** (step / 4), 5) for step in range(-16, 69))
"""The upper ends of the latency buckets, from 1/16 ms to two minutes. One more has no end."""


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
    helper_ms: float
    cores: int


class ClientRow(Struct, gc=False):
    id: int
    name: str
    uid: int
    pid: int
    status: str
    total_requests: int
    active_requests: int
    allocated_bytes: int
    freed_bytes: int
    open: dict[str, int]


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
    helper_ms: float = 0.0


class StreamRow(Struct, gc=False):
    uid: int
    app_name: str
    name: str
    model: str
    priority: str
    frames: int = 0
    dropped: int = 0


class LatencyRow(Struct):
    """A histogram of the time from submission to answer, for finished requests."""

    priority: str
    model: str | None = None
    sum_ms: float = 0.0
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_MS) + 1))


def describe_request(
    client: Client, submit: Submit, model: int | None, status: RequestStatus, timings: Timings
) -> RequestRow:
    return RequestRow(
        submit.request,
        client.id,
        model,
        PRIORITY_NAMES[submit.priority],
        STATUS_NAMES[status],
        timings.queue_s * 1000,
        timings.run_s * 1000,
        timings.paused_s * 1000,
        timings.preemptions,
        timings.helper_s * 1000,
        timings.cores,
    )


def describe_client(client: Client, open_by_priority: dict[str, int]) -> ClientRow:
    if client.gone:
        status = "error" if client.at_fault else "terminated"
    else:
        status = "started" if client.total_requests else "pending"
    counts = client.total_requests, len(client.requests), client.allocated_bytes, client.freed_bytes
    return ClientRow(
        client.id, client.name, client.peer.uid, client.peer.pid, status, *counts, open_by_priority
    )


class Counters:
    """The totals since the daemon started, and the latest requests and clients that ended."""

    def __init__(self) -> None:
        self._logs_requests = log.isEnabledFor(logging.DEBUG)
        self.submitted = 0
        self.preemptions = 0
        self._uncounted: list[tuple[_Kind, Submit, Timings]] = []
        self.outcomes = dict.fromkeys(OUTCOME_NAMES, 0)
        self.usage: dict[tuple[int, str, str], UsageRow] = {}
        """Here, in ``streams`` and in ``model_latency``, the least recently active row is first."""
        self.streams: dict[tuple[int, str, str, str, str], StreamRow] = {}
        self.latency = {priority: LatencyRow(priority) for priority in PRIORITY_NAMES}
        self.model_latency: dict[tuple[str, str], LatencyRow] = {}
        self.recent_requests: deque[RequestRow] = deque(maxlen=RECENT)
        self.departed: deque[Client] = deque()
        self.lingering: deque[Client] = deque(maxlen=MAX_LINGERING)
        """Those that left before the recent ones, and had memory in a worker when last checked."""

    def record(
        self,
        client: Client,
        submit: Submit,
        ref: ModelRef | None,
        status: RequestStatus,
        timings: Timings,
    ) -> None:
        """Note a request's outcome. Counting them in batches costs a third as much."""
        if self._logs_requests:
            log.debug("request %d of app %r: %r, %s", submit.request, client.name, status, timings)
        self._uncounted.append(((client, ref, submit.priority, status), submit, timings))
        if len(self._uncounted) >= _BATCH:
            self.flush()

    def record_stream(self, client: Client, counts: StreamCounts) -> None:
        key = client.peer.uid, client.name, counts.name, counts.model
        priority = PRIORITY_NAMES[counts.priority]
        row = _touch(self.streams, (*key, priority), StreamRow, MAX_STREAM_ROWS)
        row.frames = min(row.frames + counts.frames, _MAX_COUNT)
        row.dropped = min(row.dropped + counts.dropped, _MAX_COUNT)

    def record_departure(self, client: Client) -> None:
        """Add a client to the recent ones. An older one stays while a worker has its memory.

        Each departure checks two of those in turn, so they go faster than they can come.
        """
        self.flush()  # After this, the counters keep none of its models alive.
        self.departed.append(client)
        older = [self.lingering.popleft() for _ in range(min(len(self.lingering), 2))]
        if len(self.departed) > RECENT:
            older.append(self.departed.popleft())
        self.lingering.extend(c for c in older if c.freed_bytes < c.allocated_bytes)

    def flush(self) -> None:
        """Bring the counts up to date. A run of like requests needs one lookup of its rows."""
        for (client, ref, priority, status), like in groupby(self._uncounted, itemgetter(0)):
            model = ref.model.id if ref else None
            usage_key = client.peer.uid, client.name, PRIORITY_NAMES[priority]
            usage, times_ms = _touch(self.usage, usage_key, UsageRow, MAX_USAGE_ROWS), []
            for _, submit, timings in like:
                row = describe_request(client, submit, model, status, timings)
                self.recent_requests.append(row)
                usage.run_ms += row.run_ms
                usage.helper_ms += row.helper_ms
                usage.queue_ms += row.queue_ms
                usage.paused_ms += row.paused_ms
                usage.preemptions_caused += timings.preemptions_caused
                times_ms.append(row.queue_ms + row.run_ms + row.paused_ms)
            self.outcomes[row.status] += len(times_ms)
            setattr(usage, row.status, getattr(usage, row.status) + len(times_ms))
            if ref and status is RequestStatus.FINISHED:
                self._time(row.priority, ref.name, times_ms)
        self._uncounted.clear()

    def _time(self, priority: str, model: str, times_ms: list[float]) -> None:
        own = _touch(self.model_latency, (priority, model), LatencyRow, MAX_LATENCY_ROWS)
        for latency in (own, self.latency[priority]):
            latency.sum_ms += sum(times_ms)
            for ms in times_ms:
                latency.counts[bisect.bisect_left(BOUNDS_MS, ms)] += 1


def _touch(rows: dict[_Key, _Row], key: _Key, make: Callable[..., _Row], most: int) -> _Row:
    """Return a key's row, and move it to the end. Past ``most`` rows, the first is dropped."""
    row = rows[key] = rows.pop(key, None) or make(*key)
    if len(rows) > most:
        del rows[next(iter(rows))]
    return row
