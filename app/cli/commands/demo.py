"""``trilane demo``: what preemption does for an urgent request, measured on this machine."""

from __future__ import annotations

import argparse
import contextlib
import random
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn

from trilane.cli.flood import Flood
from trilane.cli.inputs import given_or_random
from trilane.cli.render.progress import progress_bar
from trilane.cli.render.tables import print_json, print_section
from trilane.cli.render.text import note
from trilane.clients.sync.client import Client, Model, embedded
from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import Priority
from trilane.runtime.errors import InvalidArgumentError, RequestTimeoutError
from trilane.runtime.tensors import Array
from trilane.scheduler.host.cpus import choose_cores

_MAX_CORES = 4
_ROUNDS = 4
_MEAN_GAP_S = 0.025
_LONGEST_WAIT_MS = 4000


class _Work(NamedTuple):
    model: Model
    inputs: dict[str, Array]


@dataclass
class _Case:
    """One scene to measure: the urgent request's priority, and the background work's if any."""

    key: str
    title: str
    urgent: Priority
    background: Priority | None
    latencies_ms: list[float] = field(default_factory=list)
    timeouts: int = 0

    def summary(self) -> dict[str, Any]:
        p50, p90 = np.percentile(self.latencies_ms, [50, 90])
        return {
            "samples": len(self.latencies_ms),
            "p50_ms": float(p50),
            "p90_ms": float(p90),
            "max_ms": max(self.latencies_ms),
            "timeouts": self.timeouts,
        }


def main(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.seconds <= 3600:
        raise InvalidArgumentError(f"--seconds must be up to 3600, got {arguments.seconds:g}.")
    cores = min(len(choose_cores(Settings())), _MAX_CORES)
    # One background request a core leaves the queue empty, so an urgent request of the same
    # priority is first in line: the best that a server with only a priority queue can do.
    cases = [
        _Case("alone", "alone", Priority.HIGH, None),
        _Case("queued", "first in the queue behind background work", Priority.MID, Priority.MID),
        _Case("preempting", "preempting background work", Priority.HIGH, Priority.LOW),
    ]
    note(f"Starting a private daemon on {cores} core{'s' if cores > 1 else ''}.")
    with embedded(name="trilane demo", cores=cores) as client:
        urgent, background = _load_models(client, arguments.urgent, arguments.background)
        _measure(cases, urgent, background, cores, arguments.seconds)
        preemptions = client.stats()["totals"]["preemptions"]
    if arguments.json:
        summaries = {case.key: case.summary() for case in cases}
        print_json({"cores": cores, "preemptions": preemptions, **summaries})
    else:
        _report(cases, preemptions)
    return 0


def _load_models(client: Client, urgent: str | None, background: str | None) -> tuple[_Work, _Work]:
    from trilane.cli import architectures  # imports onnx, which takes a second

    seeded = "with seeded random weights, which cost what trained ones do"
    note(f"Urgent model: {urgent or f'ResNet-18 on a 112x112 picture, {seeded}'}.")
    first = client.load(urgent or architectures.resnet18(size=112), warm=["mid", "high"])
    note(f"Background model: {background or f'ResNet-50 on two 224x224 pictures, {seeded}'}.")
    second = client.load(background or architectures.resnet50(batch=2), warm=["low", "mid"])
    return _work(first, urgent), _work(second, background)


def _work(model: Model, file: str | None) -> _Work:
    names = (spec.name for spec in model.inputs)
    return _Work(model, dict(zip(names, given_or_random(model, {}, file), strict=True)))


def _measure(
    cases: list[_Case], urgent: _Work, background: _Work, cores: int, seconds: float
) -> None:
    """Measure the cases in turns, so that changes in the machine's speed affect them all alike."""
    window_s = seconds / _ROUNDS / len(cases)
    end = time.monotonic() + seconds
    columns = SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with progress_bar(*columns) as progress:
        task = progress.add_task("", total=_ROUNDS * len(cases))
        for turn in range(1, _ROUNDS + 1):
            if progress.disable:
                note(f"Measuring, round {turn} of {_ROUNDS}.")
            for case in cases:
                progress.update(task, description=case.title, refresh=True)
                with contextlib.ExitStack() as stack:
                    if case.background is not None:
                        flood = Flood(*background, case.background, cores)
                        stack.enter_context(flood)
                    _sample(case, urgent, window_s)
                progress.advance(task)
            if time.monotonic() > end:
                break


def _sample(case: _Case, urgent: _Work, window_s: float) -> None:
    """Time urgent requests at random intervals, for ``window_s`` seconds and at least once."""
    (model, inputs), end = urgent, time.monotonic() + window_s
    while True:
        time.sleep(random.uniform(0.5, 1.5) * _MEAN_GAP_S)
        try:
            result = model.run(inputs, priority=case.urgent, timeout_ms=_LONGEST_WAIT_MS)
            case.latencies_ms.append(result.total_ms)
        except RequestTimeoutError:
            case.latencies_ms.append(_LONGEST_WAIT_MS)
            case.timeouts += 1
        if time.monotonic() >= end:
            return


def _report(cases: list[_Case], preemptions: int) -> None:
    summaries = [case.summary() for case in cases]
    rows = [
        [
            case.title,
            *(f"{summary[key]:.1f}" for key in ("p50_ms", "p90_ms", "max_ms")),
            f"{summary['p50_ms'] / summaries[0]['p50_ms']:.2f}x",
            summary["samples"],
        ]
        for case, summary in zip(cases, summaries, strict=True)
    ]
    headers = ["An urgent request, in ms", "p50", "p90", "max", "vs alone", "runs"]
    print_section(headers, rows, labels=1)
    print(f"\nBackground work was suspended {preemptions} times to make way for it.")
    if timeouts := sum(case.timeouts for case in cases):
        print(f"{timeouts} requests were given up at {_LONGEST_WAIT_MS} ms, and count as that.")
