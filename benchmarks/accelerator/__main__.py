"""HIGH requests on a one-slot accelerator, and on the cores, beside a LOW flood of its slot."""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import trilane
from benchmarks.accelerator.device import Simulated
from benchmarks.accelerator.flood import FLOOD_MS, flood_on_request
from benchmarks.preemption import SETTLE_S, URGENT_SIZE
from benchmarks.support.harness import (
    Flooder,
    Helper,
    options,
    p50,
    p99,
    print_report,
    shuffled,
    timed_ms,
)
from tests.support.daemon import Daemon
from trilane.cli import architectures
from trilane.cli.inputs import random_inputs

URGENT_MS = 5.0
CASES = {
    "None": (False, None),
    "A LOW flood of the slot": (True, None),
    "A LOW flood of the cores": (False, "low"),
    "Both": (True, "low"),
}


@dataclass
class Case:
    on_slot_ms: list[float] = field(default_factory=list)
    on_cores_ms: list[float] = field(default_factory=list)
    busy_s: float = 0.0
    wall_s: float = 0.0


def measure_window(
    case: Case, on_slot: trilane.Model, on_cores: trilane.Model, flood: Helper | None, samples: int
) -> None:
    """The pauses are random, so that requests meet the flood's runs at every stage."""
    spans: list[list[float]] = []
    calls = [
        (case.on_slot_ms, lambda: spans.append(on_slot.run(URGENT_MS)[0].tolist())),
        (case.on_cores_ms, partial(on_cores.run, random_inputs(on_cores.inputs))),
    ]
    if flood:
        flood.send("begin")
    time.sleep(SETTLE_S)
    began = time.monotonic()
    for times, call in itertools.islice(itertools.cycle(calls), 2 * samples):
        time.sleep(random.uniform(0, FLOOD_MS / 1000))
        times.append(timed_ms(call))
    ended = time.monotonic()
    spans += flood.ask("end") if flood else []
    case.busy_s += sum(max(min(end, ended) - max(start, began), 0) for start, end in spans)
    case.wall_s += ended - began


def main() -> None:
    arguments, cases = options(__doc__, rounds=20, samples=50), defaultdict[str, Case](Case)
    plug_in = {"backend": f"{Simulated.__module__}:Simulated", "import_path": Path.cwd()}
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon(**plug_in))
        of_cores = stack.enter_context(Flooder(daemon.address))
        of_slot = stack.enter_context(Helper(flood_on_request, daemon.address))
        client = daemon.connect(name="urgent", priority="high")
        on_slot = client.load(b"urgent", device=Simulated.name)
        on_cores = client.load(architectures.resnet18(size=URGENT_SIZE), device="core")
        for _ in range(arguments.rounds):
            for name, (floods_slot, level) in shuffled(CASES.items()):
                with of_cores.at(level):
                    flood = of_slot if floods_slot else None
                    measure_window(cases[name], on_slot, on_cores, flood, arguments.samples)
    own_ms, rows = p50(cases["None"].on_slot_ms), []
    for name, (floods_slot, level) in CASES.items():
        case = cases[name]
        control = cases["A LOW flood of the cores" if level else "None"].on_cores_ms
        ratios = (f"{f(case.on_cores_ms) / f(control):.2f}x" for f in (p50, p99))
        rows.append(
            [
                name,
                f"{p50(case.on_slot_ms):.1f} / {p99(case.on_slot_ms):.1f}",
                f"{p99(case.on_slot_ms) - own_ms:.1f}",
                f"{case.busy_s / case.wall_s:.1%}",
                f"{p50(case.on_cores_ms):.2f} / {p99(case.on_cores_ms):.2f}",
                " / ".join(ratios) if floods_slot else "",
            ]
        )
    headers = ["Background", "HIGH on the slot, p50 / p99 ms", "p99 less its own time, ms"]
    headers += ["Device busy", "HIGH on the cores, p50 / p99 ms", "÷ without the slot's flood"]
    print_report(headers, rows)


if __name__ == "__main__":
    main()
