"""Two ways to load a daemon: a closed loop, which finds its capacity, and steady arrivals."""

from __future__ import annotations

import queue
import time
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
            arrival.finished_at = arrival.sent_at + job.result().total_ms / 1000
    return [arrival for arrival, _ in sent]


def finished_between(arrivals: list[Arrival], start_s: float, end_s: float) -> list[Arrival]:
    """Return those that finished in that span, which counts from the first one's submission."""
    first = arrivals[0].sent_at
    return [a for a in arrivals if a.finished_at and start_s <= a.finished_at - first < end_s]
