"""``trilane demo``: what preemption and helpers do for an urgent request, on this machine."""

from __future__ import annotations

import argparse
import contextlib
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn

from trilane.cli.flood import Flood
from trilane.cli.inputs import given_or_random
from trilane.cli.render.progress import progress_bar
from trilane.cli.render.tables import print_json, print_section
from trilane.cli.render.text import note
from trilane.cli.rival import onnxruntime_run, wait_until_threads_rest
from trilane.clients.sync.client import Client, Model, embedded
from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import Priority
from trilane.runtime.errors import InvalidArgumentError, RequestTimeoutError
from trilane.runtime.tensors import Array
from trilane.scheduler.host.cpus import choose_cores

_MAX_CORES = 4
_ROUNDS = 6
_MEAN_GAP_S = 0.025
_LONGEST_WAIT_MS = 4000
_HEADLINE, _ENGINE = "preempting", "onnxruntime"


@dataclass
class _Case:
    """One scene to measure: an urgent run, and what surrounds each window of such runs."""

    key: str
    title: str
    run: Callable[[], object]
    setting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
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
    note(f"Starting a private daemon on {cores} core{'s' if cores > 1 else ''}.")
    with embedded(name="trilane demo", cores=cores) as client:
        cases = list(_cases(client, arguments.urgent, arguments.background, cores))
        _measure(cases, arguments.seconds)
        preemptions = client.stats()["totals"]["preemptions"]
    if arguments.json:
        summaries = {case.key: case.summary() for case in cases}
        print_json({"cores": cores, "preemptions": preemptions, **summaries})
    else:
        _report(cases, preemptions)
    return 0


def _cases(
    client: Client, urgent_file: str | None, background_file: str | None, cores: int
) -> Iterator[_Case]:
    from trilane.cli import architectures  # imports onnx, which takes a second

    seeded = "with seeded random weights, which cost what trained ones do"
    note(f"Urgent model: {urgent_file or f'ResNet-18 on a 224x224 picture, {seeded}'}.")
    source = urgent_file or architectures.resnet18()
    load = partial(client.load, source, timeout_ms=_LONGEST_WAIT_MS)
    urgent, capped = load(priority="high"), load(warm=["mid", "high"], max_cores=1)
    note(f"Background model: {background_file or f'ResNet-50 on two 224x224 pictures, {seeded}'}.")
    background = client.load(
        background_file or architectures.resnet50(batch=2), warm=["low", "mid"]
    )
    inputs = _inputs(urgent, urgent_file)
    run, run_capped = partial(urgent.run, inputs), partial(capped.run, inputs)
    flood = partial(Flood, background, _inputs(background, background_file), depth=cores)
    yield _Case("alone", "alone, on every core", run)
    yield _Case(_HEADLINE, "preempting background work", run, partial(flood, Priority.LOW))
    yield _Case("one_core", "alone, on one core", partial(run_capped, priority=Priority.HIGH))
    # One background request a core leaves the queue empty, so an urgent request of the same
    # priority is first in line: the best that a server with only a priority queue can do.
    title = "first in the queue behind background work"
    yield _Case("queued", title, run_capped, partial(flood, Priority.MID))
    if rival := onnxruntime_run(source, inputs, cores):
        title = "in onnxruntime, alone on as many cores"
        yield _Case(_ENGINE, title, rival, _leaving_no_thread_spinning)


def _inputs(model: Model, file: str | None) -> dict[str, Array]:
    names = (spec.name for spec in model.inputs)
    return dict(zip(names, given_or_random(model, {}, file), strict=True))


@contextlib.contextmanager
def _leaving_no_thread_spinning() -> Iterator[None]:
    yield
    wait_until_threads_rest()


def _measure(cases: list[_Case], seconds: float) -> None:
    """Measure the cases in turns, so that changes in the machine's speed affect them all alike."""
    window_s = seconds / _ROUNDS / len(cases)
    end = time.monotonic() + seconds
    columns = SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with progress_bar(*columns) as progress:
        task = progress.add_task("", total=_ROUNDS * len(cases))
        for turn in range(1, _ROUNDS + 1):
            if progress.disable:
                note(f"Measuring, round {turn} of at most {_ROUNDS}.")
            for case in random.sample(cases, len(cases)):
                progress.update(task, description=case.title, refresh=True)
                with case.setting():
                    _sample(case, window_s)
                progress.advance(task)
            if time.monotonic() > end:
                break


def _sample(case: _Case, window_s: float) -> None:
    """Time urgent requests at random intervals, for ``window_s`` seconds and at least once."""
    end = time.monotonic() + window_s
    while True:
        time.sleep(random.uniform(0.5, 1.5) * _MEAN_GAP_S)
        started = time.perf_counter()
        try:
            case.run()
            case.latencies_ms.append((time.perf_counter() - started) * 1000)
        except RequestTimeoutError:
            case.latencies_ms.append(_LONGEST_WAIT_MS)
            case.timeouts += 1
        if time.monotonic() >= end:
            return


def _report(cases: list[_Case], preemptions: int) -> None:
    summaries = {case.key: case.summary() for case in cases}
    p50_ms = {key: summary["p50_ms"] for key, summary in summaries.items()}
    rows = [
        [
            case.title,
            *(f"{summaries[case.key][key]:.1f}" for key in ("p50_ms", "p90_ms", "max_ms")),
            f"{p50_ms[case.key] / p50_ms['alone']:.2f}x",
            summaries[case.key]["samples"],
        ]
        for case in cases
    ]
    headers = ["An urgent request, in ms", "p50", "p90", "max", "vs alone", "runs"]
    print_section(headers, rows, labels=1)
    print(f"\nBackground work was suspended {preemptions} times to make way for it.")
    if _ENGINE in p50_ms:
        ratio = p50_ms[_HEADLINE] / p50_ms[_ENGINE]
        print(f"With every core busy, it took {ratio:.2f}x the time of onnxruntime on idle cores.")
    if timeouts := sum(case.timeouts for case in cases):
        print(f"{timeouts} requests were given up at {_LONGEST_WAIT_MS} ms, and count as that.")
