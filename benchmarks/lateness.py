"""How late a timeout or a cancellation is heard while a flood fills every core."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from functools import partial

import trilane
from benchmarks.harness import Flooder, options, p50, p99, print_report, timed_ms
from tests.support import models
from tests.support.daemon import Daemon
from tests.support.waiting import reaches
from trilane import RequestStatus

TIMEOUT_MS = 60
BETWEEN_STEPS = models.job_of(448)
ONE_NATIVE_CALL = models.job_of(2048)


class Scene:
    """Puts a request in a given state. The flood is at MID."""

    def __init__(self, work: trilane.Model, cores: int) -> None:
        self._work = work
        self._cores = cores

    @contextlib.contextmanager
    def queued(self, timeout_ms: float | None) -> Iterator[trilane.Job]:
        yield self._work.submit(*BETWEEN_STEPS, priority="low", timeout_ms=timeout_ms)

    @contextlib.contextmanager
    def running(
        self, inputs: tuple[object, ...], timeout_ms: float | None
    ) -> Iterator[trilane.Job]:
        yield self._work.submit(*inputs, priority="high", timeout_ms=timeout_ms)

    @contextlib.contextmanager
    def suspended(self, timeout_ms: float | None) -> Iterator[trilane.Job]:
        """Needs a flood at LOW, for a MID request to start at once."""
        job = self._work.submit(*ONE_NATIVE_CALL, priority="mid", timeout_ms=timeout_ms)
        reaches(job, RequestStatus.RUNNING)
        time.sleep(0.02)
        above = [self._work.submit(*BETWEEN_STEPS, priority="high") for _ in range(self._cores)]
        yield job
        for urgent in above:
            urgent.cancel()


Setting = Callable[[float | None], contextlib.AbstractContextManager[trilane.Job]]


def timeout_lateness_ms(setting: Setting) -> float:
    started = time.perf_counter()
    with setting(TIMEOUT_MS) as job:
        if not isinstance(job.exception(), trilane.RequestTimeoutError):
            raise RuntimeError(f"{job} did not time out")
        return (time.perf_counter() - started) * 1000 - TIMEOUT_MS


def cancel_lateness_ms(setting: Setting) -> float:
    with setting(None) as job:
        time.sleep(random.uniform(0.02, 0.04))
        lateness = timed_ms(job.cancel)
        if not job.cancelled():
            raise RuntimeError(f"{job} was not cancelled")
        return lateness


def main() -> None:
    arguments = options(__doc__, rounds=20, samples=15)
    with Daemon() as daemon, Flooder(daemon.address) as flood:
        client = daemon.connect()
        work = client.load(models.work(), device="core", timeout_ms=None, warm=["mid", "high"])
        scene = Scene(work, client.stats()["cores"])
        settings: dict[str, tuple[str, Setting]] = {
            "queued": ("mid", scene.queued),
            "suspended": ("low", scene.suspended),
            "running, in short steps": ("mid", partial(scene.running, BETWEEN_STEPS)),
            "running, in long native calls": ("mid", partial(scene.running, ONE_NATIVE_CALL)),
        }
        heard = {name: ([], []) for name in settings}
        for _ in range(arguments.rounds):
            for name, (level, setting) in settings.items():
                with flood.at(level):
                    for _ in range(arguments.samples):
                        heard[name][0].append(timeout_lateness_ms(setting))
                        heard[name][1].append(cancel_lateness_ms(setting))
    print_report(
        ["The request is", "Samples", "Timeout: p50 / p99 / max ms", "Cancel: p50 / p99 / max ms"],
        [
            [name, len(both[0]), *(f"{p50(ms):.1f} / {p99(ms):.1f} / {max(ms):.1f}" for ms in both)]
            for name, both in heard.items()
        ],
    )


if __name__ == "__main__":
    main()
