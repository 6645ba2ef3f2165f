"""The map that the stats socket serves."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import psutil
from msgspec import Struct

from trilane.runtime import VERSION
from trilane.runtime.constraints import PRIORITY_NAMES, Priority
from trilane.runtime.protocol import control_block
from trilane.scheduler.broker import Broker
from trilane.scheduler.pool.slot_pool import SlotPool
from trilane.scheduler.pool.worker import ABANDONED, STARTING, SlotWorker, Worker
from trilane.scheduler.state import Client, Model, OpenRequest
from trilane.scheduler.stats import counters as rows

MAX_OPEN_REQUESTS = 64
MAX_MODELS = 256
_SAMPLE_EVERY_S = 0.5
_SAMPLES_PER_REPORT = 8  # Each one reads /proc, and requests wait meanwhile.
_client_of, _warm_of = attrgetter("client"), attrgetter("warm")


@dataclass
class _Sample:
    """What one worker used, when it was last measured."""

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
    """Builds the report, whose keys docs/monitoring.md describes."""

    def __init__(self, broker: Broker, clients: Collection[Client]) -> None:
        self._broker, self._clients = broker, clients
        self._policy, self._pool = broker.dispatcher.policy, broker.dispatcher.pool
        self._open = broker.requests.by_id
        self._samples: dict[int, _Sample] = {}
        self._started_at = time.monotonic()

    def report(self) -> dict[str, Any]:
        broker, counters, now = self._broker, self._broker.counters, time.monotonic()
        counters.flush()
        self._sample(now)
        clients = *self._clients, *reversed(counters.departed), *counters.lingering
        models = (model for model in broker.registry.models.values() if model.name)
        accelerators = broker.dispatcher.accelerators.values()
        return {
            "status": self._status(),
            "version": VERSION,
            "pid": os.getpid(),
            "uptime_s": round(now - self._started_at, 3),
            "cores": len(broker.cpus),
            "cpus": broker.cpus,
            "cores_per_worker": broker.settings.cores_per_worker,
            "spread": broker.settings.spread,
            "policy": broker.settings.policy,
            "power": broker.settings.power,
            "queues": {PRIORITY_NAMES[p]: self._policy.queue_length(p) for p in Priority},
            "totals": {
                "submitted": counters.submitted,
                **counters.outcomes,
                "preemptions": counters.preemptions,
                "open": self._policy.count_open(),
            },
            "workers": [self._describe_worker(worker) for worker in self._pool.lanes],
            "accelerators": [self._describe_accelerator(each, now) for each in accelerators],
            "apps": [
                self._describe_client(client) for client in clients if not client.is_for_calls
            ],
            "usage": list(reversed(counters.usage.values())),
            "streams": list(reversed(counters.streams.values())),
            "latency": {
                "bounds_ms": rows.BOUNDS_MS,
                "priorities": counters.latency,
                "models": list(reversed(counters.model_latency.values())),
            },
            "requests": [*self._open_requests(now), *counters.recent_requests()],
            "bursts": [
                self._describe_burst(request) for request in broker.requests.bursts.values()
            ],
            "installed": list(broker.installed.by_name),
            "models": [_describe_model(model) for model in itertools.islice(models, MAX_MODELS)],
        }

    def _describe_client(self, client: Client) -> rows.ClientRow:
        counts = self._policy.open_of(client.id) if client.requests else ()
        named = zip(PRIORITY_NAMES, counts, strict=False)
        return rows.describe_client(client, {name: count for name, count in named if count})

    def _status(self) -> str:
        models = (
            model for pool in self._broker.dispatcher.pools() for model in pool.models.values()
        )
        crashing = any(model.crashes.crash_looping for model in models)
        if crashing or self._broker.fork_servers.crash_looping:
            return "error"
        return "ready" if self._open else "idle"

    def _open_requests(self, now: float) -> Iterator[rows.RequestRow]:
        """Describe each request that has started, and then the oldest of the rest."""
        workers = self._broker.dispatcher.workers()
        started = (self._open[worker.request.id] for worker in workers if worker.request)
        ids = [each for request in started for each in request.members or [request.id]]
        for request_id in dict.fromkeys([*ids, *itertools.islice(self._open, MAX_OPEN_REQUESTS)]):
            if (request := self._open[request_id]).members is None:
                progress = self._policy.progress(request_id, now)
                yield rows.describe_request(rows.label_of(request), *progress)

    def _sample(self, now: float) -> None:
        """Measure the CPU and the memory of the few workers that were measured longest ago."""
        pids = [process.pid for process in self._broker.processes.by_id.values() if process.pid]
        self._samples = {pid: self._samples.get(pid) or _Sample() for pid in pids}
        stalest = sorted(self._samples.items(), key=lambda item: item[1].taken_at)
        for pid, sample in stalest[:_SAMPLES_PER_REPORT]:
            if now - sample.taken_at >= _SAMPLE_EVERY_S:
                sample.take(pid, now)

    def _describe_worker(self, worker: Worker) -> dict[str, Any]:
        request = self._open[worker.request.id] if worker.request else None
        return self._describe_work(worker) | {
            "priority": PRIORITY_NAMES[worker.lane],
            "core": None if worker.is_unused else worker.core,
            "helpers": request.borrowed if request else (),
            "last_core": worker.pinned_to,
        }

    def _describe_work(self, worker: Worker) -> dict[str, Any]:
        pid = self._broker.processes.by_id[worker.id].pid
        sample = self._samples.get(pid or 0) or _Sample()
        request = self._open[worker.request.id] if worker.request else None
        return {
            "pid": pid,
            "state": _state_of(worker),
            "request": request.root.submit.request if request else None,
            "app": request.root.client.id if request else None,
            "caller": request.caller if request else None,
            "model": request.ref.name if request else None,
            "batch_size": request.batch_size if request else None,
            "models": sorted(itertools.islice(worker.models, MAX_MODELS)),
            "cpu_percent": sample.cpu_percent,
            "memory_bytes": sample.memory_bytes,
        }

    def _describe_accelerator(self, pool: SlotPool, now: float) -> dict[str, Any]:
        name = pool.slots.name
        return {
            "name": name,
            "slots": pool.slots.count,
            "queues": {PRIORITY_NAMES[p]: self._policy.queue_length(p, name) for p in Priority},
            "busy_ms": pool.busy_s(now) * 1000,
            "lost_workers": pool.lost_workers,
            "workers": [
                self._describe_work(worker)
                | {
                    "slot": slot,
                    "priority": PRIORITY_NAMES[worker.request.priority] if worker.request else None,
                }
                for slot, worker in sorted(pool.workers.items())
            ],
        }

    def _describe_burst(self, request: OpenRequest) -> dict[str, Any]:
        channel, worker = request.submit.burst, self._pool.assigned.get(request.id)
        assert channel is not None
        segment = request.client.segments[channel.control]
        return {
            "request": request.submit.request,
            "app": request.client.id,
            "model": request.ref.model.id,
            "core": worker.core if worker else None,
            "notimode": "polling" if channel.polls else "interrupt",
            "runs": 0 if segment.file_range else control_block.runs_in(segment.fd),
        }


def _state_of(worker: Worker) -> str:
    """Sum up a worker's state, its request and its core in the word that operators see."""
    if worker.state is STARTING:
        return "starting"
    if worker.waits:
        return "waiting"
    if worker.state is ABANDONED:
        return "stopping"
    has_place = worker.core is not None or isinstance(worker, SlotWorker)
    if not has_place and (worker.request or worker.preparing):
        return "paused"
    if worker.preparing is not None:
        return "warming"
    return "idle" if worker.request is None else "running"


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
    owners = list(map(_client_of, model.refs))  # There may be thousands, so these loops run in C.
    first, operators = next(filter(None, owners), None), owners.count(None)
    lanes = set[Priority]().union(*set(map(_warm_of, model.refs)))
    warm = [PRIORITY_NAMES[p] for p in sorted(lanes)]
    holders = first.id if first else None, len(owners) - operators, operators > 0
    return _ModelRow(model.id, model.name, device, *holders, model.size, warm)
