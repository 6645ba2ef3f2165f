"""A 7 ms urgent request, 20 a second, while another client keeps two of 100 ms open per core."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from benchmarks.peers import work
from benchmarks.peers.sides import Side
from benchmarks.support.harness import Helper, shuffled

URGENT_MS, BACKGROUND_MS = 7, 100
PERIOD_S, SETTLE_S = 0.05, 0.2


class Setup(NamedTuple):
    side: Side
    urgent: str
    background: str | None


@dataclass
class Outcome:
    latencies_ms: list[float] = field(default_factory=list)
    urgent_cpu_s: float = 0.0
    background_done: float = 0.0
    background_cpu_s: float = 0.0
    seconds: float = 0.0


class _Span(NamedTuple):
    """A background request. On every side, the model itself measures its CPU time."""

    began: float
    ended: float
    cpu_s: float

    def part_within(self, start: float, end: float) -> float:
        return max(min(self.ended, end) - max(self.began, start), 0) / (self.ended - self.began)


def measure(setups: Mapping[str, Setup], rounds: int, samples: int) -> dict[str, Outcome]:
    urgent, background = (np.float32([work.rounds_for(ms)]) for ms in (URGENT_MS, BACKGROUND_MS))
    calls = {name: partial(setup.side.call(setup.urgent), urgent) for name, setup in setups.items()}
    assert {call()[0] for call in calls.values()} == {work.compute(int(urgent[0]))}
    outcomes = {name: Outcome() for name in setups}
    chance = np.random.default_rng(0)
    with Helper(_flood, background) as flooder:
        for _ in range(rounds):
            for name, setup in shuffled(setups.items()):
                flooder.ask(setup)
                time.sleep(SETTLE_S)
                start, outcome = time.monotonic(), outcomes[name]
                for due in start + (np.arange(samples) + chance.random(samples) / 2) * PERIOD_S:
                    time.sleep(max(due - time.monotonic(), 0))
                    sent_at, (_, cpu_s) = time.monotonic(), calls[name]()
                    outcome.latencies_ms.append((time.monotonic() - sent_at) * 1000)
                    outcome.urgent_cpu_s += float(cpu_s)
                end = time.monotonic()
                outcome.seconds += end - start
                for span in flooder.ask(None):
                    outcome.background_done += (part := span.part_within(start, end))
                    outcome.background_cpu_s += part * span.cpu_s
    return outcomes


def _flood(rounds: np.ndarray, pipe: Connection) -> None:
    def keep_open(setup: Setup, stop: threading.Event, spans: list[_Span]) -> None:
        call = setup.side.call(setup.background or "")
        while not stop.is_set():
            began = time.monotonic()
            _, cpu_s = call(rounds)
            spans.append(_Span(began, time.monotonic(), float(cpu_s)))

    while True:
        setup, stop, spans = pipe.recv(), threading.Event(), list[_Span]()
        count = 2 * len(os.sched_getaffinity(0)) if setup.background else 0
        threads = [
            threading.Thread(target=keep_open, args=(setup, stop, spans)) for _ in range(count)
        ]
        for thread in threads:
            thread.start()
        pipe.send(None)
        pipe.recv()
        if threads:  # The flood goes on, or those that span the window's end would be quicker.
            time.sleep(4 * BACKGROUND_MS / 1000)
        stop.set()
        for thread in threads:
            thread.join()
        pipe.send(spans)
