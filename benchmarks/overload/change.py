"""A Python model whose time changes tenfold, while its inputs keep their shape."""

from __future__ import annotations

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import trilane
from benchmarks.overload import work
from benchmarks.support.arrivals import open_loop
from benchmarks.support.harness import yes_or_no
from tests.support import models

RATE = 30
HEADERS = [
    "Its time, ms",
    "Beside",
    "First answer after the change, s",
    "Longest wait for the next, s",
    "Answers a second",
    "Within a second",
]
CAPTION = f"""\
A model gets {RATE} requests a second, and its time changes. Only the requests that were sent after
the change count, and the waits are the worst of all rounds."""
CHANGES = ((20, 200), (200, 20), (800, 80))
"""In the last, no request could have finished before the change."""

_BEFORE_S, _AFTER_S = 1.5, 2.5
_OTHER_MS, _OTHER_FACTOR = 50, 3


def _waits(model: trilane.Model, before_ms: int, after_ms: int) -> list[float]:
    """Return the seconds from the change to an answer, between answers, and on to the end."""
    before, after = (
        partial(model.submit, *work.python_inputs(ms, shape_tells=False))
        for ms in (before_ms, after_ms)
    )
    kinds = itertools.chain([before] * round(RATE * _BEFORE_S), itertools.repeat(after))
    arrivals = open_loop(kinds, RATE, _BEFORE_S + _AFTER_S, work.TIMEOUT_MS)
    later = [arrival for arrival in arrivals if arrival.kind is after]
    start, end = later[0].sent_at, later[-1].sent_at
    answers = sorted(a.finished_at for a in later if a.finished_at and a.finished_at < end)
    return [b - a for a, b in itertools.pairwise([start, *answers, end])]


def _cells(rounds: list[list[float]]) -> list[object]:
    if any(len(waits) == 1 for waits in rounds):
        first = longest = math.inf
    else:
        first, longest = max(w[0] for w in rounds), max(max(w[1:]) for w in rounds)
    rate = sum(len(waits) - 1 for waits in rounds) / len(rounds) / _AFTER_S
    shown = [f"{s:.2f}" if s < math.inf else f"over {_AFTER_S}" for s in (first, longest)]
    return [*shown, f"{rate:.1f}", yes_or_no(max(first, longest) <= 1)]


def measure(seconds: float, *, crowded: bool) -> list[list[object]]:
    rounds: dict[tuple[int, int], list[list[float]]] = {change: [] for change in CHANGES}
    with work.start_daemon() as daemon, ThreadPoolExecutor(1) as thread:
        model = daemon.connect(name="changing").model("computing")
        other = daemon.connect(name="other")
        gauge = work.on_one_core(other)
        inputs = work.core_inputs(gauge, _OTHER_MS)
        submit = partial(other.load(models.work(), device="core").submit, *inputs)
        capacity = work.CORES * 1000 / work.run_ms(partial(gauge.submit, *inputs))
        rate = _OTHER_FACTOR * capacity if crowded else 0
        crowd = open_loop, itertools.repeat(submit), rate, _BEFORE_S + _AFTER_S, work.TIMEOUT_MS
        for _, change in itertools.product(range(math.ceil(seconds / 3)), CHANGES):
            daemon.settled()
            others = thread.submit(*crowd)
            rounds[change].append(_waits(model, *change))
            others.result()
    beside = f"Another model at {_OTHER_FACTOR} times capacity" if crowded else "Nothing"
    return [[f"{old} to {new}", beside, *_cells(rounds[old, new])] for old, new in CHANGES]
