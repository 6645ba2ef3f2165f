"""Times the steps of one run."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from trilane.runtime.reports import Timing
from trilane.runtime.tensors import Array
from trilane.workers.compute.executor.runner import Runner
from trilane.workers.compute.executor.schedule import BoundStep, Schedule


def time_steps(
    runner: Runner, inputs: Sequence[Array], checkpoint: Callable[[], None]
) -> list[Timing]:
    """Run a model once, a step at a time, and report each step's time and bytes."""
    spans: list[tuple[BoundStep, float, float]] = []

    def run_step_by_step(schedule: Schedule, checkpoint: Callable[[], None]) -> None:
        actions = [schedule.action(index, index) for index in range(len(schedule.steps))]
        for bound, action in zip(schedule.steps, actions, strict=True):
            started = time.perf_counter()
            action(checkpoint)
            spans.append((bound, started, time.perf_counter()))
        checkpoint()

    runner.run(inputs, checkpoint, run_step_by_step)
    timings, origin = [], spans[0][1] if spans else 0
    for (step, arrays), started, ended in spans:
        sizes = [0 if array is None else array.nbytes for array in arrays]
        written, read = sizes[: len(step.outputs)], sizes[len(step.outputs) :]
        weights = (n for slot, n in zip(step.inputs, read, strict=True) if slot in runner.constants)
        times_ms = (started - origin) * 1000, (ended - started) * 1000
        counts = sum(read), sum(written), sum(weights)
        timings.append(Timing(step.op.name, step.sources, *times_ms, *counts))
    return timings
