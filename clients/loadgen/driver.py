"""Sending one stream's requests, and noting what became of each."""

from __future__ import annotations

import math
import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from trilane.clients.loadgen.mix import MAX_ARRIVALS, Stream
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.sync.client import InternalModel
from trilane.runtime.constraints import STATUS_NAMES
from trilane.runtime.errors import UnavailableError
from trilane.runtime.tensors import Array

GRACE_S = 10.0
"""How long after the end the open requests are waited for, at most."""
_CATCH_UP_S = 1.0
_AFTER_A_FAILURE_S = 0.001


@dataclass
class Tally:
    """What became of one stream's requests.

    A request that did not finish has an infinite latency. A lag is how late the generator sent one.
    """

    latencies_ms: array[float] = field(default_factory=lambda: array("d"))
    lags_ms: array[float] = field(default_factory=lambda: array("d"))
    outcomes: Counter[str] = field(default_factory=Counter)
    first_error: str | None = None
    seconds: float = 0.0
    cpu_share: float = 0.0


def arrival_times(stream: Stream, seconds: float, seed: Sequence[int]) -> Array:
    """Return when each request is due, in seconds from the start."""
    assert stream.rate
    if stream.arrivals == "fixed":
        return np.arange(math.ceil(round(seconds * stream.rate, 6))) / stream.rate
    chance = np.random.default_rng(seed)
    return np.sort(chance.uniform(0, seconds, chance.poisson(seconds * stream.rate)))


class Driver:
    """Sends one stream's requests. ``on_count`` is told how many have ended so far."""

    def __init__(
        self, model: InternalModel, inputs: Sequence[Array], on_count: Callable[[int], None]
    ) -> None:
        self._model, self._inputs, self._on_count = model, inputs, on_count
        self._tally = Tally()
        self._changed = threading.Condition()
        self._open = 0
        self._last_end = 0.0

    def run(
        self,
        stream: Stream,
        seconds: float,
        seed: Sequence[int],
        ready: Callable[[], float],
        cancel_all: Callable[[], None],
    ) -> Tally:
        """Send requests for so many seconds, and return their tally.

        ``ready`` is called once nothing is left to prepare, and gives the time to start at.
        ``cancel_all`` is called if requests are still open ``GRACE_S`` after the end.
        """
        times = None if stream.arrivals == "closed" else arrival_times(stream, seconds, seed)
        start = ready()
        time.sleep(max(start - time.monotonic(), 0))
        cpu_before = time.process_time()
        if times is None:
            self._keep_open(stream.concurrency or 1, start + seconds)
        else:
            self._follow(times, start, start + seconds)
        if not self._wait_for_all(start + seconds + GRACE_S):
            cancel_all()
            self._wait_for_all(time.monotonic() + GRACE_S)
        self._tally.seconds = max(self._last_end - start, seconds)
        self._tally.cpu_share = (time.process_time() - cpu_before) / self._tally.seconds
        return self._tally

    def _follow(self, times: Array, start: float, end: float) -> None:
        """Send each request when it is due. Its latency counts from then, however late it is."""
        last: PendingRequest | None = None
        for number, due in enumerate(start + float(offset) for offset in times):
            if last is not None and self._model.notimode:
                last.wait(due - time.monotonic())
            if (early_s := due - time.monotonic()) > 0:
                time.sleep(early_s)
            elif due - early_s > end + _CATCH_UP_S:
                self._give_up(len(times) - number)
                return
            self._tally.lags_ms.append((time.monotonic() - due) * 1000)
            last = self._model.prepare(*self._inputs)
            last.start()
            self._count_open(+1)
            last.on_done(partial(self._on_done, due))

    def _on_done(self, due: float, request: PendingRequest) -> None:
        self._record(due, request)
        self._count_open(-1)

    def _keep_open(self, concurrency: int, end: float) -> None:
        """Keep so many requests open until ``end``, each from a thread of its own."""
        self._count_open(concurrency)
        for _ in range(concurrency):
            threading.Thread(target=self._loop, args=(end,), daemon=True).start()

    def _loop(self, end: float) -> None:
        while (began := time.monotonic()) < end and len(self._tally.latencies_ms) < MAX_ARRIVALS:
            try:
                request = self._model.prepare(*self._inputs)
            except UnavailableError:  # the client was closed, to end the run
                break
            request.start()
            request.wait()
            if self._record(began, request) != "finished":
                time.sleep(_AFTER_A_FAILURE_S)
        self._count_open(-1)

    def _record(self, since: float, request: PendingRequest) -> str:
        """Add an ended request to the tally, and return the name of its outcome."""
        now, tally = time.monotonic(), self._tally
        outcome = STATUS_NAMES[request.outcome] if request.was_sent else "unsent"
        with self._changed:
            self._last_end = now
            tally.latencies_ms.append((now - since) * 1000 if outcome == "finished" else math.inf)
            tally.outcomes[outcome] += 1
            if outcome not in ("finished", "cancelled"):
                tally.first_error = tally.first_error or str(request.value)
            self._on_count(len(tally.latencies_ms))
        return outcome

    def _give_up(self, count: int) -> None:
        """Count requests as unsent, since the generator fell too far behind to send them."""
        with self._changed:
            self._tally.latencies_ms.extend([math.inf] * count)
            self._tally.outcomes["unsent"] += count

    def _count_open(self, change: int) -> None:
        with self._changed:
            self._open += change
            self._changed.notify()

    def _wait_for_all(self, until: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._open, until - time.monotonic())
