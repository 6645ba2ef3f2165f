"""Times the steps of one run."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Container, Sequence

import numpy as np

from trilane.runtime.reports import Timing
from trilane.runtime.tensors import Array
from trilane.workers.compute.executor.runner import Runner
from trilane.workers.compute.executor.schedule import BoundStep, Schedule
from trilane.workers.compute.ir.program import Step


def time_steps(
    runner: Runner, inputs: Sequence[Array], checkpoint: Callable[[], None]
) -> list[Timing]:
    """Run a model once, a step at a time, and report each step's time and bytes.

    A step in a loop is reported once, with the sums of its iterations.
    """
    firsts: dict[tuple[int, ...], tuple[Step, float]] = {}
    seconds: dict[tuple[int, ...], float] = defaultdict(float)
    counts: dict[tuple[int, ...], Array] = defaultdict(lambda: np.zeros(3, np.int64))

    def run_step_by_step(schedule: Schedule, checkpoint: Callable[[], None]) -> None:
        actions = list(map(schedule.action, range(len(schedule.steps))))
        for bound, action in zip(schedule.steps, actions, strict=True):
            started = time.perf_counter()
            action(checkpoint)
            seconds[key := bound.step.outputs] += time.perf_counter() - started
            firsts.setdefault(key, (bound.step, started))
        for bound in schedule.steps:
            counts[bound.step.outputs] += _bytes(bound, runner.constants)
        checkpoint()

    runner.run(inputs, checkpoint, run_step_by_step)
    origin = min((started for _, started in firsts.values()), default=0)
    return [
        Timing(
            step.op.name,
            step.sources,
            (started - origin) * 1000,
            seconds[key] * 1000,
            *counts[key].tolist(),
        )
        for key, (step, started) in firsts.items()
    ]


def _bytes(bound: BoundStep, constants: Container[int | None]) -> tuple[int, int, int]:
    """Count the bytes that a step reads and writes, and the weights among those that it reads."""
    step, sizes = bound.step, [0 if array is None else array.nbytes for array in bound.arrays]
    written, read = sizes[: len(step.outputs)], sizes[len(step.outputs) :]
    weights = (n for slot, n in zip(step.inputs, read, strict=True) if slot in constants)
    return sum(read), sum(written), sum(weights)
