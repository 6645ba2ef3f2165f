"""Times a file on the compute core, on its engine's device, and on that engine in this process."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median

import trilane
from benchmarks.support.harness import shuffled, table, timed_ms, yes_or_no
from benchmarks.support.rivals import engine_for, is_tflite
from benchmarks.support.windows import pinned, rounds
from benchmarks.zoo.files import File
from trilane.cli.inputs import random_inputs

_BARE, _CORE = "bare", "core"
_MEAN_TARGET, _AUTO_TARGET = 1.0, 1.15


@dataclass(frozen=True)
class Comparison:
    name: str
    engine: str
    """The device that runs the file's format."""
    chosen: str
    """The device that ``auto`` chose."""
    times_ms: Mapping[str, Sequence[float]]
    """Each contender's time for the same requests, in the same order."""

    def ratio(self, one: str, other: str) -> float:
        return median(a / b for a, b in zip(self.times_ms[one], self.times_ms[other], strict=True))

    @property
    def auto_against_better(self) -> float:
        return max(self.ratio(self.chosen, device) for device in (_CORE, self.engine))


def compare(file: File, client: trilane.Client, seconds: float) -> Comparison:
    """Give each request to each contender once, so that new shapes are new to all of them."""
    source = file.read()
    engine = "litert" if is_tflite(source) else "onnxruntime"
    with contextlib.ExitStack() as stack:
        load = partial(client.load, source, timeout_ms=None)
        models = [stack.enter_context(load(device=device)) for device in (_CORE, engine, "auto")]
        stack.enter_context(pinned(client.stats()["cpus"]))
        runs = {model.device: model.run for model in models} | {_BARE: engine_for(source)[1]}
        if file.requests:
            requests = file.requests()
        else:
            requests = itertools.repeat(random_inputs(models[0].inputs))
        for inputs in itertools.islice(requests, 2):
            for run in runs.values():
                run(inputs)
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _, inputs in zip(rounds(seconds), requests, strict=False):
            for name, run in shuffled(runs.items()):
                times[name].append(timed_ms(partial(run, inputs)))
        return Comparison(file.name, engine, models[-1].device, times)


def print_comparisons(comparisons: Sequence[Comparison]) -> None:
    headers = ["Model", "Bare engine, p50 ms", "Its device", "The core", "Core ÷ bare engine"]
    print("\nFiles as people have them, through `model.run`:\n")
    print(table([*headers, "`auto` takes", "÷ the better device"], map(_row, comparisons)))
    print()
    mean = geometric_mean(c.ratio(_CORE, _BARE) for c in comparisons)
    worst = max(c.auto_against_better for c in comparisons)
    for what, figure, target in (
        ("Geometric mean of the core against the bare engine", mean, _MEAN_TARGET),
        ("`auto` against the better device, at worst", worst, _AUTO_TARGET),
    ):
        print(f"- {what}: {figure:.2f}x. Target: {target}x. Met: {yes_or_no(figure <= target)}.")


def _row(c: Comparison) -> list[str]:
    times = (f"{median(c.times_ms[name]):.1f}" for name in (_BARE, c.engine, _CORE))
    ratio = f"{c.ratio(_CORE, _BARE):.2f}x"
    return [c.name, *times, ratio, f"`{c.chosen}`", f"{c.auto_against_better:.2f}x"]
