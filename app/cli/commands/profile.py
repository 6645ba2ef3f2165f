"""``trilane profile``: time a model by operator, by step and by node."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Sequence

from trilane.cli.connecting import one_request
from trilane.cli.render.perfetto import Trace
from trilane.cli.render.tables import print_json, print_section
from trilane.cli.render.text import note
from trilane.runtime.reports import NodeTiming, Profile, Timing
from trilane.runtime.system.shm import format_size
from trilane.runtime.text import plain

_FIGURES = ["ms", "share", "read", "written"]


def main(arguments: argparse.Namespace) -> int:
    with one_request(arguments) as (model, inputs):
        profile = model.profile(*inputs, runs=arguments.runs, timeout_ms=arguments.timeout_ms)
    if arguments.trace is not None:
        _trace(model.name, profile).save(arguments.trace)
        note(f"Wrote {arguments.trace}, which Perfetto opens.")
    if arguments.json:
        print_json(profile)
    else:
        _print_report(model.name, profile, max(arguments.top, 0) or None)
    return 0


def _trace(name: str, profile: Profile) -> Trace:
    trace = Trace(f"{name} on {profile.device}")
    for step in profile.steps:
        facts = {"nodes": step.nodes, "read": step.read_bytes, "written": step.written_bytes}
        trace.span("steps", step.operator, step.start_ms, step.time_ms, facts)
    return trace


def _print_report(name: str, profile: Profile, top: int | None) -> None:
    print(
        plain(
            f"{name} on {profile.device}: {profile.total_ms:.2f} ms in {len(profile.steps)} steps, "
        )
        + f"the median of {profile.runs} runs. Its image has {format_size(profile.image_bytes)}."
    )
    by_operator: dict[str, list[Timing]] = defaultdict(list)
    for step in profile.steps:
        by_operator[step.operator].append(step)
    operators = sorted(by_operator.items(), key=lambda item: -sum(s.time_ms for s in item[1]))
    steps = sorted(profile.steps, key=lambda step: -step.time_ms)
    nodes = sorted(profile.nodes, key=lambda node: -(node.time_ms or 0))
    _section(["operator", "steps"], [[op, len(its), *_figures(its)] for op, its in operators], top)
    step_rows = [[s.operator, _span(s.nodes), len(s.nodes), *_figures([s])] for s in steps]
    _section(["fused step", "of", "nodes"], step_rows, top)
    node_rows = [[node.name, node.fused_into, node.steps, *_figures([node])] for node in nodes]
    _section(["node", "fused into", "steps"], node_rows, top)


def _span(nodes: Sequence[str]) -> str | None:
    """Name a step's nodes by the first and the last."""
    return f"{nodes[0]} … {nodes[-1]}" if len(nodes) > 1 else next(iter(nodes), None)


def _figures(parts: Sequence[Timing | NodeTiming]) -> list[str | None]:
    """Return the cells of ``_FIGURES``, added up over some steps or nodes."""

    def total(field: str) -> float | None:
        values = [getattr(part, field) for part in parts]
        return None if None in values else sum(values)

    time_ms, share, *sizes = map(total, ("time_ms", "share", "read_bytes", "written_bytes"))
    times = [None, None] if time_ms is None else [f"{time_ms:.3f}", f"{share:.1%}"]
    return [*times, *(None if size is None else format_size(size) for size in sizes)]


def _section(headers: list[str], rows: Sequence[Sequence[object]], top: int | None) -> None:
    print_section(headers + _FIGURES, rows[:top], labels=len(headers) - 1)
    if top and len(rows) > top:
        print(f"and {len(rows) - top} more; --top 0 shows all")
