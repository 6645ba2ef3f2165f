"""The same scenes on a real daemon, and the costs that can be measured directly."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import signal
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import trilane
from benchmarks.many_cores.scenes import Figures, Scene
from benchmarks.support.busy_program import keep_busy
from benchmarks.support.harness import Helper, cpu_us, sleep_until, timed_ms
from tests.support import busy_models, models
from tests.support.daemon import Daemon
from trilane.cli import architectures
from trilane.cli.inputs import random_inputs

CORES = 2
MOST_CLIENTS = 2 * CORES
_LEAD_S = 0.04
_SIGNALS = 200


def start_daemon() -> Daemon:
    return Daemon(cores=CORES, **busy_models.installing("computing"))


class RealDaemon:
    """A daemon with its clients. This process is the one that sends HIGH requests."""

    def __init__(self, daemon: Daemon, stack: contextlib.ExitStack) -> None:
        self._daemon = daemon
        self._others = [
            stack.enter_context(Helper(_send_low, daemon.address)) for _ in range(MOST_CLIENTS)
        ]
        client = daemon.connect(priority="high")
        sources = {"tiny": models.add(), "resnet": architectures.resnet18()}
        self._urgent = {name: client.load(source) for name, source in sources.items()}
        self._urgent["resnet on one core"] = client.load(sources["resnet"], max_cores=1)
        for other in self._others:
            other.receive()

    def play(self, scene: Scene, seconds: float) -> Figures:
        others, figures = self._others[: scene.clients], Figures(seconds)
        broker, *workers = (process.pid for process in self._daemon.processes())
        start = time.monotonic() + _LEAD_S + scene.run_s
        for other in others:
            other.send((scene, start, start + seconds))
        sleep_until(start)
        before = _cpu_s(broker, workers, others)
        if scene.urgent:
            figures.latencies_s = list(self._send_urgent(scene, start + seconds))
        sleep_until(start + seconds)
        figures.broker_s, figures.clients_s, figures.workers_s = (
            _cpu_s(broker, workers, others) - before
        )
        figures.low_done = sum(other.receive() for other in others)
        return figures

    def _send_urgent(self, scene: Scene, end: float) -> Iterator[float]:
        model = self._urgent[scene.urgent]
        inputs = random_inputs(model.inputs)
        while time.monotonic() < end:
            if scene.urgent_gap_s:
                time.sleep(random.uniform(0.5, 1.5) * scene.urgent_gap_s)
            yield timed_ms(lambda: model.run(inputs)) / 1000


def _cpu_s(broker: int, workers: Sequence[int], clients: Sequence[Helper]) -> np.ndarray:
    main_us = int(Path(f"/proc/{broker}/schedstat").read_text().split()[0]) / 1000
    clients_us = sum(cpu_us(client.pid) for client in clients) + cpu_us(broker) - main_us
    return np.array([main_us, clients_us, sum(map(cpu_us, workers))]) / 1e6


def _send_low(address: str, pipe: Connection) -> None:
    """Play each scene until its end, and send how many requests ended after its start.

    A request that is not tiny is a Python function that counts its own CPU time.
    """
    with trilane.connect(address, priority="low") as client:
        tiny, computing = client.load(models.add()), client.model("computing")
        pipe.send(None)
        while True:
            scene, start, end = pipe.recv()
            model, x = (
                (computing, np.array([scene.run_s * 1000])) if scene.run_s else (tiny, models.X)
            )
            items = itertools.repeat(x)
            results = model.map(items) if scene.way == "map" else (model.run(x) for x in items)
            done = 0
            with contextlib.closing(results):
                for _ in results:
                    if (now := time.monotonic()) >= end:
                        break
                    done += now >= start
            pipe.send(done)


def signal_s() -> float:
    """Measure the CPU time of stopping or continuing a process that computes on another CPU."""
    spent_s = 0.0
    with Helper(_compute) as target:
        target.receive()
        try:
            for number in (signal.SIGSTOP, signal.SIGCONT) * _SIGNALS:
                started = time.thread_time()
                os.killpg(target.pid, number)
                spent_s += time.thread_time() - started
                time.sleep(0.0002)
        finally:
            os.killpg(target.pid, signal.SIGCONT)
    return spent_s / (2 * _SIGNALS)


def _compute(pipe: Connection) -> None:
    pipe.send(None)
    keep_busy(max(os.sched_getaffinity(0)), lambda: not pipe.poll())
