"""A HIGH request, 20 a second: on an idle daemon, and under a LOW and a MID flood of every core."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import psutil

import trilane
from benchmarks.support.harness import Flooder, options, p50, p99, print_report, timed_ms
from tests.support.daemon import Daemon
from trilane.cli import architectures
from trilane.cli.inputs import random_inputs

URGENT_SIZE = 64
"""Of the urgent ResNet-18's picture, which then takes about 10 ms."""
PERIOD_S = 0.05
SETTLE_S = 0.3


@dataclass
class Case:
    latencies_ms: list[float] = field(default_factory=list)
    cpu_s: Counter[str] = field(default_factory=Counter)
    wall_s: float = 0.0


def cpu_by_lane(workers: list[tuple[str, psutil.Process]]) -> Counter[str]:
    seconds: Counter[str] = Counter()
    for lane, process in workers:
        seconds[lane] += sum(process.cpu_times()[:2])
    return seconds


def measure_window(case: Case, client: trilane.Client, model: trilane.Model, samples: int) -> None:
    call = partial(model.run, random_inputs(model.inputs))
    time.sleep(SETTLE_S)
    workers = [(w["priority"], psutil.Process(w["pid"])) for w in client.stats()["workers"]]
    cpu_before, started = cpu_by_lane(workers), time.monotonic()
    for sample in range(1, samples + 1):
        time.sleep(max(started + sample * PERIOD_S - time.monotonic(), 0))
        case.latencies_ms.append(timed_ms(call))
    case.wall_s += time.monotonic() - started
    case.cpu_s += cpu_by_lane(workers) - cpu_before


def main() -> None:
    arguments = options(__doc__, rounds=40, samples=40, size=URGENT_SIZE)
    cases = {priority: Case() for priority in (None, "low", "mid")}
    with Daemon() as daemon, Flooder(daemon.address) as flood:
        client = daemon.connect(name="urgent", priority="high")
        model = client.load(architectures.resnet18(size=arguments.size), device="core")
        cores = client.stats()["cores"]
        for _ in range(arguments.rounds):
            for priority, case in cases.items():
                with flood.at(priority):
                    measure_window(case, client, model, arguments.samples)
    idle = cases[None].latencies_ms
    rows = []
    for priority, case in cases.items():
        times, left_s = case.latencies_ms, cores * case.wall_s - case.cpu_s["high"]
        rows.append(
            [
                f"{priority.upper()} flood" if priority else "none",
                len(times),
                f"{p50(times):.2f} ({p50(times) / p50(idle):.2f}x)",
                f"{p99(times):.2f} ({p99(times) / p99(idle):.2f}x)",
                f"{case.cpu_s[priority] / left_s:.0%}" if priority else "",
            ]
        )
    headers = ["Background", "Samples", "p50 ms", "p99 ms", "Flood's share of the CPU left"]
    print_report(headers, rows)


if __name__ == "__main__":
    main()
