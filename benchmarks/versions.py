"""The round trip and preemption of this Trilane, against the one that another Python has.

The other version is measured twice over, and the ratio of those two shows the machine's noise.
--only takes the names of cases, separated by commas.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.preemption import URGENT_SIZE
from benchmarks.support import version_process
from benchmarks.support.harness import options, p50, p99, print_report, shuffled
from tests.support import models
from trilane.cli import architectures

CASES = {
    "run": ("16 bytes, `run`", 10),
    "submit": ("16 bytes, `submit().result()`", 10),
    "map": ("16 bytes, each of a `map` of 100", 10),
    "long-map": ("16 bytes, each of a `map` of 1,000", 4),
    "idle": ("An urgent request on an idle daemon", 1),
    "flood": ("An urgent request under a LOW flood", 2),
}
"""The title of each, and how many windows it gets in a round."""
FIGURES = {"p50": ("time", p50), "p99": ("time", p99), "The broker's CPU, p50": ("broker", p50)}

Samples = dict[tuple[str, str, str], list[float]]
"""Microseconds, by case, quantity and side."""


def measure_round(pythons: dict[str, str], folder: str, cases: list[str], samples: Samples) -> None:
    """Start a new daemon for each side, since where a process lands sways its speed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with contextlib.ExitStack() as stack:
        sides = {
            side: stack.enter_context(
                subprocess.Popen([python, "-P", version_process.__file__, folder], **pipes)
            )
            for side, python in pythons.items()
        }

        def window(side: str, case: str) -> version_process.Window:
            print(case, file=sides[side].stdin)
            return json.loads(sides[side].stdout.readline())

        for side in sides:
            window(side, "run")  # This waits for it to start.
        for case in cases:
            for _ in range(CASES[case][1]):
                for side in shuffled(sides):
                    for quantity, values in window(side, case).items():
                        samples[case, quantity, side] += values


def main() -> None:
    arguments = options(__doc__, other=sys.executable, rounds=20, only=",".join(CASES))
    cases = arguments.only.split(",")
    pythons = {"this": sys.executable, "other": arguments.other, "again": arguments.other}
    samples: Samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tiny.onnx").write_bytes(models.add())
        Path(folder, "urgent.onnx").write_bytes(architectures.resnet18(size=URGENT_SIZE))
        Path(folder, "background.onnx").write_bytes(architectures.resnet50())
        for _ in range(arguments.rounds):
            measure_round(pythons, folder, cases, samples)
    rows = []
    for case, (name, (quantity, figure)) in itertools.product(cases, FIGURES.items()):
        if (case, quantity, "this") in samples:
            this, other, again = (figure(samples[case, quantity, side]) for side in pythons)
            ratios = f"{this / other:.2f}x", f"{again / other:.2f}x"
            rows.append([CASES[case][0], name, f"{this:,.0f}", f"{other:,.0f}", *ratios])
    print_report(["Case", "Figure", "This, µs", "Other, µs", "Ratio", "Other ÷ itself"], rows)


if __name__ == "__main__":
    main()
