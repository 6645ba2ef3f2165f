"""A camera beside each of many disturbances, in windows that alternate with a control.

The camera sends UltraFace at HIGH, 30 times a second, with a 50 ms timeout. Each row has a daemon
of its own, and its neighbour is another process. The control is the same setting without the act.
--seconds is how long the windows of each side last in all. A p99 needs several hundred frames.

The camera has helpers in the control, and a neighbour that takes a core leaves it fewer. To leave
that loss out, give it --camera-cores 1.
"""

from __future__ import annotations

import os
import sys
import time
import traceback
from dataclasses import dataclass

from benchmarks.neighbours import camera, crowding, memory, workers
from benchmarks.neighbours.camera import Frame
from benchmarks.neighbours.neighbour import Finding, Neighbour, serve
from benchmarks.support.harness import (
    Helper,
    p50,
    p99,
    print_report,
    row_options,
    sleep_until,
    yes_or_no,
)
from tests.support.daemon import Daemon

ROWS: dict[str, type[Neighbour]] = {
    "control": crowding.Nobody,
    "overload": crowding.Overload,
    "busy": crowding.BusyCore,
    "load": workers.Load,
    "litert": workers.LiteRtTimeout,
    "cancel": workers.CancelledSentence,
    "free": memory.Free,
    "expiry": crowding.MassExpiry,
    "departure": crowding.MassDeparture,
    "compile": workers.Compilers,
    "lock": workers.FileLock,
    "subprocess": workers.Subprocesses,
    "sentences": crowding.TwoSentences,
    "pages": memory.Pages,
    "weights": memory.HeavyModel,
    "array": memory.HugeArray,
    "ulimit": memory.Oversized,
    "streams": crowding.DroppingStreams,
    "loadgen": crowding.LoadGenerator,
}
HEADERS = [
    "The neighbour",
    "On both sides",
    "Frames (control)",
    "p50 / p99 / max ms",
    "Control: p50 / p99 / max ms",
    "p99 ÷ control",
    "Lost (control)",
    "Within 1.5x, and no more lost",
    "What the neighbour saw",
]
WINDOW_S = 1.75
AFTERMATH_S = 0.25
"""A window stays open for this long after the act, whose effects may come late."""
GAP_S = 0.1
MOST_RATIO = 1.5

Window = tuple[float, float]


@dataclass
class Measurement:
    disturbed: list[Frame]
    control: list[Frame]
    finding: Finding

    def cells(self) -> list[object]:
        sides = self.disturbed, self.control
        times = [[frame.latency_ms for frame in side] for side in sides]
        lost, lost_in_control = (sum(frame.lost for frame in side) for side in sides)
        ratio = p99(times[0]) / p99(times[1])
        return [
            f"{len(self.disturbed)} ({len(self.control)})",
            *(f"{p50(ms):.1f} / {p99(ms):.1f} / {max(ms):.0f}" for ms in times),
            f"{ratio:.2f}",
            f"{lost} ({lost_in_control})",
            yes_or_no(ratio <= MOST_RATIO and lost <= lost_in_control),
            self.finding.text + ("" if self.finding.right else " (**wrong**)"),
        ]


def pair_of_windows(neighbour: Helper) -> tuple[Window, Window]:
    """Open a window around the act, and then an equally long one for the control."""
    neighbour.ask(["prepare"])
    start = time.monotonic()
    neighbour.ask(["act", start + WINDOW_S])
    end = max(time.monotonic(), start + WINDOW_S) + AFTERMATH_S
    sleep_until(end)
    neighbour.ask(["tidy"])
    neighbour.ask(["calm_down"])
    quiet = time.monotonic() + GAP_S
    sleep_until(quiet + end - start + camera.PERIOD_S)  # The last frame has to be answered too.
    return (start, end), (quiet, quiet + end - start)


def measure(kind: type[Neighbour], seconds: float, camera_cores: int | None) -> Measurement:
    daemon = Daemon(**kind.settings)
    daemon.settings["cache_dir"] = daemon.folder / "cache"
    pairs: list[tuple[Window, Window]] = []
    with (
        daemon,
        Helper(camera.film, daemon.address, camera_cores) as filming,
        Helper(serve, kind, daemon.address, daemon.folder) as neighbour,
    ):
        filming.receive()
        neighbour.ask(["set_up"])
        neighbour.ask(["calm_down"])
        while sum(end - start for (start, end), _ in pairs) < seconds - GAP_S:
            pairs.append(pair_of_windows(neighbour))
        frames, finding = filming.ask("stop"), neighbour.ask(["finding"])
    disturbed, control = (
        [frame for frame in frames if any(start <= frame.sent_at < end for start, end in windows)]
        for windows in zip(*pairs, strict=True)
    )
    return Measurement(disturbed, control, finding)


def main() -> int:
    """Return 1 if a row could not be measured. The other rows are reported all the same."""
    arguments = row_options(__doc__, list(ROWS), seconds=14, camera_cores=0)
    if not camera.MODEL.exists():
        print(f"Skipped: the camera's model, {camera.MODEL}, is not there.")
        return 0
    if len(os.sched_getaffinity(0)) < 2:
        print("Skipped: the rows need two CPUs, and this process may use one.")
        return 0
    rows, status = [], 0
    for name in arguments.only:
        kind, started = ROWS[name], time.monotonic()
        try:
            cells = measure(kind, arguments.seconds, arguments.camera_cores or None).cells()
        except (EOFError, ConnectionError, AssertionError):  # a helper or the daemon has failed
            traceback.print_exc()
            cells, status = [""] * 6 + ["**Not measured**"], 1
        print(f"{name}, {time.monotonic() - started:.0f} s:", *cells, sep="  ", file=sys.stderr)
        rows.append([kind.title, kind.background, *cells])
    print_report(HEADERS, rows)
    return status


if __name__ == "__main__":
    sys.exit(main())
