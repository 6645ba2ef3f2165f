"""Clauses 5 and 8 under everything at once. ``python -m benchmarks.chaos`` goes on for longer."""

import pytest

from tests.support.chaos import run_chaos


@pytest.mark.daemon
def test_chaos():
    counts = run_chaos(seed=0, phases=4)
    assert counts["outcomes"].keys() >= {"finished", "timed_out", "cancelled", "unavailable"}
    assert counts["kills"]["brokers"] == 1 and counts["kills"]["workers and compilers"] > 10
    before, after = counts["pss_mb"]
    assert after < 1.5 * before
