"""Waiting on conditions. The bounds are generous, and only keep a failure from hanging."""

import time

PATIENCE_S = 30


def until(condition, what=None):
    """The first true value of ``condition()``."""
    give_up_at = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"still not so: {what or condition}"
        time.sleep(0.002)
    return value


def reaches(job, status):
    until(lambda: job.status is status or job.done(), f"{job} is {status.name}")
    assert job.status is status
    return job
