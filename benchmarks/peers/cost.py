"""What one request costs on an idle server, and how many fit in a second."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

import trilane
from benchmarks.peers.sides import TINY, Side, Trilane, Triton
from benchmarks.peers.work import compute, rounds_for
from benchmarks.support.harness import Helper, alternate, bare_echo, cpu_us, shuffled
from trilane.runtime.tensors import Array

Times = dict[str, list[float]]
"""Milliseconds, by contender. A peer's name is followed by a slash and its configuration."""

PICTURE = np.random.default_rng(0).random(224 * 224 * 3, np.float32)
HUGE = 15_000_000
CLIENT_COUNTS = (2, 4, 8)
_LEAD_S, _WINDOW_S = 0.02, 0.2
_MAP, _MAP_ITEMS = "map", 1000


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
    (y,) = request.run()
    assert y[0] == compute(int(x[0])) if name == "work" else np.array_equal(y, x[:size])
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
        bursts = {f"burst {mode}": mode for mode in ("interrupt", "polling")}
        for _ in range(rounds):
            for name in shuffled([*contenders, *bursts]):
                if name in bursts:
                    with model.burst(*buffers, notimode=bursts[name]) as burst:
                        times[name] += alternate({name: partial(burst.run, TINY)}, 1, 1500)[name]
                else:
                    times[name] += alternate({name: contenders[name]}, 1, 150)[name]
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
        return alternate(contenders, rounds, 20)


def through_tritonclient(sides: Sequence[Side], rounds: int) -> dict[str, Times]:
    """Time both round trips on each side that the same client reaches, over either transport."""
    sides = [side for side in sides if isinstance(side, Triton)]
    return {
        "16 bytes": alternate(_identities(sides, TINY), rounds, 60),
        "602 KB": alternate(_identities(sides, PICTURE), rounds, 8),
    }


def outside_the_model(ours: Trilane, rounds: int) -> Times:
    """Measure a request's time less its ``run_ms``, with the tensors in buffers."""
    huge, client = np.ones(HUGE, np.float32), ours.client()
    requests = {
        "identity 16 B": _request(client, "identity", TINY, 4),
        "identity 60 MB": _request(client, "identity", huge, HUGE),
        "after work": _request(client, "work", np.float32([rounds_for(10)]), 2),
        "first 16 B": _request(client, "first", TINY, 4),
        "first 60 MB": _request(client, "first", huge, 4),
    }
    times: Times = defaultdict(list)
    for _ in range(rounds):
        for name, request in shuffled(requests.items()):
            results = [request.run() for _ in range(11)][1:]
            times[name] += [result.total_ms - result.run_ms for result in results]
    return times


class Throughput(NamedTuple):
    """A rate, and the microseconds of CPU time that each request took."""

    per_second: float
    clients: int
    client_us: float
    front_us: float
    workers_us: float


def most_per_second(sides: Sequence[Side], rounds: int) -> dict[str, Throughput]:
    """Return each side's medians at its best number of client processes, each of which blocks.

    Trilane's ``map``, which the others' clients have no counterpart of, has an entry of its own.
    """
    cases = [
        (side.name, side, route, count)
        for side in sides
        for route, count in itertools.product(side.identities, CLIENT_COUNTS)
    ]
    cases.append((f"{sides[0].name}, through `map` of a list", sides[0], _MAP, 1))
    windows, best = defaultdict(list), dict[str, Throughput]()
    with contextlib.ExitStack() as stack:
        helpers = [stack.enter_context(Helper(_hammer)) for _ in range(max(CLIENT_COUNTS))]
        for _, side, route, count in cases:
            _window(helpers[:count], side, route, _WINDOW_S / 10)
        for _ in range(rounds):
            for name, side, route, count in shuffled(cases):
                windows[name, route, count].append(_window(helpers[:count], side, route, _WINDOW_S))
    for (name, *_), its in windows.items():
        medians = Throughput(*np.median(its, axis=0))
        best[name] = max(medians, best.get(name, medians))
    return dict(sorted(best.items(), key=lambda item: item[1], reverse=True))


def _window(helpers: Sequence[Helper], side: Side, route: str, seconds: float) -> Throughput:
    groups = side.processes()
    before = [sum(map(cpu_us, pids)) for pids in groups]
    start = time.monotonic() + _LEAD_S
    for helper in helpers:
        helper.send((side, route, start, start + seconds))
    timed, calls, client_s = np.sum([helper.receive() for helper in helpers], axis=0)
    spent = (sum(map(cpu_us, pids)) - us for pids, us in zip(groups, before, strict=True))
    shares = (us / max(calls, 1) for us in (client_s * 1e6, *spent))
    return Throughput(timed / seconds, len(helpers), *shares)


def _hammer(pipe: Connection) -> None:
    """Send the requests that ended within the window, all requests, and the CPU time for all."""
    loops: dict[tuple[Side, str], Callable[[Iterator[Array]], Iterator[object]]] = {}
    while True:
        side, route, start, end = pipe.recv()
        if (side, route) not in loops and route == _MAP:
            loops[side, route] = partial(_map_in_lists, side.client().model("identity"))
        elif (side, route) not in loops:
            loops[side, route] = partial(map, side.call(route))
        before = time.process_time()
        ends = [time.monotonic() for _ in loops[side, route](_tiny_until(end))]
        spent_s = time.process_time() - before
        pipe.send((sum(start <= moment < end for moment in ends), len(ends), spent_s))


def _map_in_lists(model: trilane.Model, items: Iterator[Array]) -> Iterator[object]:
    """``map`` keeps more requests open for a list than for a generator, which might block."""
    for item in items:
        yield from model.map([item] * _MAP_ITEMS)


def _tiny_until(end: float) -> Iterator[Array]:
    while time.monotonic() < end:
        yield TINY
