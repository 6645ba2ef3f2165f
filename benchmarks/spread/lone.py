"""A lone HIGH request: with helpers, under a LOW flood, without helpers, and in each engine."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import trilane
from benchmarks.spread import engines
from benchmarks.spread.daemons import Pair
from benchmarks.spread.pacing import PACINGS, PAUSE_S, Window, window
from benchmarks.support.harness import Flooder, Helper, p50, shuffled, table, yes_or_no
from benchmarks.zoo import Case, Inputs
from trilane.cli.inputs import random_inputs

IDLE, FLOODED, UNSPREAD = OURS = "Trilane, idle", "Trilane, LOW flood", "Trilane, `--no-spread`"
LEAST_GAIN, MOST_RATIO = 1.5, 0.9
_FLOOD_START_S = 0.05


@dataclass
class Tally:
    """What the windows of one model have given."""

    name: str
    windows: dict[str, list[Window]] = field(default_factory=lambda: defaultdict(list))
    cores: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    answers: set[bytes] = field(default_factory=set)

    def time_ours(self, side: str, model: trilane.Model, inputs: Inputs) -> Window:
        """Time a window. Its results are looked at afterwards, outside the time."""
        results: list[trilane.Result] = []
        times = window(lambda: results.append(model.run(inputs)))
        self.cores[side] += [result.cores for result in results]
        self.answers |= {b"".join(array.tobytes() for array in result) for result in results}
        return times

    def ms(self, side: str, pacing: str) -> float:
        return p50([ms for times in self.windows[side] for ms in times[pacing]])


def _measure(
    case: Case, daemons: Pair, flood: Flooder, rivals: Mapping[str, Helper], rounds: int
) -> Tally:
    source, tally = case.read(), Tally(case.name)
    with contextlib.ExitStack() as stack:
        spread, unspread = (
            stack.enter_context(daemon.connect()).load(source, priority="high", timeout_ms=None)
            for daemon in daemons
        )
        inputs = case.inputs or random_inputs(spread.inputs)

        def flooded() -> Window:
            with flood.at("low"):
                time.sleep(_FLOOD_START_S)
                times = tally.time_ours(FLOODED, spread, inputs)
            daemons.spread.settled()
            return times

        sides: dict[str, Callable[[], Window]] = {
            IDLE: partial(tally.time_ours, IDLE, spread, inputs),
            FLOODED: flooded,
            UNSPREAD: partial(tally.time_ours, UNSPREAD, unspread, inputs),
        }
        for rival in rivals.values():
            rival.send((source, inputs))
            stack.callback(rival.send, False)
        sides |= {name: partial(r.ask, True) for name, r in rivals.items() if r.receive()}
        daemons.settle()
        for _ in range(rounds):
            for side in shuffled(sides):
                tally.windows[side].append(sides[side]())
    return tally


def _verdicts(tally: Tally) -> Iterator[list[object]]:
    for pacing in PACINGS:
        ms = {side: tally.ms(side, pacing) for side in tally.windows}
        fastest = min(ms.keys() - set(OURS), key=ms.__getitem__)
        gain, ratios = ms[UNSPREAD] / ms[IDLE], [ms[s] / ms[fastest] for s in (IDLE, FLOODED)]
        yield [
            tally.name,
            pacing,
            f"{gain:.2f}x",
            yes_or_no(gain >= LEAST_GAIN),
            fastest,
            *(f"{ratio:.2f}x" for ratio in ratios),
            yes_or_no(max(ratios) <= MOST_RATIO),
            yes_or_no(len(tally.answers) == 1),
        ]


def _times(tally: Tally) -> Iterator[list[object]]:
    for side in (side for side in (*OURS, *engines.ENGINES) if side in tally.windows):
        cores = tally.cores.get(side)
        yield [
            tally.name,
            side,
            *(f"{tally.ms(side, pacing):.2f}" for pacing in PACINGS),
            sum(len(calls) for times in tally.windows[side] for calls in times.values()),
            f"{sum(cores) / len(cores):.2f}" if cores else "",
        ]


def report(daemons: Pair, cases: Sequence[Case], rounds: int) -> str:
    with contextlib.ExitStack() as stack:
        flood = stack.enter_context(Flooder(daemons.spread.address))
        rivals = {e: stack.enter_context(Helper(engines.serve, e)) for e in engines.ENGINES}
        flood.ask(None)  # This waits until it has loaded its model.
        tallies = [_measure(case, daemons, flood, rivals, rounds) for case in cases]
    times = ["Model", "Run by", *(f"p50 ms, {p}" for p in PACINGS), "Calls", "Mean `Result.cores`"]
    verdicts = [
        *("Model", "Calls", "Gain over `--no-spread`", f"At least {LEAST_GAIN}x", "Fastest engine"),
        *("Idle ÷ it", "LOW flood ÷ it", f"At most {MOST_RATIO}x", "Same bytes"),
    ]
    return "\n\n".join(
        [
            f"A lone HIGH request. Pauses are {PAUSE_S[0] * 1000:g} to {PAUSE_S[1] * 1000:g} ms.",
            table(times, (row for tally in tallies for row in _times(tally))),
            table(verdicts, (row for tally in tallies for row in _verdicts(tally))),
        ]
    )
