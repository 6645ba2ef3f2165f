"""A HIGH request under a LOW flood, with and without a program that reads the stats at 10 Hz."""

from __future__ import annotations

from multiprocessing.connection import Connection

import trilane
from benchmarks.preemption import URGENT_SIZE, Case, measure_window
from benchmarks.support.harness import Flooder, Helper, options, p50, p99, print_report
from tests.support.daemon import Daemon
from trilane.cli import architectures

PERIOD_S = 0.1


def read_when_told(address: str, pipe: Connection) -> None:
    """Read the stats at 10 Hz while told to. Answer each message with the readings so far."""
    with trilane.connect(address, name="reader") as client:
        readings, reading = 0, False
        while True:
            if pipe.poll(PERIOD_S if reading else None):
                reading = pipe.recv()
                pipe.send(readings)
            else:
                readings += bool(client.stats())


def main() -> None:
    arguments = options(__doc__, rounds=60, samples=30)
    cases = {False: Case(), True: Case()}
    with (
        Daemon() as daemon,
        Flooder(daemon.address) as flood,
        Helper(read_when_told, daemon.address) as reader,
        flood.at("low"),
    ):
        client = daemon.connect(name="urgent", priority="high")
        model = client.load(architectures.resnet18(size=URGENT_SIZE), device="core")
        for _ in range(arguments.rounds):
            for reading, case in cases.items():
                reader.ask(reading)
                measure_window(case, client, model, arguments.samples)
        readings = reader.ask(False)
    without = p99(cases[False].latencies_ms)
    rows = (
        [
            f"{readings:,}" if reading else "None",
            len(ms),
            f"{p50(ms):.2f}",
            f"{p99(ms):.2f} ({p99(ms) / without:.2f}x)",
        ]
        for reading, case in cases.items()
        for ms in [case.latencies_ms]
    )
    print_report(["Readings of the stats", "Samples", "HIGH's p50 ms", "HIGH's p99 ms"], rows)


if __name__ == "__main__":
    main()
