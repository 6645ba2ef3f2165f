"""What the simulation is asked: where the broker saturates, and what HIGH's latency does then."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmarks.many_cores.scenes import Costs, Figures, Scene
from benchmarks.many_cores.simulation import Simulation
from benchmarks.support.harness import p50, p99, table

_SATURATED = 0.95
_LOADS = 0.5, 0.9, 1.5
_RESNET_GAP_S = 0.015
_WISH_AT_10_MS = 8


def _full_load(cores: int, run_s: float, way: str) -> Scene:
    """Make a scene with enough clients that they are not the limit."""
    return Scene(run_s, 2 * cores if way == "run" else min(cores // 2, 8), way)


def _busy(figures: Figures) -> float:
    return min(figures.broker_s / figures.seconds, 1)


def _loads(cores: int) -> Iterator[tuple[str, str, Scene]]:
    for name, run_s in (("Tiny", 0), ("1 ms", 0.001), ("10 ms", 0.01)):
        yield name, "Singly", _full_load(cores, run_s, "run")
        yield name, "Through `map`", _full_load(cores, run_s, "map")
    name, full = f"10 ms, up to {_WISH_AT_10_MS} cores each", _full_load(cores, 0.01, "run")
    yield name, "Singly", replace(full, wish=_WISH_AT_10_MS)
    light = replace(full, rate=cores / 0.01 / 4)
    yield name, "For a quarter of the cores", replace(light, wish=_WISH_AT_10_MS)
    yield "10 ms", "For a quarter of the cores", light


def saturation(sizes: Sequence[int], costs: Costs, seconds: float) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for cores in sizes:
        simulation = Simulation(cores, costs)
        for name, how, scene in _loads(cores):
            figures = simulation.play(scene, seconds)
            fed = figures.per_second * (scene.run_s + costs.worker_s[scene.way])
            cell = f"{figures.per_second:,.0f} / {fed:.1f} / {_busy(figures):.0%}"
            cell += f" / {figures.for_each(figures.dispatcher_s) * 1e6:.0f}"
            row = rows.setdefault((name, how), [name, how])
            row.append(f"**{cell}**" if _busy(figures) >= _SATURATED else cell)
    caption = (
        "Each cell has the requests a second, the cores that they fill, the broker's load, and the "
        "dispatcher's µs for each request. Bold means that the broker is saturated."
    )
    headers = ["Requests", "Sent", *(f"{cores} cores" for cores in sizes)]
    return f"{caption}\n\n{table(headers, rows.values())}"


def _backgrounds(simulation: Simulation, seconds: float) -> Iterator[tuple[str, Scene]]:
    full = _full_load(simulation.cores, 0.001, "run")
    most = simulation.play(full, seconds / 3).per_second
    yield "None", Scene()
    yield "50 ms, on every core", _full_load(simulation.cores, 0.05, "run")
    for load in _LOADS:
        yield f"1 ms, at {load:.0%} of the most", replace(full, rate=load * most)
    yield "Tiny, through `map`", _full_load(simulation.cores, 0, "map")


def latency(sizes: Sequence[int], costs: Costs, seconds: float) -> str:
    rows = []
    for cores in sizes:
        spread, unspread = Simulation(cores, costs), Simulation(cores, costs, spread=False)
        for name, scene in _backgrounds(spread, seconds):
            tiny = spread.play(replace(scene, urgent="tiny"), seconds)
            resnet = replace(scene, urgent="resnet", urgent_gap_s=_RESNET_GAP_S)
            alone, helped = (side.play(resnet, seconds) for side in (unspread, spread))
            ms = [[s * 1000 for s in figures.latencies_s] for figures in (tiny, alone, helped)]
            cells = f"{p50(ms[0]):.2f} / {p99(ms[0]):.2f}", f"{p50(ms[1]):.1f}", f"{p50(ms[2]):.1f}"
            rows.append([cores, name, f"{_busy(tiny):.0%}", *cells])
    headers = ["Cores", "LOW requests", "The broker's load", "Tiny HIGH: p50 / p99 ms"]
    headers += ["HIGH ResNet-18, p50 ms: no helpers", f"With up to {costs.resnet_wish} cores"]
    return table(headers, rows)
