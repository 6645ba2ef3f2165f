"""Times the steps of one run."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from trilane.runtime.reports import Timing
from trilane.runtime.tensors import Array
from trilane.workers.compute.executor.binding import Call, Schedule
from trilane.workers.compute.executor.runner import Runner


def time_steps(
    runner: Runner, inputs: Sequence[Array], checkpoint: Callable[[], None]
) -> list[Timing]:
    spans: list[tuple[Call, float, float]] = []

    def perform_singly(schedule: Schedule, checkpoint: Callable[[], None]) -> None:
        actions = list(map(schedule.action, range(len(schedule.calls))))
        for call, action in zip(schedule.calls, actions, strict=True):
            started = time.perf_counter()
            action(checkpoint)
            spans.append((call, started, time.perf_counter()))
        checkpoint()

    runner.run(inputs, checkpoint, perform_singly)
    timings, origin = [], spans[0][1] if spans else 0
    for (step, arrays), started, ended in spans:
        sizes = [0 if array is None else array.nbytes for array in arrays]
        written, read = sizes[: len(step.outputs)], sizes[len(step.outputs) :]
        weights = (n for slot, n in zip(step.inputs, read, strict=True) if slot in runner.constants)
        times_ms = (started - origin) * 1000, (ended - started) * 1000
        counts = sum(read), sum(written), sum(weights)
        timings.append(Timing(step.op.name, step.sources, *times_ms, *counts))
    return timings
