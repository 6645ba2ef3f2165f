"""What one request costs on an idle server, and how many fit in a second."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection

import numpy as np

import trilane
from benchmarks.peers.sides import TINY, Call, Side, Trilane, Triton
from benchmarks.peers.work import compute, rounds_for
from benchmarks.support.harness import Helper, alternate, bare_echo, p50
from trilane.runtime.tensors import Array

Times = dict[str, list[float]]
"""Milliseconds, by contender. A peer's name is followed by a slash and its configuration."""

PICTURE = np.random.default_rng(0).random(224 * 224 * 3, np.float32)
HUGE = 15_000_000
CLIENT_COUNTS = (2, 4, 8)
_WINDOW_S = 0.3


def _identities(sides: Sequence[Side], x: Array) -> dict[str, Callable[[], object]]:
    """Return a call of each identity model, except those that batch and so delay a lone call."""
    contenders: dict[str, Callable[[], object]] = {}
    for side in sides:
        for route in side.identities[:2]:
            call = side.call(route)
            assert np.array_equal(call(x), x)
            contenders[f"{side.name}/{route}"] = partial(call, x)
    return contenders


def _request(client: trilane.Client, name: str, x: Array, size: int) -> trilane.Request:
    source, target = client.buffer(x.shape, x.dtype), client.buffer(size, x.dtype)
    source.array[:] = x
    request = client.model(name).request([source], [target])
    assert np.array_equal(request.run()[0], [compute(int(x[0]))] if name == "work" else x[:size])
    return request


def tiny(sides: Sequence[Side], ours: Trilane, one_core: Trilane, rounds: int) -> Times:
    """Time the round trip of 16 bytes. A burst holds a core, so it is open only in its turn."""
    model, apart = (side.client().model("identity") for side in (ours, one_core))
    buffers = [[ours.client().buffer(4, np.float32)] for _ in range(2)]
    times: Times = defaultdict(list)
    with bare_echo() as echo:
        contenders = _identities(sides, TINY) | {
            "echo": echo,
            "request": _request(ours.client(), "identity", TINY, 4).run,
            "job": lambda: model.submit(TINY).result(),
            "interrupt": partial(apart.run, TINY, notimode="interrupt"),
            "polling": partial(apart.run, TINY, notimode="polling"),
        }
        for _ in range(rounds):
            for name, window in alternate(contenders, 1, 300).items():
                times[name] += window
            for mode in ("interrupt", "polling"):
                with model.burst(*buffers, notimode=mode) as burst:
                    times[f"burst {mode}"] += alternate({mode: partial(burst.run, TINY)}, 1, 3000)[
                        mode
                    ]
    return times


def picture(sides: Sequence[Side], ours: Trilane, rounds: int) -> Times:
    contenders = _identities(sides, PICTURE)
    contenders["buffers"] = _request(ours.client(), "identity", PICTURE, PICTURE.size).run
    with contextlib.ExitStack() as stack:
        for side in sides:
            for route in side.identities[:2] if type(side) is Triton else ():
                contenders[f"shared/{route}"] = stack.enter_context(
                    side.in_shared_memory(route, PICTURE)
                )
        return alternate(contenders, rounds, 40)


def outside_the_model(ours: Trilane, rounds: int) -> Times:
    """Measure a request's time less its ``run_ms``, with the tensors in buffers."""
    huge, client = np.ones(HUGE, np.float32), ours.client()
    requests = {
        "identity 16 B": _request(client, "identity", TINY, 4),
        "identity 60 MB": _request(client, "identity", huge, HUGE),
        "after work": _request(client, "work", np.float32([rounds_for(10)]), 1),
        "first 16 B": _request(client, "first", TINY, 4),
        "first 60 MB": _request(client, "first", huge, 4),
    }
    times: Times = defaultdict(list)
    for _ in range(rounds):
        for name, request in requests.items():
            results = [request.run() for _ in range(11)][1:]
            times[name] += [result.total_ms - result.run_ms for result in results]
    return times


def most_per_second(sides: Sequence[Side], rounds: int) -> dict[str, float]:
    """Return each side's best median rate, over several numbers of blocking client processes."""
    rates = defaultdict(list)
    with contextlib.ExitStack() as stack:
        helpers = [stack.enter_context(Helper(_hammer)) for _ in range(max(CLIENT_COUNTS))]
        cases = [
            (side, route, n) for side in sides for route in side.identities for n in CLIENT_COUNTS
        ]
        for turn in range(1 + rounds):
            for side, route, count in cases:
                start = time.monotonic() + 0.02
                for helper in helpers[:count]:
                    helper.send((side, route, start))
                done = sum(helper.receive() for helper in helpers[:count])
                if turn:
                    rates[side.name, route, count].append(done / _WINDOW_S)
    return {s.name: max(p50(r) for key, r in rates.items() if key[0] == s.name) for s in sides}


def _hammer(pipe: Connection) -> None:
    calls: dict[tuple[Side, str], Call] = {}
    while True:
        side, route, start = pipe.recv()
        call = calls.get((side, route)) or calls.setdefault((side, route), side.call(route))
        done = 0
        while (now := time.monotonic()) < start + _WINDOW_S:
            call(TINY)
            done += now >= start
        pipe.send(done)
