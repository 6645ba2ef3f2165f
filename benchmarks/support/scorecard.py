"""The models' speed targets, and the tables that hold the measurements against them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.support.arithmetic import Arithmetic
from benchmarks.support.harness import machine, table, yes_or_no
from benchmarks.support.windows import EMPTY, OURS
from benchmarks.zoo import Case

OPENVINO = "OpenVINO"
SMALL_MS = 2
"""A model that takes its engine less than this is measured through a polling burst."""

_TARGETS = {
    "mobilenet_v2_224_uint8": 0.65,
    "deeplabv3_dm05_uint8": 0.65,
    "resnet18": 0.75,
    "minilm_16": 0.75,
    "minilm_int8": 1.1,
}
_OTHER_TARGET = 0.9
_MEAN_TARGET = 0.75
_MEAN_TARGET_AGAINST_FASTEST = 0.8


@dataclass(frozen=True)
class Score:
    case: Case
    device: str
    engine: str
    arithmetic: Arithmetic
    p50_ms: Mapping[str, float]

    @property
    def against_engine(self) -> float:
        return self.p50_ms[OURS] / self.p50_ms[self.engine]

    @property
    def against_fastest(self) -> float:
        rivals = self.p50_ms.keys() - {OURS, EMPTY}
        return self.p50_ms[OURS] / min(self.p50_ms[name] for name in rivals)


def print_scores(scores: Sequence[Score], peaks: Mapping[str, float]) -> None:
    rates = ", ".join(f"{rate / 1e9:.0f} in {kind}" for kind, rate in peaks.items())
    print(f"\n{machine()}\n\nPeaks of one core, in billions of multiply-adds a second: {rates}.")
    first = ["Model", "Engine", "Its p50 ms", "OpenVINO, p50 ms", "Trilane, p50 ms"]
    if large := [score for score in scores if EMPTY not in score.p50_ms]:
        headers = [*first, "÷ engine", "Target", "Met", "÷ fastest", "Share of peak"]
        print(f"\nFrom {SMALL_MS} ms in the engine, through `model.run`:\n")
        print(table(headers, (_large_row(score, peaks) for score in large)), end="\n\n")
        _print_means(large)
    if small := [score for score in scores if EMPTY in score.p50_ms]:
        headers = [*first, "Empty burst, p50 ms", "Target, ms", "Met", "Share of peak"]
        print(f"\nUnder {SMALL_MS} ms in the engine, through a polling burst:\n")
        print(table(headers, (_small_row(score, peaks) for score in small)))


def _large_row(score: Score, peaks: Mapping[str, float]) -> list[str]:
    ratio, target = score.against_engine, _TARGETS.get(score.case.short_name, _OTHER_TARGET)
    judged = f"{ratio:.2f}x", f"{target}x", yes_or_no(ratio <= target)
    return [*_first_cells(score), *judged, f"{score.against_fastest:.2f}x", _share(score, peaks)]


def _small_row(score: Score, peaks: Mapping[str, float]) -> list[str]:
    times = score.p50_ms
    bound_ms = times[score.engine] + times[EMPTY]
    judged = _ms(times[EMPTY]), _ms(bound_ms), yes_or_no(times[OURS] <= bound_ms)
    return [*_first_cells(score), *judged, _share(score, peaks)]


def _first_cells(score: Score) -> list[str]:
    name = score.case.name + ("" if score.device == "core" else f" (on `{score.device}`)")
    times = (_ms(score.p50_ms.get(who)) for who in (score.engine, OPENVINO, OURS))
    return [name, score.engine, *times]


def _share(score: Score, peaks: Mapping[str, float]) -> str:
    """Format the share of the core's peak rate that a model reaches.

    The time includes the round trip. Winograd's saving can take the share above 100%.
    """
    count, kind = score.arithmetic
    return f"{count / (score.p50_ms[OURS] / 1000) / peaks[kind]:.0%} of {kind}"


def _print_means(scores: Sequence[Score]) -> None:
    for rival, ratios, target in (
        ("the format's engine", [s.against_engine for s in scores], _MEAN_TARGET),
        ("the fastest rival", [s.against_fastest for s in scores], _MEAN_TARGET_AGAINST_FASTEST),
    ):
        mean = geometric_mean(ratios)
        met = yes_or_no(mean <= target)
        print(f"- Geometric mean against {rival}: {mean:.2f}x. Target: {target}x. Met: {met}.")
    ran = sum(OPENVINO in score.p50_ms for score in scores)
    print(f"- OpenVINO ran {ran} of these {len(scores)} models.")


def _ms(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{1 if value >= 10 else 2 if value >= 1 else 4}f}"
