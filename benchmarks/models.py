"""Models through the daemon, against onnxruntime, LiteRT and OpenVINO in this process.

Each computes on one thread. `--only` takes words of the models' names, separated by commas.
"""

from __future__ import annotations

import contextlib
import os
import sys

import trilane
from benchmarks.peak import measure_peaks
from benchmarks.support.arithmetic import count_arithmetic
from benchmarks.support.harness import options, p50
from benchmarks.support.rivals import engine_of_format, openvino_run
from benchmarks.support.scorecard import OPENVINO, SMALL_MS, Score, print_scores
from benchmarks.support.windows import pinned, through_bursts, through_requests, window
from benchmarks.zoo import Case, catalogue
from tests.support.daemon import Daemon
from trilane.cli.inputs import random_inputs


def measure(
    case: Case,
    one_core: trilane.Client,
    two_cores: trilane.Client | None,
    device: str,
    seconds: int,
) -> Score | None:
    """Time one model against its rivals.

    A small model needs the second daemon, since a burst is never given a daemon's last core.
    """
    source = case.read()
    with (
        one_core.load(source, device=device, timeout_ms=None) as model,
        pinned(one_core.stats()["cpus"]),
    ):
        inputs = case.inputs or random_inputs(model.inputs)
        arithmetic = count_arithmetic(source, inputs)
        engine, run = engine_of_format(source, inputs)
        rivals = {engine: run}
        if third := openvino_run(source, inputs):
            rivals[OPENVINO] = third
        if min(p50(window(run)) for _ in range(3)) >= SMALL_MS:
            times = through_requests(model, inputs, rivals, seconds)
            return Score(case, model.device, engine, arithmetic, times)
    if two_cores is None:
        print(f"{case.name} is left out: a polling burst needs two cores.")
        return None
    with two_cores.load(source, device=device, timeout_ms=None, priority="high") as model:
        times = through_bursts(two_cores, model, inputs, rivals, seconds)
        return Score(case, model.device, engine, arithmetic, times)


def main() -> None:
    arguments, scores = options(__doc__, seconds=8, only="", device="auto"), []
    with contextlib.ExitStack() as stack:
        one_core, two_cores = stack.enter_context(Daemon(cores=1, cache_mb=0)).connect(), None
        if len(os.sched_getaffinity(0)) > 1:
            two_cores = stack.enter_context(Daemon(cores=2, cache_mb=0, spread=False)).connect()
        for case in catalogue(arguments.only):
            print(f"Measuring {case.name}", file=sys.stderr)
            try:
                if score := measure(case, one_core, two_cores, arguments.device, arguments.seconds):
                    scores.append(score)
            except trilane.NotSupportedError as error:
                print(f"{case.name} is left out: {error}")
        cores = one_core.stats()["cpus"]
    with pinned(cores):
        peaks = measure_peaks()
    print_scores(scores, peaks)


if __name__ == "__main__":
    main()
