"""Clauses 5 and 8 under everything at once. ``python -m benchmarks.chaos`` goes on for longer."""

import pytest

from tests.support.chaos.phases import run_chaos


@pytest.mark.daemon
def test_chaos():
    counts = run_chaos(seed=0, phases=4)
    assert counts["outcomes"].keys() >= {"finished", "timed_out", "cancelled", "unavailable"}
    assert counts["kills"]["brokers"] == 1 and counts["kills"]["workers and compilers"] > 10
    assert counts["kills"]["slots' workers"] > 2
    joined = ["rows on a slot", "rows on the core", "rows in Python", "rows relayed to a slot"]
    rows = [*joined, "rows on a slot, alone", "rows relayed to a slot, alone"]
    assert counts["acts"].keys() == {
        "models loaded and unloaded",
        "large buffers freed",
        "bursts of overload",
        "maps",
        "clients that left with requests open",
        "requests that they left open",
        "requests that take a file lock",
        "requests that take a file lock, and finished",
        "requests that run a subprocess",
        "requests that run a subprocess, and finished",
        "subprocesses started",
        "steps that finished",
        "steps that did not",
        "reloads",
        "pipelines",
        "pipelines, and finished",
        "generators read to their end",
        *rows,
        *(f"{tag}, and finished" for tag in rows),
        *(f"{tag}, and finished in a batch" for tag in joined),
    }
    assert all(counts["acts"].values())
    before, after = counts["pss_mb"]
    assert after < 1.5 * before
