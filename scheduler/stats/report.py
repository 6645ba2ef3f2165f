"""The map that the stats socket serves."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import psutil
from msgspec import Struct

from trilane.runtime import VERSION
from trilane.runtime.constraints import PRIORITY_NAMES, Priority
from trilane.runtime.protocol import control_block
from trilane.scheduler.broker import Broker
from trilane.scheduler.pool.worker import Worker
from trilane.scheduler.state import Client, Model, OpenRequest
from trilane.scheduler.stats.counters import (
    BOUNDS_MS,
    AppRow,
    RequestRow,
    describe_app,
    describe_request,
)

MAX_OPEN_REQUESTS = 64
MAX_MODELS = 256
_SAMPLE_EVERY_S = 0.5
_SAMPLES_PER_REPORT = 8  # each reads /proc, and requests wait meanwhile


@dataclass
class _Sample:
    process: psutil.Process | None = None
    taken_at: float = 0.0
    cpu_percent: float | None = None
    memory_bytes: int | None = None

    def take(self, pid: int, now: float) -> None:
        self.taken_at = now
        with contextlib.suppress(psutil.Error):
            self.process = self.process or psutil.Process(pid)
            self.cpu_percent = self.process.cpu_percent()
            self.memory_bytes = self.process.memory_info().rss


class Stats:
    def __init__(self, broker: Broker, apps: Collection[Client]) -> None:
        self._apps = apps
        self._broker = broker
        self._samples: dict[int, _Sample] = {}
        self._started_at = time.monotonic()

    def report(self) -> dict[str, Any]:
        broker, counters, now = self._broker, self._broker.counters, time.monotonic()
        counters.settle()
        workers = list(broker.lanes)
        self._sample(workers, now)
        models = (model for model in broker.registry.models.values() if model.name)
        return {
            "status": self._status(),
            "version": VERSION,
            "pid": os.getpid(),
            "uptime_s": round(now - self._started_at, 3),
            "cores": len(broker.cpus),
            "cpus": broker.cpus,
            "cores_per_worker": broker.settings.cores_per_worker,
            "policy": broker.settings.policy,
            "power": broker.settings.power,
            "queues": {
                PRIORITY_NAMES[level]: broker.policy.queue_length(level) for level in Priority
            },
            "totals": {
                "submitted": counters.submitted,
                **counters.outcomes,
                "preemptions": counters.preemptions,
                "open": len(broker.calls),
            },
            "workers": [self._describe_worker(worker) for worker in workers],
            "apps": [*map(self._describe_app, self._apps), *reversed(counters.recent_apps)],
            "usage": list(reversed(counters.usage.values())),
            "latency": {
                "bounds_ms": BOUNDS_MS,
                "priorities": counters.latency,
                "models": list(reversed(counters.model_latency.values())),
            },
            "requests": [*self._open_requests(workers, now), *reversed(counters.recent_requests)],
            "bursts": [_describe_burst(call, workers) for call in broker.bursts.values()],
            "installed": list(broker.settings.model),
            "models": [_describe_model(model) for model in itertools.islice(models, MAX_MODELS)],
        }

    def _describe_app(self, app: Client) -> AppRow:
        counts = self._broker.policy.open_of(app.id) if app.calls else ()
        return describe_app(
            app, {level: n for level, n in zip(PRIORITY_NAMES, counts, strict=False) if n}
        )

    def _status(self) -> str:
        models = self._broker.registry.models.values()
        if self._broker.crash_looping or any(model.crashes.looping for model in models):
            return "error"
        return "ready" if self._broker.calls else "idle"

    def _open_requests(self, workers: list[Worker], now: float) -> list[RequestRow]:
        """All that have started, then the oldest of the rest."""
        started = [worker.call for worker in workers if worker.call is not None]
        progress = self._broker.policy.progress
        oldest = itertools.islice(self._broker.calls.values(), MAX_OPEN_REQUESTS)
        return [
            describe_request(
                call.app, call.submit, call.ref.model.id, *progress(call.request.id, now)
            )
            for call in dict.fromkeys([*started, *oldest])
        ]

    def _sample(self, workers: list[Worker], now: float) -> None:
        pids = [worker.child.pid for worker in workers if worker.child.pid is not None]
        self._samples = {pid: self._samples.get(pid) or _Sample() for pid in pids}
        stalest = sorted(self._samples.items(), key=lambda item: item[1].taken_at)
        for pid, sample in stalest[:_SAMPLES_PER_REPORT]:
            if now - sample.taken_at >= _SAMPLE_EVERY_S:
                sample.take(pid, now)

    def _describe_worker(self, worker: Worker) -> dict[str, Any]:
        sample = self._samples.get(worker.child.pid or 0) or _Sample()
        return {
            "pid": worker.child.pid,
            "priority": PRIORITY_NAMES[worker.lane],
            "core": worker.core,
            "last_core": worker.pinned_to,
            "state": _state_of(worker),
            "request": worker.call.submit.request if worker.call else None,
            "app": worker.call.app.id if worker.call else None,
            "model": worker.call.ref.name if worker.call else None,
            "models": sorted(worker.models)[:MAX_MODELS],
            "cpu_percent": sample.cpu_percent,
            "memory_bytes": sample.memory_bytes,
        }


def _state_of(worker: Worker) -> str:
    if not worker.ready:
        return "starting"
    if worker.paused:
        return "paused"
    if worker.preparing is not None:
        return "warming"
    return "idle" if worker.call is None else "running"


def _describe_burst(call: OpenRequest, workers: list[Worker]) -> dict[str, Any]:
    channel = call.submit.burst
    assert channel is not None
    segment = call.app.segments[channel.control]
    return {
        "request": call.submit.request,
        "app": call.app.id,
        "model": call.ref.model.id,
        "core": next((worker.core for worker in workers if worker.call is call), None),
        "notimode": "polling" if channel.polls else "interrupt",
        "runs": 0 if segment.window else control_block.runs_in(segment.fd),
    }


class _ModelRow(Struct, gc=False):
    id: int
    name: str
    device: str | None
    app: int | None
    references: int
    installed: bool
    image_bytes: int
    warm: list[str]


def _describe_model(model: Model) -> _ModelRow:
    device = model.compiled.device if model.compiled else None
    apps = [ref.app.id for ref in model.refs if ref.app]
    warm = [PRIORITY_NAMES[level] for level in sorted(model.warm)]
    holders = apps[0] if apps else None, len(apps), model.installed
    return _ModelRow(model.id, model.name, device, *holders, model.size, warm)
