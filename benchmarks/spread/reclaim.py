"""A tiny HIGH request that arrives while one long request, of another process, has every core."""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from collections import defaultdict
from functools import partial
from multiprocessing.connection import Connection

import trilane
from benchmarks.spread.daemons import Pair
from benchmarks.support.harness import Helper, p50, p99, shuffled, table, timed_ms, yes_or_no
from tests.support import models
from trilane.cli import architectures
from trilane.cli.inputs import random_inputs

MOST_DELAY_MS = 0.3
_LANES = "low", "high"
_GAP_S = 0.003, 0.012
"""Between tiny requests. It is long enough for the long request to have borrowed the core again."""
_SAMPLES = 50


def _run_long_requests(address: str, pipe: Connection) -> None:
    """Run one request after another from one message to the next, and send the cores of each."""
    with trilane.connect(address, name="long") as client:
        source = architectures.resnet50(batch=2)
        model = client.load(source, device="core", warm=_LANES, timeout_ms=None)
        picture = random_inputs(model.inputs)
        pipe.send(None)
        while True:
            priority, cores = pipe.recv(), []
            pipe.send(None)
            while not pipe.poll():
                cores.append(model.run(picture, priority=priority).cores)
            pipe.recv()
            pipe.send(cores)


def report(daemons: Pair, rounds: int) -> str:
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    cores: dict[tuple[str, int], list[int]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        others = [stack.enter_context(Helper(_run_long_requests, d.address)) for d in daemons]
        clients = [stack.enter_context(daemon.connect(priority="high")) for daemon in daemons]
        calls = [partial(c.load(models.add(), device="core").run, models.X) for c in clients]
        for other, call in zip(others, calls, strict=True):
            other.receive()
            call()
        daemons.settle()
        for _ in range(rounds):
            for lane, side in shuffled(itertools.product(_LANES, range(len(daemons)))):
                others[side].ask(lane)
                for _ in range(_SAMPLES):
                    time.sleep(random.uniform(*_GAP_S))
                    times[lane, side].append(timed_ms(calls[side]))
                cores[lane, side] += others[side].ask(None)
    rows = []
    for lane in _LANES:
        spread, unspread = times[lane, 0], times[lane, 1]
        delay_ms = p50(spread) - p50(unspread)
        rows.append(
            [
                lane.upper(),
                f"{p50(cores[lane, 0]):g}",
                len(spread),
                *(f"{p50(ms):.3f} / {p99(ms):.3f}" for ms in (spread, unspread)),
                f"{delay_ms:+.3f} / {p99(spread) - p99(unspread):+.3f}",
                yes_or_no(delay_ms <= MOST_DELAY_MS),
            ]
        )
    headers = ["The long request", "Its cores", "Samples", "p50 / p99 ms", "With `--no-spread`"]
    headers += ["Difference", f"At most {MOST_DELAY_MS} ms at p50"]
    return f"A tiny HIGH request beside one long request.\n\n{table(headers, rows)}"
