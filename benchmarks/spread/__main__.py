"""Helper threads against `--no-spread`, and against engines that have the machine to themselves.

--parts takes any of: lone (a request's time), reclaim (a request that takes a lent core back) and
load (throughput). --models takes words of the models' names, for the first part.
"""

from __future__ import annotations

import os
import sys
import time

from benchmarks.spread import load, lone, reclaim
from benchmarks.spread.daemons import Pair
from benchmarks.support.harness import machine, options
from benchmarks.zoo import catalogue
from tests.support.daemon import Daemon


def main() -> None:
    arguments = options(
        __doc__,
        parts="lone,reclaim,load",
        rounds=12,
        models="resnet18,minilm_128,mobilenet_v2_224_uint8",
    )
    if len(os.sched_getaffinity(0)) < 2:
        print("Skipped: helpers need two CPUs, and this process may use one.")
        return
    parts = {
        "lone": lambda daemons: lone.report(daemons, catalogue(arguments.models), arguments.rounds),
        "reclaim": lambda daemons: reclaim.report(daemons, arguments.rounds),
        "load": lambda daemons: load.report(daemons, arguments.rounds),
    }
    print(f"\n{machine()}")
    with Daemon() as spread, Daemon(spread=False) as unspread:
        for name in arguments.parts.split(","):
            started = time.monotonic()
            print(f"\n{parts[name](Pair(spread, unspread))}", flush=True)
            print(f"The part '{name}' took {time.monotonic() - started:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
