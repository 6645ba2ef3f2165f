"""The running counts behind the stats socket. Their size does not grow with time.

Rows are structs, which encode as maps several times faster than dicts can be built. Their fields
are the stats keys, so none may be renamed.
"""

from __future__ import annotations

import bisect
import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter, truediv
from typing import TypeVar

from msgspec import Struct, field

from trilane.runtime.constraints import OUTCOME_NAMES, PRIORITY_NAMES, STATUS_NAMES, RequestStatus
from trilane.runtime.protocol.client import StreamCounts, Submit
from trilane.scheduler.policy.events import Timings
from trilane.scheduler.state import Client, ModelRef, OpenRequest

log = logging.getLogger("trilane")

_Key = TypeVar("_Key", bound=tuple[object, ...])
_Row = TypeVar("_Row")
_Kind = tuple[Client, ModelRef | None, int, RequestStatus]
Label = tuple[int, int, int | None, int, str | None]
"""The app's id for a request, the app, the model, the priority, and the model that called it."""

_ENDED = "request %d of app %r: %r, %s"
_FLUSH_EVERY = 32
RECENT = 32
MAX_USAGE_ROWS = 256
MAX_LATENCY_ROWS = 64
MAX_STREAM_ROWS = 256
MAX_LINGERING = 512
_MAX_COUNT = 2**62  # Clients choose what is added, and msgpack's integers end at 2**64.
BOUNDS_MS = tuple(round(2 ** (step / 4), 5) for step in range(-16, 69))
"""The upper ends of the latency buckets, from 1/16 ms to two minutes. One more has no end."""
_bucket_of = partial(bisect.bisect_left, [ms / 1000 for ms in BOUNDS_MS])
_counted_of = attrgetter(
    "run_s", "queue_s", "paused_s", "helper_s", "waiting_s", "preemptions_caused", "batch_size"
)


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
    waiting_ms: float
    caller: str | None
    batch_size: int
    on_accelerator: bool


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
    accelerator_ms: float = 0.0
    batched: int = 0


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


def label_of(request: OpenRequest) -> Label:
    root = request.root
    ids = root.submit.request, root.client.id, request.ref.model.id
    return *ids, request.submit.priority, request.caller


def describe_request(label: Label, status: RequestStatus, timings: Timings) -> RequestRow:
    number, client, model, priority, caller = label
    return RequestRow(
        number,
        client,
        model,
        PRIORITY_NAMES[priority],
        STATUS_NAMES[status],
        timings.queue_s * 1000,
        timings.run_s * 1000,
        timings.paused_s * 1000,
        timings.preemptions,
        timings.helper_s * 1000,
        timings.waiting_s * 1000,
        caller,
        timings.batch_size,
        not timings.cores,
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
        self._uncounted: defaultdict[_Kind, list[Timings]] = defaultdict(list)
        self._room = _FLUSH_EVERY
        self.outcomes = dict.fromkeys(OUTCOME_NAMES, 0)
        self.usage: dict[tuple[int, str, str], UsageRow] = {}
        """Here, in ``streams`` and in ``model_latency``, the least recently active row is first."""
        self.streams: dict[tuple[int, str, str, str, str], StreamRow] = {}
        self.latency = {priority: LatencyRow(priority) for priority in PRIORITY_NAMES}
        self.model_latency: dict[tuple[str, str], LatencyRow] = {}
        self._recent: deque[tuple[Label, RequestStatus, Timings]] = deque(maxlen=RECENT)
        self.departed: deque[Client] = deque()
        self.lingering: deque[Client] = deque(maxlen=MAX_LINGERING)
        """Those that left before the recent ones, and had memory in a worker when last checked."""

    def record(self, request: OpenRequest, status: RequestStatus, timings: Timings) -> None:
        """Note a request's outcome. Counting like ones together costs a third as much."""
        client, submit, ref = request.client, request.submit, request.ref
        label: Label = submit.request, client.id, ref.model.id, submit.priority, None
        if request.parent:  # A call counts for the app that it belongs to.
            client, label = request.root.client, label_of(request)
        if self._logs_requests:
            log.debug(_ENDED, label[0], client.name, status, timings)
        self._recent.append((label, status, timings))
        self._uncounted[client, ref, submit.priority, status].append(timings)
        self._room -= 1
        if not self._room:
            self.flush()

    def record_refusal(self, client: Client, submit: Submit, status: RequestStatus) -> None:
        """Note a request that was refused before it was opened."""
        self.submitted += 1
        client.total_requests += 1
        log.debug(_ENDED, submit.request, client.name, status, timings := Timings())
        label = submit.request, client.id, None, submit.priority, None
        self._recent.append((label, status, timings))
        self._uncounted[client, None, submit.priority, status].append(timings)
        self.flush()

    def recent_requests(self) -> list[RequestRow]:
        """Describe the requests that ended last, the latest first."""
        return [describe_request(*ended) for ended in reversed(self._recent)]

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
        if client.is_for_calls:
            return
        self.departed.append(client)
        older = [self.lingering.popleft() for _ in range(min(len(self.lingering), 2))]
        if len(self.departed) > RECENT:
            older.append(self.departed.popleft())
        self.lingering.extend(c for c in older if c.freed_bytes < c.allocated_bytes)

    def flush(self) -> None:
        """Bring the counts up to date."""
        for (client, ref, priority, status), like in self._uncounted.items():
            usage_key = client.peer.uid, client.name, PRIORITY_NAMES[priority]
            usage = _touch(self.usage, usage_key, UsageRow, MAX_USAGE_ROWS)
            counts = zip(*map(_counted_of, like), strict=True)
            run_s, queue_s, paused_s, helper_s, waiting_s, caused, sizes = counts
            run_ms = sum(map(truediv, run_s, sizes)) * 1000  # Members share their batch's time.
            usage.run_ms += run_ms
            usage.accelerator_ms += run_ms if ref and ref.model.accelerator else 0
            usage.batched += len(sizes) - sizes.count(1)
            usage.queue_ms += sum(queue_s) * 1000
            usage.paused_ms += sum(paused_s) * 1000
            usage.helper_ms += sum(map(truediv, helper_s, sizes)) * 1000
            usage.preemptions_caused += sum(caused)
            self.outcomes[name := STATUS_NAMES[status]] += len(like)
            setattr(usage, name, getattr(usage, name) + len(like))
            if ref and status is RequestStatus.FINISHED:
                times_s = list(
                    map(math.fsum, zip(run_s, queue_s, paused_s, waiting_s, strict=True))
                )
                self._time(PRIORITY_NAMES[priority], ref.name, times_s)
        self._uncounted.clear()
        self._room = _FLUSH_EVERY

    def _time(self, priority: str, model: str, times_s: list[float]) -> None:
        own = _touch(self.model_latency, (priority, model), LatencyRow, MAX_LATENCY_ROWS)
        buckets = Counter(map(_bucket_of, times_s)).items()
        for latency in (own, self.latency[priority]):
            latency.sum_ms += sum(times_s) * 1000
            for bucket, count in buckets:
                latency.counts[bucket] += count


def _touch(rows: dict[_Key, _Row], key: _Key, make: Callable[..., _Row], most: int) -> _Row:
    """Return a key's row, and move it to the end. Past ``most`` rows, the first is dropped."""
    row = rows[key] = rows.pop(key, None) or make(*key)
    if len(rows) > most:
        del rows[next(iter(rows))]
    return row
