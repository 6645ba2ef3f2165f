"""Times a model and its rivals in alternating windows, all of them computing on the same core.

Virtual cores differ in speed, so a rival runs on the core of the daemon's worker.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import trilane
from benchmarks.support.harness import alternate, p50
from benchmarks.support.rivals import Call
from benchmarks.zoo import Inputs
from tests.support import models

OURS, EMPTY = "Trilane", "empty"
_WINDOW_S = 0.05
_LEAST_ROUNDS = _LEAST_CALLS = 3


@contextlib.contextmanager
def pinned(cores: Iterable[int]) -> Iterator[None]:
    """Keep this thread, and the threads that it starts meanwhile, on those cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def window(call: Call) -> list[float]:
    """Return the milliseconds of each of a run of calls, of which the first is not timed."""
    times, end = alternate({"": call}, 1, _LEAST_CALLS)[""], time.monotonic() + _WINDOW_S
    while (started := time.monotonic()) < end:
        call()
        times.append((time.monotonic() - started) * 1000)
    return times


def through_requests(
    model: trilane.Model, inputs: Inputs, rivals: Mapping[str, Call], seconds: float
) -> dict[str, float]:
    """Return each contender's median milliseconds. The caller pins itself to the worker's core."""
    times: dict[str, list[float]] = defaultdict(list)
    for _ in rounds(seconds):
        for name, call in {OURS: partial(model.run, inputs), **rivals}.items():
            times[name] += window(call)
    return {name: p50(values) for name, values in times.items()}


def through_bursts(
    client: trilane.Client,
    model: trilane.Model,
    inputs: Inputs,
    rivals: Mapping[str, Call],
    seconds: float,
) -> dict[str, float]:
    """Return the median milliseconds of each contender, and of an empty burst as ``EMPTY``.

    A polling burst keeps its worker and its caller awake, so the caller moves to another core.
    Each burst is open only for its own window, and the rivals then have the core that it held.
    """
    times: dict[str, list[float]] = defaultdict(list)
    with client.load(models.add(), device="core", timeout_ms=None) as empty:
        for _ in rounds(seconds):
            for name, *work in ((EMPTY, empty, {"x": models.X}), (OURS, model, inputs)):
                with _polling_burst(client, *work) as (run, core):
                    times[name] += window(run)
            with pinned([core]):
                for name, call in rivals.items():
                    times[name] += window(call)
    return {name: p50(values) for name, values in times.items()}


@contextlib.contextmanager
def _polling_burst(
    client: trilane.Client, model: trilane.Model, inputs: Inputs
) -> Iterator[tuple[Call, int]]:
    """Yield a run and its worker's core. Buffers are given, since a model's shapes may be open."""
    arrays = [inputs[spec.name] for spec in model.inputs]
    with contextlib.ExitStack() as stack:
        buffers = [
            [stack.enter_context(client.buffer(array.shape, array.dtype)) for array in side]
            for side in (arrays, model.run(inputs))
        ]
        burst = stack.enter_context(model.burst(*buffers, notimode="polling"))
        core = client.stats()["bursts"][0]["core"]
        stack.enter_context(pinned(os.sched_getaffinity(0) - {core}))
        yield partial(burst.run, *arrays), core


def rounds(seconds: float) -> Iterator[int]:
    number, end = 0, time.monotonic() + seconds
    while number < _LEAST_ROUNDS or time.monotonic() < end:
        yield number
        number += 1
