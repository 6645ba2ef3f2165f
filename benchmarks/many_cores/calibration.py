"""Fits the costs to some scenes on a real daemon, and checks them on others."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from benchmarks.many_cores import real
from benchmarks.many_cores.scenes import Costs, Figures, Scene
from benchmarks.many_cores.simulation import Simulation
from benchmarks.many_cores.wishes import wish_of
from benchmarks.support.harness import p50, shuffled, table
from trilane.cli import architectures

Measured = Mapping[Scene, Figures]

_WAYS = {"run": Scene(clients=real.MOST_CLIENTS), "map": Scene(clients=1, way="map")}
_BACK_TO_BACK, _AFTER_A_PAUSE = Scene(urgent="tiny", urgent_gap_s=0), Scene(urgent="tiny")
_RESNET = Scene(urgent="resnet on one core"), Scene(urgent="resnet")
_FITTED = {
    _WAYS["run"]: "Tiny requests, singly",
    _WAYS["map"]: "Tiny requests, through `map`",
    _BACK_TO_BACK: "Tiny HIGH requests, back to back",
    _AFTER_A_PAUSE: "Tiny HIGH requests with pauses",
}
_CHECKED = {
    Scene(0.001, real.MOST_CLIENTS): "1 ms, singly",
    Scene(0.001, 1, "map"): "1 ms, through `map`",
    Scene(0.01, real.MOST_CLIENTS): "10 ms, singly",
    Scene(0.001, real.MOST_CLIENTS, urgent="tiny"): "1 ms, singly, and tiny HIGH requests",
    Scene(0, 1, "map", urgent="tiny"): "Tiny through `map`, and tiny HIGH requests",
    Scene(0.01, real.MOST_CLIENTS, urgent="resnet", urgent_gap_s=0.02): "10 ms, and HIGH ResNet-18",
}
_WINDOW_S = 0.2
_WAKE_UPS = 4
"""In a lone request: the broker's two, the worker's and the client's."""


def measure(rounds: int) -> Measured:
    measured: dict[Scene, Figures] = defaultdict(Figures)
    with real.start_daemon() as daemon, contextlib.ExitStack() as stack:
        stage = real.RealDaemon(daemon, stack)
        for turn in range(1 + rounds):
            for scene in shuffled([*_FITTED, *_CHECKED, *_RESNET]):
                figures = stage.play(scene, _WINDOW_S if turn else _WINDOW_S / 4)
                measured[scene].add(figures if turn else Figures())
    return measured


def fit(measured: Measured) -> Costs:
    """Find the costs. The packets that a request takes depend on them, so this goes round twice."""
    ways = {way: measured[scene] for way, scene in _WAYS.items()}
    one_core_s, two_cores_s = (p50(measured[scene].latencies_s) for scene in _RESNET)
    costs = Costs(
        {way: figures.for_each(figures.clients_s) for way, figures in ways.items()},
        {way: figures.for_each(figures.workers_s) for way, figures in ways.items()},
        real.signal_s(),
        one_core_s,
        one_core_s / two_cores_s,
        wish_of(architectures.resnet18()),
    )
    for _ in range(2):
        played = [_simulate(scene, costs) for scene in _WAYS.values()]
        counts = [[figures.for_each(figures.packets), 1] for figures in played]
        io_s = [
            its.for_each(its.broker_s) - figures.for_each(figures.dispatcher_s)
            for its, figures in zip(ways.values(), played, strict=True)
        ]
        packet_s, request_s = np.maximum(np.linalg.solve(counts, io_s), 0).tolist()
        costs = replace(costs, packet_s=packet_s, request_s=request_s)
    costs = replace(costs, wake_s=_unexplained_s(_BACK_TO_BACK, measured, costs) / _WAKE_UPS)
    return replace(costs, cold_s=_unexplained_s(_AFTER_A_PAUSE, measured, costs))


def _simulate(scene: Scene, costs: Costs) -> Figures:
    return Simulation(real.CORES, costs).play(scene, 3 * _WINDOW_S if scene.urgent else _WINDOW_S)


def _unexplained_s(scene: Scene, measured: Measured, costs: Costs) -> float:
    return max(p50(measured[scene].latencies_s) - p50(_simulate(scene, costs).latencies_s), 0)


def describe(costs: Costs) -> str:
    us = {
        "The broker: a packet, read or written": costs.packet_s,
        "The broker: checking, counting and answering a request": costs.request_s,
        "The broker: a signal, or pinning a worker": costs.signal_s,
        "A client: a request, singly": costs.client_s["run"],
        "A client: a request of a `map`": costs.client_s["map"],
        "A worker: a tiny request, singly": costs.worker_s["run"],
        "A worker: a tiny request of a `map`": costs.worker_s["map"],
        "Waking a process": costs.wake_s,
        "Cold caches, for a request after a pause": costs.cold_s,
        "ResNet-18 on one core": costs.resnet_s,
        "ResNet-18 on two": costs.resnet_s / costs.resnet_gain,
    }
    return table(["Measured cost", "µs"], ([what, f"{s * 1e6:,.0f}"] for what, s in us.items()))


def validate(measured: Measured, costs: Costs) -> str:
    rows = []
    for scene, title in (_FITTED | _CHECKED).items():
        sides = (dict(_figures(f)) for f in (measured[scene], _simulate(scene, costs)))
        its, simulated = sides
        for name, value in its.items():
            error = f"{simulated[name] / value - 1:+.0%}"
            used = "fitted" if scene in _FITTED else "check"
            rows.append([title, used, name, f"{value:,.0f}", f"{simulated[name]:,.0f}", error])
    return table(["On two cores", "Use", "Figure", "Real", "Simulated", "Error"], rows)


def _figures(figures: Figures) -> Iterator[tuple[str, float]]:
    if figures.low_done:
        yield "Requests a second", figures.per_second
    if figures.latencies_s:
        yield "HIGH's p50, µs", p50(figures.latencies_s) * 1e6
    else:
        yield "The broker's µs for each", figures.for_each(figures.broker_s) * 1e6
