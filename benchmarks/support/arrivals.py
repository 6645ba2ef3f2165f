"""Two ways to load a daemon: a closed loop, which finds its capacity, and steady arrivals."""

from __future__ import annotations

import queue
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import trilane
from benchmarks.support.harness import sleep_until

Submit = Callable[..., trilane.Job]
"""Submits one request, and takes the keywords of ``Model.submit``."""


@dataclass(slots=True)
class Arrival:
    """One request. Its times are on ``time.monotonic``'s clock, which all processes share."""

    kind: Submit
    sent_at: float
    finished_at: float | None = None
    """When its answer came, unless it ended in an error."""
    run_s: float = 0.0


def closed_loop(kinds: Iterator[Submit], depth: int, seconds: float) -> list[Arrival]:
    """Keep ``depth`` requests open for that long, and wait for the last of them."""
    ended: queue.SimpleQueue[trilane.Job] = queue.SimpleQueue()
    sent, end = [], time.monotonic() + seconds
    while (now := time.monotonic()) < end:
        if len(sent) >= depth:
            ended.get().result()
            now = time.monotonic()
        kind = next(kinds)
        sent.append((Arrival(kind, now), kind(timeout_ms=None, callback=ended.put)))
    return _collect(sent)


def open_loop(
    kinds: Iterator[Submit], rate: float, seconds: float, timeout_ms: float
) -> list[Arrival]:
    """Send ``rate`` evenly spaced requests a second, whatever becomes of them, and wait for all."""
    sent, start = [], time.monotonic()
    for number in range(round(rate * seconds)):
        sleep_until(start + number / rate)
        kind = next(kinds)
        sent.append((Arrival(kind, time.monotonic()), kind(timeout_ms=timeout_ms)))
    return _collect(sent)


def _collect(sent: list[tuple[Arrival, trilane.Job]]) -> list[Arrival]:
    for arrival, job in sent:
        if not isinstance(
            job.exception(), trilane.RequestTimeoutError | trilane.ResourceExhaustedError
        ):
            result = job.result()
            arrival.finished_at = arrival.sent_at + result.total_ms / 1000
            arrival.run_s = (result.run_ms + result.paused_ms) / 1000
    return [arrival for arrival, _ in sent]


def runs_within(
    arrivals: list[Arrival], start_s: float, end_s: float
) -> Iterator[tuple[Arrival, float]]:
    """Yield each finished request with the seconds of its run that lie in a span.

    The span counts from the first submission.
    """
    start, end = arrivals[0].sent_at + start_s, arrivals[0].sent_at + end_s
    for arrival in arrivals:
        if (finished_at := arrival.finished_at) is not None:
            yield arrival, max(min(finished_at, end) - max(finished_at - arrival.run_s, start), 0)


def finished_per_s(arrivals: list[Arrival], start_s: float, end_s: float) -> Counter[Submit]:
    """Return the rate at which each kind finished in a span. One across its end counts in part."""
    rates: Counter[Submit] = Counter()
    for arrival, within_s in runs_within(arrivals, start_s, end_s):
        rates[arrival.kind] += within_s / arrival.run_s / (end_s - start_s)
    return rates
