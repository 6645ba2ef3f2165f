"""Simulates machines with many cores, after measuring the costs on two cores of this one.

--parts takes any of: validation, saturation, latency and memory. --rounds is for the real daemon,
and --ms is the simulated time for each cell.
"""

from __future__ import annotations

import gc
import os
import sys
import time

from benchmarks.many_cores import calibration, experiments, memory, real
from benchmarks.support.harness import machine, options


def main() -> None:
    arguments = options(
        __doc__,
        parts="validation,saturation,latency,memory",
        cores="8,32,128",
        rounds=6,
        ms=800,
    )
    if len(os.sched_getaffinity(0)) < real.CORES:
        print(f"Skipped: the costs are measured on {real.CORES} CPUs, and this process has fewer.")
        return
    sizes, seconds = [int(size) for size in arguments.cores.split(",")], arguments.ms / 1000
    measured = calibration.measure(arguments.rounds)
    gc.disable()  # A collection of the simulation's objects would count as the dispatcher's time.
    costs = calibration.fit(measured)
    parts = {
        "validation": lambda: calibration.validate(measured, costs),
        "saturation": lambda: experiments.saturation(sizes, costs, seconds),
        "latency": lambda: experiments.latency(sizes, costs, seconds),
        "memory": lambda: memory.report(sizes, costs),
    }
    print(f"\n{machine()}\n\n{calibration.describe(costs)}")
    for name in arguments.parts.split(","):
        started = time.monotonic()
        print(f"\n{parts[name]()}", flush=True)
        gc.collect()
        print(f"The part '{name}' took {time.monotonic() - started:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
