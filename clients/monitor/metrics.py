"""The stats as Prometheus metrics."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from trilane.clients.monitor.activity import Stats, accelerators_in, streams_in
from trilane.runtime.constraints import OUTCOME_NAMES
from trilane.runtime.errors import TrilaneError
from trilane.runtime.text import plain

_BUCKETS_MERGED = 4
_TIMES = {"running": "run_ms", "queued": "queue_ms", "suspended": "paused_ms"}


def registry_of(fetch: Callable[[], Stats]) -> CollectorRegistry:
    """Make a registry that fetches the stats once for each scrape.

    While that fails, its only metric is ``trilane_up 0``.
    """
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Collector(fetch))
    return registry


class _Collector(Collector):
    """Turns one reading of the stats into metrics."""

    def __init__(self, fetch: Callable[[], Stats]) -> None:
        self._fetch = fetch

    def collect(self) -> Iterator[Metric]:
        try:
            stats = self._fetch()
        except TrilaneError:
            stats = {}
        healthy = bool(stats) and stats["status"] != "error"
        yield _gauge(
            "up", "Whether the daemon answers, and its status is not error", "", [(healthy,)]
        )
        if stats:
            yield from _of_daemon(stats)
            yield from _of_accelerators(accelerators_in(stats))
            yield from _of_apps(stats["usage"])
            yield from _of_streams(streams_in(stats))
            yield from _of_latency(stats["latency"])


def _fill(family: GaugeMetricFamily | CounterMetricFamily, rows: Iterable[Sequence[Any]]) -> Metric:
    """Add rows, each its labels and then its value. Those whose labels read the same are summed."""
    sums = Counter[tuple[str, ...]]()
    for *labels, value in rows:
        sums[tuple(map(plain, labels))] += value
    for key, value in sums.items():
        family.add_metric(key, value)
    return family


def _gauge(name: str, meaning: str, labels: str, rows: Iterable[Sequence[Any]]) -> Metric:
    return _fill(GaugeMetricFamily(f"trilane_{name}", meaning, labels=labels.split()), rows)


def _counter(name: str, meaning: str, labels: str, rows: Iterable[Sequence[Any]]) -> Metric:
    return _fill(CounterMetricFamily(f"trilane_{name}", meaning, labels=labels.split()), rows)


def _of_daemon(stats: Stats) -> Iterator[Metric]:
    totals, workers = stats["totals"], stats["workers"]
    connected = [app for app in stats["apps"] if app["status"] in ("pending", "started")]
    yield _gauge("info", "The daemon's version", "version", [(stats["version"], 1)])
    yield _gauge("cores", "Cores that the daemon has", "", [(stats["cores"],)])
    yield _gauge("apps", "Connected apps", "", [(len(connected),)])
    yield _gauge("bursts", "Open bursts", "", [(len(stats["bursts"]),)])
    yield _gauge("open_requests", "Requests that have not ended", "", [(totals["open"],)])
    yield _gauge(
        "queued_requests", "Requests that have not started", "priority", stats["queues"].items()
    )
    yield _counter(
        "requests", "Requests that have ended", "outcome", ((o, totals[o]) for o in OUTCOME_NAMES)
    )
    yield _counter("preemptions", "Suspensions of a request", "", [(totals["preemptions"],)])
    yield _gauge(
        "workers", "Workers", "priority state", ((w["priority"], w["state"], 1) for w in workers)
    )
    memory = ((w["priority"], w["memory_bytes"] or 0) for w in workers)
    yield _gauge(
        "worker_memory_bytes", "A lane's resident memory, shared pages included", "priority", memory
    )
    cpu = ((w["priority"], (w["cpu_percent"] or 0) / 100) for w in workers)
    yield _gauge("worker_cpu_cores", "The CPU that a lane has lately used", "priority", cpu)


def _of_accelerators(rows: list[dict[str, Any]]) -> Iterator[Metric]:
    label = "accelerator"
    slots = ((row["name"], row["slots"]) for row in rows)
    yield _gauge("accelerator_slots", "Requests that an accelerator runs at a time", label, slots)
    queued = ((row["name"], *queue) for row in rows for queue in row["queues"].items())
    yield _gauge(
        "accelerator_queued_requests", "Requests that wait for it", f"{label} priority", queued
    )
    busy = ((row["name"], row["busy_ms"] / 1000) for row in rows)
    yield _counter("accelerator_busy_seconds", "The time that its slots were busy", label, busy)
    lost = ((row["name"], row["lost_workers"]) for row in rows)
    yield _counter("accelerator_lost_workers", "Its workers that hung or died", label, lost)


def _of_apps(usage: list[dict[str, Any]]) -> Iterator[Metric]:
    rows, labels = [((u["name"], u["uid"], u["priority"]), u) for u in usage], "app uid priority"
    outcomes = ((*who, outcome, u[outcome]) for who, u in rows for outcome in OUTCOME_NAMES)
    yield _counter(
        "app_requests", "An app's requests that have ended", f"{labels} outcome", outcomes
    )
    times = ((*who, state, u[key] / 1000) for who, u in rows for state, key in _TIMES.items())
    yield _counter("app_seconds", "The time of those requests", f"{labels} state", times)
    helped = ((*who, u.get("helper_ms", 0) / 1000) for who, u in rows)
    yield _counter("app_helper_seconds", "Their time on borrowed cores", labels, helped)
    on_slots = ((*who, u.get("accelerator_ms", 0) / 1000) for who, u in rows)
    yield _counter("app_accelerator_seconds", "Their time on accelerators", labels, on_slots)
    batched = ((*who, u.get("batched", 0)) for who, u in rows)
    yield _counter("app_batched_requests", "Those of them that ran in batches", labels, batched)
    caused = ((*who, u["preemptions_caused"]) for who, u in rows)
    yield _counter("app_preemptions_caused", "Requests that they suspended", labels, caused)


def _of_streams(streams: list[dict[str, Any]]) -> Iterator[Metric]:
    rows = [((s["app_name"], s["uid"], s["name"], s["model"], s["priority"]), s) for s in streams]
    labels = "app uid stream model priority"
    pushed, dropped = ([(*who, s[key]) for who, s in rows] for key in ("frames", "dropped"))
    yield _counter("stream_frames", "Frames that were pushed to a stream", labels, pushed)
    yield _counter("stream_dropped_frames", "Those of them that it dropped", labels, dropped)


def _of_latency(latency: dict[str, Any]) -> Iterator[Metric]:
    by_model = {(plain(row["model"]), row["priority"]): row for row in latency["models"]}
    by_priority = {(priority,): row for priority, row in latency["priorities"].items()}
    bounds = [f"{ms / 1000:g}" for ms in latency["bounds_ms"][::_BUCKETS_MERGED]]
    for name, labels, rows in (
        ("latency_seconds", ["priority"], by_priority.items()),
        ("model_latency_seconds", ["model", "priority"], by_model.items()),
    ):
        family = HistogramMetricFamily(
            f"trilane_{name}", "From submission to the answer", labels=labels
        )
        for key, row in rows:
            *totals, count = itertools.accumulate(row["counts"])
            buckets = [*zip(bounds, totals[::_BUCKETS_MERGED], strict=True), ("+Inf", count)]
            family.add_metric(key, buckets, row["sum_ms"] / 1000)
        yield family
