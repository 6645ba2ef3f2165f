"""The work, which every side's Python imports. It needs no numpy, whose versions differ there."""

from __future__ import annotations

import hashlib
import time


def compute(rounds: int) -> int:
    """One native call, whose time grows with ``rounds``."""
    return hashlib.pbkdf2_hmac("sha256", b"work", b"salt", max(rounds, 1))[0]


def timed(rounds: int) -> tuple[int, float]:
    """Return the answer, and the seconds of CPU time that it took."""
    started = time.thread_time()
    return compute(rounds), time.thread_time() - started


def rounds_for(ms: float) -> int:
    times = []
    for _ in range(21):
        started = time.perf_counter()
        compute(10_000)
        times.append(time.perf_counter() - started)
    return round(10_000 * ms / 1000 / sorted(times)[10])
