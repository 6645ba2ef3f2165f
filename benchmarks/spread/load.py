"""Throughput while there is a request for every core."""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.spread.daemons import Pair
from benchmarks.support.arrivals import closed_loop, finished_per_s
from benchmarks.support.harness import shuffled, table, yes_or_no
from benchmarks.zoo import Case, catalogue
from trilane.cli.inputs import random_inputs

LEAST_RATIO = 0.97
_MODELS = "mobilenet_v2_224_uint8,resnet18"
_DEPTHS = 1, 4
"""Open requests for each core. With one, a core is free for a moment after every request."""
_FILLING_S, _WINDOW_S = 0.03, 0.25
_WINDOWS_A_ROUND = 2


def _rows(case: Case, daemons: Pair, rounds: int) -> Iterator[list[object]]:
    source, cores = case.read(), daemons.spread.stats()["cores"]
    with contextlib.ExitStack() as stack:
        loaded = [stack.enter_context(daemon.connect()).load(source) for daemon in daemons]
        inputs = case.inputs or random_inputs(loaded[0].inputs)
        sides = [itertools.repeat(partial(model.submit, inputs)) for model in loaded]
        for side in sides:
            closed_loop(side, 2 * cores, _WINDOW_S)
        daemons.settle()
        for depth in _DEPTHS:
            rates: list[list[float]] = [[] for _ in sides]
            for _ in range(rounds * _WINDOWS_A_ROUND):
                for side, its_rates in shuffled(zip(sides, rates, strict=True)):
                    sent = closed_loop(side, depth * cores, _WINDOW_S)
                    its_rates.append(finished_per_s(sent, _FILLING_S, _WINDOW_S).total())
            yield [case.name, depth, *_cells(*rates)]


def _cells(spread: list[float], unspread: list[float]) -> list[str]:
    """Compare the means. The margin is two standard errors, from the pairs of windows."""
    ours, control = statistics.mean(spread), statistics.mean(unspread)
    differences = [(a - b) / control for a, b in zip(spread, unspread, strict=True)]
    margin = 2 * statistics.stdev(differences) / math.sqrt(len(differences))
    ratio = f"{ours / control:.3f} ± {margin:.3f}"
    return [f"{ours:.1f}", f"{control:.1f}", ratio, yes_or_no(ours / control >= LEAST_RATIO)]


def report(daemons: Pair, rounds: int) -> str:
    headers = ["Model", "Open requests for each core", "Requests a second", "With `--no-spread`"]
    headers += ["Ratio", f"At least {LEAST_RATIO}"]
    rows = (row for case in catalogue(_MODELS) for row in _rows(case, daemons, rounds))
    return f"A full load at MID.\n\n{table(headers, rows)}"
