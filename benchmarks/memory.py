"""The whole daemon's memory with MiniLM warm in every lane, and whether use makes it grow."""

from __future__ import annotations

import itertools
import random

import trilane
from benchmarks.support.harness import options, print_report
from benchmarks.support.residency import MB, pss_mb, run_everywhere
from benchmarks.zoo import tokens
from tests.support import models, real_models
from tests.support.daemon import Daemon

LONGEST = 512


def run_lengths(model: trilane.Model, count: int) -> None:
    lengths = random.Random(0).sample(range(1, LONGEST + 1), count)
    for priority in trilane.Priority:
        for _ in model.map(map(tokens, lengths), priority=priority):
            pass


def main() -> None:
    arguments = options(__doc__, requests=100_000, lengths=500)
    path, lanes = real_models.minilm(), list(trilane.Priority)
    with Daemon() as daemon:
        client = daemon.connect()
        stages = {"started": pss_mb(daemon)}
        minilm = client.load(path, device="core", warm=lanes, timeout_ms=None)
        tiny = client.load(models.add(), device="core", warm=lanes, timeout_ms=None)
        stages["MiniLM warm in every lane"] = pss_mb(daemon)
        run_everywhere(daemon, minilm, tokens(LONGEST))
        warm = pss_mb(daemon)
        stages[f"warm-up: {LONGEST} tokens in every worker"] = warm

        for priority in lanes:
            items = itertools.repeat(models.X, -(-arguments.requests // len(lanes)))
            for _ in tiny.map(items, priority=priority):
                pass
        stages[f"after {arguments.requests:,} tiny requests"] = pss_mb(daemon)
        run_lengths(minilm, arguments.lengths)
        stages[f"after {arguments.lengths} different lengths in each lane"] = pss_mb(daemon)
    budget = 1.3 * path.stat().st_size / MB + 200
    print_report(
        ["Stage", "PSS of all its processes, MB", "÷ warm-up", "÷ (1.3 x file + 200 MB)"],
        [[s, f"{mb:.0f}", f"{mb / warm:.3f}", f"{mb / budget:.2f}"] for s, mb in stages.items()],
    )


if __name__ == "__main__":
    main()
