"""What a worker and a helper weigh on a real daemon, and how many of them a simulated one has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import mean

import psutil

from benchmarks.many_cores.scenes import Costs, Scene
from benchmarks.many_cores.simulation import Simulation
from benchmarks.support.harness import table
from benchmarks.support.residency import MB, pss_mb
from tests.support.daemon import Daemon
from trilane import Priority
from trilane.cli import architectures
from trilane.cli.inputs import random_inputs

_RUNS = 20
_LATER_S = 120


@dataclass(frozen=True)
class Sizes:
    """The MB of a real daemon with ResNet-18. A worker's and a helper's are private memory."""

    rest_when_blank: float
    """The PSS of the daemon, less the private memory of its workers."""
    rest_when_warm: float
    blank_worker: float
    warm_worker: float
    helper: float


def _weigh(daemon: Daemon, lane: str | None = None) -> tuple[list[float], int]:
    """Return the private MB of each worker, and how many threads they have."""
    rows = daemon.settled()["workers"]
    workers = [psutil.Process(row["pid"]) for row in rows if lane in (None, row["priority"])]
    sizes = [worker.memory_full_info().uss / MB for worker in workers]
    return sizes, sum(worker.num_threads() for worker in workers)


def _measure() -> Sizes:
    """Weigh the HIGH workers after runs without helpers, and again after runs with them."""
    source = architectures.resnet18()
    with Daemon(cores=2) as daemon:
        blank, _ = _weigh(daemon)
        rest_when_blank, client = pss_mb(daemon) - sum(blank), daemon.connect(priority="high")
        capped = [client.load(source, max_cores=1) for _ in range(2)]
        inputs = random_inputs(capped[0].inputs)
        for job in [model.submit(inputs) for model in capped * 3]:
            job.result()
        warm, threads = _weigh(daemon, "high")
        rest_when_warm = pss_mb(daemon) - sum(_weigh(daemon)[0])
        uncapped = client.load(source)
        for _ in range(_RUNS):
            uncapped.run(inputs)
        helped, more_threads = _weigh(daemon, "high")
    if more_threads == threads:
        raise RuntimeError("ResNet-18 got no helper. Are the cores busy with other programs?")
    helper = max(sum(helped) - sum(warm), 0) / (more_threads - threads)
    return Sizes(rest_when_blank, rest_when_warm, mean(blank), mean(warm), helper)


def _stages(simulation: Simulation) -> Iterator[str]:
    costs, cores = simulation.costs, simulation.cores
    yield "Started"
    simulation.warm(Priority.HIGH, costs.resnet_wish)
    yield "Warm at HIGH"
    simulation.play(Scene(urgent="resnet"), 0.1)
    yield "After lone HIGH requests"
    simulation.play(
        Scene(
            costs.resnet_s, 2 * cores, wish=costs.resnet_wish, urgent="resnet", urgent_gap_s=0.05
        ),
        0.2,
    )
    yield "Under a full LOW load too"
    simulation.clock.advance(_LATER_S)
    yield f"{_LATER_S} s after that load"


def report(sizes: Sequence[int], costs: Costs) -> str:
    resnet = _measure()
    rows: dict[str, list[str]] = {}
    for cores in sizes:
        simulation = Simulation(cores, costs)
        for stage in _stages(simulation):
            workers = simulation.broker.workers.by_id.values()
            warm, helpers = sum(w.is_warm for w in workers), sum(w.helper_threads for w in workers)
            mb = resnet.rest_when_warm if warm else resnet.rest_when_blank
            mb += warm * resnet.warm_worker + (len(workers) - warm) * resnet.blank_worker
            mb += helpers * resnet.helper
            rows.setdefault(stage, [stage]).append(f"{len(workers)} / {helpers} / {mb:,.0f}")
    caption = (
        f"Measured private memory: {resnet.blank_worker:.1f} MB for a blank worker, "
        f"{resnet.warm_worker:.1f} for one that has run ResNet-18, and {resnet.helper:.2f} for a "
        f"helper. The rest of the daemon has {resnet.rest_when_blank:.0f} MB, and "
        f"{resnet.rest_when_warm:.0f} with that model."
    )
    headers = ["Workers / helpers / MB", *(f"{cores} cores" for cores in sizes)]
    return f"{caption}\n\n{table(headers, rows.values())}"
