"""The window in which a side is timed. Trilane and the engines go through the same one."""

from __future__ import annotations

import random
import time
from collections.abc import Callable

from benchmarks.support.harness import timed_ms

BACK_TO_BACK, PAUSED = PACINGS = "back to back", "after a pause"
PAUSE_S = 0.005, 0.025
_WINDOW_S = 0.12
_LEAST_CALLS = 4

Window = dict[str, list[float]]
"""The milliseconds of each call, by pacing."""


def window(call: Callable[[], object]) -> Window:
    """Time calls without a pause, which keeps an engine's threads awake, and then with pauses."""
    call()
    times: Window = {pacing: [] for pacing in PACINGS}
    for pacing, calls in times.items():
        end = time.monotonic() + _WINDOW_S
        while len(calls) < _LEAST_CALLS or time.monotonic() < end:
            if pacing == PAUSED:
                time.sleep(random.uniform(*PAUSE_S))
            calls.append(timed_ms(call))
    return times
