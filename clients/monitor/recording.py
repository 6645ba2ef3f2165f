"""Recording what runs on each core."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass

import msgspec

from trilane.clients.monitor.stats_socket import ask, fetch_stats
from trilane.runtime.config.address import Address
from trilane.runtime.errors import UnavailableError
from trilane.runtime.reports import Span

MAX_SPANS = 1_000_000
_PERIOD_S = 0.05


class _Page(msgspec.Struct):
    """One answer to the stats socket's "trace" query. ``next`` is the cursor for the one after."""

    now_s: float
    spans: list[Span]
    running: list[Span]
    next: int
    more: bool
    lost: int


@dataclass
class Recording:
    """The spans that ran on each core. If some are missing, ``gap`` says why."""

    cores: list[int]
    start_s: float
    end_s: float
    spans: list[Span]
    gap: str | None = None


def record(address: Address, seconds: float, stop: threading.Event | None = None) -> Recording:
    """Record for so many seconds. ``stop``, Ctrl-C or the daemon's end cuts that short."""
    stats, page = fetch_stats(address), _read(address, "")
    recording = Recording(stats["cpus"][:: stats["cores_per_worker"]], page.now_s, page.now_s, [])
    until = page.now_s + seconds
    try:
        while page.now_s < until or (page.more and page.spans[-1].end_s < until):
            time.sleep(0 if page.more else min(_PERIOD_S, max(until - page.now_s, 0)))
            if stop is not None and stop.is_set():
                break
            page = _read(address, f" {page.next}")
            recording.spans += page.spans
            if page.lost:
                recording.gap = "some requests are missing, since the recorder fell behind"
            if len(recording.spans) > MAX_SPANS:
                recording.gap = f"it was cut short at {MAX_SPANS:,} spans"
                break
    except (KeyboardInterrupt, UnavailableError):
        recording.gap = "it was cut short"
    recording.end_s = page.now_s
    recording.spans += [msgspec.structs.replace(span, end_s=page.now_s) for span in page.running]
    return recording


def _read(address: Address, cursor: str) -> _Page:
    return msgspec.msgpack.decode(ask(address, f"trace{cursor}".encode()), type=_Page)
