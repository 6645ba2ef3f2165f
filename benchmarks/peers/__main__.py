"""Installs Triton and mosec, runs them beside Trilane, and writes peers.md and peers.png."""

from __future__ import annotations

import contextlib
from pathlib import Path

from benchmarks.peers import cost, flood, report, servers
from benchmarks.peers.flood import Setup
from benchmarks.peers.sides import Gateway, Side, Trilane
from benchmarks.support.harness import machine, options
from tests.support.daemon import Daemon
from tests.support.gateway import gateway

_MODELS = [
    f"{name}=benchmarks.peers.trilane_models:{name}"
    for name in ("identity", "identity_rows", "first", "work")
]


def _setups(sides: list[Side]) -> dict[str, Setup]:
    ours, setups = sides[0], {}
    setups["Trilane, idle"] = Setup(ours, "work:high", None)
    setups["Trilane, LOW flood"] = Setup(ours, "work:high", "work:low")
    for side in sides[1:]:
        if side.name == "Triton":
            setups["Triton, priority_levels"] = Setup(side, "levels:1", "levels:2")
        setups[f"{side.name}, separate workers at nice 19"] = Setup(side, "work", "niced")
    return setups


def main() -> None:
    arguments = options(
        __doc__,
        peers="triton,mosec",
        venvs="~/.cache/trilane-peers",
        output="docs",
        rounds=25,
        samples=48,
    )
    rounds, output = arguments.rounds, Path(arguments.output)
    with contextlib.ExitStack() as stack:
        ours, one_core = (
            Trilane(stack.enter_context(Daemon(model=_MODELS, **cores)).address)
            for cores in ({}, {"cores": 1})
        )
        sides: list[Side] = [ours]
        for name in filter(None, arguments.peers.split(",")):
            venv = servers.install(Path(arguments.venvs).expanduser(), name)
            sides.append(stack.enter_context(getattr(servers, name)(venv)))
        all_doors = [*sides, Gateway(stack.enter_context(gateway(ours.address)).port)]
        tiny = report.best(cost.tiny(all_doors, ours, one_core, rounds))
        picture = report.best(cost.picture(all_doors, ours, rounds))
        outside = cost.outside_the_model(ours, rounds)
        rates = cost.most_per_second(all_doors, -(-rounds // 5))
        outcomes = flood.measure(_setups(sides), rounds, arguments.samples)
    sections = [
        "# Beside Triton and mosec: the figures",
        "Written by `python -m benchmarks.peers`, by the method in "
        f"[performance.md](performance.md#beside-triton-and-mosec).\n{machine()}.",
        "![Urgent latency under a flood, and a tiny request's round trip](peers.png)",
        report.under_flood(outcomes),
        report.round_trips("16 bytes each way", tiny, "echo"),
        report.round_trips("602 KB each way", picture, "Trilane"),
        report.outside(outside),
        report.rates(rates),
    ]
    print(text := "\n\n".join(sections))
    (output / "peers.md").write_text(text + "\n")
    report.plot(outcomes, tiny, output / "peers.png")


if __name__ == "__main__":
    main()
