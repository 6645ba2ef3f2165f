"""Turning a backend's timings of its steps into a profile by step and by node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from trilane.runtime.reports import NodeTiming, Profile, Timing


def summarise(device: str, image_bytes: int, runs: Sequence[Sequence[Timing]]) -> Profile:
    """Make the profile of the run that took the median time."""
    median = sorted(runs, key=_time_ms)[len(runs) // 2]
    total_ms = _time_ms(median)
    steps = tuple(replace(step, share=step.time_ms / (total_ms or 1)) for step in median)
    by_node: dict[str, list[Timing]] = defaultdict(list)
    for step in steps:
        for name in step.nodes:
            by_node[name].append(step)
    nodes = tuple(_node(name, its) for name, its in by_node.items())
    return Profile(device, len(runs), total_ms, image_bytes, steps, nodes)


def _time_ms(steps: Iterable[Timing]) -> float:
    return sum(step.time_ms for step in steps)


def _node(name: str, steps: Sequence[Timing]) -> NodeTiming:
    """Add up the steps in which a node comes first. If there are none, it is fused into another."""
    led = [step for step in steps if step.nodes[0] == name]
    if not led:
        return NodeTiming(name, len(steps), None, None, None, None, steps[0].nodes[0])
    read, written = _total([s.read_bytes for s in led]), _total([s.written_bytes for s in led])
    share = sum(step.share for step in led)
    return NodeTiming(name, len(steps), _time_ms(led), share, read, written, None)


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)
