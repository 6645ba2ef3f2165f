"""A tiny request's round trip from C, against the Python client's, on one daemon and one model.

It needs `cc`. Each round starts a new daemon, since where a process lands sways its speed. The
machine's speed changes too, so a ratio is the median over pairs of windows that follow each other.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.support.harness import (
    cpu_us,
    options,
    p50,
    p99,
    print_report,
    shuffled,
    timed_ms,
    yes_or_no,
)
from tests.support import models
from tests.support.c_programs import HEADER
from tests.support.daemon import Daemon

TARGET = 0.7
CALLS, WINDOWS = 200, 8
WAYS = {"run": "Blocking", "polling": "Blocking, POLLING", "submit": "Submitted, then awaited"}
PARTS = ("time", "client", "broker", "workers")

Samples = dict[tuple[str, str, str], list[float]]
"""Microseconds, by way, language and part: each call's time, and each window's median and CPU."""


def measure_round(program: Path, file: Path, samples: Samples) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with Daemon() as daemon, subprocess.Popen([program, daemon.address, file], **pipes) as process:
        model = daemon.connect().load(file, priority="high")
        polling = daemon.connect().load(file, priority="high", notimode="polling")
        calls = {
            "run": partial(model.run, models.X),
            "polling": partial(polling.run, models.X),
            "submit": lambda: model.submit(models.X).result(),
        }

        def from_python(way: str) -> list[float]:
            return [timed_ms(calls[way]) * 1000 for _ in range(CALLS + 1)][1:]

        def from_c(way: str) -> list[float]:
            print(way, CALLS, file=process.stdin)
            return [float(word) for word in process.stdout.readline().split()]

        from_c("run")  # This waits for it to start.
        workers = [worker["pid"] for worker in daemon.settled()["workers"]]
        sides = {"C": (from_c, process.pid), "Python": (from_python, os.getpid())}
        for way in shuffled([*WAYS] * WINDOWS):
            for language, (window, pid) in shuffled(sides.items()):
                groups = {"client": [pid], "broker": [daemon.process.pid], "workers": workers}
                before = {part: sum(map(cpu_us, pids)) for part, pids in groups.items()}
                samples[way, language, "time"] += (times := window(way))
                samples[way, language, "window"].append(p50(times))
                for part, pids in groups.items():
                    spent = sum(map(cpu_us, pids)) - before[part]
                    samples[way, language, part].append(spent / (CALLS + 1))


def main() -> None:
    arguments = options(__doc__, rounds=20)
    samples: Samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        program, file = Path(folder, "round_trips"), Path(folder, "tiny.onnx")
        source = Path(__file__).with_name("round_trips.c")
        subprocess.run(["cc", "-O2", "-I", HEADER.parent, source, "-o", program], check=True)
        file.write_bytes(models.add())
        for _ in range(arguments.rounds):
            measure_round(program, file, samples)

    def ratio(way: str, language: str = "C") -> float:
        ours, pythons = samples[way, language, "window"], samples[way, "Python", "window"]
        return p50([a / b for a, b in zip(ours, pythons, strict=True)])

    def row(way: str, language: str) -> list[str]:
        time, *cpu = (samples[way, language, part] for part in PARTS)
        figures = (f"{figure:,.0f}" for figure in (p50(time), p99(time), *map(p50, cpu)))
        return [WAYS[way], language, *figures, f"{ratio(way, language):.2f}x"]

    headers = ["Call", "From", "p50 µs", "p99 µs", "The client's CPU", "The broker's"]
    rows = [row(way, language) for way in WAYS for language in ("Python", "C")]
    print_report([*headers, "The workers'", "÷ Python's"], rows)
    met = yes_or_no(ratio("run") <= TARGET)
    print(f"\n- Blocking: {ratio('run'):.3f}x. Target: {TARGET}x. Met: {met}.")


if __name__ == "__main__":
    main()
