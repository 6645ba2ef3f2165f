"""How late a caller learns of a timeout or a cancellation, and how many workers get killed."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import trilane
from benchmarks.support.harness import Flooder, options, p50, p99, print_report, timed_ms
from tests.support import models
from tests.support.daemon import Daemon
from tests.support.waiting import reaches
from trilane import RequestStatus
from trilane.cli import architectures

TIMEOUT_MS = 60
BATCH = 8
SMALL_PRODUCTS = models.job_of(448)
LARGE_PRODUCTS = models.job_of(2048)


class Scene:
    """Submits a request so that it is queued, running or suspended. ``Row`` names the flood."""

    def __init__(self, work: trilane.Model, cores: int) -> None:
        self._work = work
        self._cores = cores

    @contextlib.contextmanager
    def queued(self, timeout_ms: float | None) -> Iterator[trilane.Job]:
        yield self._work.submit(*SMALL_PRODUCTS, priority="low", timeout_ms=timeout_ms)

    @contextlib.contextmanager
    def running(
        self, inputs: tuple[object, ...], timeout_ms: float | None
    ) -> Iterator[trilane.Job]:
        yield self._work.submit(*inputs, priority="high", timeout_ms=timeout_ms)

    @contextlib.contextmanager
    def suspended(self, timeout_ms: float | None) -> Iterator[trilane.Job]:
        """Start a MID request and suspend it. It starts at once only if the flood is LOW."""
        job = self._work.submit(*LARGE_PRODUCTS, priority="mid", timeout_ms=timeout_ms)
        reaches(job, RequestStatus.RUNNING)
        time.sleep(0.02)
        above = [self._work.submit(*SMALL_PRODUCTS, priority="high") for _ in range(self._cores)]
        yield job
        for urgent in above:
            urgent.cancel()


Setting = Callable[[float | None], contextlib.AbstractContextManager[trilane.Job]]


def timeout_lateness_ms(setting: Setting, timeout_ms: float) -> float:
    started = time.perf_counter()
    with setting(timeout_ms) as job:
        if not isinstance(job.exception(), trilane.RequestTimeoutError):
            raise RuntimeError(f"{job} did not time out")
        return (time.perf_counter() - started) * 1000 - timeout_ms


def cancel_lateness_ms(setting: Setting, latest_ms: float) -> float:
    """Cancel at a random moment, and by ``latest_ms``, since many cores shorten a run."""
    with setting(None) as job:
        time.sleep(random.uniform(0.5, 1) * min(latest_ms, 40) / 1000)
        lateness = timed_ms(job.cancel)
        if not job.cancelled():
            raise RuntimeError(f"{job} was not cancelled")
        return lateness


@dataclass
class Tally:
    lateness_ms: list[float] = field(default_factory=list)
    workers_lost: int = 0

    def cells(self) -> list[object]:
        ms = self.lateness_ms
        return [f"{p50(ms):.1f} / {p99(ms):.1f} / {max(ms):.1f}", self.workers_lost]


@dataclass
class Row:
    """One row of the report: a situation, and the timeouts and cancellations measured in it."""

    name: str
    lane: str
    flood: str | None
    setting: Setting
    timeout_range_ms: tuple[float, float] = (TIMEOUT_MS, TIMEOUT_MS)
    timeouts: Tally = field(default_factory=Tally)
    cancels: Tally = field(default_factory=Tally)
    overrun_ms: list[float] = field(default_factory=list)
    """How long after its deadline each request was over, by the daemon's own account."""

    def sample(self, daemon: Daemon) -> None:
        timeout_ms = random.uniform(*self.timeout_range_ms)
        for tally, stop in (
            (self.timeouts, partial(timeout_lateness_ms, self.setting, timeout_ms)),
            (self.cancels, partial(cancel_lateness_ms, self.setting, self.timeout_range_ms[1])),
        ):
            before = self._workers(daemon)
            tally.lateness_ms.append(stop())
            if tally is self.timeouts:
                ended = next(r for r in daemon.stats()["requests"] if r["status"] == "timed_out")
                spent_ms = ended["queue_ms"] + ended["run_ms"] + ended["paused_ms"]
                self.overrun_ms.append(spent_ms - timeout_ms)
            tally.workers_lost += len(before - self._workers(daemon))

    def cells(self) -> list[object]:
        return [f"{p99(self.overrun_ms):.1f}", *self.timeouts.cells(), *self.cancels.cells()]

    def _workers(self, daemon: Daemon) -> set[int]:
        """Return the pids in this row's lane. Without a flood, first wait for any replacement."""
        stats = daemon.stats() if self.flood else daemon.settled()
        return {worker["pid"] for worker in stats["workers"] if worker["priority"] == self.lane}


def flooded_rows(client: trilane.Client) -> list[Row]:
    work = client.load(models.work(), device="core", timeout_ms=None, warm=["mid", "high"])
    scene = Scene(work, client.stats()["cores"])
    return [
        Row("queued", "low", "mid", scene.queued),
        Row("suspended", "mid", "low", scene.suspended),
        Row("running small matrix products", "high", "mid", partial(scene.running, SMALL_PRODUCTS)),
        Row("running large matrix products", "high", "mid", partial(scene.running, LARGE_PRODUCTS)),
    ]


def real_model_rows(client: trilane.Client) -> list[Row]:
    """Make rows whose timeouts are spread over a run, so that they fall in all kinds of layers."""
    source, lanes = architectures.resnet50(batch=BATCH), ["high", "low"]
    model = client.load(source, device="core", timeout_ms=None, warm=lanes)
    images = client.buffer(model.inputs[0])  # so that no copy counts towards the timeout
    images.array[...] = 0.5
    run_ms = min(timed_ms(partial(model.run, images, priority="high")) for _ in range(5))

    @contextlib.contextmanager
    def running(lane: str, timeout_ms: float | None) -> Iterator[trilane.Job]:
        yield model.submit(images, priority=lane, timeout_ms=timeout_ms)

    name, range_ms = f"running ResNet-50 on {BATCH} images, at", (0.05 * run_ms, 0.7 * run_ms)
    return [
        Row(f"{name} {lane.upper()}", lane, None, partial(running, lane), range_ms)
        for lane in lanes
    ]


def main() -> None:
    arguments = options(__doc__, rounds=20, samples=15, only="")
    with Daemon() as daemon, Flooder(daemon.address) as flood:
        client = daemon.connect()
        rows = flooded_rows(client) + real_model_rows(client)
        rows = [row for row in rows if arguments.only in row.name]
        for _ in range(arguments.rounds):
            for row in rows:
                with flood.at(row.flood):
                    for _ in range(arguments.samples):
                        row.sample(daemon)
    samples, figures = arguments.rounds * arguments.samples, "p50 / p99 / max ms"
    stops = [f"Timeout: {figures}", "Workers lost", f"Cancel: {figures}", "Workers lost"]
    print_report(
        ["The request is", "Flood", "Samples", "Over after, p99 ms", *stops],
        [[row.name, (row.flood or "-").upper(), samples, *row.cells()] for row in rows],
    )


if __name__ == "__main__":
    main()
