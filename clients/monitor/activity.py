"""What happened between two readings of the stats."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from trilane.runtime.constraints import OUTCOME_NAMES, PRIORITY_NAMES

Stats: TypeAlias = dict[str, Any]
_Key: TypeAlias = tuple[int, str, str]

_LOSSES = "timed_out", "failed", "rejected", "dropped"
_STREAM_KEY = itemgetter("app_name", "name", "model", "priority", "uid")
_COUNTED = (*OUTCOME_NAMES, "run_ms", "queue_ms", "paused_ms", "preemptions_caused")


class AppActivity(NamedTuple):
    """What the clients of one user and name did at one priority.

    ``share`` is their part of all the cores' time. ``losses`` timed out, failed, were rejected,
    or were dropped by a stream.
    """

    name: str
    priority: str
    share: float
    open: int
    per_second: float
    wait_ms: float | None
    losses: int
    preemptions_caused: int


class PriorityActivity(NamedTuple):
    """What all clients did at one priority."""

    priority: str
    queued: int
    per_second: float
    p50_ms: float | None
    p99_ms: float | None
    losses: int


class StreamActivity(NamedTuple):
    """How many frames were pushed to one stream, and how many it dropped."""

    app_name: str
    name: str
    model: str
    priority: str
    frames: int
    dropped: int


class AcceleratorActivity(NamedTuple):
    """How one accelerator was used. ``share`` is the part of the time that its slots were busy."""

    name: str
    share: float
    queued: int
    workers: list[dict[str, Any]]


def percentile(bounds_ms: Sequence[float], counts: Sequence[int], percent: float) -> float | None:
    """Estimate a percentile from a histogram, as if each bucket were evenly filled."""
    totals = list(itertools.accumulate(counts))
    if not totals[-1]:
        return None
    rank = totals[-1] * percent / 100
    index = bisect.bisect_left(totals, rank)
    edges = [0.0, *bounds_ms, bounds_ms[-1]]
    within = 1 - (totals[index] - rank) / counts[index]
    return edges[index] + within * (edges[index + 1] - edges[index])


class Activity:
    """The difference between two readings of the stats, from the same run of the daemon.

    Without ``before``, it covers all the time since the daemon started.
    """

    def __init__(self, before: Stats | None, now: Stats) -> None:
        self.seconds = max(now["uptime_s"] - (before["uptime_s"] if before else 0), 0.001)
        self._before, self._now = before, now
        past = _used(before) if before else {}
        self._used = {key: used - past.get(key, Counter()) for key, used in _used(now).items()}

    def apps(self) -> list[AppActivity]:
        """Return a row for each user, name and priority that did anything, the busiest first."""
        waiting = Counter[_Key]()
        for app in self._now["apps"]:
            for priority, count in app["open"].items():
                waiting[app["uid"], app["name"], priority] += count
        capacity_ms = 1000 * self.seconds * self._now["cores"] / self._now["cores_per_worker"]
        rows = []
        for key in {key for key, used in self._used.items() if used} | set(+waiting):
            used = self._used.get(key, Counter())
            ended = sum(used[outcome] for outcome in OUTCOME_NAMES if outcome != "rejected")
            rows.append(
                AppActivity(
                    *key[1:],
                    share=min(used["run_ms"] / capacity_ms, 1),
                    open=waiting[key],
                    per_second=used["finished"] / self.seconds,
                    wait_ms=(used["queue_ms"] + used["paused_ms"]) / ended if ended else None,
                    losses=sum(used[outcome] for outcome in _LOSSES),
                    preemptions_caused=used["preemptions_caused"],
                )
            )
        return sorted(rows, key=lambda row: (-row.share, -row.open, row.name))

    def priorities(self) -> list[PriorityActivity]:
        """Return a row for each priority, the highest first."""
        return [self._priority(priority) for priority in reversed(PRIORITY_NAMES)]

    def streams(self) -> list[StreamActivity]:
        """Return a row for each stream that got frames, those that dropped the most first."""
        past = {_STREAM_KEY(row): row for row in streams_in(self._before or {})}
        rows = []
        for row in streams_in(self._now):
            old = past.get(_STREAM_KEY(row), {})
            frames, dropped = (max(row[key] - old.get(key, 0), 0) for key in ("frames", "dropped"))
            if frames or dropped:
                rows.append(StreamActivity._make((*_STREAM_KEY(row)[:-1], frames, dropped)))
        return sorted(rows, key=lambda row: (-row.dropped, row))

    def accelerators(self) -> list[AcceleratorActivity]:
        past = {row["name"]: row["busy_ms"] for row in accelerators_in(self._before or {})}
        rows = []
        for row in accelerators_in(self._now):
            busy_s = (row["busy_ms"] - past.get(row["name"], 0)) / 1000
            share, queued = (
                min(busy_s / self.seconds / row["slots"], 1),
                sum(row["queues"].values()),
            )
            rows.append(AcceleratorActivity(row["name"], share, queued, row["workers"]))
        return rows

    def _priority(self, priority: str) -> PriorityActivity:
        latency = self._now["latency"]
        counts = latency["priorities"][priority]["counts"]
        if self._before:
            past = self._before["latency"]["priorities"][priority]["counts"]
            counts = [new - old for new, old in zip(counts, past, strict=True)]
        p50, p99 = (percentile(latency["bounds_ms"], counts, percent) for percent in (50, 99))
        losses = sum(
            used[o] for key, used in self._used.items() if key[2] == priority for o in _LOSSES
        )
        return PriorityActivity(
            priority, self._now["queues"][priority], sum(counts) / self.seconds, p50, p99, losses
        )


def streams_in(stats: Stats) -> list[dict[str, Any]]:
    """Return the rows of the streams, of which a daemon of the first release has none."""
    return list(stats.get("streams", ()))


def accelerators_in(stats: Stats) -> list[dict[str, Any]]:
    """Return the rows of the accelerators, which a daemon of the first release lacks too."""
    return list(stats.get("accelerators", ()))


def _used(stats: Stats) -> dict[_Key, Counter[str]]:
    """Sum the usage by user, name and priority.

    The time of requests that are still running is included, since it may be all that a client has.
    """
    used: dict[_Key, Counter[str]] = defaultdict(Counter)
    for row in stats["usage"]:
        ended = {key: row[key] for key in _COUNTED} | {"run_ms": _core_ms(row)}
        used[row["uid"], row["name"], row["priority"]].update(ended)
    for row in streams_in(stats):
        used[row["uid"], row["app_name"], row["priority"]]["dropped"] += row["dropped"]
    apps = {app["id"]: app for app in stats["apps"]}
    for request in stats["requests"]:
        if request["status"] in ("running", "paused") and (app := apps.get(request["app"])):
            shared_ms = _core_ms(request) / request.get("batch_size", 1)
            counts = used[app["uid"], app["name"], request["priority"]]
            counts["run_ms"] += 0 if request.get("on_accelerator") else shared_ms
    return used


def _core_ms(row: dict[str, Any]) -> Any:
    """Return a row's time on cores. A daemon of the first release has only ``run_ms``."""
    return row["run_ms"] + row.get("helper_ms", 0) - row.get("accelerator_ms", 0)
