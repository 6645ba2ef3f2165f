"""200 clients: what a request costs with 1,000 and with 10,000 queued, and what stats cost HIGH."""

from __future__ import annotations

import os
import resource
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import wait
from functools import partial
from multiprocessing.connection import Connection

import zmq

import trilane
from benchmarks.preemption import PERIOD_S, URGENT_SIZE
from benchmarks.support.harness import (
    Flooder,
    Helper,
    cpu_us,
    options,
    p50,
    p99,
    print_report,
    timed_ms,
)
from tests.support import models
from tests.support.daemon import Daemon
from tests.support.waiting import until
from trilane.cli import architectures
from trilane.cli.inputs import random_inputs

DEPTHS = 1_000, 10_000


def crowd(address: str, count: int, pipe: Connection) -> None:
    """Run ``count`` clients, which between them queue as many LOW requests as the pipe says.

    When it says 0, they wait for those requests to finish.
    """
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    clients = [trilane.connect(address, name=f"app {i}", priority="low") for i in range(count)]
    tiny = [client.load(models.add(), device="core", timeout_ms=3_600_000) for client in clients]
    jobs: list[trilane.Job] = []
    while True:
        if depth := pipe.recv():
            jobs = [tiny[i % count].submit(models.X) for i in range(depth)]
        elif any(job.exception() for job in wait(jobs).done):
            raise RuntimeError("a queued request failed")
        pipe.send(None)


def stats_reader(address: str, pipe: Connection) -> None:
    """Read the stats without pause from one message to the next, then send how long each took."""
    with zmq.Context() as context, context.socket(zmq.REQ) as sock:
        sock.connect(f"ipc://{address}/stats")
        while True:
            pipe.send(pipe.recv())
            waits_ms = []
            while not pipe.poll():
                waits_ms.append(timed_ms(lambda: (sock.send(b"stats"), sock.recv())))
            pipe.recv()
            pipe.send(waits_ms)


def fill_queue(daemon: Daemon, others: Helper, depth: int) -> None:
    others.ask(depth)
    until(lambda: daemon.stats()["queues"]["low"] == depth)


def main() -> None:
    arguments = options(__doc__, clients=200, rounds=8, windows=30, samples=40)
    with Daemon() as daemon, Helper(crowd, daemon.address, arguments.clients) as others:
        others.ask(0)
        client = daemon.connect(name="urgent", priority="high")
        costs = measure_costs(daemon, client, others, arguments.rounds)
        latencies, waits = measure_stats(
            daemon, client, others, arguments.windows, arguments.samples
        )
    print_report(
        ["Median µs", *(f"{depth:,} queued" for depth in DEPTHS), "Ratio"],
        [
            [name, *(f"{p50(us):.0f}" for us in both), f"{p50(both[1]) / p50(both[0]):.2f}x"]
            for name, both in costs.items()
        ],
    )
    without = p99(latencies["none"])
    print_report(
        ["Stats reader", "Samples", "HIGH's p50 ms", "HIGH's p99 ms"],
        [
            [name, len(ms), f"{p50(ms):.2f}", f"{p99(ms):.2f} ({p99(ms) / without:.2f}x)"]
            for name, ms in latencies.items()
        ],
    )
    print(f"\n{len(waits)} stats answers: p50 {p50(waits):.0f} ms, longest {max(waits):.0f} ms")


def measure_costs(
    daemon: Daemon, client: trilane.Client, others: Helper, rounds: int
) -> dict[str, list[list[float]]]:
    """Measure the broker's CPU time for each queued request, and a round trip past the queue.

    The queue builds up behind endless MID requests, and drains when they are cancelled.
    """
    work = client.load(models.work(), device="core", priority="mid", timeout_ms=None)
    tiny = partial(client.load(models.add(), device="core").run, models.X)
    costs: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in DEPTHS])
    for _ in range(rounds):
        for side, depth in enumerate(DEPTHS):
            blockers = [daemon.start_endless(work) for _ in os.sched_getaffinity(0)]
            started = cpu_us(daemon.process.pid)
            fill_queue(daemon, others, depth)
            spent = cpu_us(daemon.process.pid) - started
            trips = [timed_ms(tiny) * 1000 for _ in range(300)]
            started = cpu_us(daemon.process.pid)
            for blocker in blockers:
                blocker.cancel()
            others.ask(0)
            spent += cpu_us(daemon.process.pid) - started
            costs["the broker's CPU for each of them, in and out"][side].append(spent / depth)
            costs["round trip of a tiny HIGH request past them"][side] += trips
    return costs


def measure_stats(
    daemon: Daemon, client: trilane.Client, others: Helper, windows: int, samples: int
) -> tuple[dict[str, list[float]], list[float]]:
    """Time HIGH requests with and without a reader of the stats.

    A MID flood fills every core, and keeps the LOW queue standing.
    """
    model = client.load(architectures.resnet18(size=URGENT_SIZE), device="core")
    call = partial(model.run, random_inputs(model.inputs))

    def window() -> Iterator[float]:
        for _ in range(samples):
            latency_ms = timed_ms(call)
            time.sleep(max(PERIOD_S - latency_ms / 1000, 0))
            yield latency_ms

    latencies: dict[str, list[float]] = {"none": [], "asking without pause": []}
    waits_ms: list[float] = []
    with (
        Helper(stats_reader, daemon.address) as reader,
        Flooder(daemon.address) as flood,
        flood.at("mid"),
    ):
        fill_queue(daemon, others, DEPTHS[-1])
        for _ in range(windows):
            latencies["none"] += window()
            reader.ask(None)
            latencies["asking without pause"] += window()
            waits_ms += reader.ask(None)
        if daemon.stats()["queues"]["low"] < 0.99 * DEPTHS[-1]:
            raise RuntimeError("the queue did not stand")
    return latencies, waits_ms


if __name__ == "__main__":
    main()
