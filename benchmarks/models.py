"""Models through the daemon, against onnxruntime, LiteRT and OpenVINO in this process.

Each computes on one thread. `--only` takes words of the models' names, separated by commas.
`--suite` is `architectures`, or `files` for what exporters, optimisers and hubs give people, or
`all`. Making those files for the first time needs the packages of the tox environment `large`.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from functools import partial

import trilane
from benchmarks.peak import measure_peaks
from benchmarks.support.arithmetic import count_arithmetic
from benchmarks.support.devices import compare, print_comparisons
from benchmarks.support.harness import options, p50
from benchmarks.support.rivals import engine_for, openvino_run
from benchmarks.support.scorecard import OPENVINO, SMALL_MS, Score, print_scores
from benchmarks.support.windows import pinned, through_bursts, through_requests, window
from benchmarks.zoo import Case, catalogue
from benchmarks.zoo.files import files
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
        engine, run = engine_for(source)
        rivals = {engine: partial(run, inputs)}
        if third := openvino_run(source, inputs):
            rivals[OPENVINO] = third
        if min(p50(window(rivals[engine])) for _ in range(3)) >= SMALL_MS:
            times = through_requests(model, inputs, rivals, seconds)
            return Score(case, model.device, engine, arithmetic, times)
    if two_cores is None:
        print(f"{case.name} is left out: a polling burst needs two cores.")
        return None
    with two_cores.load(source, device=device, timeout_ms=None, priority="high") as model:
        times = through_bursts(two_cores, model, inputs, rivals, seconds)
        return Score(case, model.device, engine, arithmetic, times)


def report_architectures(arguments: argparse.Namespace) -> None:
    scores = []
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


def report_files(arguments: argparse.Namespace) -> None:
    comparisons = []
    for file in files(arguments.only):
        print(f"Measuring {file.name}", file=sys.stderr)
        with Daemon(cores=1, cache_mb=0) as daemon:
            try:
                comparisons.append(compare(file, daemon.connect(), arguments.seconds))
            except ModuleNotFoundError as error:
                print(f"{file.name} is left out, since its file cannot be made: {error}")
    if comparisons:
        print_comparisons(comparisons)


def main() -> None:
    arguments = options(__doc__, seconds=8, only="", device="auto", suite="all")
    suites = {"architectures": report_architectures, "files": report_files}
    if arguments.suite not in ("all", *suites):
        sys.exit(f"--suite is all, architectures or files, not {arguments.suite!r}.")
    for name, report in suites.items():
        if arguments.suite in (name, "all"):
            report(arguments)


if __name__ == "__main__":
    main()
