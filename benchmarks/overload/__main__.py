"""Steady arrivals far beyond capacity, a model whose time changes, and a lone request.

Each row has a daemon of its own, with two cores. --seconds is how long each figure of overload is
measured for, and the other rows grow with it.
"""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType

from benchmarks.overload import change, lone, steady, work
from benchmarks.support.harness import machine, row_options, table

Rows = list[list[object]]

_STEADY = [
    *itertools.product(("core", "python"), ("equal", "mixed"), ("fifo", "deadline", "fair")),
    ("python", "alike", "fifo"),
]
ROWS: dict[str, tuple[ModuleType, Callable[[float], Rows]]] = {
    **{"-".join(case): (steady, partial(steady.measure, *case)) for case in _STEADY},
    "change-alone": (change, partial(change.measure, crowded=False)),
    "change-crowded": (change, partial(change.measure, crowded=True)),
    "lone-long": (lone, partial(lone.measure, 65)),
    "lone-short": (lone, partial(lone.measure, 4)),
}


def main() -> None:
    arguments = row_options(__doc__, list(ROWS), seconds=6)
    if len(os.sched_getaffinity(0)) < work.CORES:
        return print(f"Skipped: the rows need {work.CORES} CPUs, and this process may use fewer.")
    tables: dict[ModuleType, Rows] = {}
    for name in arguments.only:
        (part, measure), started = ROWS[name], time.monotonic()
        rows = measure(arguments.seconds)
        print(f"{name}, {time.monotonic() - started:.0f} s:", *rows, sep="\n  ", file=sys.stderr)
        tables.setdefault(part, []).extend(rows)
    print(f"\n{machine()}. Under overload the timeout is {work.TIMEOUT_MS} ms.")
    for part, rows in tables.items():
        print(f"\n{part.CAPTION}\n\n{table(part.HEADERS, rows)}")
    return None


if __name__ == "__main__":
    main()
