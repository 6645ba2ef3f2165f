"""Steady arrivals at multiples of the capacity, which a closed loop finds before and after."""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from benchmarks.overload import work
from benchmarks.support.arrivals import Submit, closed_loop, finished_per_s, open_loop, runs_within
from benchmarks.support.harness import yes_or_no
from tests.support import models
from tests.support.daemon import Daemon

FACTORS = (1.5, 3, 10)
HEADERS = [
    "Model",
    "Requests, ms",
    "Policy",
    "Capacity, a second",
    *(f"At {factor}x" for factor in FACTORS),
    "Core time that they had",
    "At least 85%, and some long ones",
]
CAPTION = """\
The share of the capacity, in work, that finishes within the timeout. For a mix, the brackets have
the share of the long requests that finish, and of the short ones. The share of the cores' time that
went to requests that finished is a cross-check, which ignores drift in the machine's speed."""
MIXES = {"equal": [50], "mixed": [25, 25, 25, 25, 150], "alike": [25, 25, 25, 25, 150]}
"""The requests' milliseconds. In "alike", short and long requests have inputs of one shape."""

_MEASURED_S = 3
_FILLING_S = 2 * work.TIMEOUT_MS / 1000
"""How long the queue takes at 1.5 times capacity to grow as long as the timeout. Not measured."""
_CLOSED_S, _CLOSED_FILLING_S = 0.9, 0.1
_APPS = 2


@dataclass
class Traffic:
    """The kinds of request that the apps send equally often, with their times when idle."""

    cost_ms: dict[Submit, float]

    def kinds(self) -> Iterator[Submit]:
        """Yield them all again and again, shuffled, so that their order is in step with nothing."""
        chance = random.Random(0)
        while True:
            yield from chance.sample(list(self.cost_ms), len(self.cost_ms))

    def in_requests(self, rates: Counter[Submit]) -> float:
        """Turn the rates of the kinds into a rate of average requests of the same work."""
        mean_ms = sum(self.cost_ms.values()) / len(self.cost_ms)
        return sum(rate * self.cost_ms[kind] for kind, rate in rates.items()) / mean_ms

    def capacity(self) -> float:
        sent = closed_loop(self.kinds(), 2 * work.CORES, _CLOSED_S)
        return self.in_requests(finished_per_s(sent, _CLOSED_FILLING_S, _CLOSED_S))


@dataclass
class Tally:
    """Sums over the windows of one factor. The counters go by a request's milliseconds."""

    capacity: float = 0.0
    served: float = 0.0
    core_s: float = 0.0
    useful_s: float = 0.0
    sent: Counter[float] = field(default_factory=Counter)
    finished: Counter[float] = field(default_factory=Counter)

    def add_window(self, traffic: Traffic, rate: float, seconds: float) -> None:
        arrivals = open_loop(traffic.kinds(), rate, _FILLING_S + seconds, work.TIMEOUT_MS)
        rates = finished_per_s(arrivals, _FILLING_S, _FILLING_S + seconds)
        self.served += traffic.in_requests(rates)
        self.core_s += work.CORES * seconds
        self.useful_s += sum(s for _, s in runs_within(arrivals, _FILLING_S, _FILLING_S + seconds))
        for kind, ms in traffic.cost_ms.items():
            self.sent[ms] += rate / len(traffic.cost_ms)
            self.finished[ms] += rates[kind]

    def is_good(self) -> bool:
        return self.served >= 0.85 * self.capacity and self.finished[max(self.sent)] > 0

    def cell(self) -> str:
        shares = [f"{self.finished[ms] / self.sent[ms]:.0%}" for ms in sorted(self.sent)[::-1]]
        of_each = f" ({', '.join(shares)})" if len(shares) > 1 else ""
        return f"{self.served / self.capacity:.0%}{of_each}"


def _traffic(daemon: Daemon, device: str, mix: str) -> Traffic:
    apps, times = [daemon.connect(name=f"app {n}") for n in range(_APPS)], MIXES[mix]
    if device == "core":
        loaded = [app.load(models.work(), device="core") for app in apps]
        gauge = work.on_one_core(apps[0])
        inputs = {ms: work.core_inputs(gauge, ms) for ms in set(times)}
    else:
        loaded = [app.model("computing") for app in apps]
        gauge = loaded[0]
        inputs = {ms: work.python_inputs(ms, shape_tells=mix != "alike") for ms in set(times)}
    idle_ms = {ms: work.run_ms(partial(gauge.submit, *inputs[ms])) for ms in inputs}
    return Traffic({partial(m.submit, *inputs[ms]): idle_ms[ms] for m in loaded for ms in times})


def measure(device: str, mix: str, policy: str, seconds: float) -> list[list[object]]:
    tallies, rounds = {factor: Tally() for factor in FACTORS}, math.ceil(seconds / _MEASURED_S)
    with work.start_daemon(policy) as daemon:
        traffic = _traffic(daemon, device, mix)
        capacities = [traffic.capacity()]
        for _, (factor, tally) in itertools.product(range(rounds), tallies.items()):
            tally.add_window(traffic, factor * capacities[-1], seconds / rounds)
            daemon.settled()  # Workers that timeouts have killed would lower the capacity.
            capacities.append(traffic.capacity())
            tally.capacity += sum(capacities[-2:]) / 2
    times = " and ".join(f"{ms:.0f}" for ms in sorted(set(traffic.cost_ms.values())))
    return [
        [
            "The compute core" if device == "core" else "Python",
            times + (", of one shape" if mix == "alike" else ""),
            f"`{policy}`",
            f"{sum(capacities) / len(capacities):.0f}",
            *(tally.cell() for tally in tallies.values()),
            ", ".join(f"{tally.useful_s / tally.core_s:.0%}" for tally in tallies.values()),
            yes_or_no(all(tally.is_good() for tally in tallies.values())),
        ]
    ]
