"""Installs Triton and mosec, runs them beside Trilane, and writes peers.md and peers.png.

The systems take turns in shuffled order. A run of only some --parts writes no file.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from benchmarks.peers import cost, flood, report, servers
from benchmarks.peers.flood import Setup
from benchmarks.peers.sides import Gateway, GatewayOverGrpc, Side, Trilane
from benchmarks.support.harness import machine, options
from tests.support.daemon import Daemon
from tests.support.gateway import gateway

_PARTS = "flood", "tiny", "picture", "gateway", "outside", "rates"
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


def _start_ours(stack: contextlib.ExitStack, **settings: int) -> Trilane:
    daemon = stack.enter_context(Daemon(model=_MODELS, **settings))
    return Trilane(daemon.address, pid=daemon.process.pid)


def main() -> None:
    arguments = options(
        __doc__,
        peers="triton,mosec",
        parts=",".join(_PARTS),
        venvs="~/.cache/trilane-peers",
        output="docs",
        rounds=12,
        samples=48,
    )
    rounds, parts, tables = arguments.rounds, arguments.parts.split(","), dict[str, str]()
    tiny, rates = {}, {}
    with contextlib.ExitStack() as stack:
        ours = _start_ours(stack)
        sides: list[Side] = [ours]
        over_grpc: list[Side] = []
        for name in filter(None, arguments.peers.split(",")):
            venv = servers.install(Path(arguments.venvs).expanduser(), name)
            side, *others = stack.enter_context(getattr(servers, name)(venv))
            sides.append(side)
            over_grpc += others
        front = stack.enter_context(gateway(ours.address, grpc_port=0))
        over_grpc.append(GatewayOverGrpc(front.grpc_port, ours, pid=front.pid))
        all_doors = [*sides, Gateway(front.port, ours, pid=front.pid), *over_grpc]
        if "tiny" in parts:
            one_core = _start_ours(stack, cores=1)
            tiny = report.best(cost.tiny(all_doors, ours, one_core, 2 * rounds))
            tables["tiny"] = report.round_trips("16 bytes each way", tiny, "echo")
        if "picture" in parts:
            picture = report.best(cost.picture(all_doors, ours, 2 * rounds))
            tables["picture"] = report.round_trips("602 KB each way", picture, "Trilane")
        if "gateway" in parts:
            tables["gateway"] = report.against_triton(
                cost.through_tritonclient(all_doors, 2 * rounds)
            )
        if "outside" in parts:
            tables["outside"] = report.outside(cost.outside_the_model(ours, rounds))
        if "rates" in parts:
            rates = cost.most_per_second(all_doors, rounds)
            tables["rates"] = report.rates(rates)
        if "flood" in parts:
            outcomes = flood.measure(_setups(sides), rounds, arguments.samples)
            tables["flood"] = report.under_flood(outcomes)
    sections = [
        "# Beside Triton and mosec: the figures",
        "Written by `python -m benchmarks.peers`, by the method in "
        f"[performance.md](performance.md#beside-triton-and-mosec).\n{machine()}.",
        "![Urgent latency under a flood, and a tiny request's round trip](peers.png)",
        *map(tables.get, _PARTS),
        report.against_mosec(tiny, rates),
    ]
    print(text := "\n\n".join(filter(None, sections)))
    if len(tables) == len(_PARTS):
        Path(arguments.output, "peers.md").write_text(text + "\n")
        report.plot(outcomes, tiny, Path(arguments.output, "peers.png"))


if __name__ == "__main__":
    main()
