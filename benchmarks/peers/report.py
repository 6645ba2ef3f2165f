"""The comparison's tables and its plot."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from benchmarks.peers.cost import Throughput, Times
from benchmarks.peers.flood import Outcome
from benchmarks.peers.sides import Gateway, GatewayOverGrpc, Triton, TritonOverGrpc
from benchmarks.support.harness import p50, p99, table, yes_or_no

_LABELS = {
    "echo": "A bare pyzmq echo between two processes",
    "Trilane": "Trilane, `run`",
    "request": "Trilane, `request.run`",
    "job": "Trilane, `submit().result()`",
    "interrupt": "Trilane on one core, `run`",
    "polling": "Trilane on one core, `run` POLLING from the other",
    "burst interrupt": "Trilane, `burst.run`",
    "burst polling": "Trilane, `burst.run` POLLING",
    "buffers": "Trilane, in buffers",
    "shared": "Triton, in shared memory",
}
_PLOTTED = {name: name for name in ("Triton", "mosec", "Trilane")} | {
    Gateway.name: "Trilane, over HTTP",
    "echo": "bare ZeroMQ echo",
    "burst polling": "Trilane, burst",
}


def best(times: Times) -> Times:
    """Return each contender's times in its configuration with the lowest median."""
    ranked = sorted(times.items(), key=lambda item: -p50(item[1]))
    return dict(
        sorted(
            {name.partition("/")[0]: ms for name, ms in ranked}.items(),
            key=lambda item: p50(item[1]),
        )
    )


def round_trips(title: str, times: Times, yardstick: str) -> str:
    rows = (
        [
            _LABELS.get(name, name),
            f"{p50(ms) * 1000:.0f}",
            f"{p99(ms) * 1000:.0f}",
            f"{p50(ms) / p50(times[yardstick]):.2f}x",
        ]
        for name, ms in times.items()
    )
    return table([title, "p50 µs", "p99 µs", f"p50 ÷ {yardstick}"], rows)


def outside(times: Times) -> str:
    rows = []
    for what, *names in (
        ("Identity", "identity 16 B", "identity 60 MB"),
        (
            "Identity, against a small request that computes for 10 ms",
            "after work",
            "identity 60 MB",
        ),
        ("A model that reads only four elements", "first 16 B", "first 60 MB"),
    ):
        small, large = (p50(times[name]) * 1000 for name in names)
        rows.append([what, f"{small:.0f}", f"{large:.0f}", f"{large / small:.2f}x"])
    return table(["Time outside the model, in buffers", "16 B, µs", "60 MB, µs", "Ratio"], rows)


def rates(throughputs: Mapping[str, Throughput]) -> str:
    headers = ["Server", "Tiny requests a second", "Client processes"]
    headers += ["CPU for each, µs: client", "Broker or HTTP server", "Workers"]
    rows = ([name, *(f"{value:,.0f}" for value in its)] for name, its in throughputs.items())
    return table(headers, rows)


def under_flood(outcomes: Mapping[str, Outcome]) -> str:
    """The background's rate follows the host's speed, and its CPU time does not."""
    cpus = len(os.sched_getaffinity(0))
    rows = (
        [
            name,
            len(o.latencies_ms),
            f"{p50(o.latencies_ms):.1f}",
            f"{p99(o.latencies_ms):.1f}",
            f"{o.background_done / o.seconds:.1f}",
            f"{o.background_cpu_s / o.seconds:.2f}",
            f"{o.background_cpu_s / (cpus * o.seconds - o.urgent_cpu_s):.1%}",
        ]
        for name, o in outcomes.items()
    )
    headers = ["Urgent request", "Samples", "p50 ms", "p99 ms", "Background: requests a second"]
    return table([*headers, "CPU seconds a second", "Share of the CPU that urgent work left"], rows)


def against_mosec(tiny: Times, throughputs: Mapping[str, Throughput]) -> str:
    rows = []
    if "mosec" in throughputs:
        ratio = throughputs["Trilane"].per_second / throughputs["mosec"].per_second
        what = "Tiny requests a second, from blocking clients"
        rows.append([what, f"{ratio:.2f}x", "At least 3x", yes_or_no(ratio >= 3)])
    if "mosec" in tiny:
        ratio = p50(tiny["job"]) / p50(tiny["mosec"])
        what = "The p50 of `submit().result()`, against its round trip"
        rows.append([what, f"{ratio:.2f}x", "At most 1x", yes_or_no(ratio <= 1)])
    return table(["Trilane ÷ mosec", "Ratio", "Target", "Met"], rows) if rows else ""


def against_triton(times_by_size: Mapping[str, Times]) -> str:
    rows = []
    for (size, times), target in zip(times_by_size.items(), (1.2, 1.0), strict=True):
        medians = {name: p50(ms) * 1000 for name, ms in best(times).items()}
        for gateway, triton in (Gateway, Triton), (GatewayOverGrpc, TritonOverGrpc):
            ours, theirs = medians[gateway.name], medians.get(triton.name)
            figures = ["-"] * 4
            if theirs:
                ratio, met = f"{ours / theirs:.2f}x", yes_or_no(ours / theirs <= target)
                figures = [f"{theirs:.0f}", ratio, f"At most {target}x", met]
            rows.append([f"{size} each way, over {gateway.transport}", f"{ours:.0f}", *figures])
    headers = ["With the same `tritonclient`", "The gateway, p50 µs", "Triton, p50 µs"]
    return table([*headers, "Ratio", "Target", "Met"], rows)


def plot(outcomes: Mapping[str, Outcome], tiny: Times, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, ScalarFormatter

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    for name, outcome in outcomes.items():
        ms = np.sort(outcome.latencies_ms)
        style = {"color": "black", "linewidth": 2, "linestyle": ":" if "idle" in name else "-"}
        left.loglog(
            ms,
            100 * (1 - np.arange(len(ms)) / len(ms)),
            label=name,
            **(style if "Trilane" in name else {}),
        )
    left.set(xlabel="ms", ylabel="% of requests that take longer", ylim=(0.3, 120))
    left.set_title("A 7 ms request while 100 ms requests fill every core")
    left.set_xticks([5, 10, 20, 50, 100])
    for axis in (left.xaxis, left.yaxis):
        axis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    left.grid(alpha=0.3)
    figure.legend(fontsize=9, loc="outside lower left", ncols=3, frameon=False)
    names = [name for name in reversed(tiny) if name in _PLOTTED]
    labels = [_PLOTTED[name] for name in names]
    colours = ["black" if "Trilane" in label else "darkgrey" for label in labels]
    right.bar_label(
        right.barh(labels, [p50(tiny[name]) * 1000 for name in names], color=colours),
        fmt="%.0f",
        padding=3,
    )
    right.set(xlabel="median µs", title="A tiny request's round trip", xmargin=0.2)
    figure.savefig(path, dpi=90)
